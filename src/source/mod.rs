//! Where the bytes of an image or a document come from.

mod documents;
mod file;
mod http;
mod location;
mod oci;
mod origin;

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

pub use self::documents::{read_catalog, read_spec};
pub use self::location::Location;
pub use self::oci::Reference;
pub use self::origin::Origin;
use crate::fault::fail;
use crate::release::Digest;

/// The end of a range that goes on to the end of the file.
pub const END: u64 = u64::MAX;

/// How a download goes about its first bytes.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    /// How long to wait for a server that is down from the start.
    pub timeout: Duration,
    /// The same, for one that says when to come back.
    pub timeout_if_busy: Duration,
    /// An earlier one brought wrong bytes, which a cache may have kept.
    pub is_repeat: bool,
}

impl Attempt {
    pub fn waiting(timeout: Duration) -> Self {
        Self {
            timeout,
            timeout_if_busy: timeout,
            is_repeat: false,
        }
    }

    pub fn again(self) -> Self {
        Self {
            is_repeat: true,
            ..self
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Authenticity {
    /// The bytes have come by a path that nobody can tamper with.
    Trusted,
    /// The bytes are right if the whole file has this digest, which has come by such a path.
    IfFileHas(Digest),
    Unprotected,
}

/// A file that is read by ranges. A read may block for long, so it needs a thread.
pub trait Source: Send {
    /// Reads from the start of `range`; 0 if that is empty or at the file's end.
    /// The rest of the range is what the caller is going to ask for next.
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize>;

    /// A pipe has none, and a server tells it with the first bytes, if at all.
    fn length(&self) -> Option<u64>;

    /// Says how far the bytes that were read are known to be those at the location.
    fn authenticity(&self) -> Authenticity {
        Authenticity::Trusted
    }

    /// A second reader of the file, if fetching only parts of it saves anything.
    fn reopen_for_parts(&self) -> Option<Box<dyn Source>>;
}

impl dyn Source + '_ {
    /// Like [`Source::read`], and takes what it has read off `range`.
    pub fn advance(&mut self, range: &mut Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let count = self.read(range.clone(), buffer)?;
        range.start += count as u64;
        Ok(count)
    }

    /// Advances until `buffer` is full.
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
