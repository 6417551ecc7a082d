//! The driver loop: observe, decide on one action, act.

use super::running::Running;
use super::view::View;
use crate::image::Observer;
use crate::rollout::{self, Action, Ending};
use crate::wait;

/// Runs a pass for as long as there is something to do, and returns how it has ended. That is at a
/// reboot, at the end of the update, or after a failure once the node has released what it holds.
///
/// Between two passes of `run --watch`, the ending itself is the `running` action. This then
/// returns when that ending no longer holds, or its pause is over.
pub fn drive(view: &mut View, mut running: Option<Running>, meter: Observer) -> Ending {
    loop {
        // Observe: wait a moment for the running action, and take in how it has gone.
        if let Some(outcome) = running.as_mut().and_then(|it| it.poll(view, meter))
            && let Some(Running { action, .. }) = running.take()
        {
            match action {
                Action::End(ending) => return ending,
                action => view.finish(&action, outcome),
            }
        }

        // Decide: choose the next action, or see whether the running one is still the decision.
        let action = match &mut running {
            None => view.note_phase(rollout::decide(&view.pass)),
            Some(running) => match running.revise(view) {
                Some(call) => call,
                None => continue,
            },
        };

        // Act. After a failure the node has a cordon and locks to release, whatever signal has
        // come.
        view.begin(&action);
        if let Action::End(ending) = action {
            return ending;
        }
        let has_failed = view.pass.facts.has_failed();
        let act = || match view.take_briefly(&action) {
            Some(outcome) => view.finish(&action, outcome),
            None => running = Some(Running::start(view, action)),
        };
        match has_failed {
            true => wait::without_cancellation(act),
            false => act(),
        }
    }
}
