//! Emptying the node, as `kubectl drain --ignore-daemonsets` does: all pods are evicted at
//! once, and those that are refused are evicted again after a pause.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::Duration;

use super::action::{Action, Call, Hooks, Next};
use super::{Facts, go_down, target, turn};
use crate::cluster::{Peers, Pod, Volume};
use crate::fault::Reason;
use crate::release::{Drain, Spec};

/// If this many rounds of evictions leave a controller no Ready pod here, and its pods still
/// come back, it has pinned them to the node.
const PINNED: usize = 2;

/// How far the current attempt to drain this node has got.
#[derive(Clone, Default, Hash)]
pub struct Progress {
    pub has_begun: bool,
    elapsed: Duration,
    /// Evictions were requested since the last pause.
    has_evicted: bool,
    /// Why each pod of the last round was refused, by its UID.
    refusals: BTreeMap<String, String>,
    /// The UIDs of all pods whose eviction was requested. Each of them has to go.
    requested: BTreeSet<String>,
    /// The controllers whose pods were all evicted in the last round, until the pods are listed.
    unrefused: Vec<String>,
    /// Each controller is in here once for each round that has left it no Ready pod on this node.
    clearances: Vec<String>,
}

impl Progress {
    pub fn note_cordon(&mut self) {
        *self = Self {
            has_begun: true,
            elapsed: self.elapsed,
            ..Self::default()
        };
    }

    pub fn note_evictions(
        &mut self,
        pods: &[Pod],
        time: Duration,
        refusals: BTreeMap<String, String>,
    ) {
        (self.has_begun, self.has_evicted) = (true, true);
        self.elapsed += time;
        self.requested
            .extend(pods.iter().map(|pod| pod.uid.clone()));
        let is_refused = |controller: &String| {
            let mut its_pods = pods
                .iter()
                .filter(|pod| pod.controller.as_ref() == Some(controller));
            its_pods.any(|pod| refusals.contains_key(&pod.uid))
        };
        self.unrefused.clear();
        for controller in pods.iter().flat_map(|pod| &pod.controller) {
            if !self.unrefused.contains(controller) && !is_refused(controller) {
                self.unrefused.push(controller.clone());
            }
        }
        self.refusals = refusals;
    }

    /// Counts the last round for each controller that now has no Ready pod here. That no eviction
    /// was refused is not enough: a budget may have let a pod go because its successor was Ready.
    pub fn note_listing(&mut self, pods: &[Pod]) {
        for controller in take(&mut self.unrefused) {
            let serves = |pod: &Pod| {
                pod.is_ready && !pod.is_terminating && pod.controller.as_ref() == Some(&controller)
            };
            if !pods.iter().any(serves) && !self.has_pinned(&controller) {
                self.clearances.push(controller);
            }
        }
    }

    fn has_pinned(&self, controller: &String) -> bool {
        self.clearances
            .iter()
            .filter(|it| *it == controller)
            .count()
            >= PINNED
    }

    pub fn note_pause(&mut self, time: Duration) {
        self.elapsed += time;
        self.has_evicted = false;
    }

    /// A pinned pod may stay, since the budgets have let the node be without any of its kind.
    fn has_to_go(&self, pod: &Pod) -> bool {
        let is_pinned = pod
            .controller
            .as_ref()
            .is_some_and(|it| self.has_pinned(it));
        !pod.is_node_bound && (!is_pinned || self.requested.contains(&pod.uid))
    }
}

/// How long [`Action::AwaitPods`] takes.
pub fn pause(facts: &Facts) -> Duration {
    facts
        .memory
        .drain
        .elapsed
        .clamp(Duration::from_millis(250), Duration::from_secs(5))
}

fn needs_drain(facts: &Facts, spec: &Spec) -> Next<bool> {
    let is_alone = |which: &Peers| facts.peers(which).map(|peers| peers.len() < 2);
    Ok(spec.drain.enabled && !(is_alone(&turn::selected(spec))? && is_alone(&Peers::All)?))
}

