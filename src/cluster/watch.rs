//! Keeps a set of objects up to date, by listing them and then watching them for changes.
//!
//! A watch that has ended or was cut resumes from its last `resourceVersion`, which is cheaper than
//! a list. That is wrong if etcd has been restored meanwhile: the apiserver accepts the version,
//! and never sends the changes that the restore has made. So the objects are listed again whenever
//! the apiserver may have been away for long enough.

use std::io::{BufRead, BufReader, ErrorKind, Read};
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

/// Watching has worked if it has lasted this long, so the next list follows without a long pause.
const MIN_HEALTHY_DURATION: Duration = Duration::from_secs(30);
/// A watch that ends sooner than this has failed, and is not resumed.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A watch resumes only if the apiserver accepts it within this time. Restoring etcd and starting
/// the apiserver take longer, but a load balancer may hold the connection until they are done.
const LONGEST_GAP: Duration = Duration::from_secs(3);
/// A node that was out of reach learns of a cut late, and may have missed a restore. So a watch
/// that was first cut this long ago is not resumed again.
const TRUST_AFTER_CUT: Duration = Duration::from_secs(5 * 60);

/// Passes the objects at `path` to `on_change`, at first and whenever the fields that `T` keeps of
/// them change, until the work is cancelled. After any failure other than a cut, including a 410,
/// it lists the objects again.
pub fn watch<T: Object>(client: &Client, path: &str, on_change: impl Fn(Listing<T>)) {
    let mut backoff = Backoff::new();
    while !wait::is_cancelled() {
        let start = Instant::now();
        let Err(error) = follow(client, path, &on_change);
        debug!("watching {path}: {error:#}");
        if start.elapsed() > MIN_HEALTHY_DURATION {
            backoff.reset();
        }
        _ = wait::sleep(backoff.next_pause());
    }
}

/// Lists the objects, and then watches them until they have to be listed again.
fn follow<T: Object>(
    client: &Client,
    path: &str,
    on_change: &impl Fn(Listing<T>),
) -> Result<std::convert::Infallible> {
    let mut all = client.list::<T>(path)?;
    for item in std::mem::take(&mut all.items) {
        put(&mut all.items, item);
    }
    on_change(all.clone());
    let mut stream = client.watch::<T>(path, &all.version)?;
    let mut first_cut = None;
    loop {
        let start = Instant::now();
        match apply_events(stream, &mut all, on_change) {
            Err(error) if is_cut(&error) => _ = first_cut.get_or_insert(Instant::now()),
            ended => ended?,
        }
        let end = Instant::now();
        ensure!(end - start > SHORTEST_WATCH, "the watch ended early");
        let is_trusted = first_cut.is_none_or(|cut| end - cut < TRUST_AFTER_CUT);
        ensure!(is_trusted, "the watch was cut some minutes ago");
        stream = client.watch::<T>(path, &all.version)?;
        ensure!(end.elapsed() < LONGEST_GAP, "the watch resumed late");
    }
}

/// Applies the events of one watch to `all`, until the watch ends.
fn apply_events<T: Object>(
    stream: impl Read,
    all: &mut Listing<T>,
    on_change: &impl Fn(Listing<T>),
) -> Result<()> {
    let mut lines = BufReader::new(stream);
    while let Some(event) = WatchEvent::read(&mut lines)? {
        all.version = event.version()?;
        if event.apply(&mut all.items)? {
            on_change(all.clone());
        }
    }
    Ok(())
}

/// Whether the other side has closed the connection in mid-answer, as a load balancer does. A reset
/// does not count, because it may be the answer to a connection that died long ago.
fn is_cut(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ureq::Error::Io(io)) if io.kind() == ErrorKind::UnexpectedEof)
}

/// Finds `item` among `items`, which have to be sorted by their keys.
fn position<T: Object>(items: &[T], item: &T) -> Result<usize, usize> {
    items.binary_search_by_key(&item.key(), T::key)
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

    /// Applies the event to `items`, which are sorted by key. Returns whether they have changed.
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
