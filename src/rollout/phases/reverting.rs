//! Reverting: the node leaves a confirmed image that it has halted, and goes back to its other
//! slot.
//!
//! That image has failed its final check, its soak or its probation. The node may be running pods
//! by now, so it takes a turn and is drained first. `armed` then reboots it. If it cannot go back,
//! the phase is finished once it is drained. It stays cordoned, and `idle` looks for a corrected
//! image.

use super::staging;
use crate::boot::{Record, SlotState, Why};
use crate::cluster::Lock;
use crate::fault::{Cause, Reason};
use crate::health::GateFailure;
use crate::release::Spec;
use crate::rollout::action::{Action, Call, Change};
use crate::rollout::drain::{self, Draining};
use crate::rollout::facts::Facts;
use crate::rollout::step::{Step, first_unfinished, need};
use crate::rollout::{control_plane, labels, room, selection, site};
use crate::text;

/// A status quotes at most this much of a lock's message, to leave room for what to do about it.
const MAX_CAUSE: usize = 700;

pub fn step(facts: &Facts, state: &drain::State) -> Step {
    let Some((lock, upgrade)) = need!(facts.condemning_lock()) else {
        return Step::Finished(());
    };
    // With a lock that has not failed, the node is on its way to a corrected image.
    if need!(room::has_live_lock(facts)) {
        return Step::Finished(());
    }
    let spec = need!(selection::valid(&upgrade.spec));
    labels::withdraw_image(facts)
        .then(|()| take_turn(facts, lock, spec))
        .then(|()| drain(facts, state, spec))
        .then(|()| match obstacle(facts) {
            Some(_) => Step::Finished(()),
            None => staging::give_way_to_install(facts).then(|()| revert(lock)),
        })
}

/// Marks the failed `lock` as that of a node which is down, once there is room for that. Many nodes
/// may condemn an image at once, so the node counts again until it has cordoned itself.
fn take_turn(facts: &Facts, lock: &Lock, spec: &Spec) -> Step {
    let mark = |is_still_down| {
        let marked = Lock {
            is_still_down,
            ..lock.clone()
        };
        Step::unless(
            marked == *lock,
            Action::Call(Call::StoreLock(marked.into())),
        )
    };
    let node = need!(facts.node());
    let room = match node.has_cordon_mark || node.is_cordoned && lock.is_still_down {
        true => Step::Finished(()),
        false => wait_for_room(facts, spec),
    };
    if let Step::Do(Action::Wait { .. }) = room {
        let mut own = need!(facts.own_locks()).into_iter();
        return match own.find(|it| !it.is_reboot_lock()) {
            Some(held) => Step::call(Call::ReleaseLock(held.clone().into())),
            None => mark(false).then(|()| room),
        };
    }
    let running = facts.board.running_record().into_iter();
    room.then(|()| mark(true))
        .then(|()| first_unfinished(running.map(|record| control_plane::take_lock(facts, record))))
}

/// A node that is not Ready takes nothing from the site by going down, and waits only for the
/// locks.
fn wait_for_room(facts: &Facts, spec: &Spec) -> Step {
    if need!(room::other_holders(facts)).len() >= spec.max_unavailable() {
        return room::wait_for_a_lock(facts);
    }
    control_plane::wait_for_lock(facts).then(|()| match need!(facts.node()).is_ready {
        true => control_plane::wait_for_quorum(facts),
        false => Step::Finished(()),
    })
}

fn drain(facts: &Facts, state: &drain::State, spec: &Spec) -> Step {
    let draining = Draining {
        facts,
        state,
        settings: &spec.drain,
        is_node_down: !need!(facts.node()).is_ready,
        leaves_bad_image: true,
    };
    let wait_for_pods = |()| match draining.is_node_down {
        true => Step::Finished(()),
        false => site::wait_for_pods(facts, &spec.drain, true),
    };
    match need!(drain::is_needed(facts, spec)) {
        true => {}
        false if obstacle(facts).is_some() => return Step::Finished(()),
        false => return wait_for_pods(()),
    }
    // A node that stays on its image is drained only once, and not again in each later pass.
    if obstacle(facts).is_some() && !state.has_cordoned {
        return draining.cordon();
    }
    let cordoned = draining.cordon().then(wait_for_pods);
    cordoned
        .then(|()| draining.check())
        .then(|()| draining.empty())
}

fn revert(lock: &Lock) -> Step {
    let failure = GateFailure {
        why: if lock.soak.is_some() {
            Why::Soak
        } else {
            Why::Unhealthy
        },
        message: lock.spec.message.clone().unwrap_or_default(),
    };
    Step::Do(Action::Record(Change::Revert(failure, lock.nonce)))
}

