//! Waiting that a signal can end, back-off between attempts, and news from threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::fault::fail;

/// How often anything that waits looks up to see whether it should stop.
pub const TICK: Duration = Duration::from_millis(50);

/// Nodes spread their answers to the same news over this time.
const SPREAD: Duration = Duration::from_secs(3);

/// Set by the handler of SIGTERM and SIGINT.
pub static SIGNALLED: AtomicBool = AtomicBool::new(false);

pub fn check_signal() -> Result<()> {
    if SIGNALLED.load(Ordering::Relaxed) {
        fail!(Interrupted, "stopped by a signal");
    }
    Ok(())
}

/// Runs `clean_up` as if no signal had come yet.
pub fn despite_signal<T>(clean_up: impl FnOnce() -> T) -> T {
    let had_come = SIGNALLED.swap(false, Ordering::Relaxed);
    let outcome = clean_up();
    SIGNALLED.fetch_or(had_come, Ordering::Relaxed);
    outcome
}

/// Long work calls this often, and stops if it fails.
pub type KeepGoing<'a> = &'a mut dyn FnMut() -> Result<()>;

pub fn sleep(duration: Duration) -> Result<()> {
    sleep_while(duration, &mut check_signal)
}

pub fn sleep_while(duration: Duration, keep_going: KeepGoing) -> Result<()> {
    let deadline = Deadline::after(duration);
    while !deadline.has_passed() {
        keep_going()?;
        std::thread::sleep(deadline.left().min(TICK));
    }
    keep_going()
}

/// Runs a `job` that nothing can interrupt, such as a read from a silent network,
/// and leaves it behind at a signal or when `tick` fails.
pub fn on_thread<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    mut tick: impl FnMut() -> Result<()>,
) -> Result<T> {
    // Nothing is sent. The channel closes when the job ends.
    let (running, has_ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let _running = running;
        job()
    });
    loop {
        check_signal()?;
        tick()?;
        if has_ended.recv_timeout(TICK) == Err(RecvTimeoutError::Disconnected) {
            return thread.join().unwrap_or_else(|_| bail!("a thread has died"));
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
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn new() -> Self {
        Self::between(Duration::from_millis(250), Duration::from_secs(15))
    }

    pub fn between(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            next: first,
            longest,
        }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = jittered(self.next);
        self.next = (self.next * 2).min(self.longest);
        pause
    }
}

/// Pauses for a repair that someone may keep undoing. They grow until it has not
/// been needed for a while.
#[derive(Default)]
pub struct Throttle(Option<(Backoff, Deadline)>);

impl Throttle {
    const LONGEST: Duration = Duration::from_secs(15 * 60);

    pub fn next_pause(&mut self) -> Duration {
        let recent = self.0.take().filter(|(_, end)| !end.has_passed());
        let fresh = || Backoff::between(Duration::from_millis(250), Self::LONGEST);
        let mut backoff = recent.map_or_else(fresh, |(backoff, _)| backoff);
        let pause = backoff.next_pause();
        self.0 = Some((
            backoff,
            Deadline::after(2 * pause + Duration::from_secs(60)),
        ));
        pause
    }
}

/// Between a half and the whole of `duration`.
pub fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Every node sees the same news, and all but the first to act see it dealt with.
/// Each moment of [`SPREAD`] is chosen by exponentially more nodes than the one
/// before, so the first is nearly alone in a fleet of any size up to about e^7.
pub fn hesitation() -> Duration {
    SPREAD.mul_f64((1.0 + fastrand::f64().ln() / 7.0).max(0.0))
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The latest message of a thread, which ends soon after this is dropped.
pub struct Latest<T>(Arc<Mutex<Option<T>>>);

/// The thread's end of a [`Latest`].
pub struct Feed<T>(Weak<Mutex<Option<T>>>);

impl<T: Send + 'static> Latest<T> {
    pub fn spawn(work: impl FnOnce(&Feed<T>) + Send + 'static) -> Self {
        let shared = Arc::default();
        let feed = Feed(Arc::downgrade(&shared));
        std::thread::spawn(move || work(&feed));
        Self(shared)
    }

    pub fn take(&self) -> Option<T> {
        locked(&self.0).take()
    }
}

impl<T> Feed<T> {
    pub fn send(&self, message: T) {
        if let Some(shared) = self.0.upgrade() {
            *locked(&shared) = Some(message);
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn sleep(&self, duration: Duration) {
        let deadline = Deadline::after(duration);
        while self.is_wanted() && !deadline.has_passed() {
            std::thread::sleep(deadline.left().min(Duration::from_secs(1)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_one_node_tries_for_a_freed_lock_however_many_wait() {
        fastrand::seed(1);
        let until_the_others_see_it = Duration::from_millis(200);
        for fleet in [5, 100, 500] {
            let attempts = (0..200).map(|_| {
                let moments: Vec<_> = (0..fleet).map(|_| hesitation()).collect();
                let end = *moments.iter().min().unwrap() + until_the_others_see_it;
                moments.iter().filter(|&&moment| moment < end).count()
            });
            assert!(attempts.sum::<usize>() < 2 * 200, "{fleet} nodes");
        }
    }
}
