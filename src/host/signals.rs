//! SIGTERM and SIGINT ask slotup to stop; a second one ends it at once.
//!
//! Either is safe at any moment. Stopping in order only lets slotup end its
//! hooks and say what became of the update.

use std::sync::atomic::Ordering;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

extern "C" fn note_signal(_: libc::c_int) {
    crate::wait::SIGNALLED.store(true, Ordering::Relaxed);
}

pub fn catch() -> nix::Result<()> {
    set(Signal::SIGTERM, SigHandler::Handler(note_signal))?;
    set(Signal::SIGINT, SigHandler::Handler(note_signal)).map(drop)
}

/// Treats SIGHUP like those, unless `nohup` has it ignored.
pub fn catch_hangup() -> nix::Result<()> {
    if !matches!(set(Signal::SIGHUP, SigHandler::SigIgn)?, SigHandler::SigIgn) {
        set(Signal::SIGHUP, SigHandler::Handler(note_signal))?;
    }
    Ok(())
}

/// Returns the earlier handler.
#[allow(unsafe_code)]
fn set(signal: Signal, handler: SigHandler) -> nix::Result<SigHandler> {
    let mut flags = SaFlags::SA_RESTART;
    // One hangup brings two signals: the shell's and the kernel's.
    flags.set(SaFlags::SA_RESETHAND, signal != Signal::SIGHUP);
    let action = SigAction::new(handler, flags, SigSet::empty());
    // SAFETY: the only handler in this module just stores to an atomic.
    Ok(unsafe { sigaction(signal, &action) }?.handler())
}
