//! Writes an image to a slot, and proves that it is there.
//!
//! ```text
//! source --> decode, assemble or patch --> SHA-256, XXH3 --> write what differs
//!                                           the slot's old hashes --^
//! after the flush:  O_DIRECT read --> XXH3, while the SHA-256 catches up with the last zeros
//! ```
//!
//! Each step runs on a thread of its own. The threads pass a fixed number of chunks round, so the
//! memory that they use does not grow with the image, and no temporary file is needed.

mod chunks;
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
mod progress;
mod stream;
mod verify;
mod writer;

#[cfg(feature = "workstation")]
pub use content::Filesystem;
#[cfg(feature = "workstation")]
pub use content::number;
pub use copy::copy;
pub use expected::{ExpectedImage, check_capacity};
pub use input::is_caused_by_source;
pub use opened::{Format, OpenedImage};
pub use progress::{ImageStep, Observer, Progress};
pub use stream::Stream;
pub use verify::{
    Verified, check_mountable, holds_filesystem, is_immutable, verify, verify_unsized,
};
