//! Downloads one file over HTTP, with as many connections as that takes.

use std::io::Read;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::warn;
use ureq::http::Response;
use ureq::{Body, BodyReader};

use super::{Attempt, Authenticity, END, Reference, Source};
use crate::config;
use crate::fault::{Reason, fail};
use crate::host::pace::RateLimiter;
use crate::host::traffic::FETCHED;
use crate::net::{self, Web};
use crate::release::Digest;
use crate::wait::{self, Backoff};

/// How long a refusal such as 404 or 403 is retried in the middle of a download. It may come from a
/// server that is restarting.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(20);

/// How long to keep asking the server whether a body of unknown length has really ended.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// A file on a web server or in a registry. A read that fails is retried, and resumes at the byte
/// where it stopped.
pub struct Download {
    web: Web,
    /// The file's name in a registry, or `None` if the file is on a plain web server.
    reference: Option<Reference>,
    /// The digest of a registry's file, once the manifest has been read.
    blob: Option<Digest>,
    attempt: Attempt,
    /// How long to wait for each byte after the first.
    give_up_after: Duration,
    /// How long the download may stay below the minimum rate.
    trickle_window: Duration,
    /// The time that reads have taken since the download last met the minimum rate, and the bytes
    /// that have arrived in that time.
    shortfall: (Duration, u64),
    pace: RateLimiter,
    /// The response whose body is being read, if one is open.
    open_response: Option<OpenResponse>,
    /// The start of the range that is being read.
    offset: u64,
    /// The end of the range that is being read.
    until: u64,
    /// The length of the file, once it is known.
    length: Option<u64>,
    /// The offset at which a body of unknown length has last ended. The file may end there, or the
    /// body may have been cut off.
    unconfirmed_end: Option<u64>,
    /// Whether requests have a Range header. That stops once the server has refused a range, or has
    /// sent a wrong one.
    asks_for_ranges: bool,
    /// Whether the server has ever answered with the range that it was asked for.
    has_sent_range: bool,
    /// The file's first bytes, as far as they have arrived. A later response that begins with other
    /// bytes is not the same file.
    start: [Option<u8>; 32],
    /// Whether the first response had the type `text/html`, which some servers give to all files.
    was_first_response_html: Option<bool>,
    /// Whether the first response had a `Content-Encoding`.
    was_first_response_encoded: Option<bool>,
}

/// A response whose body has not been read to its end.
struct OpenResponse {
    body: BodyReader<'static>,
    /// The offset in the file of the body's next byte.
    position: u64,
    /// The end of the range that the body carries, or `None` if it carries the whole file.
    end: Option<u64>,
    /// Whether the end of the body proves the end of the file. That is so for a chunked body with
    /// the whole file, which cannot end early without an error.
    ends_reliably: bool,
}

