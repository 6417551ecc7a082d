//! Whether the node's DaemonSet and static pods run steadily. This does no I/O.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use crate::cluster::{Baseline, Pod, Restart};
use crate::release::Tag;

/// The kubelet may take this long to report that a container has ended.
const MARGIN: Duration = Duration::from_secs(10);

/// The node's pods at two moments, and the time of the second.
pub struct PodListings<'a> {
    pub earlier: &'a [Pod],
    pub later: &'a [Pod],
    pub now: SystemTime,
    pub uptime: Duration,
    /// A container that has crashed never has to run for longer than this to count as steady.
    pub min_uptime: Duration,
}

/// Why a pod of the baseline does not count as having come back.
#[derive(Debug, PartialEq)]
pub enum PodProblem<'a> {
    /// The pod is Ready, but it has crashed in this boot and has not run for long since.
    HasCrashed(&'a Pod),
    /// The pod is Ready, but it has not been seen to stay so in this boot.
    NotYetSteady(&'a Pod),
    NotReady(&'a Pod),
    /// The static pod with this role no longer exists.
    Gone(&'a str),
}

impl<'a> PodListings<'a> {
    /// Returns the DaemonSet and static pods that are Ready in both listings, with no restart in
    /// between. Each is given by its role, with a tag of its present run.
    pub fn steady(&self) -> BTreeMap<String, String> {
        let is_steady = |pod: &&Pod| {
            let is_same = |old: &Pod| old.is_ready && (&old.uid, &old.run) == (&pod.uid, &pod.run);
            pod.is_ready
                && !pod.is_terminating
                && self.earlier.iter().any(is_same)
                && !self.may_crash_again(pod)
        };
        let entry = |pod: &Pod| Some((pod.role.clone()?, Tag::of(&pod.run).to_string()));
        let steady = self.later.iter().filter(is_steady);
        steady.filter_map(entry).collect()
    }

    /// Returns the first pod of the `baseline` that has not come back in this `boot`. A status that
    /// is left over from the boot of the baseline does not count.
    pub fn first_problem(&self, baseline: &'a Baseline, boot: Tag) -> Option<PodProblem<'a>> {
        let (steady, is_same_boot) = (self.steady(), baseline.boot == boot.to_string());
        baseline.pods.iter().find_map(|(role, old_run)| {
            let mut all = self.later.iter().chain(self.earlier);
            let pod = all.find(|pod| pod.role.as_ref() == Some(role));
            match (steady.get(role), pod) {
                (Some(run), _) if run != old_run || is_same_boot => None,
                (_, Some(pod)) if !pod.is_ready => Some(PodProblem::NotReady(pod)),
                (_, Some(pod)) if self.may_crash_again(pod) => Some(PodProblem::HasCrashed(pod)),
                (_, Some(pod)) => Some(PodProblem::NotYetSteady(pod)),
                // A DaemonSet may have been deleted on purpose during the update.
                (_, None) => Pod::is_static_role(role).then_some(PodProblem::Gone(role)),
            }
        })
    }

    /// A container that keeps crashing is Ready for a while each time. So a container that has
    /// ended in this boot has to run twice as long as it did then, or else for `min_uptime`.
    fn may_crash_again(&self, pod: &Pod) -> bool {
        let age = |time: SystemTime| self.now.duration_since(time).unwrap_or_default();
        let is_unproven = |restart: &Restart| {
            let lasted = age(restart.last_began).saturating_sub(age(restart.last_ended));
            let needed = (2 * lasted + MARGIN).min(self.min_uptime);
            age(restart.last_began) < self.uptime && age(restart.runs_since) < needed
        };
        pod.restarts.iter().any(is_unproven)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn proxy(run: &str) -> Pod {
        Pod {
            role: Some("DaemonSet kube-system/kube-proxy".into()),
            run: run.into(),
            is_ready: true,
            ..Pod::default()
        }
    }

    /// Returns two equal listings, on a node that booted at second 0.
    fn listings(pods: &[Pod], now: u64) -> PodListings<'_> {
        PodListings {
            earlier: pods,
            later: pods,
            now: at(now),
            uptime: Duration::from_secs(now),
            min_uptime: Duration::from_secs(60),
        }
    }

    #[test]
    fn a_status_that_is_left_from_before_the_reboot_does_not_count() {
        let (old, new, boot) = ([proxy("old")], [proxy("new")], Tag::of("new boot"));
        let baseline = Baseline {
            pods: listings(&old, 9).steady(),
            ..Baseline::default()
        };
        let problem = |pods| listings(pods, 9).first_problem(&baseline, boot);
        assert_eq!(problem(&old), Some(PodProblem::NotYetSteady(&old[0])));
        assert_eq!(problem(&new), None);
    }

    #[test]
    fn a_container_that_has_crashed_has_to_run_twice_as_long_and_ten_seconds_more() {
        let restart = Restart {
            last_began: at(10),
            last_ended: at(15),
            runs_since: at(20),
        };
        let pods = [Pod {
            restarts: vec![restart],
            ..proxy("new")
        }];
        assert!(listings(&pods, 39).steady().is_empty());
        assert_eq!(listings(&pods, 40).steady().len(), 1);
    }
}
