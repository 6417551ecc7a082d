//! Deltas: a new image as pieces of an old one, with small corrections.
//! docs/deltas.md has the format, and `workstation::pack` makes them.
//!
//! ```text
//! choose --> table --> segment --> packed::Mender, if wrong   (apply)
//! ```
//!
//! Nothing in a delta is believed. It only saves fetching the packed image.

mod apply;
pub mod choose;
pub mod gather;
pub mod segment;
pub mod table;

pub(super) use self::apply::Patcher;
pub use self::choose::{Delta, Offer, Offers, choose};

/// So much of the new image is coded together, and independently of the rest.
pub const SEGMENT: usize = 1 << 20;
