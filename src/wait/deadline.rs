//! Time limits, and waits that end when they are cancelled.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cancel::check_cancelled;

/// Code that waits checks this often whether it has been cancelled.
pub const TICK: Duration = Duration::from_millis(50);

/// A time limit that has started to run. No length can overflow it, so `Duration::MAX` means
/// that there is no limit.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    length: Duration,
}

impl Deadline {
    pub fn after(length: Duration) -> Self {
        let start = Instant::now();
        Self { start, length }
    }

    pub fn left(self) -> Duration {
        self.length.saturating_sub(self.start.elapsed())
    }

    pub fn has_passed(self) -> bool {
        self.left().is_zero()
    }
}

/// Sleeps for `duration`, and fails as soon as the calling thread's work is cancelled.
pub fn sleep(duration: Duration) -> Result<()> {
    let deadline = Deadline::after(duration);
    while !deadline.has_passed() {
        check_cancelled()?;
        std::thread::sleep(deadline.left().min(TICK));
    }
    check_cancelled()
}

/// Waits for the next message, and fails as soon as the calling thread's work is cancelled.
/// Returns `None` once all senders are gone. It calls `tick` at least once, and at every [`TICK`].
pub fn receive<T>(messages: &Receiver<T>, mut tick: impl FnMut()) -> Result<Option<T>> {
    loop {
        check_cancelled()?;
        tick();
        match messages.recv_timeout(TICK) {
            Err(RecvTimeoutError::Timeout) => {}
            message => return Ok(message.ok()),
        }
    }
}
