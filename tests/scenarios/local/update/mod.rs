//! Tests an update from start to finish on a single board, with no cluster.

mod boot_scr;
pub mod downgrade;
pub mod hooks;
pub mod lifecycle;
pub mod metrics;
pub mod next_update;
pub mod service_script;
pub mod trial;
pub mod versions;
pub mod windows;
