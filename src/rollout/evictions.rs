//! Keeps count of a drain's evictions, to tell which pods still have to go.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use crate::cluster::Pod;

/// If this many rounds of evictions have each left a controller no Ready pod here, and its pods
/// still come back, then the controller has pinned them to the node.
const ROUNDS_UNTIL_PINNED: usize = 2;

/// The evictions that the node has requested since it was cordoned.
#[derive(Clone, Default, Hash)]
pub struct Evictions {
    /// The apiserver's message for each pod that was refused in the last round, by the pod's UID.
    refusals: BTreeMap<String, String>,
    /// The UIDs of all pods whose eviction was requested. Each of them has to go.
    requested: BTreeSet<String>,
    /// The controllers whose pods were all evicted in the last round, until the pods are listed
    /// again.
    unrefused: Vec<String>,
    /// Each controller is in here once for each round that has left it no Ready pod on this node.
    clearances: Vec<String>,
}

impl Evictions {
    /// Notes a round in which the eviction of these `pods` was requested.
    pub fn note_round(&mut self, pods: &[Pod], refusals: &BTreeMap<String, String>) {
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
        self.refusals = refusals.clone();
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

    /// Returns why the eviction of `pod` was refused in the last round, if it was.
    pub fn refusal_of(&self, pod: &Pod) -> Option<&String> {
        self.refusals.get(&pod.uid)
    }

    pub fn was_requested(&self, pod: &Pod) -> bool {
        self.requested.contains(&pod.uid)
    }

    /// Whether `pod` has to be gone before the reboot. A pinned pod may stay, since the budgets
    /// have already let the node be without any pod of its controller.
    pub fn has_to_go(&self, pod: &Pod) -> bool {
        let controller = pod.controller.as_ref();
        let is_pinned = controller.is_some_and(|it| self.has_pinned(it));
        !pod.is_node_bound && (!is_pinned || self.was_requested(pod))
    }

    fn has_pinned(&self, controller: &String) -> bool {
        let rounds = self.clearances.iter().filter(|it| *it == controller);
        rounds.count() >= ROUNDS_UNTIL_PINNED
    }
}
