//! The files that people write.

pub mod limits;
pub mod saved_forms;
