//! Trial: the node runs the gates in the new image, and confirms it or rolls back.
//!
//! `health` runs the gates and gives the verdict, and this phase records it. After a confirmation
//! `upgrading` is next. After a failure `armed` reboots into the old slot, where this phase also
//! records a fallback that U-Boot has made by itself.

use crate::boot::{self, RequiredStep, Situation};
use crate::cluster::ProgressPhase;
use crate::health::GateFailure;
use crate::rollout::action::{Action, Change, Ending, Hooks};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::records;
use crate::rollout::step::Step;

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The verdict of the gates, until it has been recorded.
    verdict: Option<Result<(), GateFailure>>,
    /// The image has been confirmed, and the `post-confirm` hooks have yet to run.
    are_hooks_due: bool,
    /// How the trial has ended, if this pass has confirmed the image or recorded a fallback.
    result: Option<Ending>,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome, facts: &Facts) {
        match (action, outcome) {
            (Action::RunTrial, Outcome::Verdict(verdict)) => self.verdict = Some(verdict.clone()),
            (Action::Record(change), Outcome::Recorded(board)) => {
                self.verdict = None;
                let is_stray_flag = facts.board.situation() == Situation::StrayFlag;
                if *change == Change::Reconcile && !is_stray_flag {
                    self.result = Some(Ending::Failed(records::bad_image(board, facts.spare())));
                } else if *change == Change::Confirm {
                    let message = format!("confirmed {}", board.name_of(facts.running()));
                    self.result = Some(Ending::Fine(ProgressPhase::Completed, None, message));
                    // If kubeadm is due, `upgrading` runs the hooks after it.
                    self.are_hooks_due = !board.is_kubeadm_due();
                }
            }
            (Action::RunHooks(Hooks::PostConfirm), _) => self.are_hooks_due = false,
            _ => {}
        }
    }
}

pub fn step(facts: &Facts, state: &State) -> Step {
    match (boot::required_step(&facts.board), &state.verdict) {
        (Some(RequiredStep::Reconcile), _) => Step::Do(Action::Record(Change::Reconcile)),
        (Some(RequiredStep::RunGates), None) => Step::Do(Action::RunTrial),
        (Some(RequiredStep::RunGates), Some(Ok(()))) => Step::Do(Action::Record(Change::Confirm)),
        (Some(RequiredStep::RunGates), Some(Err(failure))) => {
            Step::Do(Action::Record(Change::FailTrial(failure.clone())))
        }
        _ if state.are_hooks_due => Step::Do(Action::RunHooks(Hooks::PostConfirm)),
        _ => end_without_a_cluster(facts, state),
    }
}

/// A board that has not joined a cluster has nobody to report to, so its pass ends with the trial.
fn end_without_a_cluster(facts: &Facts, state: &State) -> Step {
    match &state.result {
        Some(result) if facts.lacks_kubeconfig() => Step::end(result.clone()),
        _ => Step::Finished(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boot::Why;
    use crate::fault::Reason;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;
    use crate::slot::Slot;

    #[test]
    fn an_image_that_passes_its_gates_is_confirmed() {
        let mut example = Example::worker().at(Phase::Trial);
        assert_eq!(example.take().action, Action::RunTrial);
        assert_eq!(example.take().action, Action::Record(Change::Confirm));
        assert_eq!(example.take().action, Action::RunHooks(Hooks::PostConfirm));
    }

    #[test]
    fn an_image_that_fails_a_gate_is_halted_and_rolled_back() {
        let mut example = Example::worker().at(Phase::Trial);
        example.take_with(Example::failed_gate(Why::NodeNotReady));
        let ending = example.run_to_end();
        assert!(matches!(ending, Ending::Failed(cause) if cause.reason == Reason::RolledBack));
        assert_eq!(example.pass.facts.running(), Slot::A);
        assert!(example.locks[0].spec.failed && !example.node.is_cordoned);
    }
}
