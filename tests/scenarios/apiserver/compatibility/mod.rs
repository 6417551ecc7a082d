//! Other releases: their binary, their objects and their CRDs.

pub mod later_crds;
pub mod released_binary;
pub mod stored_objects;
