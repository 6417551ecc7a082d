//! Keeps a set of objects up to date, by listing them and then watching them for changes.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use log::debug;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Client;
use super::object::{Listing, Object};
use crate::wait::{self, Backoff};

/// The greatest size of one line of a watch. etcd stores no object of even half this size.
const MAX_LINE: u64 = 4 << 20;

/// A watch that has lasted this long has worked, so the next one starts without a long pause.
const MIN_HEALTHY_DURATION: Duration = Duration::from_secs(30);

/// Passes the objects at `path` to `on_change`, at first and whenever the fields that `T` keeps of
/// them change, until the work is cancelled. After any failure, including a 410, it lists the
/// objects again.
pub fn watch<T: Object>(client: &Client, path: &str, on_change: impl Fn(Listing<T>)) {
    let send = |items: &[T], version: &str| {
        let (items, version) = (items.to_vec(), version.into());
        on_change(Listing { items, version })
    };
    let mut backoff = Backoff::new();
    while !wait::is_cancelled() {
        let start = Instant::now();
        let Err(error) = follow(client, path, &send);
        debug!("watching {path}: {error:#}");
        if start.elapsed() > MIN_HEALTHY_DURATION {
            backoff.reset();
        }
        _ = wait::sleep(backoff.next_pause());
    }
}

/// Lists the objects, and then watches them until something fails.
fn follow<T: Object>(
    client: &Client,
    path: &str,
    send: &impl Fn(&[T], &str),
) -> Result<std::convert::Infallible> {
    let Listing {
        items: listed,
        mut version,
    } = client.list::<T>(path)?;
    let mut items = Vec::new();
    for item in listed {
        put(&mut items, item);
    }
    send(&items, &version);
    loop {
        let start = Instant::now();
        let mut lines = BufReader::new(client.watch::<T>(path, &version)?);
        while let Some(event) = WatchEvent::read(&mut lines)? {
            version = event.version()?;
            if event.apply(&mut items)? {
                send(&items, &version);
            }
        }
        ensure!(
            start.elapsed() > MIN_HEALTHY_DURATION,
            "the watch ended early"
        );
    }
}

/// Finds `item` by its name among `items`, which have to be sorted by name.
fn position<T: Object>(items: &[T], item: &T) -> Result<usize, usize> {
    items.binary_search_by_key(&item.name(), T::name)
}

/// Adds or replaces an item, and returns whether that changed anything.
fn put<T: Object>(items: &mut Vec<T>, item: T) -> bool {
    match position(items, &item) {
        Ok(index) if items[index] == item => return false,
        Ok(index) => items[index] = item,
        Err(index) => items.insert(index, item),
    }
    true
}

/// One line of a watch. It says that an object was added, modified or deleted, or it is a bookmark
/// or an error.
#[derive(Deserialize)]
pub struct WatchEvent {
    r#type: String,
    object: Box<RawValue>,
}

impl WatchEvent {
    /// Reads the next event, or returns `None` at the end of the stream.
    pub fn read(lines: &mut impl BufRead) -> Result<Option<Self>> {
        let mut line = Vec::new();
        let mut lines = lines.take(MAX_LINE);
        loop {
            wait::check_cancelled()?;
            match lines
                .read_until(b'\n', &mut line)
                .map_err(ureq::Error::from)
            {
                Err(ureq::Error::Timeout(ureq::Timeout::PerRead)) => {}
                read => break read.map(drop)?,
            }
        }
        ensure!(lines.limit() > 0, "a line of the watch is over 4 MiB");
        let event = (!line.is_empty()).then(|| serde_json::from_slice(&line));
        Ok(event.transpose()?)
    }

    /// Applies the event to `items`, which are sorted by name. Returns whether they have changed.
    pub fn apply<T: Object>(&self, items: &mut Vec<T>) -> Result<bool> {
        if self.r#type == "BOOKMARK" {
            return Ok(false);
        }
        let item = serde_json::from_slice::<T>(self.object.get().as_bytes())?;
        Ok(match self.r#type.as_str() {
            "DELETED" => position(items, &item)
                .map(|index| items.remove(index))
                .is_ok(),
            _ => put(items, item),
        })
    }

    /// Returns the `resourceVersion` from which the watch can continue. Fails on an `ERROR` event,
    /// which is how an error arrives once the answer has begun with status 200.
    pub fn version(&self) -> Result<String> {
        let object: Value = serde_json::from_slice(self.object.get().as_bytes())?;
        match object["metadata"]["resourceVersion"].as_str() {
            Some(version) if self.r#type != "ERROR" => Ok(version.into()),
            _ => bail!("the watch says {} {}", self.r#type, object["message"]),
        }
    }
}
