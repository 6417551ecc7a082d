//! The boot-time A/B updater. This library is not a public API.
//!
//! Imports point one way: `cli` -> `update` -> the rest. Start reading in
//! `update`.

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
mod slot;
mod source;
mod text;
mod uboot;
mod update;
mod wait;

#[doc(hidden)]
pub use cli::main;
