//! Where the bytes of an image or a document come from.

mod location;

pub use location::Location;
