//! Empties a node as `kubectl drain --ignore-daemonsets` does: all pods are evicted at once, and
//! those that are refused are evicted again after a pause.

use std::time::Duration;

use super::action::{Action, Call};
use super::evictions::Evictions;
use super::fact::{Fact, Known};
use super::facts::Facts;
use super::outcome::Outcome;
use super::room;
use super::step::{Step, first_unfinished, need};
use crate::cluster::{Peers, Pod, Volume};
use crate::fault::Reason;
use crate::release::{Drain, Spec};

/// The pause between two rounds of evictions grows with the drain's time, between these two
/// lengths.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A budget often refuses for a moment. The drain counts as blocked only after this long.
const BLOCKED_AFTER: Duration = Duration::from_secs(10);

/// How far the current attempt to drain this node has got.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The time that the evictions and the pauses between them have taken.
    elapsed: Duration,
    /// Evictions have been requested since the last pause.
    has_evicted: bool,
    evictions: Evictions,
    /// The node has cordoned itself in this attempt.
    pub has_cordoned: bool,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        match (action, outcome) {
            (Action::Call(Call::Cordon), Outcome::Learnt(_)) => {
                (self.has_evicted, self.evictions) = Default::default();
                self.has_cordoned = true;
            }
            (Action::Evict(pods), Outcome::Evicted { time, refusals }) => {
                (self.has_evicted, self.elapsed) = (true, self.elapsed + *time);
                self.evictions.note_round(pods, refusals);
            }
            (Action::AwaitPods { .. }, Outcome::Slept(time)) => {
                (self.has_evicted, self.elapsed) = (false, self.elapsed + *time)
            }
            (_, Outcome::Slept(_)) => self.has_evicted = false,
            (_, Outcome::Learnt(Fact::Pods(pods))) => self.evictions.note_listing(pods),
            _ => {}
        }
    }
}

/// One drain of this node.
pub struct Draining<'a> {
    pub facts: &'a Facts,
    pub state: &'a State,
    pub settings: &'a Drain,
    /// No kubelet ends a pod or releases a volume here, so the drain does not wait for that.
    pub is_node_down: bool,
    /// The node is leaving an image that may be why its pods are dead. Such a pod serves nobody,
    /// so it may stay if it cannot be evicted.
    pub leaves_bad_image: bool,
}

/// Whether the node is to be drained. The only node of a cluster is not, since its pods have
/// nowhere to go.
pub fn is_needed(facts: &Facts, spec: &Spec) -> Known<bool> {
    let is_alone = |which: &Peers| facts.peers(which).map(|peers| peers.len() < 2);
    Ok(facts.follows_cluster()
        && spec.drain.enabled
        && !(is_alone(&room::selected(spec))? && is_alone(&Peers::All)?))
}

/// Fails the pass if the `settings` do not allow the eviction of `pod`.
pub fn check_may_evict(pod: &Pod, settings: &Drain) -> Step {
    match objection(pod, settings) {
        Some(objection) => Step::fail(
            Reason::DrainBlocked,
            format!("pod {} has {objection}", pod.full_name()),
        ),
        None => Step::Finished(()),
    }
}

fn objection(pod: &Pod, settings: &Drain) -> Option<&'static str> {
    if pod.is_terminating {
        None
    } else if pod.is_unmanaged && !settings.force {
        Some("no controller, and drain.force is not set")
    } else if pod.has_local_data && !settings.delete_empty_dir_data {
        Some("emptyDir data, and drain.deleteEmptyDirData is false")
    } else {
        None
    }
}

impl<'a> Draining<'a> {
    /// Fails the pass if the node has a pod that it is not allowed to evict.
    pub fn check(&self) -> Step {
        let (going, _) = need!(self.pods());
        first_unfinished(going.iter().map(|pod| check_may_evict(pod, self.settings)))
    }

    pub fn cordon(&self) -> Step {
        Step::unless(
            need!(self.facts.node()).is_cordoned,
            Action::Call(Call::Cordon),
        )
    }

