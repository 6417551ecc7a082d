//! Keeps the status of the OSUpgrades, from a thread of its own.
//!
//! One resident node, the keeper, watches the fleet for each OSUpgrade. The others see only
//! the status. When it seems to be behind, they check it after a random pause, which any
//! new status ends. Whoever has to correct it keeps it from then on.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use log::{debug, warn};

use super::census::Lists;
use crate::cluster::{Client, Lock, RolloutState, Summary, Upgrade, UpgradeWithSummary};
use crate::config::Config;
use crate::fault::fail;
use crate::release::Tag;
use crate::rollout::summary;
use crate::wait::{self, Backoff, Deadline};

const STEP: Duration = Duration::from_millis(400);
/// The least time between two writes with the same verdict.
const BETWEEN_WRITES: Duration = Duration::from_secs(2);
/// Within this a keeper has taken in any change.
const KEEPERS_TIME: Duration = Duration::from_secs(3);
/// For a node that does not watch the OSUpgrades, as in a trial.
const UNSEEN_TIME: Duration = Duration::from_secs(10);
/// How often a whole fleet checks a status, for its keeper may have died.
const AFTER_CHANGES: Duration = Duration::from_secs(1);
const IN_SILENCE: Duration = Duration::from_secs(60);
const ONCE_READY: Duration = Duration::from_secs(10 * 60);

#[derive(Clone)]
pub struct Keeper(Sender<News>);

enum News {
    Seen(Vec<UpgradeWithSummary>),
    Reported(Tag),
    /// The OSUpgrade that counts for this node.
    Counting(Option<Tag>),
    /// Those for which a node holds a lock, be it a turn or a halt.
    Locked(Vec<Tag>),
    Staying,
    Leaving(Deadline, Sender<()>),
}

impl Keeper {
    pub fn spawn(client: &Client, config: &Config, is_resident: bool) -> Self {
        let (sender, news) = mpsc::channel();
        let worker = Worker {
            client: client.clone(),
            namespace: config.cluster.namespace.clone(),
            timeout: config.health.timeout.0,
            is_resident,
            is_leaving: false,
            duties: HashMap::new(),
            reported: HashSet::new(),
            counting: None,
            unseen: None,
            watched: None,
        };
        thread::spawn(move || worker.work(&news));
        Self(sender)
    }

    /// For a command that changes nothing.
    pub fn none() -> Self {
        Self(mpsc::channel().0)
    }

    /// Takes note of the statuses, and returns the rest.
    pub fn see(&self, all: Vec<UpgradeWithSummary>) -> Vec<Upgrade> {
        let upgrades = all.iter().map(|one| one.upgrade.clone()).collect();
        _ = self.0.send(News::Seen(all));
        upgrades
    }

    /// This node's progress object has changed.
    pub fn note_report(&self, upgrade: Tag) {
        _ = self.0.send(News::Reported(upgrade));
    }

    pub fn note_counting(&self, upgrade: Option<Tag>) {
        _ = self.0.send(News::Counting(upgrade));
    }

    pub fn see_locks(&self, locks: &[Lock]) {
        let upgrades = locks.iter().map(|lock| Tag::of(&lock.spec.upgrade_uid));
        _ = self.0.send(News::Locked(upgrades.collect()));
    }

    /// Undoes [`Self::leave`], for a board that has not rebooted after all.
    pub fn stay(&self) {
        _ = self.0.send(News::Staying);
    }

    /// Before a reboot or an exit: makes the statuses current, and hands them over.
    pub fn leave(&self, limit: Deadline) {
        let (sender, done) = mpsc::channel();
        _ = self.0.send(News::Leaving(limit, sender));
        _ = done.recv_timeout(limit.left());
    }
}

/// What this node has to do about one OSUpgrade.
struct Duty {
    object: UpgradeWithSummary,
    summary: Summary,
    /// This node is its keeper, or stands in while it has none.
    is_kept: bool,
    /// When to check the status, unless it changes first.
    check: Option<Deadline>,
    /// This node has reported since it last checked the status.
    has_news: bool,
    /// What the watches made of it one step ago.
    last_verdict: Option<RolloutState>,
    next_write: Deadline,
}

impl Duty {
    fn is_outdated(&self) -> bool {
        self.summary.observed_generation != self.object.upgrade.generation
    }

    fn is_ready(&self) -> bool {
        self.summary.verdict() == Some(RolloutState::Ready) && !self.is_outdated()
    }

    /// A pause after which, in a fleet of any size, about one node acts in each `interval`.
    fn spread(&self, interval: Duration) -> Duration {
        interval.mul_f64(fastrand::f64() * self.summary.nodes.selected.min(1 << 20) as f64)
    }

    /// Something has happened that the status should soon show.
    fn doubt(&mut self) {
        let pause = KEEPERS_TIME + self.spread(AFTER_CHANGES);
        let left = self.check.map_or(pause, |check| check.left().min(pause));
        self.check = Some(Deadline::after(left));
    }
}

