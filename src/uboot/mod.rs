//! The U-Boot environment: its format, where it is kept, and how one change
//! is written so that a power cut leaves either the old or the new one.

mod area;
mod create;
mod env;
pub mod format;
pub mod fw_config;
mod medium;
mod search;
mod store;

pub use env::{Assignment, Env, EnvText, assignment};
pub use search::{Found, search};
pub use store::Store;
