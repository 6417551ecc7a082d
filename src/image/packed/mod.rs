//! Reads packed images. A packed image is an ordinary .zst file of independent frames, which begins
//! with a skippable frame that holds metadata and an index. docs/images.md has the format.

mod assemble;
mod fetch;
mod frame;
pub mod header;
pub mod index;
mod repair;
pub mod search;

pub(super) use self::fetch::{Fetch, choose_fetch};
pub use self::header::PackedHeader;
pub(super) use self::repair::Repairer;
pub use self::search::SlotPaths;
