//! Sends statuses and Events from a thread of its own, so that a slow or absent
//! apiserver holds up no write, reboot or fallback.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::{debug, warn};
use serde_json::Value;

use super::{Client, ProgressObject, ProgressPhase, ProgressStatus, Upgrade, event};
use crate::fault::{Reason, fail};
use crate::release::Tag;
use crate::wait::{self, Backoff, Deadline, TICK, locked};

/// The least time between two reports that differ only in their percentage.
const PERCENT_INTERVAL: Duration = Duration::from_secs(5);

/// Far more than one pass makes.
const MAX_UNSENT_EVENTS: usize = 50;

/// A status, and the OSUpgrade that it is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    /// All that a slot record remembers across a reboot.
    pub upgrade: Tag,
    pub status: ProgressStatus,
    pub mode: Mode,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Always,
    /// A final status stays as it is, unless it is about an earlier spec.
    UnlessEnded(Upgrade),
    /// No object is made for this one, and only `Completed` replaces a final status.
    IfBegun(Upgrade),
}

impl Report {
    /// Whether it replaces a final status about this generation of the spec.
    pub fn outdates(&self, generation: Option<i64>) -> bool {
        match &self.mode {
            Mode::Always => true,
            Mode::IfBegun(_) if self.status.phase != ProgressPhase::Completed => false,
            Mode::UnlessEnded(upgrade) | Mode::IfBegun(upgrade) => {
                generation != Some(upgrade.generation)
            }
        }
    }
}

pub struct Reporter {
    mailbox: Arc<Mutex<Mailbox>>,
    /// Not `unpark`, whose token any channel inside the HTTP client may use up.
    bell: SyncSender<()>,
}

#[derive(Default)]
struct Mailbox {
    posted: BTreeMap<Tag, (Report, Instant)>,
    /// Only the latest status of each OSUpgrade is worth sending.
    unsent: BTreeMap<Tag, Report>,
    /// Every change of phase or reason is worth an Event.
    transitions: VecDeque<Report>,
    objects: BTreeMap<Tag, ProgressObject>,
    /// Why something is still unsent.
    trouble: Option<String>,
}

impl Reporter {
    /// `on_change` hears of each new phase, reason or generation that has arrived.
    pub fn spawn(
        client: Client,
        namespace: String,
        on_change: impl Fn(Tag) + Send + 'static,
    ) -> Self {
        let mailbox = Arc::default();
        let sender = Sender {
            client,
            namespace,
            mailbox: Arc::downgrade(&mailbox),
            announced: BTreeMap::new(),
            on_change: Box::new(on_change),
        };
        let (bell, rings) = mpsc::sync_channel(1);
        thread::spawn(move || sender.work(&rings));
        Self { mailbox, bell }
    }

    /// Takes over an object that the caller has just read.
    pub fn adopt(&self, upgrade: Tag, object: ProgressObject) {
        let mut mailbox = locked(&self.mailbox);
        mailbox.posted.remove(&upgrade);
        mailbox.objects.insert(upgrade, object);
    }

    /// Returns at once.
    pub fn post(&self, mut report: Report) {
        let (tag, mailbox) = (report.upgrade, &mut *locked(&self.mailbox));
        let mut is_transition = report.mode == Mode::Always;
        if let Some((last, when)) = mailbox.posted.get(&tag) {
            let generation = last
                .status
                .planned
                .as_ref()
                .map(|plan| plan.source_generation);
            let stays = last.status.phase.is_final() && !report.outdates(generation);
            let (last, status) = (&last.status, &mut report.status);
            status.planned = status.planned.take().or(last.planned.clone());
            let percent = match when.elapsed() < PERCENT_INTERVAL {
                true => status.percent,
                false => last.percent,
            };
            if *status
                == (ProgressStatus {
                    percent,
                    ..last.clone()
                })
                || stays
            {
                return;
            }
            is_transition &= last.stage() != status.stage();
        }
        if is_transition && mailbox.transitions.len() < MAX_UNSENT_EVENTS {
            mailbox.transitions.push_back(report.clone());
        }
        mailbox.posted.insert(tag, (report.clone(), Instant::now()));
        mailbox.unsent.insert(tag, report);
        _ = self.bell.try_send(());
    }

    /// Sends the last status again if the object, as a watch has `seen` it, has
    /// been deleted or changed by someone else. Returns whether it has.
    pub fn correct(&self, upgrade: Tag, seen: Option<&ProgressObject>) -> bool {
        let mailbox = &mut *locked(&self.mailbox);
        if let Some((report, _)) = mailbox.posted.get(&upgrade)
            && !mailbox.unsent.contains_key(&upgrade)
            && (seen.is_none() || seen != mailbox.objects.get(&upgrade))
            && seen.is_none_or(|seen| !seen.says_in_short(&report.status))
        {
            mailbox.objects.remove(&upgrade);
            mailbox.unsent.insert(upgrade, report.clone());
            _ = self.bell.try_send(());
            return true;
        }
        false
    }

