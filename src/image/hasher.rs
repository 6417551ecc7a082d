//! The SHA-256 of an image that is on its way to a slot.
//!
//! The CPU limits the writing of an image, and is idle while the slot is read back. An image
//! usually ends in free space, and a run of zeros can be remembered by its length alone. So the
//! last zeros are hashed during the read-back.

use sha2::{Digest as _, Sha256};

use super::blocks::BLOCK_SIZE;
use super::packed::index::{BLOCK, is_zero};
use crate::release::Digest;

/// This leaves room for the copies of a superblock, which lie all over a file system's free space.
const MOST_BYTES_KEPT: usize = 256 << 10;

/// No signal is noticed while the backlog is hashed, so it must not take long.
const MOST_ZEROS_KEPT: usize = 512 << 20;

#[derive(Default)]
pub struct Hasher {
    state: Sha256,
    /// The bytes that have yet to be hashed, as runs of zeros with the bytes that follow each.
    backlog: Vec<(usize, Vec<u8>)>,
}

impl Hasher {
    pub fn add(&mut self, bytes: &[u8]) {
        if bytes.len() == BLOCK_SIZE && is_zero(bytes) {
            self.keep(BLOCK_SIZE, &[]);
        } else if self.backlog.is_empty() {
            self.state.update(bytes);
        } else {
            for page in bytes.chunks(BLOCK) {
                match is_zero(page) {
                    true => self.keep(page.len(), &[]),
                    false => self.keep(0, page),
                }
            }
        }
        if self.bytes_kept() > MOST_BYTES_KEPT || self.zeros_kept() > MOST_ZEROS_KEPT {
            self.catch_up();
        }
    }

    /// Returns the digest of all that has been added.
    pub fn digest(&mut self) -> Digest {
        self.catch_up();
        self.state.clone().into()
    }

    fn keep(&mut self, zeros: usize, bytes: &[u8]) {
        match self.backlog.last_mut() {
            Some((run, after)) if after.is_empty() => (*run, *after) = (*run + zeros, bytes.into()),
            _ => self.backlog.push((zeros, bytes.into())),
        }
    }

    fn zeros_kept(&self) -> usize {
        self.backlog.iter().map(|(zeros, _)| zeros).sum()
    }

    fn bytes_kept(&self) -> usize {
        self.backlog.iter().map(|(_, bytes)| bytes.len()).sum()
    }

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
            let (mut hasher, mut all) = (Hasher::default(), Vec::new());
            for _ in 0..8 {
                let mut block =
                    vec![0; [BLOCK_SIZE, random.usize(..BLOCK_SIZE)][random.usize(..2)]];
                let start = random.usize(..=block.len());
                let length = [0, 0, 1, 5000, BLOCK_SIZE][random.usize(..5)];
                let end = block.len().min(start + length);
                block[start..end].fill(7);
                hasher.add(&block);
                all.extend(block);
                assert!(hasher.bytes_kept() <= MOST_BYTES_KEPT);
            }
            assert_eq!(hasher.digest(), Digest::of(&all), "round {round}");
        }
    }
}
