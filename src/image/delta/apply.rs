//! Makes an image from a delta and the running slot, segment by segment.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::gather::{Gatherer, ReadBudget};
use super::segment::SegmentDecoder;
use super::table::Segment;
use super::{Delta, SEGMENT};
use crate::fault::fail;
use crate::image::decode::explain_decoding_error;
use crate::image::input::Input;
use crate::image::packed::Repairer;
use crate::slot::SlotDevice;

/// A delta is fetched in about this many requests, because a power cut loses what the server has
/// sent of the current one.
const REQUESTS: u64 = 64;
const SHORTEST_REQUEST: u64 = 128 << 10;

/// Produces the raw bytes of a new image from a delta. It checks the hash of each segment, and has
/// a wrong segment repaired from the packed image.
pub struct Patcher {
    segments: Vec<Segment>,
    old: SlotDevice,
    spare: SlotDevice,
    /// The reader of the segments that the spare slot lacks, one after the other.
    input: Input,
    decoder: SegmentDecoder,
    gatherer: Gatherer,
    budget: ReadBudget,
    repairer: Repairer,
    encoded: Vec<u8>,
    /// The raw bytes of the segment that was built last.
    built: Vec<u8>,
    /// The part of `built` that has not been read yet.
    unread: Range<usize>,
    /// The number of the next segment to build.
    next: usize,
}

impl Patcher {
    pub fn new(delta: Delta, repairer: Repairer) -> Result<Self> {
        let enough = SHORTEST_REQUEST.max(delta.source.length().unwrap_or(0) / REQUESTS);
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for Segment { file_range, .. } in delta.needed() {
            match ranges.last_mut() {
                Some(last) if last.end == file_range.start && last.end - last.start < enough => {
                    last.end = file_range.end
                }
                _ => ranges.push(file_range.clone()),
            }
        }
        Ok(Self {
            budget: ReadBudget::for_image(delta.segments.last().map_or(0, |it| it.raw_range.end)),
            segments: delta.segments,
            old: delta.old,
            spare: delta.spare,
            input: Input::new(Vec::new(), delta.source, ranges, false),
            decoder: SegmentDecoder::new()?,
            gatherer: Gatherer::new(),
            repairer,
            encoded: Vec::new(),
            built: vec![0; SEGMENT],
            unread: 0..0,
            next: 0,
        })
    }

    /// Fills the start of `buffer` with raw bytes, and returns their number, which is 0 at the end
    /// of the image.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        if self.unread.is_empty() && self.next < self.segments.len() {
            self.build_next()?;
        }
        let count = (&self.built[self.unread.clone()]).read(buffer)?;
        self.unread.start += count;
        Ok(count)
    }

    fn build_next(&mut self) -> Result<()> {
        let (segment, gatherer) = (&self.segments[self.next], &mut self.gatherer);
        let (start, built) = (
            segment.raw_range.start,
            &mut self.built[..segment.raw_length()],
        );
        if segment.is_in_spare {
            gatherer.read(&self.spare, start, built);
        } else {
            let counters = self.input.counters.clone();
            counters.decoded.fetch_add(built.len() as u64, Relaxed);
            let length = segment.file_range.end - segment.file_range.start;
            self.encoded.resize(length as usize, 0);
            let read = self.input.read_exact(&mut self.encoded);
            read.map_err(|error| explain_decoding_error(error, "delta", &counters))?;
            // A malformed segment needs no error of its own, because it fails the check of its hash
            // below.
            _ = self
                .decoder
                .decode(&self.encoded, start, built, &mut |excerpts, built| {
                    self.budget.spend(excerpts);
                    if !self.budget.is_exceeded() {
                        gatherer.gather(&self.old, excerpts, built)
                    }
                });
            if self.budget.is_exceeded() {
                fail!(
                    CorruptImage,
                    "the delta would read too much from the running slot"
                );
            }
        }
        if !segment.matches(built) {
            self.repairer.repair(start, built)?;
        }
        (self.unread, self.next) = (0..built.len(), self.next + 1);
        if self.next == self.segments.len() {
            self.repairer.log_total();
        }
        Ok(())
    }
}
