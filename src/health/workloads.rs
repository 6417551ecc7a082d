//! Whether the site's own pods run on a node. This does no I/O.
//!
//! A node that is about to be drained lists the workloads that run on it. A node with the new image
//! then has to run those pods of the list that are sent to it. So the new image is blamed only for
//! what is known to work on the old one.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use crate::cluster::Pod;
use crate::release::Tag;

/// A pod that crashes at its start is Ready for a moment. One that is Ready for this long works.
const SHORTEST_PROOF: Duration = Duration::from_secs(5);
/// The kubelet's back-off makes this many restarts take about five minutes.
const MOST_RESTARTS: u64 = 6;
/// If a container has run for less than this, its next run may end just as early.
const SHORT_RUN: Duration = Duration::from_secs(5 * 60);
/// A pod that is older than this may have collected its restarts one by one.
const YOUNG: Duration = Duration::from_secs(30 * 60);

/// The times by which the pods of this node are judged.
#[derive(Clone, Copy, Hash)]
pub struct PodClock {
    /// The time by the board's clock, by which its kubelet dates the pods' states.
    pub now: SystemTime,
    /// A pod is steady once it has been Ready for this long, which is `health.minUptime`.
    pub min_uptime: Duration,
}

impl PodClock {
    /// Returns the workloads that are known to work on the image that runs these `pods`.
    pub fn working(&self, pods: &[Pod]) -> Vec<Tag> {
        let working = pods.iter().filter(|pod| self.works(pod));
        let workloads = BTreeSet::from_iter(working.flat_map(|pod| pod.workload));
        workloads.into_iter().collect()
    }

    /// Whether `pod` has been Ready for too long to be just between two crashes.
    pub fn works(&self, pod: &Pod) -> bool {
        match pod.restart_count {
            0 => self.has_run_for(pod, SHORTEST_PROOF.min(self.min_uptime)),
            _ => self.has_run_for(pod, self.min_uptime),
        }
    }

    /// Whether the `workload` has a steady pod among these `pods`.
    pub fn is_proven(&self, pods: &[Pod], workload: Tag) -> bool {
        let mut its_pods = pods.iter().filter(|pod| pod.workload == Some(workload));
        its_pods.any(|pod| self.has_run_for(pod, self.min_uptime))
    }

    /// Returns the pods of the `expected` workloads, except of those that have a steady pod here. A
    /// pod that has ended counts only if the kubelet has lately refused it.
    pub fn unproven<'a>(&self, pods: &'a [Pod], expected: &[Tag]) -> Vec<&'a Pod> {
        let is_unproven =
            |workload| expected.contains(&workload) && !self.is_proven(pods, workload);
        let counts = |pod: &&Pod| pod.is_live() || pod.is_refused && self.is_young(pod);
        let sent = pods.iter().filter(counts);
        sent.filter(|pod| pod.workload.is_some_and(is_unproven))
            .collect()
    }

    /// Whether the pod is down, and has crashed so often since it came here that more time would
    /// not help.
    pub fn keeps_crashing(&self, pod: &Pod) -> bool {
        pod.crashed_run.is_some() && pod.restart_count >= MOST_RESTARTS && self.is_young(pod)
    }

    /// Returns how long the rest of the site must have been up, for the failure of this unproven
    /// pod to count against the image. Without such a time, the pod may still be starting.
    pub fn time_to_blame(&self, pod: &Pod) -> Option<Duration> {
        let last_try = pod.crashed_run.filter(|_| self.keeps_crashing(pod))?;
        Some(self.age(last_try) + self.min_uptime)
    }

    fn is_young(&self, pod: &Pod) -> bool {
        pod.started.is_none_or(|time| self.age(time) < YOUNG)
    }

    /// Whether the pod has been Ready for this `length` of time, with no restart. If a container's
    /// last run was a [`SHORT_RUN`], the present one has to be longer than that run by `length`.
    fn has_run_for(&self, pod: &Pod, length: Duration) -> bool {
        let restarts = pod.restarts.iter().map(|restart| {
            let last_run = restart.last_ended.duration_since(restart.last_began);
            let short_run = last_run.ok().filter(|run| *run < SHORT_RUN);
            (restart.runs_since, length + short_run.unwrap_or_default())
        });
        let mut changes = restarts.chain(pod.ready_since.map(|time| (time, length)));
        pod.is_ready && pod.is_live() && changes.all(|(time, needed)| self.age(time) >= needed)
    }

    /// A `time` in the future dates from before the clock was set back, and so is not recent.
    fn age(&self, time: SystemTime) -> Duration {
        self.now
            .duration_since(time)
            .unwrap_or_else(|ahead| ahead.duration())
    }
}

/// Returns the message about a pod from [`PodClock::unproven`].
pub fn explain_unproven(pod: &Pod) -> String {
    let name = pod.full_name();
    match pod.is_ready {
        true => format!("pod {name} has not been Ready for long yet"),
        false => format!(
            "pod {name} does not run here, although it did on the old image: {}",
            pod.state
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Restart;

    fn at(seconds: u64) -> PodClock {
        PodClock {
            now: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
            min_uptime: Duration::from_secs(60),
        }
    }

    /// Returns a pod that has started at second 0.
    fn pod(workload: &str, is_ready: bool, restart_count: u64) -> Pod {
        Pod {
            workload: Some(Tag::of(workload)),
            is_ready,
            restart_count,
            crashed_run: (!is_ready).then_some(SystemTime::UNIX_EPOCH),
            ready_since: Some(SystemTime::UNIX_EPOCH),
            started: Some(SystemTime::UNIX_EPOCH),
            ..Pod::default()
        }
    }

    #[test]
    fn a_workload_that_is_broken_or_only_just_ready_is_not_known_to_work() {
        let pods = [
            pod("web", true, 0),
            pod("broken", false, 0),
            pod("crashing", true, 3),
        ];
        assert_eq!(at(1).working(&pods), []);
        assert_eq!(at(30).working(&pods), [Tag::of("web")]);
    }

    #[test]
    fn an_expected_workload_is_unproven_until_one_of_its_pods_is_steady() {
        let pods = [
            pod("web", true, 0),
            pod("web", false, 9),
            pod("other", false, 9),
        ];
        assert_eq!(at(59).unproven(&pods, &[Tag::of("web")]).len(), 2);
        assert!(at(60).unproven(&pods, &[Tag::of("web")]).is_empty());
    }

    #[test]
    fn a_pod_that_crashes_every_100_seconds_is_not_steady_in_between() {
        let mut pods = [pod("web", true, 1)];
        pods[0].restarts.push(Restart {
            last_began: at(0).now,
            last_ended: at(100).now,
            runs_since: at(100).now,
        });
        assert!(!at(199).is_proven(&pods, Tag::of("web")) && at(199).working(&pods).is_empty());
        assert!(at(260).is_proven(&pods, Tag::of("web")));
    }

    #[test]
    fn only_a_young_pod_is_given_up_on_for_its_restarts() {
        assert!(at(400).keeps_crashing(&pod("web", false, 6)));
        assert!(!at(400).keeps_crashing(&pod("web", false, 5)));
        assert!(!at(86400).keeps_crashing(&pod("web", false, 6)));
    }

    #[test]
    fn a_pod_that_has_ended_is_unproven_only_if_the_kubelet_has_refused_it() {
        for is_refused in [false, true] {
            let pods = [Pod {
                has_ended: true,
                is_refused,
                ..pod("web", false, 0)
            }];
            assert_eq!(
                at(5).unproven(&pods, &[Tag::of("web")]).len(),
                usize::from(is_refused)
            );
        }
    }
}