/// Returns why the node must not go back to its other slot by itself, if it must not.
fn obstacle(facts: &Facts) -> Option<&'static str> {
    let (running, spare) = (
        facts.board.running_record()?,
        facts.board.records[facts.spare()].as_ref(),
    );
    // Without kubeadm, as on k3s, a control plane's first boot has upgraded the cluster's data.
    let minor = |record: &Record| record.kubernetes_inside().map(|it| it.minor);
    let has_upgraded_cluster = facts.node().is_ok_and(|node| {
        !facts.setup.has_kubeadm
            && node.is_in_quorum()
            && node.kubelet.map(|it| it.minor) == minor(running)
            && spare
                .and_then(minor)
                .is_some_and(|old| Some(old) < minor(running))
    });
    if running.has_run_kubeadm || running.is_kubeadm_due {
        Some("kubeadm has upgraded it since")
    } else if has_upgraded_cluster {
        Some("its control plane has moved to a new minor since")
    } else if spare.is_none_or(|spare| spare.state != SlotState::Good) {
        Some("its other slot holds no good image")
    } else if facts.board.hold {
        Some("it is on hold")
    } else {
        None
    }
}

/// Returns what a node reports while it runs an image that it has condemned, with what happens
/// next.
pub fn failure(facts: &Facts) -> Option<Cause> {
    let (lock, _) = facts.condemning_lock().ok()??;
    let reason = if lock.soak.is_some() {
        Reason::SoakFailed
    } else {
        Reason::Unhealthy
    };
    let why = text::excerpt(
        lock.spec
            .message
            .as_deref()
            .unwrap_or("the image has failed"),
        MAX_CAUSE,
    );
    Some(reason.cause(match obstacle(facts) {
        None => format!(
            "{why}; the node is going back to {}",
            facts.board.name_of(facts.spare())
        ),
        Some(obstacle) => format!(
            "{why}; the node stays out of service, and does not go back by itself because \
             {obstacle}; publish a corrected image, or set an earlier version with allowDowngrade, \
             or change retryNonce to try again"
        ),
    }))
}

/// Whether the node is known to be in this phase, or to have finished it.
pub fn is_reverting(facts: &Facts) -> bool {
    matches!(facts.condemning_lock(), Ok(Some(_)))
        && matches!(room::has_live_lock(facts), Ok(false))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::Pod;
    use crate::rollout::examples::Example;
    use crate::rollout::{Ending, Phase};
    use crate::slot::Slot;

    /// Returns a node that has a pod again, and has just failed its soak.
    fn after_a_failed_soak(example: Example) -> Example {
        let mut example = example.with_spec(json!({"soak": {}}));
        while !matches!(example.next().action, Action::Soak(_)) {
            example.take();
        }
        example.pods.push(Pod::default());
        example.take_with(Example::failed_gate(Why::Pods));
        example
    }

    fn failure_of(ending: Ending) -> Cause {
        let Ending::Failed(cause) = ending else {
            panic!("the pass ends as {ending:?}");
        };
        cause
    }

    #[test]
    fn a_node_that_fails_its_soak_is_drained_and_goes_back() {
        let mut example = after_a_failed_soak(Example::worker());
        assert_eq!(failure_of(example.run_to_end()).reason, Reason::SoakFailed);
        assert_eq!((example.pass.facts.running(), example.boots), (Slot::A, 2));
        assert_eq!(
            example.pass.facts.board.state_of(Slot::B),
            Some(SlotState::Bad)
        );
        assert!(example.pods.is_empty() && !example.node.is_cordoned);
        assert!(example.locks[0].spec.failed && !example.locks[0].is_still_down);
    }

    #[test]
    fn a_node_that_fails_its_final_check_goes_back() {
        let mut example = Example::worker().at(Phase::Releasing);
        example.take_with(Example::failed_gate(Why::NodeNotReady));
        assert_eq!(failure_of(example.run_to_end()).reason, Reason::RolledBack);
        assert_eq!(example.pass.facts.running(), Slot::A);
    }

    #[test]
    fn a_node_that_kubeadm_has_upgraded_stays_cordoned_and_says_what_to_do() {
        let mut example = after_a_failed_soak(Example::control_plane());
        let cause = failure_of(example.run_to_end());
        assert!(
            cause.message.contains("kubeadm") && cause.message.contains("corrected image"),
            "{cause}"
        );
        assert!(example.node.is_cordoned && example.boots == 1);
    }

    #[test]
    fn a_node_waits_for_its_turn_before_it_goes_back() {
        let mut example = after_a_failed_soak(Example::worker());
        example.lock_for_the_other_node().name = "reboot-1".into();
        while example.waits_for().is_none() {
            example.take();
        }
        assert!(!example.node.is_cordoned && !example.locks[0].is_still_down);
    }
}
