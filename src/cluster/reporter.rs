//! Sends statuses from a thread of its own, so that a slow or absent
//! apiserver holds up no write, reboot or fallback.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::warn;

use super::{Client, ProgressObject, Status, Upgrade};
use crate::fault::Reason;
use crate::release::Tag;
use crate::wait::{self, Backoff, Deadline, TICK};

/// The least time between two reports that differ only in their percentage.
const PERCENT_INTERVAL: Duration = Duration::from_secs(5);

/// OSUpgrades are told apart by their tag, which is all that a slot record
/// remembers across a reboot.
pub struct Reporter {
    mailbox: Arc<Mutex<Mailbox>>,
    thread: thread::Thread,
    last_posted: Option<(Tag, Status, Instant)>,
}

#[derive(Default)]
struct Mailbox {
    /// Only the latest status of each OSUpgrade is worth sending.
    unsent: BTreeMap<Tag, Status>,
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
        };
        Self {
            mailbox,
            thread: thread::spawn(move || courier.work()).thread().clone(),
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
        open(&self.mailbox).unsent.insert(upgrade, status.clone());
        self.last_posted = Some((upgrade, status, Instant::now()));
        self.thread.unpark();
    }

    /// Waits until all that was posted has arrived or been refused for good.
    pub fn flush(&self, patience: Duration) -> Result<()> {
        let deadline = Deadline::after(patience);
        let grace = Deadline::after(Duration::from_secs(1));
        // Cuts a back-off short: the apiserver may just have come back.
        self.thread.unpark();
        while !open(&self.mailbox).unsent.is_empty() {
            if deadline.has_passed() || wait::check_signal().is_err() && grace.has_passed() {
                let trouble = open(&self.mailbox).trouble.clone();
                let trouble = trouble.unwrap_or("the apiserver does not answer".into());
                return Err(
                    Reason::ApiserverUnavailable.error(format!("status not reported: {trouble}"))
                );
            }
            thread::sleep(TICK / 5);
        }
        Ok(())
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.mailbox = Arc::default();
        self.thread.unpark();
    }
}

struct Courier {
    client: Arc<Client>,
    namespace: String,
    mailbox: Weak<Mutex<Mailbox>>,
}

impl Courier {
    fn work(self) {
        let mut backoff = Backoff::new();
        while let Some(mailbox) = self.mailbox.upgrade() {
            let unsent = open(&mailbox).unsent.clone();
            let mut all_sent = true;
            for (upgrade, status) in &unsent {
                all_sent &= self.deliver(&mailbox, *upgrade, status);
            }
            drop(mailbox);
            if all_sent {
                backoff = Backoff::new();
                thread::park();
            } else {
                thread::park_timeout(backoff.next_pause());
            }
        }
    }

    /// Whether there is no need to try again.
    fn deliver(&self, mailbox: &Mutex<Mailbox>, upgrade: Tag, status: &Status) -> bool {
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
        &self,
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
        object.update(&self.client, status).map(Some)
    }
}
