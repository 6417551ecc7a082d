//! Getting an image onto a slot, and proving that it is there.
//!
//! ```text
//! source --> decode --> SHA-256 --> O_DIRECT write     a thread each
//!              O_DIRECT read --> SHA-256               after the flush
//! ```
//!
//! The stages pass a fixed number of buffers round, so memory does not grow
//! with the image, and no temporary file is needed.

mod blocks;
mod copy;
mod download;
mod pace;
mod source;
mod stream;
mod verify;

pub use copy::{Expected, copy};
pub use source::Location;
pub use stream::Stream;
pub use verify::{Verified, is_immutable, verify};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// Waiting for the image's first bytes.
    Downloading,
    Writing,
    Verifying,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub activity: Activity,
    /// Of the raw image.
    pub bytes: u64,
    /// From 0 to 1, if the end is known.
    pub fraction: Option<f64>,
}

/// Called on the caller's thread many times a second, also while the source
/// is silent. An error stops the work.
pub type Observer<'a> = &'a mut dyn FnMut(Progress) -> anyhow::Result<()>;
