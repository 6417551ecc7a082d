//! Which parts of a block the slot does not hold yet.
//!
//! A thread reads the slot and keeps only hashes, so it can be far ahead of the
//! writer at little cost in memory. A hash collision is harmless: a part that is
//! wrongly left out fails the read-back, and the next attempt has another seed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Scope;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::blocks::{Aligned, BLOCK_SIZE};
use crate::slot::Device;

/// How many blocks the reading may be ahead: 256 MiB, for 512 KiB of hashes.
const LEAD: u64 = 512;

/// A block is read in halves, so that half of the buffer never takes memory.
const HALF: usize = BLOCK_SIZE / 2;

/// Reading spends credit, and each byte that need not be written earns this
/// many. So comparing stops where less than an eighth is found unchanged.
const REWARD: usize = 8;
const FIRST_CREDIT: usize = 16 << 20;

/// Without credit one block in so many is still compared, to find the next
/// stretch that pays.
const PROBE_INTERVAL: u64 = 32;

pub struct Comparer {
    requests: Sender<u64>,
    replies: Receiver<Vec<u64>>,
    /// The numbers of the blocks whose hashes are on their way, and the next to ask for.
    requested: VecDeque<u64>,
    next: u64,
    end: u64,
    credit: usize,
    unit: usize,
    seed: u64,
}

impl Comparer {
    /// Reads no further than `size`.
    pub fn spawn<'a>(scope: &'a Scope<'a, '_>, device: &'a Device, size: u64) -> Self {
        let ((requests, numbers), (hashes, replies)) = (mpsc::channel(), mpsc::channel());
        let (unit, seed) = (device.unit(), fastrand::u64(..));
        scope.spawn(move || {
            let mut buffer = Aligned::new();
            numbers.into_iter().try_for_each(|number: u64| {
                let (start, mut found) = (
                    number * BLOCK_SIZE as u64,
                    Vec::with_capacity(BLOCK_SIZE / unit),
                );
                for offset in [start, start + HALF as u64] {
                    // What is unreadable counts as different, since writing may mend its sector.
                    let Ok(length) = device.read_at(&mut buffer[..HALF], offset) else {
                        break;
                    };
                    let pieces = buffer[..length].chunks(unit);
                    found.extend(pieces.map(|piece| xxh3_64_with_seed(piece, seed)));
                }
                hashes.send(found)
            })
        });
        Self {
            requests,
            replies,
            requested: VecDeque::new(),
            next: 0,
            end: size.div_ceil(BLOCK_SIZE as u64),
            credit: FIRST_CREDIT,
            unit,
            seed,
        }
    }

    /// The parts to write. It has to be asked of each block in turn.
    pub fn differences(&mut self, number: u64, block: &[u8]) -> Vec<Range<usize>> {
        let present = self.hashes_of(number);
        let mut parts: Vec<Range<usize>> = Vec::new();
        let mut unbroken = 0;
        for (index, piece) in block.chunks(self.unit).enumerate() {
            let is_there = |hash: &u64| *hash == xxh3_64_with_seed(piece, self.seed);
            if present.get(index).is_some_and(is_there) {
                self.credit = self.credit.saturating_add(REWARD * piece.len());
                continue;
            }
            let (start, end) = (index * self.unit, index * self.unit + piece.len());
            match parts.last_mut() {
                // Rewriting a gap of up to an eighth of the run before it costs less
                // than a second write.
                Some(last) if (start - last.end) * 8 <= unbroken => {
                    unbroken *= usize::from(start == last.end);
                    last.end = end;
                }
                _ => {
                    unbroken = 0;
                    parts.push(start..end);
                }
            }
            unbroken += piece.len();
        }
        parts
    }

    /// Empty if the block is not compared.
    fn hashes_of(&mut self, number: u64) -> Vec<u64> {
        self.next = self.next.max(number);
        while self.next < self.end.min(number + LEAD)
            && (self.credit >= BLOCK_SIZE
                || self.next == number && number.is_multiple_of(PROBE_INTERVAL))
        {
            self.credit = self.credit.saturating_sub(BLOCK_SIZE);
            _ = self.requests.send(self.next);
            self.requested.push_back(self.next);
            self.next += 1;
        }
        if self.requested.front() != Some(&number) {
            return Vec::new();
        }
        self.requested.pop_front();
        self.replies.recv().unwrap_or_default()
    }
}
