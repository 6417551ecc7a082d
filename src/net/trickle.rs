//! Ends a connection that *trickles*, which means that it stays below a minimum rate. A timeout for
//! each read does not end such a connection, because every byte restarts the timeout.

use std::io;
use std::time::{Duration, Instant};

use ureq::Error;
use ureq::unversioned::transport::{Buffers, NextTimeout, Transport};

use crate::config::DownloadSettings;

/// The minimum rate, in bytes a second. It is a quarter of what a modem of 9600 baud carries.
const SLOWEST_RATE: u64 = 256;

/// The shortest time over which the rate is measured. A shorter measurement would say little.
const SHORTEST_WINDOW: Duration = Duration::from_secs(10);

/// A connection whose reads fail if it stays under [`SLOWEST_RATE`] for a whole `window`.
#[derive(Debug)]
pub struct TrickleGuard {
    inner: Box<dyn Transport>,
    window: Duration,
    /// The time that has been spent waiting for input in the current window.
    waited: Duration,
    /// The number of bytes that have arrived in the current window.
    received: u64,
}

impl TrickleGuard {
    pub fn new(inner: Box<dyn Transport>, window: Duration) -> Self {
        Self {
            inner,
            window,
            waited: Duration::ZERO,
            received: 0,
        }
    }
}

impl Transport for TrickleGuard {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.inner.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        (self.waited, self.received) = (Duration::ZERO, 0);
        self.inner.transmit_output(amount, timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        if self.waited > self.window {
            let message = format!("the server sends less than {SLOWEST_RATE} bytes a second");
            return Err(io::Error::other(message).into());
        }
        let (start, before) = (Instant::now(), self.buffers().input().len());
        let has_input = self.inner.await_input(timeout)?;
        self.waited += start.elapsed();
        self.received += self.buffers().input().len().saturating_sub(before) as u64;
        if self.received >= minimum_bytes(self.window) {
            (self.waited, self.received) = (Duration::ZERO, 0);
        }
        Ok(has_input)
    }

    fn is_open(&mut self) -> bool {
        self.inner.is_open()
    }
}

/// Returns how long a download may stay below the minimum rate.
pub fn trickle_window(settings: &DownloadSettings) -> Duration {
    SHORTEST_WINDOW
        .max(settings.give_up_after.0)
        .max(settings.stall_timeout.0)
}

/// Returns how many bytes have to arrive within `window` to meet the minimum rate.
pub fn minimum_bytes(window: Duration) -> u64 {
    (window.as_secs_f64() * SLOWEST_RATE as f64) as u64
}
