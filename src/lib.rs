//! The boot-time A/B updater. This library is not a public API.
//!
//! Start reading in `rollout`, which has the phases of an update. docs/design.md has the layers.

mod agent;
mod board;
mod boot;
mod cli;
mod cluster;
mod config;
mod doctor;
mod fault;
mod health;
mod host;
mod image;
mod install;
mod kubeadm;
#[cfg(test)]
mod model;
mod net;
#[cfg(any(test, feature = "properties"))]
#[doc(hidden)]
pub mod properties;
mod release;
mod rollout;
mod slot;
mod source;
mod status;
#[cfg(test)]
#[path = "../tests/scenarios/rig/sweep.rs"]
mod sweep;
mod text;
mod uboot;
mod wait;
#[cfg_attr(not(feature = "workstation"), path = "workstation/absent.rs")]
mod workstation;

#[doc(hidden)]
pub use cli::{command, main};
