//! Tests the commands that a person runs at the console, and what those commands print.

pub mod bad_input;
pub mod blocked_output;
pub mod commands;
pub mod doctor;
mod evidence;
pub mod interruptions;
pub mod recovery;
