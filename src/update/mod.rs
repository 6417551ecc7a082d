//! The life of an update: observe, decide, act, and again.
//!
//! ```text
//!            begin_write        stage          arm           confirm
//!   (any) --------------> writing ----> staged ----> trial -----------> good
//!                            |                         |                 |
//!                            | condemn                 | fail_trial,     | rollback, once
//!                            v                         v roll_back, tidy v the other is confirmed
//!                            +------------------------ bad --------------+
//! ```
//!
//! The pure core, which `model` explores state by state:
//!
//! - `record`: what is remembered of one slot
//! - `state`: all that is observed, and the situation that it amounts to
//! - `transition`: every change, each of them one environment write
//! - `decide`: the next step of `run`
//!
//! And what acts on it:
//!
//! - `board`: observes and changes the real environment
//! - `desire`: finds the OSUpgrade and plans the way to it; `lookout` sees it change
//! - `trust`: checks a signature; `stage`: writes a slot
//! - `trial`: judges a slot; `inspect`: checks one
//! - `run`: the passes, with `report` telling the cluster; `console`: a person
//! - `recovery`: a person, when there is no environment; `doctor`: the checks
//! - `script`: reads the boot script; `import`: a person replaces it

mod board;
pub mod console;
mod desire;
pub mod import;
pub mod inspect;
mod lookout;
pub mod recovery;
mod report;
pub mod run;
mod stage;
mod trial;
mod trust;

pub use board::{Board, check_fallback};
pub use trust::{Keys, Voucher};
