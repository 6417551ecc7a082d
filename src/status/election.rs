//! Which node writes the status of an OSUpgrade, and when. This does no I/O, and is given the time.
//!
//! One node under `run --watch`, the leader, watches the whole fleet for the OSUpgrade. The other
//! nodes see only the stored status. When that seems to be behind, each plans a check after a
//! random pause, and any new status cancels the check. A node that has to correct the status
//! becomes the leader by that same write. So there is no vote and no lease, and a dead leader is
//! replaced as soon as its silence matters.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::summary::{self, Census};
use crate::cluster::{RolloutState, Summary, UpgradeWithSummary};
use crate::release::Tag;
use crate::wait::staggered_delay;

/// The leader lets at least this long pass between two writes that have the same state.
const BETWEEN_WRITES: Duration = Duration::from_secs(2);
/// A leader that is alive writes any change within this time.
const LEADERS_TIME: Duration = Duration::from_secs(3);
/// A node that does not watch the OSUpgrades, as in a trial, checks them this long after a report.
const UNSEEN_TIME: Duration = Duration::from_secs(10);
/// While a status cannot be written, the pause between two attempts doubles up to this time.
const LONGEST_RETRY: Duration = Duration::from_secs(10 * 60);

// The leader may have died, so about one node of the fleet checks the status in each of these
// times.
const AFTER_A_CHANGE: Duration = Duration::from_secs(1);
const WHILE_UNCHANGED: Duration = Duration::from_secs(60);
const ONCE_READY: Duration = Duration::from_secs(10 * 60);

/// Something that this node has noticed.
pub enum Observation {
    /// These are all OSUpgrades, as a watch or the agent's read has shown them.
    Upgrades(Vec<UpgradeWithSummary>),
    /// This node's progress object for this OSUpgrade has changed.
    Reported(Tag),
    /// This is the OSUpgrade that applies to the node.
    Applies(Option<Tag>),
    /// These are the OSUpgrades for which some node holds a lock, whether a turn or a halt.
    Locked(Vec<Tag>),
    /// The node is about to reboot or exit, or it has not rebooted after all.
    Leaving(bool),
}

/// One node's part in keeping the statuses of all OSUpgrades current.
///
/// All times are measured from any fixed moment, such as the node's boot.
pub struct Election {
    /// The name of this node.
    pub node: String,
    /// The node runs with `--watch`. A single pass is never a leader.
    is_resident: bool,
    is_leaving: bool,
    tracked: BTreeMap<Tag, Tracked>,
    /// The OSUpgrades that this node has reported to.
    reported: BTreeSet<Tag>,
    applies: Option<Tag>,
    /// The time at which to look for an OSUpgrade that the node has reported to, but never seen.
    look_for_unseen: Option<Duration>,
    /// The time at which to list the OSUpgrades, because the watch shows an older one than this
    /// node has seen. Either the watch lags and catches up before then, or etcd has been restored.
    look_for_restore: Option<Duration>,
    /// A selector may have changed, or another node has found the leader's watches to be behind.
    pub are_watches_outdated: bool,
    random: fastrand::Rng,
}

/// What the node knows and plans about the status of one OSUpgrade.
struct Tracked {
    object: UpgradeWithSummary,
    summary: Summary,
    /// This node is the leader, or stands in while there is none.
    is_led: bool,
    /// The time at which to check the status, unless it changes before.
    check_at: Option<Duration>,
    /// This node has reported since it last checked the status.
    has_reported: bool,
    /// The state that the watches gave at the last review.
    last_state: Option<RolloutState>,
    next_write: Duration,
    /// How many attempts in a row have failed to write the status.
    failures: u32,
}

impl Tracked {
    fn is_outdated(&self) -> bool {
        self.summary.observed_generation != self.object.upgrade.generation
    }

    fn is_ready(&self) -> bool {
        self.summary.state() == Some(RolloutState::Ready) && !self.is_outdated()
    }

    /// Returns a pause such that, in a fleet of any size, about one node acts in each `interval`.
    fn spread(&self, interval: Duration, random: &mut fastrand::Rng) -> Duration {
        interval.mul_f64(random.f64() * self.summary.nodes.selected.min(1 << 20) as f64)
    }

