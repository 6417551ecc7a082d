//! Tests that a board survives a power cut at any write, and a fault in any read, write or flush.
//! The tests take the real binary through *lives*: sequences of commands and boots, such as an
//! update and its rollback. `cargo test crash:: -- --nocapture` prints how many cases were checked.

pub mod environment;
mod faults;
pub mod life;
pub mod medium;
mod power_cuts;
mod trace;
