//! The thread on which the longer actions run, one after the other.

use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::wait::CancelToken;

/// A handle on the worker thread, which ends when the handle is dropped.
///
/// All actions share one thread, so all of a pass's writes to the environment come from it, in order.
pub struct Worker(Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    pub fn spawn() -> Self {
        let (sender, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::spawn(move || queue.into_iter().for_each(|work| work()));
        Self(sender)
    }

    /// Starts `work`, and returns the token that cancels it.
    pub fn start(&self, work: impl FnOnce() + Send + 'static) -> CancelToken {
        let token = CancelToken::new();
        let its_token = token.clone();
        _ = self.0.send(Box::new(move || its_token.run(work)));
        token
    }
}
