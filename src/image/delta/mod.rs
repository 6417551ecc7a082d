//! Applies deltas. A delta describes a new image as pieces of an old one, with small corrections.
//! docs/images.md has the format, and `workstation::pack` makes deltas.
//!
//! - `choose` picks a delta that fits the running slot, by the header that `table` reads.
//! - `apply` builds the image. It decodes each segment with `segment`, reads the old bytes with
//!   `gather`, and has `packed::Repairer` replace what comes out wrong.
//!
//! A delta is not trusted. It only saves fetching the packed image, and its result is checked like
//! any other image.

mod apply;
pub mod choose;
pub mod description;
mod file;
pub mod gather;
pub mod segment;
pub mod table;

pub(super) use self::apply::Patcher;
pub use self::choose::{Delta, DeltaOffer, DeltaOffers, choose};
pub use self::file::DeltaFile;
pub use self::segment::SEGMENT;