    /// Evicts the pods, and waits until they have ended and their volumes are released.
    pub fn empty(&self) -> Step {
        let (going, staying) = need!(self.pods());
        match going.is_empty() {
            false => self.evict(&going),
            true if self.is_node_down => Step::Finished(()),
            true => self.wait_for_volumes(&staying),
        }
    }

    /// Waits until the pods that have been evicted so far have ended.
    pub fn wait_for_evicted(&self) -> Step {
        let (mut going, _) = need!(self.pods());
        going.retain(|pod| pod.is_terminating);
        match going.is_empty() {
            true => Step::Finished(()),
            false => self.evict(&going),
        }
    }

    /// Returns the pods that have to be gone before the reboot, and those that may stay.
    fn pods(&self) -> Known<(Vec<&'a Pod>, Vec<&'a Pod>)> {
        let evictions = &self.state.evictions;
        // A finalizer can keep the object of a pod whose containers have all ended.
        let is_gone = |pod: &Pod| pod.is_terminating && (pod.has_ended || self.is_node_down);
        let is_dead = |pod: &Pod| self.leaves_bad_image && (self.is_node_down || !pod.is_ready);
        let cannot_be_evicted = |pod: &Pod| {
            !pod.is_terminating && evictions.was_requested(pod)
                || objection(pod, self.settings).is_some()
        };
        let present = self.facts.pods()?.iter().filter(|pod| !is_gone(pod));
        Ok(present
            .partition(|pod| evictions.has_to_go(pod) && !(is_dead(pod) && cannot_be_evicted(pod))))
    }

    /// Evicts the pods that are `going`, of which there is at least one, and waits for them to end.
    fn evict(&self, going: &[&Pod]) -> Step {
        let state = self.state;
        let running = going.iter().filter(|pod| !pod.is_terminating);
        let running = Vec::from_iter(running.map(|&pod| pod.clone()));
        if !state.has_evicted && !running.is_empty() && state.elapsed <= self.settings.timeout.0 {
            return Step::Do(Action::Evict(running));
        }
        let refusal = running.iter().find_map(|pod| {
            let why = state.evictions.refusal_of(pod)?;
            Some(format!("cannot evict pod {} yet: {why}", pod.full_name()))
        });
        let is_refused = refusal.is_some();
        let left = refusal.unwrap_or_else(|| format!("pod {} has not ended", going[0].full_name()));
        self.pause_or_give_up(left, going.len(), is_refused)
    }

    /// Waits until the node uses no volumes but those of the pods that are `staying`.
    fn wait_for_volumes(&self, staying: &[&Pod]) -> Step {
        let mut names = need!(self.facts.node()).volumes_in_use.clone();
        for volume in staying.iter().flat_map(|pod| &pod.volumes) {
            let needed = match volume {
                _ if names.is_empty() => break,
                Volume::Named(name) => Some(name),
                Volume::Claimed(claim) => need!(self.facts.claimed_volume(claim)),
            };
            names.retain(|name| Some(name) != needed);
        }
        if names.is_empty() {
            return Step::Finished(());
        }
        let left = format!("volumes are still in use: {}", names.join(", "));
        self.pause_or_give_up(left, 0, false)
    }

    /// Pauses for what is `left`, or fails the pass after `drain.timeout`. The last round of
    /// evictions always gets its pause.
    fn pause_or_give_up(&self, left: String, pods: usize, is_refused: bool) -> Step {
        let (state, timeout) = (self.state, self.settings.timeout);
        if state.elapsed > timeout.0 && !state.has_evicted {
            let message =
                format!("the drain is not done after {timeout}: {left} ({pods} pods left)");
            return Step::fail(Reason::DrainBlocked, message);
        }
        Step::Do(Action::AwaitPods {
            pause: state.elapsed.clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            left,
            is_blocked: is_refused && state.elapsed >= BLOCKED_AFTER,
        })
    }
}
