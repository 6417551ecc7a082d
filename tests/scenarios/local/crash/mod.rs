//! A power cut at every write, and a fault in every operation, of whole lives
//! of the real binary. `cargo test crash:: -- --nocapture` prints the counts.

pub mod environment;
mod faults;
pub mod life;
pub mod medium;
mod power_cuts;
mod trace;
