//! Computes the SHA-256 of an image that is on its way to a slot.
//!
//! The CPU limits the writing of an image, and is idle while the slot is read back. An image
//! usually ends in free space, and a run of zeros can be remembered by its length alone. So the
//! last zeros are hashed during the read-back.

use sha2::{Digest as _, Sha256};

use super::chunks::CHUNK_SIZE;
use super::packed::index::{BLOCK, is_zero};
use crate::release::Digest;

/// The backlog holds at most this many bytes besides its runs of zeros. That leaves room for the
/// copies of a superblock, which lie all over a file system's free space.
const MOST_DEFERRED_BYTES: usize = 256 << 10;

/// The backlog stands for at most this many zeros. Hashing the backlog cannot be cancelled, so it
/// must not take long.
const MOST_DEFERRED_ZEROS: usize = 512 << 20;

/// A SHA-256 hasher that puts off the hashing of long runs of zeros until it is asked for the
/// digest.
#[derive(Default)]
pub struct DeferringHasher {
    state: Sha256,
    /// The bytes that have yet to be hashed, as runs of zeros with the bytes that follow each.
    backlog: Vec<(usize, Vec<u8>)>,
}

impl DeferringHasher {
    /// Adds the next bytes of the image. A whole chunk of zeros starts a backlog, which later bytes
    /// then join.
    pub fn add(&mut self, bytes: &[u8]) {
        if bytes.len() == CHUNK_SIZE && is_zero(bytes) {
            self.defer(CHUNK_SIZE, &[]);
        } else if self.backlog.is_empty() {
            self.state.update(bytes);
        } else {
            for block in bytes.chunks(BLOCK) {
                match is_zero(block) {
                    true => self.defer(block.len(), &[]),
                    false => self.defer(0, block),
                }
            }
        }
        if self.deferred_bytes() > MOST_DEFERRED_BYTES
            || self.deferred_zeros() > MOST_DEFERRED_ZEROS
        {
            self.catch_up();
        }
    }

    /// Returns the digest of all that has been added.
    pub fn digest(&mut self) -> Digest {
        self.catch_up();
        self.state.clone().into()
    }

    /// Appends a run of `zeros` to the backlog, and then the `bytes`.
    fn defer(&mut self, zeros: usize, bytes: &[u8]) {
        match self.backlog.last_mut() {
            Some((run, after)) if after.is_empty() => (*run, *after) = (*run + zeros, bytes.into()),
            _ => self.backlog.push((zeros, bytes.into())),
        }
    }

    fn deferred_zeros(&self) -> usize {
        self.backlog.iter().map(|(zeros, _)| zeros).sum()
    }

    fn deferred_bytes(&self) -> usize {
        self.backlog.iter().map(|(_, bytes)| bytes.len()).sum()
    }

    /// Hashes the backlog, and empties it.
    fn catch_up(&mut self) {
        for (zeros, bytes) in self.backlog.drain(..) {
            for done in (0..zeros).step_by(BLOCK) {
                self.state.update(&[0; BLOCK][..BLOCK.min(zeros - done)]);
            }
            self.state.update(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_the_same_wherever_the_zeros_lie() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..40 {
            let (mut hasher, mut all) = (DeferringHasher::default(), Vec::new());
            for _ in 0..8 {
                let mut chunk =
                    vec![0; [CHUNK_SIZE, random.usize(..CHUNK_SIZE)][random.usize(..2)]];
                let start = random.usize(..=chunk.len());
                let length = [0, 0, 1, 5000, CHUNK_SIZE][random.usize(..5)];
                let end = chunk.len().min(start + length);
                chunk[start..end].fill(7);
                hasher.add(&chunk);
                all.extend(chunk);
                assert!(hasher.deferred_bytes() <= MOST_DEFERRED_BYTES);
            }
            assert_eq!(hasher.digest(), Digest::of(&all), "round {round}");
        }
    }
}
