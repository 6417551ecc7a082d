//! Scenarios that combine this build with the binary, the objects or the CRDs of another release.

pub mod later_crds;
pub mod released_binary;
pub mod stored_objects;
