//! The state machine for the two slots of one board. Nothing in this module does I/O.
//!
//! The diagram shows the states of a slot record, and the main transitions between them:
//!
//! ```text
//!         begin_write            stage            arm           confirm
//! (any) --------------> writing -------> staged -------> trial ---------> good
//!                          |                               |               |
//!                          | mark_wrong_bytes              | fail_trial,   | roll_back, once
//!                          |                               | roll_back,    | the other slot
//!                          |                               v reconcile     | is confirmed
//!                          +----------------------------> bad <------------+
//! ```
//!
//! `restage` takes a slot that still holds its image straight to `staged`, and `unstage` takes a
//! staged slot back to `writing`.
//!
//! - `record` defines the slot record, which says what one slot holds.
//! - `state` holds all that is known of the slots, and derives the situation from it.
//! - `transition` has the changes of that state. Each is stored by one write to the environment.
//! - `decide` chooses the next step towards a wanted image.
//! - `script` inspects the boot script in the environment, and `hush` parses its commands.
//! - `fallback` checks that the boot script can fall back, by running it in `interpreter`.
//! - `mistyped` finds values that U-Boot would not read as their writer meant them.
//! - `evidence` reads what the boot script says about this boot.
//! - `model` is a test that explores the states which a board can reach.

mod decide;
mod evidence;
mod fallback;
mod hush;
mod interpreter;
pub mod mistyped;
#[cfg(test)]
mod model;
mod record;
pub mod script;
mod state;
mod transition;

pub use decide::{RequiredStep, SlotStep, next_step_towards, required_step};
pub use evidence::Evidence;
pub use fallback::check_fallback;
pub use record::{Record, Requester, SlotState, Why};
pub use state::{
    Boot, RECORDS, Situation, State, counts_without_limit, initial_environment, is_state_variable,
};
pub use transition::Rollback;
