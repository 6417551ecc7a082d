//! Staging: the node writes the image to its spare slot.
//!
//! It holds no lock and still runs its pods, so all nodes can stage at the same time. The phase is
//! finished once the slot record says `staged`, and `waiting` is next.

use crate::boot::{self, SlotStep};
use crate::fault::Reason;
use crate::release::Kubernetes;
use crate::rollout::action::{Action, Target};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, need};
use crate::rollout::update::Update;
use crate::rollout::{control_plane, halt, testers};

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The Kubernetes version whose container images the node has tried to pull.
    pulled: Option<Kubernetes>,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        if let (Action::PullImages(version, _), Outcome::Done) = (action, outcome) {
            self.pulled = Some(*version);
        }
    }
}

pub fn step(facts: &Facts, state: &State, update: &Update) -> Step {
    give_way_to_install(facts)
        .then(|()| wait_while_halted(facts, update))
        .then(|()| testers::announce(facts, update))
        .then(|()| write_slot(facts, update))
        .then(|()| pull_container_images(facts, state, update))
}

/// Fails the pass while a person runs `slotup install`, since the console wins.
pub fn give_way_to_install(facts: &Facts) -> Step {
    match facts.is_installing {
        true => Step::fail(Reason::Busy, "gave way to `slotup install`"),
        false => Step::Finished(()),
    }
}

/// Waits while the image is halted, on whichever node it has failed. It is not even downloaded.
fn wait_while_halted(facts: &Facts, update: &Update) -> Step {
    if !facts.follows_cluster() {
        return Step::Finished(());
    }
    let locks = need!(facts.locks());
    let Some(lock) = need!(halt::halting_lock(facts, locks, update.request())) else {
        return Step::Finished(());
    };
    // Keep the first three words and their comma. In a fleet that is partly updated, a leader that
    // still runs an earlier release reads the holder's name from them.
    let message = format!(
        "waiting for {}, which rolled back from {} or does not work with it, and holds the \
         failed lock {}; correct the image or change retryNonce",
        lock.spec.node_name, lock.spec.version, lock.name
    );
    Step::wait(Reason::RolloutHalted, message)
}

fn write_slot(facts: &Facts, update: &Update) -> Step {
    let Some(target) = update.target() else {
        return Step::Finished(());
    };
    match boot::next_step_towards(&target.request, &facts.board, target.slot) {
        SlotStep::Arm => Step::Finished(()),
        step => Step::Do(Action::Stage(Box::new(Target {
            may_be_in_slot: step == SlotStep::Restage,
            ..target.clone()
        }))),
    }
}

/// A control plane pulls the new version's container images now, so that it is down for less long.
/// A worker needs only kube-proxy, which its DaemonSet has brought by then.
fn pull_container_images(facts: &Facts, state: &State, update: &Update) -> Step {
    if let Some(version) = update.kubeadm_version()
        && update.target().is_some()
        && state.pulled != Some(version)
        && need!(facts.node()).is_control_plane()
    {
        let config = need!(control_plane::config(facts));
        let repository = config.and_then(|config| config.image_repository.clone());
        return Step::Do(Action::PullImages(version, repository));
    }
    Step::Finished(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_stages_its_image_while_another_has_the_only_turn() {
        let mut example = Example::worker().at(Phase::Staging);
        example.lock_for_the_other_node();
        assert!(matches!(example.take().action, Action::Stage(_)));
        assert_eq!(example.next().phase, Phase::Waiting);
    }

    #[test]
    fn a_halted_image_is_not_downloaded() {
        let mut example = Example::worker().at(Phase::Staging);
        example.lock_for_the_other_node().spec.failed = true;
        assert_eq!(example.waits_for(), Some(Reason::RolloutHalted));
    }

    #[test]
    fn a_control_plane_pulls_its_container_images_once() {
        let mut example = Example::control_plane().at(Phase::Staging);
        assert!(matches!(example.take().action, Action::Stage(_)));
        assert!(matches!(example.take().action, Action::PullImages(..)));
        assert_eq!(example.next().phase, Phase::Waiting);
    }
}
