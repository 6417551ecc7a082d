//! What can be installed and in which order. Nothing here does I/O.

mod catalog;
mod digest;
mod label;
mod plan;
mod signature;
mod version;

pub use catalog::{Catalog, Image};
pub use digest::{Digest, Tag};
pub use label::Label;
pub use plan::{Installed, Plan, Target};
pub use signature::{PrivateKey, PublicKey, Signature};
pub use version::{Kubernetes, Version};
