//! The thread that writes the statuses of the OSUpgrades, when `election` says so.

use std::mem::take;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use log::{Level, debug, log, warn};

use super::election::{Election, Observation};
use super::lists::Lists;
use crate::cluster::{Client, Lock, Upgrade, UpgradeWithSummary};
use crate::config::Config;
use crate::fault::{Reason, fail};
use crate::host::clock::uptime;
use crate::release::Tag;
use crate::wait::{Backoff, Deadline};

/// The thread asks this often whether there is something to check or to write.
const STEP: Duration = Duration::from_millis(400);

/// A handle on the thread, which ends when all handles are gone.
#[derive(Clone)]
pub struct SummaryWriter(Sender<Message>);

enum Message {
    Observed(Observation),
    /// The thread has until this deadline to hand over. It then drops the sender.
    Leave(Deadline, Sender<()>),
}

impl SummaryWriter {
    /// Starts the thread. Only a node that `is_resident`, by `run --watch`, can become a leader.
    pub fn spawn(client: &Client, config: &Config, is_resident: bool) -> Self {
        let (sender, messages) = mpsc::channel();
        let thread = WriterThread {
            client: client.clone(),
            namespace: config.cluster.namespace.clone(),
            timeout: config.health.timeout.0,
            election: Election::new(is_resident, fastrand::Rng::new()),
            watched: None,
        };
        thread::spawn(move || thread.work(&messages));
        Self(sender)
    }

    /// Returns a handle that does nothing, for a command that must not write a status.
    pub fn none() -> Self {
        Self(mpsc::channel().0)
    }

    pub fn observe(&self, observation: Observation) {
        _ = self.0.send(Message::Observed(observation));
    }

    /// Passes the OSUpgrades on to the thread, and returns them without their statuses.
    pub fn observe_upgrades(&self, all: Vec<UpgradeWithSummary>) -> Vec<Upgrade> {
        let upgrades = all.iter().map(|one| one.upgrade.clone()).collect();
        self.observe(Observation::Upgrades(all));
        upgrades
    }

    pub fn observe_locks(&self, locks: &[Lock]) {
        let upgrades = locks.iter().map(|lock| Tag::of(&lock.spec.upgrade_uid));
        self.observe(Observation::Locked(upgrades.collect()));
    }

    /// Makes the statuses current and hands them over, before a reboot or an exit.
    pub fn leave(&self, deadline: Deadline) {
        let (sender, done) = mpsc::channel();
        _ = self.0.send(Message::Leave(deadline, sender));
        _ = done.recv_timeout(deadline.left());
    }
}

struct WriterThread {
    client: Client,
    namespace: String,
    /// A node may be absent for this long before the rollout has stalled.
    timeout: Duration,
    election: Election,
    /// The watches of the whole fleet, which only a leader keeps.
    watched: Option<Lists>,
}

