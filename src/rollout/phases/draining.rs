//! Draining: the node evicts its pods, and makes its last checks before the slot is armed.
//!
//! It drains as `kubectl drain --ignore-daemonsets` does: all pods are evicted at once, and those
//! that are refused are evicted again after a pause. The phase is finished once the node is empty,
//! the hooks have agreed, and every fact has been read one more time. `armed` is next.

use std::time::Duration;

use crate::cluster::{Peers, Pod, Volume};
use crate::fault::Reason;
use crate::release::{Drain, Spec};
use crate::rollout::action::{Action, Call, Change, Hooks};
use crate::rollout::evictions::Evictions;
use crate::rollout::fact::{Fact, Known};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, first_unfinished, need};
use crate::rollout::update::Update;
use crate::rollout::{room, selection};

/// The pause between two rounds of evictions grows with the drain's time, between these two lengths.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How far the current attempt to drain this node has got.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The time that the evictions and the pauses between them have taken.
    elapsed: Duration,
    /// Evictions have been requested since the last pause.
    has_evicted: bool,
    evictions: Evictions,
    has_taken_baseline: bool,
    /// The node has forgotten all facts, and has done nothing since but read them again.
    has_reread: bool,
}

impl State {
    pub fn begin(&mut self, action: &Action) {
        self.has_reread &= matches!(
            action,
            Action::Call(Call::Read(_))
                | Action::TryCall(Call::Read(_) | Call::Publish(_))
                | Action::Record(Change::Arm(..) | Change::ScheduleKubeadm(_))
        );
        if action.restarts_the_way_down() {
            *self = Self::default();
        }
    }

    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        match (action, outcome) {
            (Action::Call(Call::Cordon), Outcome::Learnt(_)) => {
                (self.has_evicted, self.evictions) = Default::default()
            }
            (Action::Evict(pods), Outcome::Evicted { time, refusals }) => {
                (self.has_evicted, self.elapsed) = (true, self.elapsed + *time);
                self.evictions.note_round(pods, refusals);
            }
            (_, Outcome::Slept(time)) => {
                (self.has_evicted, self.elapsed) = (false, self.elapsed + *time)
            }
            (_, Outcome::Learnt(Fact::Pods(pods))) => self.evictions.note_listing(pods),
            (Action::TakeBaseline, _) => self.has_taken_baseline |= outcome.is_success(),
            (Action::Reread, Outcome::Done) => self.has_reread = true,
            // A read that has to be repeated may take long, and the others are then no longer fresh.
            (Action::Call(Call::Read(_)), _) => self.has_reread &= outcome.is_success(),
            _ => {}
        }
    }
}

pub fn step(facts: &Facts, state: &State, update: &Update) -> Step {
    drain(facts, state, update)
        .then(|()| take_baseline(facts, state))
        .then(|()| run_pre_reboot_hooks(facts, update))
        // All phases so far are asked again on fresh facts, so all of their rules hold at the arming.
        .then(|()| Step::unless(state.has_reread, Action::Reread))
}

/// Cordons the node and empties it, unless it is not to be drained.
fn drain(facts: &Facts, state: &State, update: &Update) -> Step {
    let spec = update.resolved.spec;
    if update.target().is_none() || !need!(needs_drain(facts, spec)) {
        return Step::Finished(());
    }
    // On a node that was down before it took its lock, no kubelet ends a pod or releases a volume.
    // A node that has only now become NotReady may still be running its pods.
    let was_down = need!(facts.own_locks())
        .iter()
        .any(|lock| lock.was_not_ready);
    // A finalizer can keep the object of a pod whose containers have all ended.
    let is_gone = |pod: &Pod| pod.is_terminating && (pod.has_ended || was_down);
    let present = need!(facts.pods()).iter().filter(|pod| !is_gone(pod));
    let (going, staying): (Vec<_>, Vec<_>) =
        present.partition(|pod| state.evictions.has_to_go(pod));

    first_unfinished(going.iter().map(|pod| check_may_evict(pod, &spec.drain)))
        .then(|()| ask_hooks_that_refused_before(facts))
        .then(|()| Step::unless(need!(facts.node()).is_cordoned, Action::Call(Call::Cordon)))
        .then(|()| match going.is_empty() {
            false => evict(state, spec, &going),
            true if was_down => Step::Finished(()),
            true => wait_for_volumes(facts, state, spec, &staying),
        })
}

/// The only node of a cluster is not drained, since its pods have nowhere to go.
fn needs_drain(facts: &Facts, spec: &Spec) -> Known<bool> {
    let is_alone = |which: &Peers| facts.peers(which).map(|peers| peers.len() < 2);
    Ok(facts.follows_cluster()
        && spec.drain.enabled
        && !(is_alone(&room::selected(spec))? && is_alone(&Peers::All)?))
}

/// Fails the pass if the spec does not allow the eviction of `pod`.
fn check_may_evict(pod: &Pod, settings: &Drain) -> Step {
    let objection = if pod.is_terminating {
        return Step::Finished(());
    } else if pod.is_unmanaged && !settings.force {
        "no controller, and drain.force is not set"
    } else if pod.has_local_data && !settings.delete_empty_dir_data {
        "emptyDir data, and drain.deleteEmptyDirData is false"
    } else {
        return Step::Finished(());
    };
    let message = format!("pod {} has {objection}", pod.full_name());
    Step::fail(Reason::DrainBlocked, message)
}

