//! The boot-time A/B updater. This library is not a public API.
//!
//! Start reading in `update`. docs/design.md has the layers.

// The linker drops what only `pack` and `plan` use.
#![cfg_attr(not(feature = "workstation"), allow(dead_code, unused_imports))]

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
mod small;
mod source;
mod text;
mod uboot;
mod update;
mod wait;

#[doc(hidden)]
pub use cli::{command, main};
