//! The queue of lines that are waiting to be written to standard error.
//!
//! A terminal that XOFF has stopped, or a pipe that nobody reads, blocks a write for ever. A
//! separate thread therefore does all the writing, and code that logs never waits.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::wait::{self, Deadline, TICK};

/// If the queue holds more than this many bytes, its oldest lines are dropped.
const CAPACITY: usize = 1 << 20;

/// A write that takes this long counts as blocked. Even a slow serial line needs less time.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);

/// Once [`drain`] has waited [`BLOCKED_AFTER`] for a slow reader, only the last this many bytes are
/// still written.
const LAST_BYTES: usize = 4096;

/// How long any output may still take once slotup has been told to stop.
pub const GRACE_AFTER_SIGNAL: Duration = Duration::from_millis(250);

struct Backlog {
    lines: VecDeque<Vec<u8>>,
    /// The total size of the lines in the queue.
    bytes: usize,
    /// The number of lines that have been dropped since the last warning about that.
    dropped: usize,
    /// The moment at which the thread began to write its present line, or `None` if no thread is
    /// running.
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

    /// Drops the oldest lines until at most `bytes` are left. The newest line always stays.
    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes && self.lines.len() > 1 {
            self.pop();
            self.dropped += 1;
        }
    }
}

/// Queues `line`, and starts the writing thread if it is not running. This never waits for output.
pub fn push(line: Vec<u8>) {
    let mut backlog = backlog();
    backlog.bytes += line.len();
    backlog.lines.push_back(line);
    backlog.shrink_to(CAPACITY);
    if backlog.writing_since.is_none() && thread::Builder::new().spawn(write_out).is_ok() {
        backlog.writing_since = Some(Instant::now());
    }
}

/// Whether all lines have been written.
pub fn is_empty() -> bool {
    backlog().writing_since.is_none()
}

/// Waits until all lines are written. It gives up if standard error is blocked, or shortly after a
/// signal. If standard error is only slow, it skips to the last lines.
pub fn drain() {
    let [grace, timeout] = [GRACE_AFTER_SIGNAL, BLOCKED_AFTER].map(Deadline::after);
    let mut backlog = backlog();
    while backlog
        .writing_since
        .is_some_and(|since| since.elapsed() < BLOCKED_AFTER)
        && !(wait::is_cancelled() && grace.has_passed())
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

/// The logger's output, which queues each write as one line. The logger writes a whole line at a
/// time.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
