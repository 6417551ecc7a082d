//! The boot-time A/B updater. This library is not a public API.
//!
//! Start reading in `update`. docs/design.md has the layers.

mod boot;
mod cli;
mod cluster;
mod config;
mod doctor;
mod fault;
mod host;
mod image;
mod net;
#[cfg(any(test, feature = "properties"))]
#[doc(hidden)]
pub mod properties;
mod release;
mod rollout;
mod slot;
mod source;
#[cfg(test)]
#[path = "../tests/scenarios/rig/sweep.rs"]
mod sweep;
mod text;
mod uboot;
mod update;
mod wait;
#[cfg_attr(not(feature = "workstation"), path = "workstation/absent.rs")]
mod workstation;

#[doc(hidden)]
pub use cli::{command, main};
