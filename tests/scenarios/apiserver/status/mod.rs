//! What an operator is told of a rollout.

pub mod metrics;
pub mod plan;
pub mod summary;
