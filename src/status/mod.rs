//! What the nodes say about an update. No decision of a rollout depends on any of it.
//!
//! Each node reports on itself:
//! - `progress` puts the node's action into words, and says which OSUpgrades are told. It is pure.
//! - `reports` passes that on to the log, the progress objects and `metrics`.
//!
//! One node at a time sums up all nodes in the status of each OSUpgrade:
//! - `summary` works that status out, and `election` decides which node writes it. Both are pure.
//! - `writer` is the thread that does so, from the objects that `lists` has read.

pub mod election;
mod lists;
pub mod metrics;
pub mod progress;
mod reports;
pub mod summary;
mod writer;

pub use reports::Reports;
pub use writer::SummaryWriter;
