//! What a person at the console does and sees.

pub mod bad_input;
pub mod blocked_output;
pub mod commands;
pub mod doctor;
pub mod recovery;
pub mod two_at_once;
