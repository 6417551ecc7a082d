//! Limits the rate of a download or a write.

use std::time::{Duration, Instant};

use crate::config::Rate;

/// A rate limiter for one transfer. It only calculates the pauses, and the caller sleeps.
#[derive(Clone)]
pub struct RateLimiter {
    rate: Option<Rate>,
    /// The moment from which the rate allows the next bytes to be moved.
    due: Instant,
}

impl RateLimiter {
    /// Returns a limiter for `rate`. Without a rate, it never asks for a pause.
    pub fn new(rate: Option<Rate>) -> Self {
        let due = Instant::now();
        Self { rate, due }
    }

    /// Returns how many bytes to move at a time so that there are 50 steps a second, but no more
    /// than `most`.
    pub fn step(&self, most: usize) -> usize {
        let step = |Rate(rate)| (rate / 50).clamp(1, most as u64) as usize;
        self.rate.map_or(most, step)
    }

    /// Returns how long to pause after moving `bytes`. Time that was spent idle does not allow a
    /// burst later.
    pub fn pause_after(&mut self, bytes: usize) -> Duration {
        let Some(Rate(rate)) = self.rate else {
            return Duration::ZERO;
        };
        let now = Instant::now();
        self.due = now.max(self.due + Duration::from_secs_f64(bytes as f64 / rate as f64));
        self.due - now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_add_up_to_the_bytes_over_the_rate() {
        let mut pace = RateLimiter::new(Some(Rate(10)));
        pace.pause_after(10_000);
        let pause = pace.pause_after(20_000).as_secs();
        assert!((2900..=3000).contains(&pause), "{pause}");
        assert!(RateLimiter::new(None).pause_after(1 << 30).is_zero());
        assert_eq!(
            [10, 5000, 1 << 30].map(|rate| RateLimiter::new(Some(Rate(rate))).step(999)),
            [1, 100, 999]
        );
    }
}
