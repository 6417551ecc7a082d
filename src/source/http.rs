//! One HTTP download, over as many connections as it takes.

use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::warn;
use ureq::BodyReader;

use super::{Attempt, Authenticity, END, Reference, Source};
use crate::config;
use crate::fault::{Reason, fail};
use crate::host::pace::Pace;
use crate::host::traffic::FETCHED;
use crate::net::{self, Web};
use crate::release::Digest;
use crate::wait::{self, Backoff};

/// How long a 404 or 403 in mid-download may be a restarting server's.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

/// How long to try to learn whether a body of unknown length really ended.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Download {
    web: Web,
    reference: Option<Reference>,
    /// The digest of a registry's file, once the manifest has been read.
    blob: Option<Digest>,
    attempt: Attempt,
    /// How long to wait for each byte after the first.
    give_up_after: Duration,
    trickle_window: Duration,
    /// The time spent reading since the download last made real progress, and the bytes since.
    starved: (Duration, u64),
    pace: Pace,
    connection: Option<Connection>,
    /// The range that is being read.
    offset: u64,
    until: u64,
    length: Option<u64>,
    /// Where a body last ended that may just as well have been cut off.
    unconfirmed_end: Option<u64>,
    trust_ranges: bool,
    has_sent_range: bool,
    /// The file's first bytes. An answer that begins with others is not the file.
    start: [Option<u8>; 32],
    /// Whether the first answer called itself HTML, as some servers' files all do.
    is_typed_as_page: Option<bool>,
}

struct Connection {
    body: BodyReader<'static>,
    position: u64,
    /// Of the range that it carries; `None` if it carries the whole file.
    end: Option<u64>,
    /// A chunked, whole body cannot end early without an error.
    ends_reliably: bool,
}

impl Download {
    pub fn new(
        mut web: Web,
        reference: Option<Reference>,
        settings: &config::DownloadSettings,
        attempt: Attempt,
    ) -> Self {
        web.bypasses_caches = attempt.is_repeat;
        Self {
            web,
            reference,
            blob: None,
            starved: Default::default(),
            attempt,
            give_up_after: settings.give_up_after.0,
            trickle_window: net::trickle_window(settings),
            pace: Pace::new(settings.limit),
            connection: None,
            offset: 0,
            until: END,
            length: None,
            unconfirmed_end: None,
            trust_ranges: true,
            has_sent_range: false,
            start: [None; 32],
            is_typed_as_page: None,
        }
    }

    fn timeout(&self, error: &anyhow::Error) -> Duration {
        self.give_up_after
            .min(match (self.offset, Reason::of(error).is_transient()) {
                (0, _) if self.web.retry_after_left().is_some() => self.attempt.timeout_if_busy,
                (0, true) => self.attempt.timeout,
                (0, false) => Duration::ZERO,
                (offset, _) if self.unconfirmed_end == Some(offset) => PROBE_TIMEOUT,
                (_, true) => Duration::MAX,
                (_, false) => REFUSAL_TIMEOUT,
            })
    }

    /// A server that sends a few bytes on each connection must not keep a download going for ever.
    fn note_progress(&mut self, time: Duration, count: usize) {
        let (time, bytes) = (self.starved.0 + time, self.starved.1 + count as u64);
        let is_enough = bytes >= net::minimum_bytes(time);
        self.starved = if is_enough {
            Default::default()
        } else {
            (time, bytes)
        };
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while ![self.length, Some(self.until)].contains(&Some(self.offset)) {
            wait::check_cancelled()?;
            let Some(mut connection) = self.connection.take() else {
                self.connect()?;
                continue;
            };
            // A server that ignores Range repeats what is already here.
            let repeated = self.offset - connection.position;
            let wanted = match repeated {
                0 => self.until - self.offset,
                _ => repeated,
            };
            let wanted = wanted.min(self.pace.step(buffer.len()) as u64) as usize;
            let count = match connection.body.read(&mut buffer[..wanted]) {
                Ok(0) => {
                    self.body_ended(&connection)?;
                    continue;
                }
                Ok(count) => count,
                Err(error) => fail!(DownloadFailed, "lost {}: {error}", self.web.url),
            };
            self.check_start(connection.position, &buffer[..count])?;
            connection.position += count as u64;
            FETCHED.add(count);
            std::thread::sleep(self.pace.pause_after(count));
            if connection.end == Some(connection.position) {
                // Meeting the body's end frees the connection for the next range.
                _ = connection.body.read(&mut [0]);
                self.unconfirmed_end = connection.end.filter(|_| self.length.is_none());
            } else {
                self.connection = Some(connection);
            }
            if repeated == 0 {
                return Ok(count);
            }
        }
        Ok(0)
    }

    fn check_start(&mut self, position: u64, bytes: &[u8]) -> Result<()> {
        let known = self
            .start
            .iter_mut()
            .skip(position.min(u8::MAX.into()) as usize);
        if known
            .zip(bytes)
            .any(|(known, byte)| known.get_or_insert(*byte) != byte)
        {
            fail!(
                SourceUnavailable,
                "{} now begins with other bytes",
                self.web.url
            );
        }
        Ok(())
    }

