//! Cancellation, by a signal or by another thread.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use crate::fault::fail;

/// The handler of SIGTERM and SIGINT sets this, which cancels the work of every thread.
pub static SIGNALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The token of the work that this thread is doing.
    static CURRENT: RefCell<CancelToken> = RefCell::default();
}

/// Lets one thread cancel a piece of work that another thread does. Its clones are the same token.
#[derive(Clone, Default)]
pub struct CancelToken {
    is_cancelled: Arc<AtomicBool>,
    ignores_signals: bool,
}

impl CancelToken {
    /// Returns a new token, which ignores signals if the calling thread's work does.
    pub fn new() -> Self {
        Self {
            is_cancelled: Arc::default(),
            ignores_signals: CURRENT.with_borrow(|current| current.ignores_signals),
        }
    }

    /// Runs `work` on the calling thread, so that this token can cancel it.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self.clone());
        let result = work();
        CURRENT.set(outer);
        result
    }

    /// Makes [`check_cancelled`] fail in the work that runs under this token.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }
}

/// Fails with the reason `Interrupted` if the calling thread's work has been cancelled.
pub fn check_cancelled() -> Result<()> {
    CURRENT.with_borrow(|token| {
        if SIGNALLED.load(Relaxed) && !token.ignores_signals {
            fail!(Interrupted, "stopped by a signal");
        }
        if token.is_cancelled.load(Relaxed) {
            fail!(Interrupted, "the work was cancelled");
        }
        Ok(())
    })
}

/// Whether the calling thread's work has been cancelled.
pub fn is_cancelled() -> bool {
    check_cancelled().is_err()
}

/// Runs `work` to its end, whatever signal comes and whichever token is cancelled.
pub fn without_cancellation<T>(work: impl FnOnce() -> T) -> T {
    let token = CancelToken {
        ignores_signals: true,
        ..CancelToken::default()
    };
    token.run(work)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_cancels_only_the_work_that_runs_under_it() {
        let token = CancelToken::new();
        assert!(!token.run(is_cancelled));
        token.clone().cancel();
        assert!(token.run(is_cancelled));
        assert!(!token.run(|| without_cancellation(is_cancelled)));
        assert!(!is_cancelled());
    }
}
