//! Bytes of images that this process has moved, and that no metric has counted yet.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Counter(AtomicU64);

/// From the network.
pub static FETCHED: Counter = Counter(AtomicU64::new(0));
/// To a slot.
pub static WRITTEN: Counter = Counter(AtomicU64::new(0));

impl Counter {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Relaxed);
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}
