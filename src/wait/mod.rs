//! Waiting, threads, and the one way to cancel either.
//!
//! All code that takes long calls [`check_cancelled`] often, mostly by way of [`sleep`] or
//! [`receive`]. That call fails after SIGTERM or SIGINT, and after the [`CancelToken`] of the
//! calling thread has been cancelled. So an action that is no longer wanted ends in just the way
//! that it would end at a signal.

mod backoff;
mod cancel;
mod deadline;
mod task;

pub use backoff::{Backoff, Throttle, jittered, staggered_delay};
pub use cancel::{CancelToken, SIGNALLED, check_cancelled, is_cancelled, without_cancellation};
pub use deadline::{Deadline, TICK, receive, sleep};
pub use task::{Latest, Task, locked, on_thread};
