//! SIGTERM and SIGINT ask slotup to stop; a second one ends it at once.
//!
//! Either is safe at any moment. Stopping in order only lets slotup end its
//! hooks and say what became of the update.

use std::sync::atomic::Ordering;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

extern "C" fn note_signal(_: libc::c_int) {
    crate::wait::SIGNALLED.store(true, Ordering::Relaxed);
}

#[allow(unsafe_code)]
pub fn catch() -> nix::Result<()> {
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_RESTART;
    let action = SigAction::new(SigHandler::Handler(note_signal), flags, SigSet::empty());
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}
