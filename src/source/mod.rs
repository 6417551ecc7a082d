//! Reads the bytes of an image or a document from a file, a web server or a registry.

mod cache;
mod documents;
mod file;
mod http;
mod location;
mod manifest;
mod oci;
mod origin;
mod web_text;

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

pub use self::documents::{read_catalog, read_catalog_at, read_spec};
pub use self::location::Location;
pub use self::oci::Reference;
pub use self::origin::UpgradeOrigin;
use crate::fault::fail;
use crate::release::Digest;

/// A range with this end goes on to the end of the file.
pub const END: u64 = u64::MAX;

/// How long one download waits for its first bytes, and whether it repeats an earlier download.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    /// How long to wait for a server that is down from the start.
    pub timeout: Duration,
    /// How long to wait for a server that is busy from the start, and says with `Retry-After` when
    /// to come back.
    pub timeout_if_busy: Duration,
    /// Whether an earlier download has brought wrong bytes. A cache may have kept those, so a
    /// repeat bypasses caches.
    pub is_repeat: bool,
}

impl Attempt {
    /// Returns a first attempt that waits for `timeout`, whether the server is down or busy.
    pub fn waiting(timeout: Duration) -> Self {
        Self {
            timeout,
            timeout_if_busy: timeout,
            is_repeat: false,
        }
    }

    /// Returns this attempt as a repeat, which bypasses caches.
    pub fn again(self) -> Self {
        Self {
            is_repeat: true,
            ..self
        }
    }
}

/// How far the bytes of a source are known to be those that its owner has published.
#[derive(Clone, Copy, PartialEq)]
pub enum Authenticity {
    /// The bytes have come by a trusted path, which nobody can tamper with.
    Trusted,
    /// The bytes are right if the whole file has this digest, which has come by a trusted path.
    IfFileHas(Digest),
    /// Anyone on the way could have changed the bytes.
    Unprotected,
}

/// A file that is read by ranges. A read may block for long, so callers run it on a thread of its
/// own.
pub trait Source: Send {
    /// Reads from the start of `range` into `buffer`, and returns the number of bytes. That number
    /// is 0 if the range is empty or starts at the file's end. The rest of the range tells the
    /// source what the caller is going to ask for next.
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize>;

    /// Returns the length of the file, if it is known. A pipe has no length, and a server tells it
    /// with the first bytes, if at all.
    fn length(&self) -> Option<u64>;

    /// Returns how far the bytes that were read are known to be those at the location.
    fn authenticity(&self) -> Authenticity {
        Authenticity::Trusted
    }

    /// Returns a second reader of the file, or `None` if fetching only parts of the file would save
    /// nothing.
    fn reopen_for_parts(&self) -> Option<Box<dyn Source>>;
}

impl dyn Source + '_ {
    /// Reads as [`Source::read`] does, and moves the start of `range` past the bytes that it has
    /// read.
    pub fn advance(&mut self, range: &mut Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let count = self.read(range.clone(), buffer)?;
        range.start += count as u64;
        Ok(count)
    }

    /// Fills all of `buffer` from `range`, and moves the start of `range` past those bytes. Fails
    /// if the range or the file ends first.
    pub fn fill(&mut self, range: &mut Range<u64>, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            match self.advance(range, buffer)? {
                0 => fail!(DownloadFailed, "the file ends at byte {}", range.start),
                count => buffer = &mut buffer[count..],
            }
        }
        Ok(())
    }
}
