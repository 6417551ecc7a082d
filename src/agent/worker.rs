//! The thread on which the longer actions run, one after the other.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, Sender};
use std::thread;

use crate::wait::CancelToken;

/// A handle on the worker thread.
///
/// All actions share one thread, so all of a pass's writes to the environment come from it, in
/// order.
pub struct Worker(Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    /// Runs `agent` on a new thread, and serves as its worker until it returns.
    ///
    /// The worker is the main thread because `top` and `ionice` show that thread's priority, and
    /// it is the worker that lowers its priority while it writes an image.
    pub fn serve<T: Send>(agent: impl FnOnce(Self) -> T + Send) -> T {
        let (sender, queue) = mpsc::channel();
        thread::scope(|scope| {
            let agent = scope.spawn(|| agent(Self(sender)));
            queue.into_iter().for_each(|work| work());
            agent.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    /// Starts `work`, and returns the token that cancels it.
    pub fn start(&self, work: impl FnOnce() + Send + 'static) -> CancelToken {
        let token = CancelToken::new();
        let its_token = token.clone();
        _ = self.0.send(Box::new(move || its_token.run(work)));
        token
    }
}
