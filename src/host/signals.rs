//! SIGTERM and SIGINT ask slotup to stop; a second one ends it at once.
//!
//! Either is safe at any moment. Stopping in order only lets slotup end its
//! hooks and say what became of the update.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::wait::SIGNALLED;

pub fn catch() -> io::Result<()> {
    for signal in [SIGTERM, SIGINT] {
        let has_come_before = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(signal, has_come_before.clone())?;
        flag::register(signal, has_come_before)?;
        flag::register(signal, &SIGNALLED)?;
    }
    Ok(())
}