/// For a dry run: fails as the drain would if the node has a pod that it may not evict.
pub fn foresee_drain(facts: &Facts) -> Next<()> {
    if facts.takes_turns()
        && let Some(upgrade) = target::newest_selecting(facts, &target::labels(facts)?)?
        && let Ok(spec) = &upgrade.spec
        && needs_drain(facts, spec)?
    {
        let mut going = facts.pods()?.iter().filter(|pod| !pod.is_node_bound);
        going.try_for_each(|pod| check_may_go(pod, &spec.drain))?;
    }
    Ok(())
}

/// Returns once the node is cordoned and empty, or is not to be drained.
pub fn empty_node(facts: &Facts, spec: &Spec) -> Next<()> {
    let (me, progress) = (facts.node()?, &facts.memory.drain);
    if !needs_drain(facts, spec)? {
        return Ok(());
    }
    // On a node that was down before it took its lock, no kubelet ends a pod or releases a
    // volume. A node that has only now become NotReady may still be running them.
    let was_down = facts.own_locks()?.iter().any(|lock| lock.was_not_ready);
    // A finalizer can keep the object of a pod whose containers have all ended.
    let is_gone = |pod: &Pod| pod.is_terminating && (pod.has_ended || was_down);
    let present = facts.pods()?.iter().filter(|pod| !is_gone(pod));
    let (going, staying): (Vec<_>, Vec<_>) = present.partition(|pod| progress.has_to_go(pod));
    going
        .iter()
        .try_for_each(|pod| check_may_go(pod, &spec.drain))?;
    if facts.setup.may_reboot && facts.refused.is_some() && facts.refused == go_down::attempt(facts)
    {
        return Err(Action::RunHooks(Hooks::BeforeDrain));
    }
    if !me.is_cordoned {
        return Err(Action::Call(Call::Cordon));
    }

    let to_evict: Vec<_> = going.iter().filter(|pod| !pod.is_terminating).collect();
    let refusal = to_evict.iter().find_map(|pod| {
        let why = progress.refusals.get(&pod.uid)?;
        Some(format!("cannot evict pod {} yet: {why}", pod.full_name()))
    });
    let left = match (refusal, going.first()) {
        (Some(refusal), _) => refusal,
        (None, Some(pod)) => format!("pod {} has not ended", pod.full_name()),
        (None, None) if was_down => return Ok(()),
        (None, None) => match &unreleased_volumes(facts, &staying)?[..] {
            [] => return Ok(()),
            names => format!("volumes are still in use: {}", names.join(", ")),
        },
    };
    if progress.elapsed > spec.drain.timeout.0 && !progress.has_evicted {
        let timeout = spec.drain.timeout;
        let message = format!(
            "the drain is not done after {timeout}: {left} ({} pods left)",
            going.len()
        );
        return Err(Action::Fail(Reason::DrainBlocked.cause(message)));
    }
    if progress.has_evicted || to_evict.is_empty() {
        return Err(Action::AwaitPods(left));
    }
    let pods = to_evict.into_iter().map(|&pod| pod.clone());
    Err(Action::Evict(pods.collect()))
}

/// Returns the names of the volumes that are in use, though none of the `staying` pods has them.
fn unreleased_volumes(facts: &Facts, staying: &[&Pod]) -> Next<Vec<String>> {
    let mut names = facts.node()?.volumes_in_use.clone();
    for volume in staying.iter().flat_map(|pod| &pod.volumes) {
        let needed = match volume {
            _ if names.is_empty() => break,
            Volume::Named(name) => Some(name),
            Volume::Claimed(claim) => facts.claimed_volume(claim)?,
        };
        names.retain(|name| Some(name) != needed);
    }
    Ok(names)
}

fn check_may_go(pod: &Pod, settings: &Drain) -> Next<()> {
    let objection = match pod {
        Pod {
            is_terminating: true,
            ..
        } => return Ok(()),
        Pod {
            is_unmanaged: true, ..
        } if !settings.force => "no controller, and drain.force is not set",
        Pod {
            has_local_data: true,
            ..
        } if !settings.delete_empty_dir_data => {
            "emptyDir data, and drain.deleteEmptyDirData is false"
        }
        _ => return Ok(()),
    };
    let message = format!("pod {} has {objection}", pod.full_name());
    Err(Action::Fail(Reason::DrainBlocked.cause(message)))
}
