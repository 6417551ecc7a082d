//! The slots of one board, as a pure machine. Nothing here does I/O.
//!
//! ```text
//!            begin_write        stage          arm           confirm
//!   (any) --------------> writing ----> staged ----> trial -----------> good
//!                            |                         |                 |
//!                            | condemn                 | fail_trial,     | rollback, once
//!                            v                         v roll_back, reconcile v the other is confirmed
//!                            +------------------------ bad --------------+
//! ```
//!
//! `restage` takes a slot that still holds its image straight to `staged`.
//!
//! - `record`: what is remembered of one slot
//! - `state`: all that is observed, and the situation that it amounts to
//! - `transition`: every change, each of them one environment write
//! - `decide`: the next step towards a wanted image
//! - `script`: what the boot script in the environment does; `hush` reads its commands
//! - `fallback`: whether that script would fall back; `rehearsal` plays it through
//! - `model`: explores all of it, state by state

mod decide;
mod fallback;
mod hush;
#[cfg(test)]
mod model;
mod record;
mod rehearsal;
pub mod script;
mod state;
mod transition;

pub use decide::{Due, SlotStep, due, towards};
pub use fallback::check_fallback;
pub use record::{Record, Requester, SlotState, Why};
pub use state::{Boot, RECORDS, Situation, State, counts_in_vain, is_state_variable};
pub use transition::Rollback;
