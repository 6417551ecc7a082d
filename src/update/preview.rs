//! `run --dry-run`: the same decisions, up to the first that would change something.

use anyhow::Result;

use super::effects;
use super::view::View;
use crate::rollout::outcome::Outcome;
use crate::rollout::{self, Action, Change};

pub fn preview(view: &mut View) -> Result<String> {
    loop {
        let (action, state) = (rollout::decide(&view.facts), view.facts.board.clone());
        let outcome = match &action {
            Action::Call(call) => view.call_patiently(&action, call),
            Action::Record(Change::Tidy) => {
                view.facts.board.tidy();
                continue;
            }
            Action::Fail(_) => Ok(Outcome::Done),
            Action::Rest(rest) => return rest.clone().into_result(),
            Action::Record(Change::NoteNonce(target)) => {
                return Err(rollout::condemned(&state, target.slot).into());
            }
            Action::Stage(target) | Action::Verify(target) => {
                effects::job(view, target).check(&view.board, &mut |_| Ok(()))?;
                let first = match action {
                    Action::Verify(_) => format!("would verify and arm {target:?}"),
                    _ if target.may_be_there => format!(
                        "would verify and arm {target:?} or, if it has changed, install it from {}",
                        target.source
                    ),
                    _ => format!("would install {target:?} from {}", target.source),
                };
                let later = target.path[1..].iter();
                let later = later.map(|image| format!("\nthen, after a reboot, {}", image.version));
                return Ok(first + &later.collect::<String>());
            }
            Action::Kubeadm(_) | Action::Preflight(_) => {
                return Ok("would run `kubeadm upgrade`".into());
            }
            Action::Judge => {
                return Ok(format!("would run the health gates: {}", state.describe()));
            }
            _ => return Ok(format!("would reboot: {}", state.describe())),
        };
        view.finish(&action, crate::wait::check_signal().and(outcome));
    }
}
