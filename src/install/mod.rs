//! Stages an image in a slot, for `run` and `install` alike.
//!
//! - `stage` takes the steps in order, from the first check to the read-back.
//! - `trust` checks the image's signature, or else the path by which its checksum has come.
//! - `refetch` fetches a damaged download again, to tell a bad image from a bad network.

mod refetch;
mod stage;
mod trust;

pub use stage::{INSTALL_LOCK, Job, Staged};
pub use trust::{Keys, Provenance};
