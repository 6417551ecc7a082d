//! Emptying the node, as `kubectl drain --ignore-daemonsets` does, but with
//! nothing evicted until it is known that everything can go.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use super::action::{Action, Call, Hooks, Next};
use super::{Facts, go_down, turn};
use crate::cluster::{Peers, Pod};
use crate::fault::Reason;
use crate::release::{Drain, Spec};

/// A controller that puts its pods back so often has pinned them to the node.
const PINNED: u8 = 2;

/// Of one attempt.
#[derive(Clone, Default, Hash)]
pub struct Progress {
    pub has_begun: bool,
    elapsed: Duration,
    /// No budget refused the dry run.
    is_allowed: bool,
    /// Since the pods were last listed.
    has_evicted: bool,
    refusal: Option<String>,
    evicted: BTreeSet<String>,
    /// For each controller, how often new pods of its were found.
    returns: BTreeMap<String, u8>,
}

impl Progress {
    pub fn note_cordon(&mut self) {
        *self = Self {
            has_begun: true,
            elapsed: self.elapsed,
            ..Self::default()
        };
    }

    pub fn note_eviction(
        &mut self,
        pods: &[Pod],
        only_ask: bool,
        time: Duration,
        refusal: Option<String>,
    ) {
        self.has_begun = true;
        self.elapsed += time;
        self.is_allowed |= only_ask && refusal.is_none();
        self.has_evicted = !only_ask || refusal.is_some();
        self.refusal = refusal;
        let new = pods
            .iter()
            .filter(|pod| !only_ask && self.evicted.insert(pod.uid.clone()));
        for controller in new
            .flat_map(|pod| pod.controller.clone())
            .collect::<HashSet<_>>()
        {
            *self.returns.entry(controller).or_default() += 1;
        }
    }

    pub fn note_pause(&mut self, time: Duration) {
        self.elapsed += time;
        self.has_evicted = false;
    }

    fn has_to_go(&self, pod: &Pod) -> bool {
        let returns = pod
            .controller
            .as_ref()
            .and_then(|uid| self.returns.get(uid));
        !pod.belongs_here && (returns < Some(&PINNED) || self.evicted.contains(&pod.uid))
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

/// Returns once the node is cordoned and empty, or is not to be drained.
pub fn empty_node(facts: &Facts, spec: &Spec) -> Next<()> {
    let (me, progress) = (facts.node()?, &facts.memory.drain);
    let is_alone = |which: &Peers| facts.peers(which).map(|peers| peers.len() < 2);
    if !spec.drain.enabled || is_alone(&turn::selected(spec))? && is_alone(&Peers::All)? {
        return Ok(());
    }
    // With no kubelet at work, no pod ends and no volume is released.
    let (going, staying): (Vec<_>, Vec<_>) = facts
        .pods()?
        .iter()
        .partition(|pod| progress.has_to_go(pod) && (me.is_ready || !pod.is_leaving));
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

    let needed_volumes: usize = staying.iter().map(|pod| pod.claims).sum();
    let left = match (
        going.iter().min_by_key(|pod| pod.is_leaving),
        &progress.refusal,
    ) {
        (Some(pod), Some(refusal)) if !pod.is_leaving => refusal.clone(),
        (Some(pod), _) => format!("pod {} has not ended", pod.full_name()),
        (None, _) if me.is_ready && me.volumes_in_use.len() > needed_volumes => {
            format!("volumes are still in use: {}", me.volumes_in_use.join(", "))
        }
        (None, _) => return Ok(()),
    };
    if progress.elapsed > spec.drain.timeout.0 && !progress.has_evicted {
        let timeout = spec.drain.timeout;
        let message = format!(
            "the drain is not done after {timeout}: {left} ({} pods left)",
            going.len()
        );
        return Err(Action::Fail(Reason::DrainBlocked.cause(message)));
    }
    if progress.has_evicted || going.iter().all(|pod| pod.is_leaving) {
        return Err(Action::AwaitPods(left));
    }
    // A budget may refuse a pod only because its sibling here is not Ready.
    let has_ready_sibling = |pod: &Pod| {
        going
            .iter()
            .any(|other| other.is_ready && other.controller == pod.controller)
    };
    let is_in_the_way = |pod: &&&Pod| {
        !pod.is_ready
            && pod.controller.is_some()
            && has_ready_sibling(pod)
            && !progress.evicted.contains(&pod.uid)
    };
    let only_ask = !progress.is_allowed && going.len() > 1;
    let (pods, only_ask) = match going.iter().find(is_in_the_way) {
        Some(&pod) if only_ask && progress.refusal.is_some() => (vec![pod], false),
        _ => (going, only_ask),
    };
    Err(Action::Evict {
        pods: pods.into_iter().cloned().collect(),
        only_ask,
    })
}

fn check_may_go(pod: &Pod, settings: &Drain) -> Next<()> {
    let objection = match pod {
        Pod {
            is_leaving: true, ..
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
