//! Predicts whether the apiserver would refuse an eviction because of a PodDisruptionBudget.

use serde::Deserialize;

use crate::cluster::Pod;
use crate::cluster::object::{Metadata, Object};
use crate::release::Selector;

/// The parts of a PodDisruptionBudget that decide whether a pod may be evicted.
#[derive(Clone, PartialEq, Deserialize)]
pub struct DisruptionBudget {
    metadata: Metadata,
    spec: BudgetSpec,
    #[serde(default)]
    status: BudgetStatus,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BudgetSpec {
    selector: Option<Selector>,
    unhealthy_pod_eviction_policy: Option<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetStatus {
    disruptions_allowed: i64,
    current_healthy: i64,
    desired_healthy: i64,
    expected_pods: i64,
}

impl Object for DisruptionBudget {
    fn name(&self) -> &str {
        &self.metadata.name
    }
}

impl DisruptionBudget {
    pub const COLLECTION: &str = "/apis/policy/v1/poddisruptionbudgets";

    /// Returns why an eviction of `pod` would be refused now, if it would be.
    pub fn refusal(all: &[Self], pod: &Pod) -> Option<String> {
        Self::first_refusal(Self::covering(all, pod).collect(), pod)
    }

    /// Returns why an eviction of `pod` would be refused however long the drain waits, if it would
    /// be. An operator may lift its budget during the drain, as Longhorn does once the volumes'
    /// users have gone. So the pods and the budgets that belong to an operator are left out.
    pub fn lasting_refusal(all: &[Self], pod: &Pod) -> Option<String> {
        let is_fixed = |budget: &&Self| {
            pod.has_built_in_controller && budget.metadata.owner_references.is_empty()
        };
        let fixed: Vec<_> = Self::covering(all, pod).filter(is_fixed).collect();
        match fixed[..] {
            [Self { status, .. }] if status.desired_healthy < status.expected_pods => None,
            _ => Self::first_refusal(fixed, pod),
        }
    }

    /// Returns the budgets that select `pod`.
    fn covering<'a>(all: &'a [Self], pod: &Pod) -> impl Iterator<Item = &'a Self> {
        all.iter().filter(|budget| {
            let selector = budget.spec.selector.as_ref();
            budget.metadata.namespace == pod.namespace
                && selector.is_some_and(|its| its.matches(&pod.labels))
        })
    }

    fn first_refusal(covering: Vec<&Self>, pod: &Pod) -> Option<String> {
        let name = pod.full_name();
        match covering[..] {
            _ if pod.is_pending || pod.has_ended || pod.is_terminating => None,
            [budget] if !budget.allows(pod) => Some(format!(
                "the disruption budget {} allows no eviction of pod {name}: it has to keep {} \
                 healthy, and has {}",
                budget.name(),
                budget.status.desired_healthy,
                budget.status.current_healthy
            )),
            [first, second, ..] => Some(format!(
                "pod {name} cannot be evicted, since it has two disruption budgets: {} and {}",
                first.name(),
                second.name()
            )),
            _ => None,
        }
    }

    fn allows(&self, pod: &Pod) -> bool {
        let (status, policy) = (
            &self.status,
            self.spec.unhealthy_pod_eviction_policy.as_deref(),
        );
        let is_met = (1..=status.current_healthy).contains(&status.desired_healthy);
        status.disruptions_allowed > 0 || !pod.is_ready && (is_met || policy == Some("AlwaysAllow"))
    }
}
