//! The types that say which images can be installed, and in which order: versions, catalogs,
//! upgrade paths, signatures and the spec of an OSUpgrade. Nothing in this module does I/O.

mod board;
mod catalog;
mod digest;
mod json_path;
mod kubernetes;
mod metadata;
mod parts;
mod path;
mod public_key;
mod selector;
mod selector_text;
mod signature;
mod spec;
mod version;
mod wait_for;
mod window;

pub use board::BoardNames;
pub use catalog::{Catalog, CatalogEntry, ListedDelta};
pub use digest::{Digest, Tag};
pub use kubernetes::{Kubernetes, Minor};
pub use metadata::ImageMetadata;
#[cfg(feature = "workstation")]
pub use parts::Part;
pub use parts::{Parts, ROOT_PART};
pub use path::{RunningImage, UpgradePath};
pub use public_key::PublicKey;
pub use selector::{Labels, Selector};
pub use signature::Signature;
pub use spec::{API_VERSION, CatalogSource, Drain, SoakTimes, Spec, VersionRef};
pub use version::Version;
pub use wait_for::WaitFor;
pub use window::{Window, Zone};