impl WriterThread {
    fn work(mut self, messages: &Receiver<Message>) {
        let mut backoff = Backoff::between(STEP, Duration::from_secs(10 * 60));
        let (mut next_step, mut is_failing) = (Deadline::after(STEP), false);
        loop {
            match messages.recv_timeout(next_step.left()) {
                Ok(Message::Observed(observation)) => {
                    // The apiserver has answered, so a back-off need not go on.
                    if let Observation::Reported(_) | Observation::Upgrades(_) = observation {
                        next_step = Deadline::after(next_step.left().min(STEP));
                        _ = self.learn_node_name();
                    }
                    self.election.observe(observation, uptime());
                }
                Ok(Message::Leave(deadline, _done)) => self.leave(deadline),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let stepped = self.step();
                    match &stepped {
                        Ok(()) => backoff.reset(),
                        Err(error) if is_failing => debug!("{error:#}"),
                        Err(error) => warn!("cannot write the OSUpgrade's status yet: {error:#}"),
                    }
                    is_failing = stepped.is_err();
                    next_step = Deadline::after(backoff.next_pause().max(STEP));
                }
            }
        }
    }

    /// The node's name may come from its kubeconfig, which need not exist when the thread starts.
    fn learn_node_name(&mut self) -> Result<()> {
        self.election.node = self.client.node_name()?;
        Ok(())
    }

    /// Makes the checks that are due, and reviews the statuses that this node leads.
    fn step(&mut self) -> Result<()> {
        let client = self.client.clone();
        if !self.election.is_leaving() && self.election.is_check_due(uptime()) {
            self.check(&client)?;
        }
        let (led, watched) = (self.election.led(), self.watched.take());
        let are_outdated = take(&mut self.election.are_watches_outdated);
        if led.is_empty() {
            return Ok(());
        }
        let watched = watched.filter(|_| !are_outdated);
        let mut lists = watched.unwrap_or_else(|| Lists::new(&client, &self.namespace, true));
        let objects = led.iter().filter_map(|tag| self.election.object(*tag));
        lists.keep_only_for(objects.map(|object| &object.upgrade));
        let is_done = self.review(&client, led, &mut lists);
        self.watched = Some(lists);
        if !is_done {
            let all = client.list(Upgrade::COLLECTION)?.items;
            self.election.take_in(all, true, uptime());
        }
        Ok(())
    }

    /// Lists everything anew, and corrects the statuses whose check is due.
    fn check(&mut self, client: &Client) -> Result<()> {
        self.learn_node_name()?;
        let all = client.list(Upgrade::COLLECTION)?.items;
        let due = self.election.begin_check(all, uptime());
        let mut lists = Lists::new(client, &self.namespace, false);
        if !self.review(client, due, &mut lists) && self.election.is_leaving() {
            fail!(Busy, "the apiserver has not accepted it in time");
        }
        Ok(())
    }

    /// Writes those of these statuses that need it. A status that fails is put off by itself, so
    /// that it holds up no other. Returns `false` after a conflict or a transient failure.
    fn review(&mut self, client: &Client, tags: Vec<Tag>, lists: &mut Lists) -> bool {
        let mut is_done = true;
        for tag in tags {
            let Some(object) = self.election.object(tag).cloned() else {
                continue;
            };
            is_done &= self.write(client, &object, lists).unwrap_or_else(|error| {
                let is_first = self.election.note_failure(tag, uptime());
                let level = if is_first { Level::Warn } else { Level::Debug };
                let name = &object.upgrade.name;
                log!(
                    level,
                    "cannot write the status of OSUpgrade {name} yet: {error:#}"
                );
                !Reason::of(&error).is_transient()
            });
        }
        is_done
    }

    /// Writes the status of `object` if it needs that. Returns `false` if someone else has changed
    /// the object first.
    fn write(
        &mut self,
        client: &Client,
        object: &UpgradeWithSummary,
        lists: &mut Lists,
    ) -> Result<bool> {
        let (tag, is_watched) = (object.upgrade.tag, lists.is_watched);
        if let Some(census) = lists.census(&object.upgrade, self.timeout)?
            && let Some(summary) = self.election.review(tag, &census, is_watched, uptime())
        {
            match object.store(client, &summary)? {
                Some(stored) => self.election.note_written(stored, uptime()),
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    fn leave(&mut self, deadline: Deadline) {
        if self.election.is_leaving() {
            return;
        }
        self.election.observe(Observation::Leaving(true), uptime());
        self.watched = None;
        let mut backoff = Backoff::between(Duration::from_millis(100), Duration::from_secs(1));
        while self.election.is_check_due(uptime()) {
            let Err(error) = self.check(&self.client.until(deadline)) else {
                return;
            };
            let pause = backoff.next_pause();
            if deadline.left() < pause + STEP {
                return warn!("cannot write the OSUpgrade's status: {error:#}");
            }
            thread::sleep(pause);
        }
    }
}
