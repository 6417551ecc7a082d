//! Armed: the node arms the spare slot, and reboots into it.
//!
//! From the arming on, the node goes by its slot records, whatever becomes of the OSUpgrade.
//! `trial` is next, in the new boot. A node that has failed its trial comes back here once more,
//! for the reboot into its old slot.

use super::staging;
use crate::boot::{self, RequiredStep, Situation};
use crate::cluster::ProgressPhase;
use crate::fault::{Cause, Reason};
use crate::rollout::action::{Action, Change, Ending, Hooks};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::records;
use crate::rollout::step::Step;
use crate::rollout::update::{Update, Work};

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The gate that has failed the trial, with its whole message. The environment may hold less.
    failed_trial: Option<Cause>,
    is_announced: bool,
    pub has_rebooted: bool,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome, facts: &Facts) {
        match (action, outcome) {
            (Action::Record(Change::FailTrial(failure)), Outcome::Recorded(board)) => {
                let name = board.name_of(facts.running());
                let message = format!("{name} failed its trial: {}", failure.message);
                self.failed_trial = Some(Reason::RolledBack.cause(message));
            }
            (Action::Announce(_), Outcome::Done) => self.is_announced = true,
            (Action::Reboot, Outcome::Done) => self.has_rebooted = true,
            _ => {}
        }
    }
}

/// Returns the one write to the environment that commits the node to its `update`.
pub fn arm(facts: &Facts, update: &Update) -> Action {
    match (&update.work, facts.findings.verified) {
        (Work::Install(target), Some(image)) => Action::Record(Change::Arm(target.clone(), image)),
        // `waiting` has verified the slot by now, and nothing can arm it without that proof.
        (Work::Install(target), None) => Action::Verify(target.clone()),
        // With no image to boot, the node goes straight on to `upgrading`.
        (Work::Kubeadm { request, .. }, _) => {
            Action::Record(Change::ScheduleKubeadm(request.clone()))
        }
    }
}

/// Reboots a board whose next boot slotup has changed.
pub fn step(facts: &Facts, state: &State) -> Step {
    match boot::required_step(&facts.board) {
        Some(RequiredStep::Held) => Step::end(Ending::held()),
        Some(RequiredStep::Reboot) => reboot(facts, state),
        _ => Step::Finished(()),
    }
}

fn reboot(facts: &Facts, state: &State) -> Step {
    let (hooks, ending) = match facts.board.situation() {
        Situation::RollingBack => {
            let from_record = || records::bad_image(&facts.board, facts.running());
            let failure = state.failed_trial.clone().unwrap_or_else(from_record);
            (Hooks::BeforeRollback, Ending::Failed(failure))
        }
        _ => {
            let name = facts.board.name_of(facts.spare());
            let message = match facts.setup.may_reboot {
                true => format!("rebooting into {name}"),
                false => format!("armed {name}; reboot to try it"),
            };
            // The image that a node is leaving must not be able to keep it from going back.
            let spare = facts.board.records[facts.spare()].as_ref();
            let hooks = match spare.is_some_and(|record| record.is_return) {
                true => Hooks::BeforeRollback,
                false => Hooks::PreReboot,
            };
            (hooks, Ending::Fine(ProgressPhase::Rebooting, None, message))
        }
    };
    if !facts.setup.may_reboot || state.has_rebooted {
        return Step::end(ending);
    }
    let have_hooks_passed = facts.findings.have_pre_reboot_hooks_passed;
    staging::give_way_to_install(facts)
        .then(|()| Step::unless(have_hooks_passed, Action::RunHooks(hooks)))
        .then(|()| Step::unless(state.is_announced, Action::Announce(ending)))
        .then(|()| Step::Do(Action::Reboot))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_arms_its_slot_says_so_and_reboots() {
        let mut example = Example::worker().at(Phase::Armed);
        assert!(matches!(
            example.take().action,
            Action::Record(Change::Arm(..))
        ));
        assert!(matches!(example.take().action, Action::Announce(_)));
        assert_eq!(example.take().action, Action::Reboot);
    }

    #[test]
    fn an_armed_node_reboots_even_if_its_osupgrade_is_deleted() {
        let mut example = Example::worker().at(Phase::Armed);
        example.take();
        example.upgrades.clear();
        example.run_to(Phase::Trial);
        assert_eq!(example.boots, 1);
    }

    #[test]
    fn a_hold_keeps_an_armed_node_from_rebooting() {
        let mut example = Example::worker().at(Phase::Armed);
        example.take();
        example.pass.facts.board.hold = true;
        assert_eq!(example.run_to_end(), Ending::held());
        assert_eq!((example.boots, example.locks.len()), (0, 1));
    }
}
