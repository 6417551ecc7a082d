//! Sends statuses and Events from a thread of its own, so that a slow or absent
//! apiserver holds up no write, reboot or fallback.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::{debug, warn};
use serde_json::Value;

use super::{Client, ProgressObject, Status, Upgrade, event};
use crate::fault::{Reason, fail};
use crate::release::Tag;
use crate::wait::{self, Backoff, Deadline, TICK};

/// The least time between two reports that differ only in their percentage.
const PERCENT_INTERVAL: Duration = Duration::from_secs(5);

/// Far more than one pass makes.
const MAX_UNSENT_EVENTS: usize = 50;

/// OSUpgrades are told apart by their tag, which is all that a slot record
/// remembers across a reboot.
pub struct Reporter {
    mailbox: Arc<Mutex<Mailbox>>,
    /// Not `unpark`, whose token any channel inside the HTTP client may use up.
    bell: SyncSender<()>,
    last_posted: Option<(Tag, Status, Instant)>,
}

#[derive(Default)]
struct Mailbox {
    /// Only the latest status of each OSUpgrade is worth sending.
    unsent: BTreeMap<Tag, Status>,
    /// Every change of phase or reason is worth an Event.
    transitions: VecDeque<(Tag, Status)>,
    objects: BTreeMap<Tag, ProgressObject>,
    /// Why something is still unsent.
    trouble: Option<String>,
}

fn open(mailbox: &Mutex<Mailbox>) -> MutexGuard<'_, Mailbox> {
    mailbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Reporter {
    pub fn spawn(client: Arc<Client>, namespace: String) -> Self {
        let mailbox = Arc::default();
        let courier = Courier {
            client,
            namespace,
            mailbox: Arc::downgrade(&mailbox),
            announced: BTreeMap::new(),
        };
        let (bell, rings) = mpsc::sync_channel(1);
        thread::spawn(move || courier.work(&rings));
        Self {
            mailbox,
            bell,
            last_posted: None,
        }
    }

    /// Saves the thread from looking up an object that the caller has open.
    pub fn adopt(&self, upgrade: Tag, object: ProgressObject) {
        open(&self.mailbox).objects.insert(upgrade, object);
    }

    /// Returns at once.
    pub fn post(&mut self, upgrade: Tag, status: Status) {
        if let Some((tag, last, when)) = &self.last_posted
            && (*tag, last.phase, &last.message) == (upgrade, status.phase, &status.message)
            && last.route == status.route
            && (*last == status || when.elapsed() < PERCENT_INTERVAL)
        {
            return;
        }
        let last = self
            .last_posted
            .as_ref()
            .map(|(tag, last, _)| (*tag, last.stage()));
        let mut mailbox = open(&self.mailbox);
        mailbox.unsent.insert(upgrade, status.clone());
        if last != Some((upgrade, status.stage())) && mailbox.transitions.len() < MAX_UNSENT_EVENTS
        {
            mailbox.transitions.push_back((upgrade, status.clone()));
        }
        self.last_posted = Some((upgrade, status, Instant::now()));
        _ = self.bell.try_send(());
    }

    /// Waits until all that was posted has arrived or been refused for good.
    pub fn flush(&self, patience: Duration) -> Result<()> {
        let deadline = Deadline::after(patience);
        let grace = Deadline::after(Duration::from_secs(1));
        // Cuts a back-off short: the apiserver may just have come back.
        _ = self.bell.try_send(());
        loop {
            let is_late =
                deadline.has_passed() || wait::check_signal().is_err() && grace.has_passed();
            let mailbox = open(&self.mailbox);
            if mailbox.unsent.is_empty() && (is_late || mailbox.transitions.is_empty()) {
                return Ok(());
            }
            if is_late {
                let trouble = mailbox
                    .trouble
                    .as_deref()
                    .unwrap_or("the apiserver does not answer");
                fail!(ApiserverUnavailable, "status not reported: {trouble}");
            }
            drop(mailbox);
            thread::sleep(TICK / 5);
        }
    }
}

struct Courier {
    client: Arc<Client>,
    namespace: String,
    mailbox: Weak<Mutex<Mailbox>>,
    /// The phase and reason that the cluster last heard, from any pass.
    announced: BTreeMap<Tag, Value>,
}

impl Courier {
    fn work(mut self, rings: &Receiver<()>) {
        let mut backoff = Backoff::new();
        while let Some(mailbox) = self.mailbox.upgrade() {
            let (unsent, transitions) = {
                let mailbox = open(&mailbox);
                (mailbox.unsent.clone(), mailbox.transitions.clone())
            };
            let mut all_sent = true;
            for (upgrade, status) in &unsent {
                all_sent &= self.deliver(&mailbox, *upgrade, status);
            }
            for (upgrade, status) in transitions.iter().filter(|_| all_sent) {
                self.announce(*upgrade, status);
                open(&mailbox).transitions.pop_front();
            }
            drop(mailbox);
            if all_sent {
                backoff = Backoff::new();
                _ = rings.recv();
            } else {
                _ = rings.recv_timeout(backoff.next_pause());
            }
        }
    }

    /// An Event gets one try, and only if its OSUpgrade still exists.
    fn announce(&mut self, upgrade: Tag, status: &Status) {
        if let Some(last) = self.announced.get_mut(&upgrade)
            && (std::mem::replace(last, status.stage()) != status.stage() || status.is_setback())
            && let Err(error) = event::record(&self.client, upgrade, status)
        {
            debug!("cannot record an Event: {error:#}");
        }
    }

    /// Whether there is no need to try again.
    fn deliver(&mut self, mailbox: &Mutex<Mailbox>, upgrade: Tag, status: &Status) -> bool {
        let known = open(mailbox).objects.remove(&upgrade);
        let sent = self.send(known, upgrade, status);
        let mut mailbox = open(mailbox);
        match sent {
            Ok(object) => {
                mailbox
                    .objects
                    .extend(object.map(|object| (upgrade, object)));
                mailbox.trouble = None;
            }
            Err(error) if Reason::of(&error).is_passing() => {
                let trouble = format!("{error:#}");
                if mailbox.trouble.replace(trouble.clone()).is_none() {
                    warn!("cannot report yet: {trouble}");
                }
                return false;
            }
            Err(error) => warn!("cannot report: {error:#}"),
        }
        if mailbox.unsent.get(&upgrade) == Some(status) {
            mailbox.unsent.remove(&upgrade);
        }
        true
    }

    /// After any failure the object is read again, since the outcome of the
    /// request is unknown. `None` if the OSUpgrade is gone.
    fn send(
        &mut self,
        known: Option<ProgressObject>,
        tag: Tag,
        status: &Status,
    ) -> Result<Option<ProgressObject>> {
        let object = match known {
            Some(object) => object,
            None => match Upgrade::list(&self.client)?.iter().find(|u| u.tag() == tag) {
                Some(upgrade) => ProgressObject::open(&self.client, &self.namespace, upgrade)?,
                None => return Ok(None),
            },
        };
        self.announced.entry(tag).or_insert(object.stage());
        object.update(&self.client, status).map(Some)
    }
}
