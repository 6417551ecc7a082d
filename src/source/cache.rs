//! A small cache that all threads of the process share.

use std::sync::{Arc, Mutex};

use crate::wait::locked;

/// The most entries of a cache. A node follows at most an OSUpgrade and a catalog, and fetches an
/// image and a delta beside them.
const CAPACITY: usize = 4;

/// A map that drops the entry which has been unused for longest when it is full.
pub struct Cache<K, V>(Mutex<Vec<(K, Arc<V>)>>);

impl<K: PartialEq, V> Cache<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        let mut entries = locked(&self.0);
        let index = entries.iter().position(|(its, _)| its == key)?;
        entries[..=index].rotate_right(1);
        Some(entries[0].1.clone())
    }

    /// Stores `value` in place of any earlier value for `key`, and returns it.
    pub fn insert(&self, key: K, value: V) -> Arc<V> {
        let (mut entries, value) = (locked(&self.0), Arc::new(value));
        entries.retain(|(its, _)| *its != key);
        entries.insert(0, (key, value.clone()));
        entries.truncate(CAPACITY);
        value
    }

    pub fn remove(&self, key: &K) {
        locked(&self.0).retain(|(its, _)| its != key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_drops_the_entry_that_was_unused_for_longest() {
        let cache = Cache::new();
        for key in 0..=CAPACITY {
            cache.insert(key, ());
            assert!(cache.get(&0).is_some());
        }
        assert!(cache.get(&1).is_none() && cache.get(&2).is_some());
    }
}
