//! Threads that nobody has to wait for, such as one that reads from a silent network.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, bail};

use super::cancel::{CancelToken, check_cancelled};
use super::deadline::{Deadline, TICK};

/// Work that runs on a thread of its own. Dropping the task cancels that work.
pub struct Task<T = ()> {
    token: CancelToken,
    result: Receiver<T>,
}

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (token, (sender, result)) = (CancelToken::new(), mpsc::channel());
        let its_token = token.clone();
        std::thread::spawn(move || _ = sender.send(its_token.run(work)));
        Self { token, result }
    }

    /// Returns the task's result, or `None` if the task has not ended within `timeout`. Fails as
    /// soon as the calling thread's own work is cancelled.
    pub fn wait(&self, timeout: Duration) -> Result<Option<T>> {
        let deadline = Deadline::after(timeout);
        while check_cancelled().map(|()| !deadline.has_passed())? {
            match self.result.recv_timeout(deadline.left().min(TICK)) {
                Ok(result) => return Ok(Some(result)),
                Err(RecvTimeoutError::Disconnected) => bail!("a thread has died"),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        Ok(None)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.token.cancel();
    }
}

/// Runs `work` that may block for long as a [`Task`], so that the wait for it can be cancelled.
/// It calls `tick` at least once, and at every [`TICK`].
pub fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
    mut tick: impl FnMut(),
) -> Result<T> {
    let task = Task::spawn(work);
    loop {
        tick();
        if let Some(result) = task.wait(TICK)? {
            return result;
        }
    }
}

/// A [`Task`] that keeps sending values, of which only the latest is kept.
pub struct Latest<T> {
    value: Arc<Mutex<Option<T>>>,
    _task: Task,
}

impl<T: Send + 'static> Latest<T> {
    /// Starts `work`, which gets the function that sends a value.
    pub fn spawn(work: impl FnOnce(&dyn Fn(T)) + Send + 'static) -> Self {
        let value = Arc::<Mutex<_>>::default();
        let shared = value.clone();
        let _task = Task::spawn(move || work(&|new| *locked(&shared) = Some(new)));
        Self { value, _task }
    }

    /// Returns the latest value, unless it has been taken before.
    pub fn take(&self) -> Option<T> {
        locked(&self.value).take()
    }
}

/// Locks a mutex, even if a thread has panicked while it held the lock.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::sleep;

    #[test]
    fn dropping_a_task_ends_its_sleep() {
        let (sender, ended) = mpsc::channel();
        let task = Task::spawn(move || sender.send(sleep(Duration::MAX)));
        assert!(task.wait(TICK).unwrap().is_none());
        drop(task);
        assert!(ended.recv().unwrap().is_err());
    }
}