/// If the `pre-reboot` hooks have refused this image after an earlier drain, they are asked first.
/// That keeps the node from evicting its pods again and again for nothing.
fn ask_hooks_that_refused_before(facts: &Facts) -> Step {
    let have_refused = facts.refused.is_some() && facts.refused == selection::attempt(facts);
    match facts.setup.may_reboot && have_refused {
        true => Step::Do(Action::RunHooks(Hooks::BeforeDrain)),
        false => Step::Finished(()),
    }
}

/// Evicts the pods that are `going`, of which there is at least one, and waits for them to end.
fn evict(state: &State, spec: &Spec, going: &[&Pod]) -> Step {
    let running = going.iter().filter(|pod| !pod.is_terminating);
    let running = Vec::from_iter(running.map(|&pod| pod.clone()));
    if !state.has_evicted && !running.is_empty() && state.elapsed <= spec.drain.timeout.0 {
        return Step::Do(Action::Evict(running));
    }
    let refusal = running.iter().find_map(|pod| {
        let why = state.evictions.refusal_of(pod)?;
        Some(format!("cannot evict pod {} yet: {why}", pod.full_name()))
    });
    let left = refusal.unwrap_or_else(|| format!("pod {} has not ended", going[0].full_name()));
    pause_or_give_up(state, spec, left, going.len())
}

/// Waits until the node uses no volumes but those of the pods that are `staying`.
fn wait_for_volumes(facts: &Facts, state: &State, spec: &Spec, staying: &[&Pod]) -> Step {
    let mut names = need!(facts.node()).volumes_in_use.clone();
    for volume in staying.iter().flat_map(|pod| &pod.volumes) {
        let needed = match volume {
            _ if names.is_empty() => break,
            Volume::Named(name) => Some(name),
            Volume::Claimed(claim) => need!(facts.claimed_volume(claim)),
        };
        names.retain(|name| Some(name) != needed);
    }
    if names.is_empty() {
        return Step::Finished(());
    }
    let left = format!("volumes are still in use: {}", names.join(", "));
    pause_or_give_up(state, spec, left, 0)
}

/// Pauses for what is `left`, or fails the pass after `drain.timeout`. The last round of evictions
/// always gets its pause.
fn pause_or_give_up(state: &State, spec: &Spec, left: String, pods: usize) -> Step {
    let timeout = spec.drain.timeout;
    if state.elapsed > timeout.0 && !state.has_evicted {
        let message = format!("the drain is not done after {timeout}: {left} ({pods} pods left)");
        return Step::fail(Reason::DrainBlocked, message);
    }
    let pause = state.elapsed.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    Step::Do(Action::AwaitPods { pause, left })
}

/// The baseline is taken after the drain, which may itself take away something that a DaemonSet's
/// pod needs. A node that has not run pods since its last baseline keeps that one.
fn take_baseline(facts: &Facts, state: &State) -> Step {
    let is_done = !facts.follows_cluster()
        || state.has_taken_baseline
        || need!(facts.node()).baseline.is_some();
    Step::unless(is_done, Action::TakeBaseline)
}

/// The hooks run before the arming, so that their refusal leaves a board that boots the old slot.
fn run_pre_reboot_hooks(facts: &Facts, update: &Update) -> Step {
    let will_reboot = update.target().is_some() && facts.setup.may_reboot;
    let is_done = !will_reboot || facts.findings.have_pre_reboot_hooks_passed;
    Step::unless(is_done, Action::RunHooks(Hooks::PreReboot))
}

/// For a dry run: returns the failure that the drain would meet at once, or a read that is needed
/// to know whether it would.
pub fn foresee_drain(facts: &Facts) -> Option<Action> {
    let check_pods = || {
        if let Some(upgrade) = need!(selection::current(facts))
            && let Ok(spec) = &upgrade.spec
            && need!(needs_drain(facts, spec))
        {
            let going = need!(facts.pods()).iter().filter(|pod| !pod.is_node_bound);
            return first_unfinished(going.map(|pod| check_may_evict(pod, &spec.drain)));
        }
        Step::Finished(())
    };
    check_pods().action()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_is_cordoned_emptied_and_checked_once_more_before_it_is_armed() {
        let mut example = Example::worker().at(Phase::Draining);
        assert_eq!(example.take().action, Action::Call(Call::Cordon));
        assert!(matches!(example.take().action, Action::Evict(pods) if pods.len() == 1));
        assert_eq!(example.take().action, Action::TakeBaseline);
        assert_eq!(example.take().action, Action::RunHooks(Hooks::PreReboot));
        assert_eq!(example.take().action, Action::Reread);
        assert_eq!(example.next().phase, Phase::Armed);
    }

    #[test]
    fn a_pod_without_a_controller_fails_the_pass_before_the_cordon() {
        let mut example = Example::worker().at(Phase::Draining);
        example.pods[0].is_unmanaged = true;
        assert_eq!(example.fails_for(), Some(Reason::DrainBlocked));
    }

    #[test]
    fn a_refused_eviction_is_repeated_after_a_pause_until_the_timeout() {
        let mut example = Example::worker().at(Phase::Draining);
        let refused = |pod: &Pod| Outcome::Evicted {
            time: Duration::ZERO,
            refusals: [(pod.uid.clone(), "the budget is spent".into())].into(),
        };
        example.take();
        for minutes in [1, 60] {
            let evict = example.take_with(refused(&example.pods[0]));
            assert!(matches!(evict.action, Action::Evict(_)));
            let pause = example.take_with(Outcome::Slept(Duration::from_secs(60 * minutes)));
            assert!(matches!(pause.action, Action::AwaitPods { .. }));
        }
        assert_eq!(example.fails_for(), Some(Reason::DrainBlocked));
    }
}
