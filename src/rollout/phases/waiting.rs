//! Waiting: the node waits for its turn, and then takes its locks.
//!
//! These rules are asked before the node takes a lock, and again before every later action up to
//! the arming. So of two nodes that both saw room for one, the later sees the other's lock. If a
//! rule then makes the node wait, the node first releases its cordon and its locks.
//!
//! The phase is finished once the node holds its locks and nothing stands in the way. `draining`
//! is next.

use crate::cluster::Lock;
use crate::fault::Reason;
use crate::rollout::action::{Action, Call};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, first_unfinished, need};
use crate::rollout::update::{Update, Work};
use crate::rollout::{control_plane, handover, order, records, room, site, testers};

/// What has to be true before a node in a cluster goes down. [`step`] asks these rules in order,
/// after the window, and the first that waits gives the node's status. A new condition belongs
/// before [`take_locks`].
///
/// Unless a rule says otherwise, it also stops a drain that is under way, and an update that only
/// runs kubeadm. None stops a node that has armed its slot.
#[rustfmt::skip]
const RULES: &[(Rule, InRescue)] = &[
    (|facts, _| control_plane::wait_for_quorum(facts),   InRescue::Skipped),
    (control_plane::wait_for_version_skew,               InRescue::Skipped),
    (wait_until_ready_after_boot,                        InRescue::Asked),
    (wait_for_pods,                                      InRescue::Skipped),
    (|facts, _| control_plane::wait_for_lock(facts),     InRescue::Asked),
    (room::wait_for_lock_holders,                        InRescue::Asked),
    (room::wait_for_not_ready_nodes,                     InRescue::Asked),
    (wait_for_a_free_lock,                               InRescue::Asked),
    (order::let_canary_finish,                           InRescue::Skipped),
    (handover::wait_for_no_doubts,                       InRescue::Skipped),
    (order::let_others_go_first,                         InRescue::Skipped),
    (testers::let_a_tester_go_first,                     InRescue::Skipped),
    (site::wait_for_objects_and_hooks,                   InRescue::Skipped),
    (take_locks,                                         InRescue::Asked),
];

type Rule = fn(&Facts, &Update) -> Step;

/// What becomes of a rule when a node that does not work goes back to an earlier version.
#[derive(PartialEq)]
enum InRescue {
    Asked,
    /// The rule waits for something that the bad image may have broken on all nodes.
    Skipped,
}

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The node has cordoned itself or evicted a pod, so the end of the window no longer stops it.
    has_begun_drain: bool,
}

impl State {
    pub fn begin(&mut self, action: &Action) {
        self.has_begun_drain &= !action.restarts_the_way_down();
    }

    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        self.has_begun_drain |= matches!(
            (action, outcome),
            (Action::Call(Call::Cordon), Outcome::Learnt(_)) | (_, Outcome::Evicted { .. })
        );
    }
}

pub fn step(facts: &Facts, state: &State, update: &Update) -> Step {
    let is_rescue = need!(update.is_rescue(facts));
    let rules = RULES
        .iter()
        .filter(|(_, in_rescue)| !is_rescue || *in_rescue == InRescue::Asked);
    let window = match is_rescue {
        true => Step::Finished(()),
        false => wait_for_window(facts, state, update),
    };
    window
        .then(|()| run_preflight(facts, update))
        .then(|()| verify_slot(facts, update))
        .then(|()| match facts.follows_cluster() {
            true => first_unfinished(rules.map(|(rule, _)| rule(facts, update))),
            false => site::wait_for_objects_and_hooks(facts, update),
        })
}

/// Waits for the maintenance window. Unlike the [`RULES`], this also applies without a cluster, and
/// does not stop a drain that has begun inside the window.
fn wait_for_window(facts: &Facts, state: &State, update: &Update) -> Step {
    let has_begun = state.has_begun_drain || facts.findings.have_pre_reboot_hooks_passed;
    let Some(window) = update.resolved.spec.window.as_ref().filter(|_| !has_begun) else {
        return Step::Finished(());
    };
    let zone = need!(window.zone_name().map(|name| facts.zone(name)).transpose());
    match window.check(facts.now, zone) {
        Ok(()) => Step::Finished(()),
        Err(cause) => Step::wait(cause.reason, cause.message),
    }
}

/// An update that only runs kubeadm has no trial, so kubeadm's preflight runs here. The preflight
/// fails while another control plane is down or being updated, so the node waits for those first.
fn run_preflight(facts: &Facts, update: &Update) -> Step {
    match update.work {
        Work::Kubeadm { version, .. } if !facts.findings.has_passed_preflight => {
            control_plane::wait_for_quorum(facts)
                .then(|()| control_plane::wait_for_lock(facts))
                .then(|()| {
                    let command = need!(control_plane::kubeadm_command(facts, version));
                    Step::Do(Action::Preflight(command))
                })
        }
        _ => Step::Finished(()),
    }
}

/// A slot that was staged before a wait, or by another process, is read again once the node has its
/// lock. Something may have written to it meanwhile.
fn verify_slot(facts: &Facts, update: &Update) -> Step {
    if let Some(target) = update.target()
        && facts.findings.verified.map(|it| it.digest()) != target.request.digest
        && (!facts.follows_cluster() || need!(room::has_live_lock(facts)))
    {
        return Step::Do(Action::Verify(target.clone().into()));
    }
    Step::Finished(())
}

