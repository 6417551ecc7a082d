//! Several nodes that take turns.

pub mod at_rest;
pub mod drain;
pub mod drain_beside_kubectl;
pub mod halts;
pub mod locks;
pub mod random_meddling;
pub mod soak;
pub mod turns;
pub mod whole_fleet;
pub mod windows;
