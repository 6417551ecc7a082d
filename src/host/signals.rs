//! Handles SIGTERM and SIGINT. The first such signal asks slotup to stop, and a second one of the
//! same kind ends it at once.
//!
//! Both ways to end are safe at any moment. An orderly stop only lets slotup end its hooks, and
//! report what became of the update.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::wait::SIGNALLED;

/// Installs the handlers for both signals.
pub fn catch() -> io::Result<()> {
    for signal in [SIGTERM, SIGINT] {
        let has_come_before = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(signal, has_come_before.clone())?;
        flag::register(signal, has_come_before)?;
        flag::register(signal, &SIGNALLED)?;
    }
    Ok(())
}