/// A node that has just booted is NotReady for a while. It waits, or it would count as a node that
/// was down already, whose failure halts nobody. It waits less long if it is to go back, since its
/// image may be why it is not Ready.
fn wait_until_ready_after_boot(facts: &Facts, update: &Update) -> Step {
    let time_to_start = match update.goes_back(facts) {
        true => facts.pod_clock.min_uptime.min(facts.health_timeout),
        false => facts.health_timeout,
    };
    let node = need!(facts.node());
    let has_lock = need!(facts.own_locks())
        .iter()
        .any(|lock| !lock.spec.failed);
    if facts.uptime < time_to_start && !node.is_ready && !has_lock && !facts.is_down() {
        let name = &node.name;
        let message = format!("waiting for {name} itself to be Ready, since it has just booted");
        return Step::wait(Reason::NodesNotReady, message);
    }
    Step::Finished(())
}

/// An update that only runs kubeadm disturbs no pod.
fn wait_for_pods(facts: &Facts, update: &Update) -> Step {
    match update.target() {
        Some(_) => site::wait_for_pods(facts, &update.resolved.spec.drain, update.goes_back(facts)),
        None => Step::Finished(()),
    }
}

/// This comes before the rules that cost requests, so that only a node that could go asks those.
fn wait_for_a_free_lock(facts: &Facts, update: &Update) -> Step {
    room::choose_reboot_lock(facts, update).then(|_| Step::Finished(()))
}

/// Takes the `control-plane` lock if the node needs it, and then a reboot lock.
fn take_locks(facts: &Facts, update: &Update) -> Step {
    room::choose_reboot_lock(facts, update).then(|reboot_lock| {
        let mut held = need!(facts.own_locks());
        held.retain(|lock| !lock.spec.failed);
        let (node, upgrade) = (need!(facts.node()), update.resolved.upgrade);
        // The drain is about to take the pods away, so a lock keeps the list that it began with.
        let workloads = match held.first() {
            Some(lock) => lock.workloads.clone(),
            None if update.target().is_some() => facts.pod_clock.working(need!(facts.pods())),
            None => Vec::new(),
        };
        let wanted = Lock {
            spec: records::lock_spec(node, upgrade, update.request()),
            nonce: update.request().nonce,
            boot: Some(facts.board.boot.id),
            // What the node does on its way down may itself make it NotReady.
            was_not_ready: !node.is_ready && held.iter().all(|lock| lock.was_not_ready),
            workloads,
            ..Lock::default()
        };
        let lock = |name: &str, old: Option<&Lock>| Lock {
            name: name.into(),
            uid: old.and_then(|old| old.uid.clone()),
            is_drained: old.is_some_and(|old| old.is_drained && old.spec == wanted.spec),
            ..wanted.clone()
        };
        // A lock that the node holds already has to say what the node goes down for now.
        let outdated = held
            .iter()
            .find_map(|&old| Some(lock(&old.name, Some(old))).filter(|wanted| wanted != old));
        let control_plane_lock =
            need!(control_plane::can_take_lock(facts)).then_some(Lock::CONTROL_PLANE);
        let missing = control_plane_lock.or(reboot_lock.as_deref());
        match outdated.or(missing.map(|name| lock(name, None))) {
            Some(lock) => Step::call(Call::StoreLock(lock.into())),
            None => Step::Finished(()),
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_control_plane_takes_two_locks_and_then_drains() {
        let mut example = Example::control_plane().at(Phase::Waiting);
        example.run_to(Phase::Draining);
        let names = Vec::from_iter(example.locks.iter().map(|lock| &lock.name));
        assert_eq!(names, ["control-plane", "reboot-0"]);
    }

    #[test]
    fn a_node_waits_while_another_holds_the_only_lock_or_is_not_ready() {
        let mut example = Example::worker().at(Phase::Waiting);
        example.other.is_ready = false;
        assert_eq!(example.waits_for(), Some(Reason::NodesNotReady));
        example.lock_for_the_other_node();
        assert_eq!(example.waits_for(), Some(Reason::WaitingForLock));
    }

    #[test]
    fn only_one_node_tries_a_new_image_whatever_room_there_is() {
        let mut example = Example::worker().with_spec(json!({"maxUnavailable": 2}));
        example.run_to(Phase::Waiting);
        example.lock_for_the_other_node();
        assert_eq!(example.waits_for(), Some(Reason::WaitingForCanary));
    }

    #[test]
    fn a_node_that_has_to_wait_in_mid_drain_first_releases_its_cordon_and_its_lock() {
        let mut example = Example::worker().at(Phase::Draining);
        assert_eq!(example.take().action, Action::Call(Call::Cordon));
        example.other.is_ready = false;
        example.run_to(Phase::Waiting);
        assert_eq!(example.waits_for(), Some(Reason::NodesNotReady));
        assert!(!example.node.is_cordoned && example.locks.is_empty());
    }
}
