//! Getting an image onto a slot, and proving that it is there.
//!
//! ```text
//! source --> decode, assemble or patch --> SHA-256, XXH3 --> write what differs
//!                                           the slot's old hashes --^
//! after the flush:  O_DIRECT read --> XXH3, while the SHA-256 catches up with the last zeros
//! ```
//!
//! Each stage is a thread. They pass a fixed number of buffers round, so memory
//! does not grow with the image, and no temporary file is needed.

mod blocks;
mod compare;
mod content;
mod copy;
mod decode;
pub mod delta;
mod expected;
mod hasher;
mod input;
mod opened;
pub mod packed;
mod stream;
mod verify;
mod writer;

pub use copy::{copy, is_of_source};
pub use expected::{Expected, check_capacity};
pub use opened::{Format, Opened};
pub use stream::Stream;
pub use verify::{Verified, holds_filesystem, is_immutable, verify, verify_unsized};

/// What is being done, in the words of the progress bar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity(pub &'static str);

impl Activity {
    pub const DOWNLOADING: Self = Self("waiting for the image");
    /// The slots are read for blocks that need not be fetched.
    pub const SEARCHING: Self = Self("searching a slot");
    pub const WRITING: Self = Self("writing");
    pub const VERIFYING: Self = Self("verifying");
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub activity: Activity,
    /// Of the raw image.
    pub bytes: u64,
    /// From 0 to 1, if the end is known.
    pub fraction: Option<f64>,
}

impl Progress {
    pub const WAITING: Self = Self {
        activity: Activity::DOWNLOADING,
        bytes: 0,
        fraction: None,
    };

    fn writing(bytes: u64, fraction: Option<f64>) -> Self {
        Self {
            activity: Activity::WRITING,
            bytes,
            fraction,
        }
    }
}

/// A function that is told of the progress. It is called on the caller's thread many times a
/// second, also while the source is silent.
pub type Observer<'a> = &'a mut dyn FnMut(Progress);
