//! `run --dry-run`: the decisions of `run`, up to the first action that takes long. What
//! those decisions would write to the Node, the locks or the environment goes to copies.

use anyhow::Result;

use super::effects;
use super::view::View;
use crate::cluster::{Lock, Node};
use crate::rollout::outcome::{self, Outcome};
use crate::rollout::{self, Action, Call, Change, Fact, Hooks, Subject, Target};
use crate::wait;

/// The objects that a pass writes to, once they have been read.
#[derive(Default)]
struct Copies {
    node: Option<Node>,
    locks: Option<Vec<Lock>>,
}

pub fn preview(view: &mut View) -> Result<String> {
    let mut copies = Copies::default();
    loop {
        let (mut action, mut state) = (rollout::decide(&view.facts), view.facts.board.clone());
        if let Action::Verify(_) = action {
            action = rollout::foresee_drain(&view.facts).err().unwrap_or(action);
        }
        outcome::begin(&mut view.facts, &action);
        let outcome = match &action {
            Action::Call(call) | Action::TryCall(call) => copies.call(view, &action, call),
            Action::Record(Change::ScheduleKubeadm(_))
            | Action::Kubeadm(_)
            | Action::Preflight(_) => {
                return Ok("would run `kubeadm upgrade`".into());
            }
            Action::Record(change) => change
                .apply(&mut state)
                .map(|()| Outcome::Recorded(state.into())),
            Action::Stage(target) | Action::Verify(target) => {
                effects::check_target(view, target)?;
                effects::job(view, target).check(&view.board, &mut |_| Ok(()))?;
                return Ok(describe_install(&action, target));
            }
            Action::Wait { cause, .. } => {
                return Err(cause.reason.error(format!("would wait: {cause}")));
            }
            Action::Judge | Action::Check => {
                return Ok(format!("would run the health gates: {}", state.describe()));
            }
            Action::Soak(_) => return Ok("would go on with its soak".into()),
            Action::RunHooks(Hooks::PostConfirm) => Ok(Outcome::NoHooks),
            Action::RunHooks(_) | Action::Announce(_) | Action::Reboot => {
                return Ok(format!("would reboot: {}", state.describe()));
            }
            Action::Rest(rest) => return rest.clone().into_result(),
            Action::PullImages(..)
            | Action::Evict(_)
            | Action::AwaitPods(_)
            | Action::TakeBaseline
            | Action::Recheck
            | Action::Fail(_) => Ok(Outcome::Done),
        };
        let outcome = wait::check_signal().and(outcome);
        let outcome = outcome.unwrap_or_else(|error| Outcome::Failed(error.into()));
        outcome::finish(&mut view.facts, &action, outcome);
    }
}

impl Copies {
    fn call(&mut self, view: &mut View, action: &Action, call: &Call) -> Result<Outcome> {
        Ok(match (call, &mut self.node, &mut self.locks) {
            // To read the progress object is also to create it.
            (Call::Read(Subject::Progress(_)), ..) => Outcome::Done,
            (Call::Read(Subject::Node), Some(node), _) => Outcome::Learnt(Fact::Node(node.clone())),
            (Call::Read(Subject::Locks), _, Some(locks)) => {
                Outcome::Learnt(Fact::Locks(locks.clone()))
            }
            (Call::Read(_), ..) => return self.read(view, action, call),
            (Call::StoreLock(_) | Call::ReleaseLock(_), _, Some(locks)) => {
                call.apply_to_locks(locks);
                Outcome::Done
            }
            (_, Some(node), _) => {
                call.apply_to(node);
                Outcome::Learnt(Fact::Node(node.clone()))
            }
            (_, None, _) => Outcome::Done,
        })
    }

    fn read(&mut self, view: &mut View, action: &Action, call: &Call) -> Result<Outcome> {
        let outcome = match action {
            Action::Call(_) => view.call_patiently(action, call)?,
            _ => view.call(action, call)?,
        };
        match &outcome {
            Outcome::Learnt(Fact::Node(node)) => self.node = Some(node.clone()),
            Outcome::Learnt(Fact::Locks(locks)) => self.locks = Some(locks.clone()),
            _ => {}
        }
        Ok(outcome)
    }
}

fn describe_install(action: &Action, target: &Target) -> String {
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
    first + &later.collect::<String>()
}
