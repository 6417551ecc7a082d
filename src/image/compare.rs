//! Finds the parts of each chunk that the slot does not hold yet, so that only those are written.
//!
//! A thread reads the slot and keeps only hashes, so it can be far ahead of the writer at little
//! cost in memory. A hash collision is harmless: a part that is wrongly left out fails the
//! read-back, and the next attempt has another seed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::Scope;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::chunks::{AlignedBuffer, CHUNK_SIZE};
use crate::slot::SlotDevice;

/// The reading may be this many chunks ahead of the writer. That is 256 MiB of the slot, and takes
/// 512 KiB of hashes.
const MOST_CHUNKS_AHEAD: u64 = 512;

/// A chunk is read in halves, so that the other half of the buffer never takes memory.
const HALF_CHUNK: usize = CHUNK_SIZE / 2;

/// Each byte that need not be written adds this many bytes to the read budget. So comparing stops
/// where less than an eighth of the slot is found unchanged.
const BUDGET_PER_UNCHANGED_BYTE: usize = 8;
/// The read budget starts at this many bytes.
const INITIAL_BUDGET: usize = 16 << 20;

/// When the read budget is used up, one chunk in this many is still compared, to find the next
/// stretch of the slot that is unchanged.
const PROBE_INTERVAL: u64 = 32;

/// Compares the chunks of a new image with the bytes that the slot holds at the same offsets.
pub struct Comparer {
    requests: Sender<u64>,
    replies: Receiver<Vec<u64>>,
    /// The numbers of the chunks whose hashes have been requested and have not been used yet.
    requested: VecDeque<u64>,
    /// The number of the next chunk to request.
    next: u64,
    /// The number of the first chunk that is not read.
    end: u64,
    /// How many more bytes of the slot may be read for comparing.
    budget: usize,
    /// How many bytes each hash covers. This is the smallest write to the device.
    unit: usize,
    seed: u64,
}

impl Comparer {
    /// Starts the thread that reads the slot. It reads only the chunks of the first `size` bytes.
    pub fn spawn<'a>(scope: &'a Scope<'a, '_>, device: &'a SlotDevice, size: u64) -> Self {
        let ((requests, numbers), (hashes, replies)) = (mpsc::channel(), mpsc::channel());
        let (unit, seed) = (device.unit(), fastrand::u64(..));
        scope.spawn(move || {
            let mut buffer = AlignedBuffer::new();
            numbers.into_iter().try_for_each(|number: u64| {
                let (start, mut found) = (
                    number * CHUNK_SIZE as u64,
                    Vec::with_capacity(CHUNK_SIZE / unit),
                );
                for offset in [start, start + HALF_CHUNK as u64] {
                    // Unreadable bytes count as different, since a write may repair their sector.
                    let Ok(length) = device.read_at(&mut buffer[..HALF_CHUNK], offset) else {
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
            end: size.div_ceil(CHUNK_SIZE as u64),
            budget: INITIAL_BUDGET,
            unit,
            seed,
        }
    }

    /// Returns the ranges of `chunk` that have to be written. The caller has to pass every chunk of
    /// the image, in order.
    pub fn differences(&mut self, number: u64, chunk: &[u8]) -> Vec<Range<usize>> {
        let present = self.hashes_of(number);
        let mut parts: Vec<Range<usize>> = Vec::new();
        let mut unbroken = 0;
        for (index, piece) in chunk.chunks(self.unit).enumerate() {
            let is_there = |hash: &u64| *hash == xxh3_64_with_seed(piece, self.seed);
            if present.get(index).is_some_and(is_there) {
                self.budget = self
                    .budget
                    .saturating_add(BUDGET_PER_UNCHANGED_BYTE * piece.len());
                continue;
            }
            let (start, end) = (index * self.unit, index * self.unit + piece.len());
            match parts.last_mut() {
                // Rewriting a gap costs less than a second write, if the gap is at most an eighth
                // as long as the run of changed bytes before it.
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

    /// Returns the hashes of the slot's chunk with this `number`, or none if that chunk is not
    /// compared. It also requests as many of the following chunks as the budget allows.
    fn hashes_of(&mut self, number: u64) -> Vec<u64> {
        self.next = self.next.max(number);
        while self.next < self.end.min(number + MOST_CHUNKS_AHEAD)
            && (self.budget >= CHUNK_SIZE
                || self.next == number && number.is_multiple_of(PROBE_INTERVAL))
        {
            self.budget = self.budget.saturating_sub(CHUNK_SIZE);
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
