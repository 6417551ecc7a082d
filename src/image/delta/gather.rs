//! Reads many small excerpts of a slot with few requests to the device.

use super::segment::Excerpt;
use crate::image::chunks::{AlignedBuffer, CHUNK_SIZE};
use crate::slot::SlotDevice;

/// Two excerpts that are at most this far apart are read together, because reading the gap costs
/// less than another request.
const MERGED_GAP: u64 = 32 << 10;

const PAGE: u64 = 4096;
/// A board reads at most this many old bytes for each byte of the new image, plus [`EXTRA_READS`].
const READS_PER_BYTE: u64 = 2;
const EXTRA_READS: u64 = 16 << 20;

/// Copies excerpts from a slot, through a buffer that is aligned for direct I/O.
pub struct Gatherer(AlignedBuffer);

impl Gatherer {
    pub fn new() -> Self {
        Self(AlignedBuffer::new())
    }

    /// Copies each excerpt from `device` to its offset in `target`. Bytes that cannot be read stay
    /// as they are in `target`, so the caller has to check the result's hash.
    pub fn gather(&mut self, device: &SlotDevice, excerpts: &mut [Excerpt], target: &mut [u8]) {
        sort_by_source(excerpts);
        let (unit, mut held) = (device.unit() as u64, 0..0);
        for (number, excerpt) in excerpts.iter().enumerate() {
            let mut from = excerpt.from;
            let mut rest = &mut target[excerpt.to as usize..][..excerpt.length as usize];
            while !rest.is_empty() && from < device.size() {
                if !held.contains(&from) {
                    let start = from - from % unit;
                    let end = end_of_run(start, &excerpts[number..]).next_multiple_of(unit);
                    let read = device.read_at(&mut self.0[..(end - start) as usize], start);
                    let Ok(count @ 1..) = read else {
                        held = 0..0;
                        break;
                    };
                    held = start..start + count as u64;
                }
                let there = &self.0[(from - held.start) as usize..(held.end - held.start) as usize];
                let part;
                (part, rest) = rest.split_at_mut(rest.len().min(there.len()));
                part.copy_from_slice(&there[..part.len()]);
                from += part.len() as u64;
            }
        }
    }

    /// Fills `target` with the bytes of `device` from the offset `from` on, as far as they can be
    /// read.
    pub fn read(&mut self, device: &SlotDevice, from: u64, target: &mut [u8]) {
        let (to, length) = (0, target.len() as u32);
        self.gather(device, &mut [Excerpt { from, to, length }], target);
    }
}

/// Counts and limits how many bytes of the old image a delta makes a board read. Excerpts that lie
/// all over that image cost many times their length, and at some point the packed image is the
/// cheaper way.
pub struct ReadBudget {
    limit: u64,
    spent: u64,
}

impl ReadBudget {
    /// Returns the budget for making a new image of `size` bytes.
    pub fn for_image(size: u64) -> Self {
        let limit = size
            .saturating_mul(READS_PER_BYTE)
            .saturating_add(EXTRA_READS);
        Self { limit, spent: 0 }
    }

    pub fn is_exceeded(&self) -> bool {
        self.spent > self.limit
    }

    /// Counts the bytes that [`Gatherer::gather`] reads for these excerpts.
    pub fn spend(&mut self, excerpts: &mut [Excerpt]) {
        sort_by_source(excerpts);
        let (mut cost, mut end) = (0_u64, None);
        for excerpt in excerpts.iter() {
            let start = end.filter(|&end: &u64| excerpt.from <= end.saturating_add(MERGED_GAP));
            let start = start.unwrap_or(excerpt.from - excerpt.from % PAGE);
            let new_end = excerpt
                .from
                .saturating_add(u64::from(excerpt.length) + PAGE - 1)
                / PAGE
                * PAGE;
            cost += new_end.saturating_sub(start);
            end = Some(new_end.max(start));
        }
        self.spent += cost;
    }
}

fn sort_by_source(excerpts: &mut [Excerpt]) {
    excerpts.sort_unstable_by_key(|excerpt| excerpt.from);
}

/// Returns the offset at which a read from `start` should end. The read covers the first excerpt
/// and those that follow it closely, as far as they fit into the buffer.
fn end_of_run(start: u64, excerpts: &[Excerpt]) -> u64 {
    let (mut end, limit) = (start, start + CHUNK_SIZE as u64);
    for excerpt in excerpts {
        if excerpt.from >= limit || end > start && excerpt.from > end + MERGED_GAP {
            break;
        }
        end = end.max(excerpt.from + u64::from(excerpt.length));
    }
    end.min(limit)
}
