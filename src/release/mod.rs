//! What can be installed and in which order. Nothing here does I/O.

mod board;
mod catalog;
mod digest;
mod kubernetes;
mod label;
mod path;
mod selector;
mod signature;
mod spec;
mod version;
mod window;

pub use board::BoardNames;
pub use catalog::{Catalog, Image, ListedDelta};
pub use digest::{Digest, Tag};
pub use kubernetes::{Kubernetes, Minor};
pub use label::Label;
pub use path::{Installed, UpgradePath};
pub use selector::{Labels, Selector};
pub use signature::{PublicKey, Signature};
pub use spec::{API_VERSION, CatalogSource, Drain, SoakTimes, Spec, VersionRef};
pub use version::Version;
pub use window::{Window, Zone};
