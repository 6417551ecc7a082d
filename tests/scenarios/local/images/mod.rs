//! Tests how slotup reads, packs, verifies and writes images.

pub mod deltas;
pub mod pack_inputs;
pub mod packed;
mod parts;
pub mod refused_kinds;
pub mod signatures;
pub mod sizes_and_encodings;
pub mod writing;
