//! What one node does next, as a pure function of what it knows.
//!
//! A node is always in one of ten [`Phase`]s. The phase is derived from the facts and never stored,
//! so a crash loses nothing. Each phase has a file in `phases/`, and those files, read in the order
//! of that enum, tell the life of an update. docs/design.md has a diagram.
//!
//! Nothing here does I/O. A phase answers with a [`Step`]: it needs a fact to be read, it needs an
//! [`Action`] to be taken, or it is finished. `agent` takes the action, tells the [`Pass`] its
//! [`Outcome`], and asks again. docs/how-it-works.md has the promises that these rules keep, and
//! `model` checks them.

mod action;
mod catch_up;
mod changes;
pub mod control_plane;
mod doubts;
mod drain;
mod duties;
mod evictions;
#[cfg(test)]
pub mod examples;
mod fact;
mod facts;
mod findings;
mod halt;
mod handover;
mod labels;
mod order;
mod outcome;
mod pass;
mod phases;
mod probation;
pub mod records;
mod retry;
mod room;
pub mod selection;
mod setbacks;
pub mod site;
mod step;
pub mod testers;
mod update;

pub use action::{Action, Call, Change, Ending, Hooks, Target};
pub use changes::{Revision, revise, still_holds, watched};
pub use duties::halt_call;
pub use fact::{Fact, Subject};
pub use facts::{Facts, Setup};
pub use outcome::Outcome;
pub use pass::Pass;
pub use phases::draining::foresee_drain;
pub use phases::reverting;
pub use phases::soaking::is_soaking;

use self::phases::{armed, draining, idle, releasing, soaking, staging, trial, upgrading, waiting};
use self::step::Step;
use self::update::Update;
use crate::boot::{self, RequiredStep};

/// The part of an update that a node is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The node looks for an update to make, and has none under way.
    Idle,
    /// The node writes the image to its spare slot, while it still runs pods.
    Staging,
    /// The node waits for its turn, and then takes a lock.
    Waiting,
    /// The node evicts its pods, and makes its last checks before the slot is armed.
    Draining,
    /// The node arms the spare slot, and reboots into it.
    Armed,
    /// The node runs the gates in the new image, and confirms it or rolls back.
    Trial,
    /// The node runs `kubeadm upgrade`.
    Upgrading,
    /// The node leaves a confirmed image that has failed, and goes back to its other slot.
    Reverting,
    /// The node runs pods again but keeps its lock, to show that the image goes on working.
    Soaking,
    /// The node releases its cordon and its locks.
    Releasing,
}

/// The phases between [`Phase::Idle`] and [`Phase::Armed`], in order. They work towards the
/// [`Update`] that `idle` has chosen. When all are finished, `armed::arm` commits the node to it.
#[rustfmt::skip]
const GOING_DOWN: [(Phase, StepTowards); 3] = [
    (Phase::Staging,  |pass, update| staging::step(&pass.facts, &pass.staging, update)),
    (Phase::Waiting,  |pass, update| waiting::step(&pass.facts, &pass.waiting, update)),
    (Phase::Draining, |pass, update| draining::step(&pass.facts, &pass.draining, update)),
];

/// The phases of a node that has armed its slot, in order. They follow from the slot records and
/// the node's locks, so the node gets through them whatever has become of the OSUpgrade.
#[rustfmt::skip]
const COMING_UP: [(Phase, StepOnward); 6] = [
    (Phase::Armed,     |pass| armed::step(&pass.facts, &pass.armed)),
    (Phase::Trial,     |pass| trial::step(&pass.facts, &pass.trial)),
    (Phase::Upgrading, |pass| upgrading::step(&pass.facts, &pass.upgrading)),
    (Phase::Reverting, |pass| reverting::step(&pass.facts, &pass.draining.drain)),
    (Phase::Soaking,   |pass| soaking::step(&pass.facts, &pass.soaking)),
    (Phase::Releasing, |pass| releasing::step(&pass.facts, &pass.soaking)),
];

type StepTowards = fn(&Pass, &Update) -> Step;
type StepOnward = fn(&Pass) -> Step;

/// The next action, and the phase that needs it.
#[derive(Debug, PartialEq)]
pub struct Decision {
    /// While the action is a read, the node's phase is not known yet, and this is the phase that
    /// asks.
    pub phase: Phase,
    pub action: Action,
}

/// Decides what the node does next.
pub fn decide(pass: &Pass) -> Decision {
    let (phase, action) = by_phase(pass);
    let action = duties::before(action, &pass.facts, &pass.duties);
    let action = pass.facts.setbacks.unless_repeated_too_often(action);
    Decision { phase, action }
}

/// Finds the first phase that is not finished. A node finishes the update that it has begun before
/// it looks for the next, so this asks the phases of [`COMING_UP`] first.
fn by_phase(pass: &Pass) -> (Phase, Action) {
    let facts = &pass.facts;
    let release = || releasing::release(facts, &pass.soaking);

    // A pass that has failed only releases what the node holds, and ends.
    if let Some(failure) = &facts.setbacks.failure {
        let action = releasing::after_failure(facts, &pass.releasing, &pass.soaking, failure);
        return (Phase::Releasing, action);
    }
    // So does a pass on a board whose next boot a person has chosen.
    if boot::required_step(&facts.board) == Some(RequiredStep::NeedsPerson) {
        let release = release().then(|()| testers::withdraw(facts));
        return match release.if_reachable(facts).action() {
            Some(action) => (Phase::Releasing, action),
            None => (Phase::Idle, idle::leave_to_the_console(facts)),
        };
    }

    let coming_up = |&(phase, step): &(_, StepOnward)| Some((phase, step(pass).action()?));
    if let Some(next) = COMING_UP.iter().find_map(coming_up) {
        return next;
    }
    let (phase, action) = going_down(pass);
    // A node that has to wait, to stage another image or to end its pass first releases its turn.
    if !action.may_keep_turn()
        && let Some(action) = release().action()
    {
        return (Phase::Releasing, action);
    }
    (phase, idle::conclude(facts, action))
}

/// Goes through `Idle` and the phases of [`GOING_DOWN`]. Once all are finished, the slot is armed.
fn going_down(pass: &Pass) -> (Phase, Action) {
    let update = match idle::step(&pass.facts, &pass.idle) {
        Step::Finished(update) => update,
        Step::Read(subject) => return (Phase::Idle, Action::read(subject)),
        Step::Do(action) => return (Phase::Idle, action),
    };
    let unfinished =
        |&(phase, step): &(_, StepTowards)| Some((phase, step(pass, &update).action()?));
    let next = GOING_DOWN.iter().find_map(unfinished);
    next.unwrap_or_else(|| (Phase::Armed, armed::arm(&pass.facts, &update)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Action;
    use super::Phase::*;
    use super::examples::Example;

    #[test]
    fn an_update_goes_through_the_phases_in_order() {
        let mut example = Example::control_plane().with_spec(json!({"soak": {"canary": "1h"}}));
        let mut phases = Vec::new();
        while !matches!(example.next().action, Action::End(_)) {
            phases.push(example.take().phase);
        }
        phases.dedup();
        let (going_down, coming_up) = phases.split_at(4);
        assert_eq!(going_down, [Idle, Staging, Waiting, Draining]);
        assert_eq!(
            coming_up,
            [Armed, Trial, Upgrading, Soaking, Releasing, Idle]
        );
    }
}