    /// Waits until all that was posted has arrived or been refused for good.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let grace = Deadline::after(Duration::from_secs(1));
        // Cuts a back-off short: the apiserver may just have come back.
        _ = self.bell.try_send(());
        loop {
            let is_late = deadline.has_passed() || wait::is_cancelled() && grace.has_passed();
            let mailbox = locked(&self.mailbox);
            if mailbox.unsent.is_empty() && (is_late || mailbox.transitions.is_empty()) {
                return Ok(());
            }
            if is_late {
                let trouble = mailbox.trouble.as_deref();
                let trouble = trouble.unwrap_or("the apiserver does not answer");
                fail!(ApiserverUnavailable, "status not reported: {trouble}");
            }
            drop(mailbox);
            thread::sleep(TICK / 5);
        }
    }
}

/// The thread's side.
struct Sender {
    client: Client,
    namespace: String,
    mailbox: Weak<Mutex<Mailbox>>,
    /// The phase and reason that the cluster last heard, from any process.
    announced: BTreeMap<Tag, Value>,
    on_change: Box<dyn Fn(Tag) + Send>,
}

impl Sender {
    fn work(mut self, rings: &Receiver<()>) {
        let mut backoff = Backoff::new();
        while let Some(mailbox) = self.mailbox.upgrade() {
            let (unsent, transitions) = {
                let mailbox = locked(&mailbox);
                (mailbox.unsent.clone(), mailbox.transitions.clone())
            };
            let mut all_sent = true;
            for report in unsent.values() {
                all_sent &= self.deliver(&mailbox, report);
            }
            for report in transitions.iter().filter(|_| all_sent) {
                self.announce(report.upgrade, &report.status);
                locked(&mailbox).transitions.pop_front();
            }
            drop(mailbox);
            if all_sent {
                backoff.reset();
                _ = rings.recv();
            } else {
                _ = rings.recv_timeout(backoff.next_pause());
            }
        }
    }

    /// An Event gets one try, and only if its OSUpgrade still exists.
    fn announce(&mut self, upgrade: Tag, status: &ProgressStatus) {
        if let Some(last) = self.announced.get_mut(&upgrade)
            && (std::mem::replace(last, status.stage()) != status.stage() || status.is_setback())
            && let Err(error) = event::record(&self.client, upgrade, status)
        {
            debug!("cannot record an Event: {error:#}");
        }
    }

    /// Whether there is no need to try again.
    fn deliver(&mut self, mailbox: &Mutex<Mailbox>, report: &Report) -> bool {
        let tag = report.upgrade;
        let known = locked(mailbox).objects.remove(&tag);
        let sent = self.send(known, report);
        let mut mailbox = locked(mailbox);
        match sent {
            Ok(object) => {
                mailbox.objects.extend(object.map(|object| (tag, object)));
                mailbox.trouble = None;
            }
            Err(error) if Reason::of(&error).is_transient() => {
                let trouble = format!("{error:#}");
                if mailbox.trouble.replace(trouble.clone()).is_none() {
                    warn!("cannot report yet: {trouble}");
                }
                return false;
            }
            Err(error) => warn!("cannot report: {error:#}"),
        }
        if mailbox.unsent.get(&tag) == Some(report) {
            mailbox.unsent.remove(&tag);
        }
        true
    }

    /// After any failure the object is read again, since the outcome of the
    /// request is unknown. Returns it, if later reports are to be expected.
    fn send(
        &mut self,
        known: Option<ProgressObject>,
        report: &Report,
    ) -> Result<Option<ProgressObject>> {
        let (client, namespace, tag) = (&self.client, &self.namespace, report.upgrade);
        let open = |upgrade| ProgressObject::open(client, namespace, upgrade);
        let object = match (known, &report.mode) {
            (Some(object), _) => Some(object),
            (None, Mode::UnlessEnded(upgrade)) => Some(open(upgrade)?),
            (None, Mode::IfBegun(upgrade)) => ProgressObject::find(client, namespace, upgrade)?,
            (None, Mode::Always) => {
                let all = client.list::<Upgrade>(Upgrade::COLLECTION)?.items;
                let upgrade = all.iter().find(|u| u.tag == tag && !u.is_deleted);
                upgrade
                    .map(|u| ProgressObject::open(client, namespace, u))
                    .transpose()?
            }
        };
        let Some(object) = object else {
            return Ok(None);
        };
        let is_last_word = report.mode != Mode::Always;
        if object.has_ended() && !report.outdates(object.generation()) {
            return Ok(None);
        }
        let before = (object.stage(), object.generation());
        if is_last_word {
            self.announced.remove(&tag);
        }
        self.announced.entry(tag).or_insert(object.stage());
        let object = object.update(client, &report.status)?;
        if (object.stage(), object.generation()) != before {
            (self.on_change)(tag);
        }
        if is_last_word {
            self.announce(tag, &report.status);
        }
        Ok(Some(object).filter(|_| !is_last_word))
    }
}
