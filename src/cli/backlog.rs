//! What is waiting to be written to standard error.
//!
//! A terminal under XOFF, or a pipe that nobody reads, blocks its writer for
//! ever. So only a thread of its own writes, and whoever logs never waits.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::wait::{self, Deadline, TICK};

/// Beyond this many bytes the oldest lines are dropped.
const CAPACITY: usize = 1 << 20;

/// A write that takes this long is blocked. A slow serial line needs less.
const BLOCKED: Duration = Duration::from_secs(2);

/// After waiting that long for a slow reader at exit, only this much is still written.
const LAST_BYTES: usize = 4096;

/// How long any output may still take once slotup has been told to stop.
pub const AFTER_A_SIGNAL: Duration = Duration::from_millis(250);

struct Backlog {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    dropped: usize,
    /// When the writer began its present line; `None` while there is no writer.
    writing_since: Option<Instant>,
}

static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog {
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
    writing_since: None,
});
static EMPTIED: Condvar = Condvar::new();

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backlog {
    fn pop(&mut self) -> Option<Vec<u8>> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }

    /// Drops the oldest lines, but never the newest.
    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes && self.lines.len() > 1 {
            self.pop();
            self.dropped += 1;
        }
    }
}

pub fn push(line: Vec<u8>) {
    let mut backlog = backlog();
    backlog.bytes += line.len();
    backlog.lines.push_back(line);
    backlog.shrink_to(CAPACITY);
    if backlog.writing_since.is_none() && thread::Builder::new().spawn(write_out).is_ok() {
        backlog.writing_since = Some(Instant::now());
    }
}

pub fn is_empty() -> bool {
    backlog().writing_since.is_none()
}

/// Waits until all is written, unless standard error is blocked or slow.
pub fn drain() {
    let [after_a_signal, timeout] = [AFTER_A_SIGNAL, BLOCKED].map(Deadline::after);
    let mut backlog = backlog();
    while backlog
        .writing_since
        .is_some_and(|since| since.elapsed() < BLOCKED)
        && !(wait::is_cancelled() && after_a_signal.has_passed())
    {
        if timeout.has_passed() {
            backlog.shrink_to(LAST_BYTES);
        }
        let woken = EMPTIED.wait_timeout(backlog, TICK);
        backlog = woken.unwrap_or_else(PoisonError::into_inner).0;
    }
}

fn write_out() {
    loop {
        let mut backlog = backlog();
        let line = match std::mem::take(&mut backlog.dropped) {
            0 => backlog.pop(),
            count => Some(
                format!("slotup: warning: the log was blocked, and lost {count} lines\n").into(),
            ),
        };
        backlog.writing_since = line.is_some().then(Instant::now);
        drop(backlog);
        let Some(line) = line else {
            return EMPTIED.notify_all();
        };
        _ = io::stderr().write_all(&line);
    }
}

/// For the logger, which writes a whole line at a time.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