struct Worker {
    client: Client,
    namespace: String,
    timeout: Duration,
    /// `--watch`. A single pass is nobody's keeper.
    is_resident: bool,
    /// It is about to reboot or exit, and has handed over.
    is_leaving: bool,
    duties: HashMap<Tag, Duty>,
    /// The OSUpgrades that this node has reported to.
    reported: HashSet<Tag>,
    counting: Option<Tag>,
    /// When to look for one of those that has not been seen.
    unseen: Option<Deadline>,
    /// Only while it keeps a status.
    watched: Option<Lists>,
}

impl Worker {
    fn work(mut self, news: &Receiver<News>) {
        let mut backoff = Backoff::between(STEP, Duration::from_secs(10 * 60));
        let (mut next_step, mut is_failing) = (Deadline::after(STEP), false);
        loop {
            match news.recv_timeout(next_step.left()) {
                Ok(News::Seen(all)) => self.see(all, false),
                Ok(News::Reported(tag)) => {
                    self.note_report(tag);
                    next_step = Deadline::after(next_step.left().min(STEP));
                }
                Ok(News::Counting(tag)) => {
                    self.counting = tag;
                    let is_idle = |tag: &Tag| {
                        self.duties
                            .get(tag)
                            .is_some_and(|duty| duty.check.is_none())
                    };
                    tag.filter(is_idle)
                        .into_iter()
                        .for_each(|tag| self.plan_check(tag, false));
                }
                Ok(News::Locked(tags)) => {
                    let wrong = self
                        .duties
                        .iter_mut()
                        .filter(|(tag, duty)| duty.is_ready() && tags.contains(tag));
                    wrong.for_each(|(_, duty)| duty.doubt());
                }
                Ok(News::Staying) => self.is_leaving = false,
                Ok(News::Leaving(..)) if self.is_leaving => {}
                Ok(News::Leaving(limit, _done)) => self.leave(limit),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let stepped = self.step();
                    match &stepped {
                        Ok(()) => backoff.reset(),
                        Err(error) if is_failing => debug!("{error:#}"),
                        Err(error) => warn!("cannot keep the OSUpgrade's status yet: {error:#}"),
                    }
                    is_failing = stepped.is_err();
                    next_step = Deadline::after(backoff.next_pause().max(STEP));
                }
            }
        }
    }

    /// Whether it could be a keeper.
    fn is_candidate(&self) -> bool {
        self.is_resident && !self.is_leaving
    }

    /// A watch may lag behind this node's own write, but a fresh list does not.
    fn see(&mut self, all: Vec<UpgradeWithSummary>, is_fresh: bool) {
        let is_there = |tag: &Tag| {
            all.iter()
                .any(|one| one.upgrade.tag == *tag && !one.upgrade.is_deleted)
        };
        let (me, date) = (self.client.node_name().ok(), |one: &UpgradeWithSummary| {
            one.version.parse::<u64>().ok()
        });
        self.duties.retain(|tag, _| is_there(tag));
        self.reported.retain(is_there);
        for object in all.into_iter().filter(|one| !one.upgrade.is_deleted) {
            let (tag, Some(summary)) = (object.upgrade.tag, object.summary.clone()) else {
                continue;
            };
            let mut has_news = self.reported.contains(&tag);
            if let Some(old) = self.duties.get_mut(&tag) {
                has_news = old.has_news;
                if !is_fresh && date(&object) < date(&old.object) {
                    continue;
                }
                if (&old.summary, &old.object.upgrade) == (&summary, &object.upgrade) {
                    old.object = object;
                    continue;
                }
                // The selector may be another, or someone has found the watches behind.
                self.watched.take_if(|_| old.is_kept);
            }
            let duty = Duty {
                is_kept: summary.keeper.is_some() && summary.keeper == me,
                object,
                summary,
                check: None,
                has_news,
                last_verdict: None,
                next_write: Deadline::after(Duration::ZERO),
            };
            self.duties.insert(tag, duty);
            self.plan_check(tag, true);
        }
    }

    /// `is_unchecked` if someone else has written the status.
    fn plan_check(&mut self, tag: Tag, is_unchecked: bool) {
        let (is_resident, takes_part) = (self.is_resident, self.counting == Some(tag));
        let Some(duty) = self.duties.get_mut(&tag) else {
            return;
        };
        let pause = match (&duty.summary.keeper, duty.is_outdated()) {
            (None, is_outdated) if is_unchecked && (is_resident || is_outdated) => {
                Some(wait::hesitation())
            }
            (Some(_), true) => Some(KEEPERS_TIME + wait::hesitation()),
            _ => {
                let interval = if duty.is_ready() {
                    ONCE_READY
                } else {
                    IN_SILENCE
                };
                takes_part.then(|| interval + duty.spread(interval))
            }
        };
        duty.check = pause.map(Deadline::after);
    }

    fn note_report(&mut self, tag: Tag) {
        self.reported.insert(tag);
        match self.duties.get_mut(&tag) {
            Some(duty) => {
                duty.has_news = true;
                duty.doubt();
            }
            None => _ = self.unseen.get_or_insert(Deadline::after(UNSEEN_TIME)),
        }
    }

    fn tags(&self, is_so: impl Fn(&Duty) -> bool) -> Vec<Tag> {
        let duties = self.duties.iter().filter(|(_, duty)| is_so(duty));
        duties.map(|(tag, _)| *tag).collect()
    }

    /// Makes the checks that are due, and brings what it keeps up to date.
    fn step(&mut self) -> Result<()> {
        if self.is_leaving {
            return Ok(());
        }
        let is_resident = self.is_resident;
        let is_watched = move |duty: &Duty| duty.is_kept && is_resident;
        let is_due =
            |duty: &Duty| !is_watched(duty) && duty.check.is_some_and(Deadline::has_passed);
        if self.unseen.is_some_and(Deadline::has_passed) || !self.tags(is_due).is_empty() {
            self.check(&self.client.clone(), is_due)?;
        }
        let kept = self.tags(is_watched);
        let Some(mut lists) = (!kept.is_empty()).then(|| {
            let start = || Lists::new(&self.client, &self.namespace, true);
            self.watched.take().unwrap_or_else(start)
        }) else {
            self.watched = None;
            return Ok(());
        };
        let client = self.client.clone();
        let written = kept.into_iter().try_fold(true, |all, tag| {
            anyhow::Ok(self.correct(&client, tag, &mut lists, true)? && all)
        });
        self.watched = Some(lists);
        if !written? {
            self.see(client.list(Upgrade::COLLECTION)?.items, true);
        }
        Ok(())
    }

    /// Reads everything afresh, and corrects the statuses that are due.
    fn check(&mut self, client: &Client, is_due: impl Fn(&Duty) -> bool) -> Result<()> {
        let unseen = self
            .reported
            .iter()
            .filter(|tag| !self.duties.contains_key(tag));
        let mut due: Vec<_> = unseen.copied().collect();
        self.see(client.list(Upgrade::COLLECTION)?.items, true);
        // A status that has changed meanwhile has a keeper, or gets another check.
        due.extend(self.tags(is_due));
        self.unseen = None;
        let mut lists = Lists::new(client, &self.namespace, false);
        for tag in due {
            if !self.correct(client, tag, &mut lists, false)? && self.is_leaving {
                fail!(Busy, "another node has written it at the same time");
            }
        }
        Ok(())
    }

    /// Returns `false` if someone else has written the object first.
    fn correct(
        &mut self,
        client: &Client,
        tag: Tag,
        lists: &mut Lists,
        is_watched: bool,
    ) -> Result<bool> {
        let (me, is_candidate) = (client.node_name()?, self.is_candidate());
        let Some(duty) = self.duties.get_mut(&tag) else {
            return Ok(true);
        };
        let Some(census) = lists.census(&duty.object.upgrade, self.timeout)? else {
            return Ok(true);
        };
        let mut summary = summary::of(&duty.object.upgrade, &census, &duty.summary);
        let is_vacant = summary.keeper.as_ref().is_none_or(|keeper| *keeper == me);
        if is_vacant || is_candidate && summary != duty.summary {
            summary.keeper = (is_candidate && summary::may_keep(&me, &census)).then(|| me.clone());
        }
        // Watches lag by different amounts, so a new verdict has to last for a step.
        let verdict = summary.verdict();
        let is_steady = std::mem::replace(&mut duty.last_verdict, verdict) == verdict;
        let is_urgent =
            (verdict, &summary.keeper) != (duty.summary.verdict(), &duty.summary.keeper);
        if summary != duty.summary {
            if is_watched && !(is_steady && (is_urgent || duty.next_write.has_passed())) {
                return Ok(true);
            }
            let Some(stored) = duty.object.store(client, &summary)? else {
                return Ok(false);
            };
            (duty.object, duty.summary) = (stored, summary);
            duty.next_write = Deadline::after(BETWEEN_WRITES);
        }
        // With nobody else to do it, a node that has a turn goes on watching too.
        duty.is_kept = is_candidate
            && duty
                .summary
                .keeper
                .as_ref()
                .is_none_or(|keeper| *keeper == me);
        duty.has_news = false;
        self.plan_check(tag, false);
        Ok(true)
    }

    fn leave(&mut self, limit: Deadline) {
        (self.is_leaving, self.watched) = (true, None);
        let is_resident = self.is_resident;
        let is_due = |duty: &Duty| match is_resident {
            true => duty.is_kept || duty.summary.keeper.is_none() && !duty.is_ready(),
            // It cannot wait to see whether a keeper does it.
            false => duty.is_kept || duty.has_news || !duty.is_ready(),
        };
        let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(1));
        while self.unseen.is_some() || !self.tags(is_due).is_empty() {
            let Err(error) = self.check(&self.client.until(limit), is_due) else {
                return;
            };
            let pause = backoff.next_pause();
            if limit.left() < pause + STEP {
                return warn!("cannot keep the OSUpgrade's status: {error:#}");
            }
            thread::sleep(pause);
        }
    }
}
