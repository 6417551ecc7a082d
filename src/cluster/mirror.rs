//! A copy of some objects, which a thread keeps current by list and watch.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use log::debug;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Client, Lock, Node, NodeLabels, Upgrade, lock, upgrade};
use crate::wait::Backoff;

/// etcd stores no object of even half this size.
const MAX_LINE: u64 = 4 << 20;

/// A watch that has lasted this long was no failure.
const HEALTHY: Duration = Duration::from_secs(30);

/// The thread ends at the first line that it reads after this is dropped.
pub struct Mirror<T>(Arc<Mutex<Reflection<T>>>);

/// By name; `None` until the first list.
type Items<T> = Option<BTreeMap<String, T>>;

struct Reflection<T> {
    items: Items<T>,
    revision: u64,
}

/// What is kept of an object. Only a change in that counts as one.
pub trait Mirrored: DeserializeOwned + PartialEq + Clone + Send + 'static {
    fn name(&self) -> &str;
}

impl Mirror<Upgrade> {
    pub fn of_upgrades(client: Arc<Client>) -> Self {
        Self::start(client, upgrade::COLLECTION.into())
    }
}

impl Mirror<Lock> {
    pub fn of_locks(client: Arc<Client>) -> Self {
        Self::start(client, lock::COLLECTION.into())
    }
}

impl<T: Mirrored> Mirror<T> {
    pub fn start(client: Arc<Client>, path: String) -> Self {
        let reflection = Arc::new(Mutex::new(Reflection {
            items: None,
            revision: 0,
        }));
        let keeper = Keeper {
            client,
            path,
            reflection: Arc::downgrade(&reflection),
        };
        thread::spawn(move || keeper.work());
        Self(reflection)
    }

    /// Grows with each change.
    pub fn revision(&self) -> u64 {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .revision
    }

    pub fn items(&self) -> Option<Vec<T>> {
        let reflection = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Some(reflection.items.as_ref()?.values().cloned().collect())
    }
}

struct Keeper<T> {
    client: Arc<Client>,
    path: String,
    reflection: Weak<Mutex<Reflection<T>>>,
}

impl<T: Mirrored> Keeper<T> {
    /// After any failure, a 410 among them, it starts again with a list.
    fn work(self) {
        let mut backoff = Backoff::new();
        while self.reflection.strong_count() > 0 {
            let start = Instant::now();
            let Err(error) = self.follow();
            debug!("watching {}: {error:#}", self.path);
            if start.elapsed() > HEALTHY {
                backoff = Backoff::new();
            }
            thread::sleep(backoff.next_pause());
        }
    }

    fn follow(&self) -> Result<std::convert::Infallible> {
        let (items, mut version) = self.client.list_with_version::<T>(&self.path)?;
        let listed = Some(
            items
                .into_iter()
                .map(|item| (item.name().into(), item))
                .collect(),
        );
        self.change(|items| Ok(std::mem::replace(items, listed.clone()) != listed))?;
        loop {
            let start = Instant::now();
            let mut lines = BufReader::new(self.client.watch(&self.path, &version)?);
            while let Some(event) = Event::read(&mut lines)? {
                version = event.version()?;
                self.change(|items| event.apply(items))?;
            }
            ensure!(start.elapsed() > HEALTHY, "the watch ended early");
        }
    }

    /// `edit` returns whether it changed anything.
    fn change(&self, edit: impl FnOnce(&mut Items<T>) -> Result<bool>) -> Result<()> {
        let reflection = self
            .reflection
            .upgrade()
            .context("it is no longer needed")?;
        let mut reflection = reflection.lock().unwrap_or_else(PoisonError::into_inner);
        reflection.revision += u64::from(edit(&mut reflection.items)?);
        Ok(())
    }
}

#[derive(Deserialize)]
pub struct Event {
    r#type: String,
    object: Value,
}

impl Event {
    /// `None` at the end of the stream.
    pub fn read(lines: &mut impl BufRead) -> Result<Option<Self>> {
        let mut line = Vec::new();
        let length = lines.take(MAX_LINE).read_until(b'\n', &mut line)?;
        ensure!(
            (length as u64) < MAX_LINE,
            "a line of the watch is over 4 MiB"
        );
        Ok((length > 0)
            .then(|| serde_json::from_slice(&line))
            .transpose()?)
    }

    /// Returns whether it changed anything.
    pub fn apply<T: Mirrored>(&self, items: &mut Items<T>) -> Result<bool> {
        if self.r#type == "BOOKMARK" {
            return Ok(false);
        }
        let (item, items) = (T::deserialize(&self.object)?, items.get_or_insert_default());
        Ok(match self.r#type.as_str() {
            "DELETED" => items.remove(item.name()).is_some(),
            _ => items.insert(item.name().into(), item.clone()) != Some(item),
        })
    }

    /// An error arrives inside an answer that began with 200.
    pub fn version(&self) -> Result<String> {
        match self.object["metadata"]["resourceVersion"].as_str() {
            Some(version) if self.r#type != "ERROR" => Ok(version.into()),
            _ => bail!("the watch says {} {}", self.r#type, self.object["message"]),
        }
    }
}

impl Mirrored for Upgrade {
    fn name(&self) -> &str {
        &self.metadata.name
    }
}

impl Mirrored for Lock {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Mirrored for Node {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Mirrored for NodeLabels {
    fn name(&self) -> &str {
        &self.0
    }
}