    /// A body that ends with its connection looks complete even if that was
    /// reset, so its end is believed only the second time.
    fn body_ended(&mut self, connection: &Connection) -> Result<()> {
        if self.length.is_some() || connection.position < self.offset {
            fail!(DownloadFailed, "{} ended early", self.web.url);
        }
        if connection.ends_reliably || self.unconfirmed_end == Some(self.offset) {
            self.length = Some(self.offset);
        }
        self.unconfirmed_end = Some(self.offset);
        Ok(())
    }

    fn connect(&mut self) -> Result<()> {
        if let (Some(reference), None) = (&self.reference, self.blob) {
            self.blob = Some(reference.aim(&mut self.web)?);
        }
        let asked = (self.offset, Some(self.until).filter(|&until| until != END));
        let response = self.web.get(self.trust_ranges.then_some(asked))?;
        let url = &self.web.url;
        let range = net::header(&response, "Content-Range").and_then(content_range);
        let (start, end, length) = match (response.status().as_u16(), range) {
            (200, _) => (0, None, response.body().content_length()),
            (206, Some((range, length))) if range.contains(&self.offset) => {
                self.has_sent_range = true;
                (range.start, Some(range.end), length)
            }
            (416, _) if self.unconfirmed_end == Some(self.offset) => {
                (self.offset, None, Some(self.offset))
            }
            (206 | 400 | 416 | 501, _) if self.trust_ranges => {
                self.trust_ranges = false;
                if self.offset > 0 {
                    warn!("{url} did not send the range that was asked for");
                }
                return Ok(());
            }
            _ => return Err(self.web.refusal(response.status())),
        };
        let kind = net::header(&response, "Content-Type").unwrap_or_default();
        let is_page = kind.starts_with("text/html") && response.status().is_success();
        if !*self.is_typed_as_page.get_or_insert(is_page) && is_page {
            fail!(
                DownloadFailed,
                "{url} sent a web page in place of the image"
            );
        }
        if let Some(length) = length {
            if self.length.is_some_and(|known| known != length) || length < self.offset {
                fail!(
                    SourceUnavailable,
                    "{url} changed its size during the download"
                );
            }
            self.length = Some(length);
        }
        let chunked = net::header(&response, "Transfer-Encoding").is_some();
        self.connection = Some(Connection {
            ends_reliably: chunked && response.status() == 200,
            position: start,
            end,
            body: response.into_body().into_reader(),
        });
        Ok(())
    }
}

impl Source for Download {
    /// Gives up only after a span in which next to nothing new came.
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let offset = range.start;
        (self.offset, self.until) = (offset, range.end);
        // A server that has begun to ignore Range is read on, not asked again.
        self.connection
            .take_if(|open| open.position > offset || open.position < offset && open.end.is_some());
        if self.starved.0 > self.trickle_window {
            let url = &self.web.url;
            fail!(
                DownloadFailed,
                "gave up the download at byte {offset}: {url} is too slow"
            );
        }
        let since = Instant::now();
        let mut backoff = Backoff::new();
        loop {
            let error = match self.try_read(buffer) {
                Err(error) => error,
                Ok(count) => {
                    self.note_progress(since.elapsed(), count);
                    return Ok(count);
                }
            };
            let timeout = self
                .timeout(&error)
                .min(self.trickle_window.saturating_sub(self.starved.0));
            let left = timeout.saturating_sub(since.elapsed());
            let (error, asked) = match self.web.retry_after_left() {
                Some((asked, _)) => {
                    let seconds = asked.as_secs_f32().ceil();
                    (
                        Reason::DownloadFailed.error(format!("{error} of {seconds}s")),
                        asked,
                    )
                }
                None => (error, Duration::ZERO),
            };
            if left <= asked || wait::is_cancelled() {
                return Err(match self.offset {
                    0 => error,
                    offset => error.context(format!("gave up the download at byte {offset}")),
                });
            }
            match self.offset {
                0 => warn!("{error:#}; trying again"),
                offset => warn!("{error:#}; resuming at byte {offset}"),
            }
            wait::sleep(backoff.next_pause().min(left).max(asked))?;
        }
    }

    fn length(&self) -> Option<u64> {
        self.length
    }

    fn authenticity(&self) -> Authenticity {
        match (
            self.reference.as_ref().zip(self.blob),
            self.web.has_left_trusted_path,
        ) {
            (Some((reference, blob)), has_left_trusted_path)
                if reference.is_pinned() || has_left_trusted_path && reference.is_trusted() =>
            {
                Authenticity::IfFileHas(blob)
            }
            (_, true) => Authenticity::Unprotected,
            (_, false) => Authenticity::Trusted,
        }
    }

    fn reopen_for_parts(&self) -> Option<Box<dyn Source>> {
        let another = Self {
            web: self.web.clone(),
            reference: self.reference.clone(),
            pace: self.pace.clone(),
            connection: None,
            ..*self
        };
        self.has_sent_range.then(|| Box::new(another) as _)
    }
}

/// The range and, unless it is `*`, the total of `bytes 5-9/10`.
fn content_range(value: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let end = last.parse::<u64>().ok()?.checked_add(1)?;
    Some((first.parse().ok()?..end, total.parse().ok()))
}