impl Download {
    /// Prepares a download, and sends no request yet.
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
            shortfall: Default::default(),
            attempt,
            give_up_after: settings.give_up_after.0,
            trickle_window: net::trickle_window(settings),
            pace: RateLimiter::new(settings.limit),
            open_response: None,
            offset: 0,
            until: END,
            length: None,
            unconfirmed_end: None,
            asks_for_ranges: true,
            has_sent_range: false,
            start: [None; 32],
            was_first_response_html: None,
            was_first_response_encoded: None,
        }
    }

    /// Returns how long a read that has failed with `error` is retried.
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

    /// Records that a read of `count` bytes has taken `time`. A server that sends a few bytes on
    /// each connection must not keep a download going for ever.
    fn note_progress(&mut self, time: Duration, count: usize) {
        let (time, bytes) = (self.shortfall.0 + time, self.shortfall.1 + count as u64);
        let is_enough = bytes >= net::minimum_bytes(time);
        self.shortfall = if is_enough {
            Default::default()
        } else {
            (time, bytes)
        };
    }

    /// Reads the next bytes of the current range, and sends a request if no response is open. It
    /// does not retry after an error.
    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        while ![self.length, Some(self.until)].contains(&Some(self.offset)) {
            wait::check_cancelled()?;
            let Some(mut open_response) = self.open_response.take() else {
                self.send_request()?;
                continue;
            };
            // A server that ignores Range repeats bytes that have arrived already. They are
            // discarded.
            let repeated = self.offset - open_response.position;
            let wanted = match repeated {
                0 => self.until - self.offset,
                _ => repeated,
            };
            let wanted = wanted.min(self.pace.step(buffer.len()) as u64) as usize;
            let count = match open_response.body.read(&mut buffer[..wanted]) {
                Ok(0) => {
                    self.body_ended(&open_response)?;
                    continue;
                }
                Ok(count) => count,
                Err(error) => fail!(
                    DownloadFailed,
                    "lost the connection to {}: {error}",
                    self.web.url
                ),
            };
            self.check_start(open_response.position, &buffer[..count])?;
            open_response.position += count as u64;
            FETCHED.add(count);
            std::thread::sleep(self.pace.pause_after(count));
            if open_response.end == Some(open_response.position) {
                // Reading the end of the body frees the connection for the next range.
                _ = open_response.body.read(&mut [0]);
                self.unconfirmed_end = open_response.end.filter(|_| self.length.is_none());
            } else {
                self.open_response = Some(open_response);
            }
            if repeated == 0 {
                return Ok(count);
            }
        }
        Ok(0)
    }

    /// Remembers the file's first bytes, and fails if `bytes`, which lie at `position`, contradict
    /// those that came before.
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
                "{} has changed during the download: it now begins with other bytes",
                self.web.url
            );
        }
        Ok(())
    }

    /// Handles the end of a body, and fails if the file is known to be longer.
    ///
    /// A body that ends with its connection looks complete even if that connection was reset. So
    /// its end counts as the file's end only when a second body ends at the same offset.
    fn body_ended(&mut self, open_response: &OpenResponse) -> Result<()> {
        if self.length.is_some() || open_response.position < self.offset {
            fail!(
                DownloadFailed,
                "the response from {} ended early",
                self.web.url
            );
        }
        if open_response.ends_reliably || self.unconfirmed_end == Some(self.offset) {
            self.length = Some(self.offset);
        }
        self.unconfirmed_end = Some(self.offset);
        Ok(())
    }

    /// Requests the current range, and keeps the response. If the server mishandles the range, this
    /// turns ranges off and keeps no response, so that the caller asks again.
    fn send_request(&mut self) -> Result<()> {
        if let (Some(reference), None) = (&self.reference, self.blob) {
            self.blob = Some(reference.resolve_blob(&mut self.web)?);
        }
        let asked = (self.offset, Some(self.until).filter(|&until| until != END));
        let response = self.web.get(self.asks_for_ranges.then_some(asked))?;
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
            (206 | 400 | 416 | 501, _) if self.asks_for_ranges => {
                self.asks_for_ranges = false;
                if self.offset > 0 {
                    warn!("{url} did not send the range that was asked for");
                }
                return Ok(());
            }
            _ => return Err(self.web.refusal(response)),
        };
        let kind = net::header(&response, "Content-Type").unwrap_or_default();
        let is_page = kind.starts_with("text/html") && response.status().is_success();
        if !*self.was_first_response_html.get_or_insert(is_page) && is_page {
            fail!(
                DownloadFailed,
                "{url} sent a web page in place of the image"
            );
        }
        if response.status().is_success() {
            self.check_encoding(&response, end.map(|end| end - start))?;
        }
        if let Some(length) = length {
            if self.length.is_some_and(|known| known != length) || length < self.offset {
                fail!(
                    SourceUnavailable,
                    "{} changed its size during the download",
                    self.web.url
                );
            }
            self.length = Some(length);
        }
        let chunked = net::header(&response, "Transfer-Encoding").is_some();
        self.open_response = Some(OpenResponse {
            ends_reliably: chunked && response.status() == 200,
            position: start,
            end,
            body: response.into_body().into_reader(),
        });
        Ok(())
    }

    /// Fails if the response has a `Content-Encoding`, unless that only describes a file which is
    /// stored compressed. Such a file is passed on as it is, and is decoded like any other image.
    /// `range_length` is the length of the range that the response announces.
    ///
    /// A server that compresses on the fly gives itself away: it sends no length, or one that does
    /// not fit the range, or it encodes only some responses. Its bytes cannot be resumed. A
    /// registry's blob is never encoded, since its digest is that of the bytes as they were pushed.
    fn check_encoding(
        &mut self,
        response: &Response<Body>,
        range_length: Option<u64>,
    ) -> Result<()> {
        let encoding = net::content_encoding(response);
        let is_encoded = encoding.is_some();
        let is_consistent =
            *self.was_first_response_encoded.get_or_insert(is_encoded) == is_encoded;
        let length = response.body().content_length();
        let is_stored = matches!(encoding.as_deref(), Some("gzip" | "x-gzip" | "xz" | "zstd"))
            && length.is_some_and(|length| range_length.is_none_or(|it| it == length))
            && self.reference.is_none();
        if !is_consistent || is_encoded && !is_stored {
            let how = match encoding {
                Some(encoding) => format!("with Content-Encoding: {encoding}"),
                None => "with a Content-Encoding only at times".into(),
            };
            fail!(
                SourceUnavailable,
                "{} arrives {how}; make the server or proxy send the file as it is stored",
                self.web.url
            );
        }
        Ok(())
    }
}

impl Source for Download {
    /// Retries after errors. It gives up only after a time in which next to no new bytes have come.
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let offset = range.start;
        (self.offset, self.until) = (offset, range.end);
        // A response that cannot deliver `offset` next is dropped. But if a server has begun to
        // ignore Range, its response is read on up to `offset`, since a new one would start from 0.
        self.open_response
            .take_if(|open| open.position > offset || open.position < offset && open.end.is_some());
        if self.shortfall.0 > self.trickle_window {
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
                .min(self.trickle_window.saturating_sub(self.shortfall.0));
            let left = timeout.saturating_sub(since.elapsed());
            let (error, asked) = match self.web.retry_after_left() {
                Some(asked) => {
                    let seconds = asked.as_secs_f32().ceil();
                    (
                        Reason::DownloadFailed
                            .error(format!("{error}, after a pause of {seconds}s")),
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
            open_response: None,
            ..*self
        };
        self.has_sent_range.then(|| Box::new(another) as _)
    }
}

/// Parses a Content-Range such as `bytes 5-9/10`. Returns the range, and the file's length unless
/// that is `*`.
fn content_range(value: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let end = last.parse::<u64>().ok()?.checked_add(1)?;
    Some((first.parse().ok()?..end, total.parse().ok()))
}
