//! Waiting that a signal can end, and back-off between attempts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::warn;

use crate::fault::{Reason, fail};

/// How often anything that waits looks up to see whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

/// Set by the handler of SIGTERM and SIGINT.
pub static SIGNALLED: AtomicBool = AtomicBool::new(false);

pub fn check_signal() -> Result<()> {
    if SIGNALLED.load(Ordering::Relaxed) {
        fail!(Interrupted, "stopped by a signal");
    }
    Ok(())
}

pub fn sleep(duration: Duration) -> Result<()> {
    let deadline = Deadline::after(duration);
    while !deadline.has_passed() {
        check_signal()?;
        std::thread::sleep(deadline.left().min(TICK));
    }
    check_signal()
}

/// Runs a `job` that nothing can interrupt, such as a read from a silent network,
/// and leaves it behind at a signal or when `tick` fails.
pub fn on_thread<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    mut tick: impl FnMut() -> Result<()>,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    std::thread::spawn(move || _ = sender.send(job()));
    loop {
        check_signal()?;
        tick()?;
        match outcome.recv_timeout(TICK) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => bail!("a thread has died"),
        }
    }
}

/// A span of time that started running; no length can overflow it.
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

/// Pauses that double up to a limit, jittered so that a fleet spreads out.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self::between(Duration::from_millis(250), Duration::from_secs(15))
    }

    pub fn between(first: Duration, longest: Duration) -> Self {
        Self {
            next: first,
            longest,
        }
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = jittered(self.next);
        self.next = (self.next * 2).min(self.longest);
        pause
    }
}

/// Between a half and the whole of `duration`.
pub fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Repeats `attempt` while it fails for a passing reason and there is time.
pub fn retry<T>(deadline: Deadline, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut backoff = Backoff::new();
    let mut last_said = String::new();
    loop {
        match attempt() {
            Err(error) if Reason::of(&error).is_passing() && !deadline.has_passed() => {
                check_signal()?;
                let message = format!("{error:#}");
                if message != last_said {
                    warn!("{message}; trying again");
                    last_said = message;
                }
                sleep(backoff.next_pause().min(deadline.left()))?;
            }
            result => return result,
        }
    }
}
