//! Counts the bytes of images that this process moves, until they are added to the metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A number of bytes that any thread can add to.
pub struct Counter(AtomicU64);

/// The bytes that have been downloaded from the network.
pub static FETCHED: Counter = Counter(AtomicU64::new(0));
/// The bytes that have been written to a slot.
pub static WRITTEN: Counter = Counter(AtomicU64::new(0));

impl Counter {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }

    /// Returns the count, and resets it to zero.
    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}