    /// Plans an early check, because something has happened that the status should soon show.
    fn expect_change(&mut self, now: Duration, random: &mut fastrand::Rng) {
        let soon = now + LEADERS_TIME + self.spread(AFTER_A_CHANGE, random);
        self.check_at = Some(self.check_at.map_or(soon, |planned| planned.min(soon)));
    }
}

impl Election {
    /// The pauses are drawn from `random`, so the same seed gives the same decisions.
    pub fn new(is_resident: bool, random: fastrand::Rng) -> Self {
        Self {
            node: String::new(),
            is_resident,
            is_leaving: false,
            tracked: BTreeMap::new(),
            reported: BTreeSet::new(),
            applies: None,
            look_for_unseen: None,
            look_for_restore: None,
            are_watches_outdated: false,
            random,
        }
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// Whether this node could be a leader.
    fn is_candidate(&self) -> bool {
        self.is_resident && !self.is_leaving
    }

    pub fn observe(&mut self, observation: Observation, now: Duration) {
        match observation {
            Observation::Upgrades(all) => self.take_in(all, false, now),
            Observation::Reported(tag) => {
                self.reported.insert(tag);
                match self.tracked.get_mut(&tag) {
                    Some(tracked) => {
                        tracked.has_reported = true;
                        // The apiserver has taken the report, so a long pause after a failure ends.
                        tracked.next_write = tracked.next_write.min(now + BETWEEN_WRITES);
                        tracked.expect_change(now, &mut self.random);
                    }
                    None => _ = self.look_for_unseen.get_or_insert(now + UNSEEN_TIME),
                }
            }
            Observation::Applies(tag) => {
                self.applies = tag;
                if let Some(tag) = tag
                    && self
                        .tracked
                        .get(&tag)
                        .is_some_and(|it| it.check_at.is_none())
                {
                    self.plan_check(tag, false, now);
                }
            }
            // An OSUpgrade cannot be `Ready` while a node holds a lock for it.
            Observation::Locked(tags) => {
                for (tag, tracked) in &mut self.tracked {
                    if tracked.is_ready() && tags.contains(tag) {
                        tracked.expect_change(now, &mut self.random);
                    }
                }
            }
            Observation::Leaving(is_leaving) => self.is_leaving = is_leaving,
        }
    }

    /// Takes in all OSUpgrades. A watch may lag behind this node's own write, so an older object is
    /// ignored unless the list `is_fresh`.
    pub fn take_in(&mut self, mut all: Vec<UpgradeWithSummary>, is_fresh: bool, now: Duration) {
        all.retain(|object| !object.upgrade.is_deleted);
        let exists = |tag: &Tag| all.iter().any(|object| object.upgrade.tag == *tag);
        self.tracked.retain(|tag, _| exists(tag));
        self.reported.retain(exists);
        let age = |object: &UpgradeWithSummary| object.resource_version.parse::<u64>().ok();
        let planned = self.look_for_restore.take();
        for object in all {
            let (tag, Some(summary)) = (object.upgrade.tag, object.summary.clone()) else {
                continue;
            };
            let mut has_reported = self.reported.contains(&tag);
            if let Some(old) = self.tracked.get_mut(&tag) {
                has_reported = old.has_reported;
                if !is_fresh && age(&object) < age(&old.object) {
                    self.look_for_restore = planned.or(Some(now + LEADERS_TIME));
                    continue;
                }
                if (&old.summary, &old.object.upgrade) == (&summary, &object.upgrade) {
                    old.object = object;
                    continue;
                }
                self.are_watches_outdated |= old.is_led;
            }
            let tracked = Tracked {
                is_led: summary.leader.as_ref() == Some(&self.node),
                object,
                summary,
                check_at: None,
                has_reported,
                last_state: None,
                next_write: now,
                failures: 0,
            };
            self.tracked.insert(tag, tracked);
            self.plan_check(tag, true, now);
        }
    }

    /// Plans the next check of a status. It `is_unchecked` if someone else has written it.
    fn plan_check(&mut self, tag: Tag, is_unchecked: bool, now: Duration) {
        let (Some(tracked), random) = (self.tracked.get_mut(&tag), &mut self.random) else {
            return;
        };
        let pause = match (&tracked.summary.leader, tracked.is_outdated()) {
            (None, is_outdated) if is_unchecked && (self.is_resident || is_outdated) => {
                Some(staggered_delay(random.f64()))
            }
            (Some(_), true) => Some(LEADERS_TIME + staggered_delay(random.f64())),
            _ if self.applies != Some(tag) => None,
            _ if tracked.is_ready() => Some(ONCE_READY + tracked.spread(ONCE_READY, random)),
            _ => Some(WHILE_UNCHANGED + tracked.spread(WHILE_UNCHANGED, random)),
        };
        tracked.check_at = pause.map(|pause| now + pause);
    }

    /// Returns the OSUpgrades whose status the node has to check now, from fresh lists.
    fn due(&self, now: Duration) -> Vec<Tag> {
        self.tags(|it| match (self.is_leaving, self.is_resident) {
            (false, true) if it.is_led => false,
            (false, _) => it.check_at.is_some_and(|time| time <= now),
            // A leader that leaves hands over, by a write that names no leader.
            (true, true) => it.is_led || it.summary.leader.is_none() && !it.is_ready(),
            // A single pass cannot wait to see whether a leader does the job.
            (true, false) => it.is_led || it.has_reported || !it.is_ready(),
        })
    }

    /// Whether the node has to list the OSUpgrades now, for [`Self::begin_check`].
    pub fn is_check_due(&self, now: Duration) -> bool {
        let is_due = |time| self.is_leaving || time <= now;
        let looks = [self.look_for_unseen, self.look_for_restore];
        looks.into_iter().flatten().any(is_due) || !self.due(now).is_empty()
    }

    /// Takes in a fresh list of `all` OSUpgrades, and returns those that the node has to review.
    /// A status that has changed meanwhile is not among them: it has a leader, or a new check.
    pub fn begin_check(&mut self, all: Vec<UpgradeWithSummary>, now: Duration) -> Vec<Tag> {
        let unseen = self
            .reported
            .iter()
            .filter(|it| !self.tracked.contains_key(it));
        let unseen: Vec<_> = unseen.copied().collect();
        self.take_in(all, true, now);
        self.look_for_unseen = None;
        [unseen, self.due(now)].concat()
    }

    /// Returns the OSUpgrades that this node leads, and so has to review from its watches.
    pub fn led(&self) -> Vec<Tag> {
        self.tags(|tracked| tracked.is_led && self.is_candidate())
    }

    fn tags(&self, is_wanted: impl Fn(&Tracked) -> bool) -> Vec<Tag> {
        let wanted = self.tracked.iter().filter(|(_, it)| is_wanted(it));
        wanted.map(|(tag, _)| *tag).collect()
    }

    /// Returns an OSUpgrade as this node has last seen it.
    pub fn object(&self, tag: Tag) -> Option<&UpgradeWithSummary> {
        Some(&self.tracked.get(&tag)?.object)
    }

    /// Compares a stored status with the `census`, and returns the status to write now, if any. The
    /// census `is_watched` if it comes from the leader's watches, and not from fresh lists.
    pub fn review(
        &mut self,
        tag: Tag,
        census: &Census,
        is_watched: bool,
        now: Duration,
    ) -> Option<Summary> {
        let (is_candidate, me) = (self.is_candidate(), &self.node);
        let tracked = self.tracked.get_mut(&tag)?;
        let stored = &tracked.summary;
        let mut summary = summary::of(&tracked.object.upgrade, census, stored);
        let is_vacant = stored.leader.as_ref().is_none_or(|leader| leader == me);
        if is_vacant || is_candidate && summary != *stored {
            // A node that has its turn may never come back, and then another has to say so.
            let may_lead = is_candidate && !census.counts_as_down(me);
            summary.leader = may_lead.then(|| me.clone());
        }
        // The watches lag by different amounts, so a new state has to last for two reviews.
        let state = summary.state();
        let is_steady = std::mem::replace(&mut tracked.last_state, state) == state;
        let is_new = (state, &summary.leader) != (stored.state(), &stored.leader);
        let is_urgent = is_new && tracked.failures == 0;
        if summary == *stored {
            self.finish_check(tag, now);
            return None;
        }
        let may_write = is_steady && (is_urgent || tracked.next_write <= now);
        (!is_watched || may_write).then_some(summary)
    }

    /// Notes that the apiserver has stored the status from [`Self::review`], as this `object`.
    pub fn note_written(&mut self, object: UpgradeWithSummary, now: Duration) {
        let tag = object.upgrade.tag;
        if let (Some(tracked), Some(summary)) = (self.tracked.get_mut(&tag), object.summary.clone())
        {
            (tracked.object, tracked.summary) = (object, summary);
            tracked.next_write = now + BETWEEN_WRITES;
        }
        self.finish_check(tag, now);
    }

    /// Puts off the next attempt at a status that could not be worked out or stored. Returns
    /// whether this is the first such failure in a row.
    pub fn note_failure(&mut self, tag: Tag, now: Duration) -> bool {
        let Some(tracked) = self.tracked.get_mut(&tag) else {
            return false;
        };
        let pause = LONGEST_RETRY.min(Duration::from_secs(1 << tracked.failures.min(20)));
        tracked.next_write = now + pause.mul_f64(0.5 + self.random.f64() / 2.0);
        tracked.check_at = Some(tracked.next_write);
        tracked.failures += 1;
        tracked.failures == 1
    }

    fn finish_check(&mut self, tag: Tag, now: Duration) {
        let is_candidate = self.is_candidate();
        if let Some(tracked) = self.tracked.get_mut(&tag) {
            // While there is no leader, even a node that has its turn goes on watching.
            let leader = tracked.summary.leader.as_ref();
            tracked.is_led = is_candidate && leader.is_none_or(|leader| *leader == self.node);
            (tracked.has_reported, tracked.failures) = (false, 0);
        }
        self.plan_check(tag, false, now);
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use serde_json::json;

    use super::*;

    const NOBODY: Census = Census {
        selected: &[],
        concerned: &[],
        locks: &[],
        statuses: &[],
        now: SystemTime::UNIX_EPOCH,
        timeout: Duration::ZERO,
    };
    const LATER: Duration = Duration::from_secs(10);

    fn upgrade(summary: &Summary) -> UpgradeWithSummary {
        let metadata = json!({"name": "december", "uid": "december", "generation": 1});
        serde_json::from_value(json!({"metadata": metadata, "status": summary})).unwrap()
    }

    /// Returns a node that has seen an OSUpgrade with this status, at the time zero.
    fn having_seen(name: &str, is_resident: bool, summary: &Summary) -> Election {
        let mut election = Election::new(is_resident, fastrand::Rng::with_seed(1));
        election.node = name.into();
        election.observe(
            Observation::Upgrades(vec![upgrade(summary)]),
            Duration::ZERO,
        );
        election
    }

    /// Lets the node make the check that is due, and returns the status that it writes.
    fn check(election: &mut Election, stored: &Summary) -> Summary {
        assert!(election.is_check_due(LATER));
        let due = election.begin_check(vec![upgrade(stored)], LATER);
        let summary = election.review(due[0], &NOBODY, false, LATER).unwrap();
        election.note_written(upgrade(&summary), LATER);
        summary
    }

    #[test]
    fn the_first_node_to_write_a_status_leads_and_the_others_leave_it_alone() {
        let new = Summary::default();
        let (mut first, mut second) = (having_seen("a", true, &new), having_seen("b", true, &new));
        let written = check(&mut first, &new);
        assert_eq!(
            (written.leader.as_deref(), first.led().len()),
            (Some("a"), 1)
        );
        second.observe(
            Observation::Upgrades(vec![upgrade(&written)]),
            Duration::ZERO,
        );
        assert!(!second.is_check_due(LATER) && second.led().is_empty());
    }

    #[test]
    fn a_leader_that_leaves_hands_over() {
        let mut leader = having_seen("a", true, &Summary::default());
        let written = check(&mut leader, &Summary::default());
        leader.observe(Observation::Leaving(true), LATER);
        assert_eq!(check(&mut leader, &written).leader, None);
    }

    #[test]
    fn a_node_lists_the_upgrades_if_its_watch_goes_back_and_does_not_catch_up() {
        let mut leader = having_seen("a", true, &Summary::default());
        let written = check(&mut leader, &Summary::default());
        let mut is_due_after = |version: &str| {
            let mut object = upgrade(&written);
            object.resource_version = version.into();
            leader.observe(Observation::Upgrades(vec![object]), LATER);
            leader.is_check_due(2 * LATER)
        };
        assert!(!is_due_after("20"));
        assert!(is_due_after("10"));
        assert!(!is_due_after("20"));
    }

    #[test]
    fn a_single_pass_corrects_the_status_but_does_not_lead() {
        let mut single = having_seen("a", false, &Summary::default());
        let written = check(&mut single, &Summary::default());
        assert_eq!((written.observed_generation, written.leader), (1, None));
    }
}
