//! The U-Boot environment: its format, where it is stored, and how a change is written so that a
//! power cut leaves either the old environment or the new one.
//!
//! Start reading in `store`. A board stores one or two *copies* of its environment, and the *live*
//! copy is the one that U-Boot would load. A board that boots with `boot.scr` has an environment
//! that holds only the A/B state: `partition` says where it is, and `counter` how the script adds
//! to it.

mod area;
mod counter;
mod create;
mod env;
pub mod format;
pub mod fw_config;
mod medium;
pub mod partition;
mod search;
mod store;

#[cfg(test)]
pub use counter::BootCounter;
pub use env::{Assignment, Env, EnvText, assignment};
pub use search::{Found, search};
pub use store::Store;
