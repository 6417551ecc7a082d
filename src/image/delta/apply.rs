//! Making an image from a delta and the running slot, segment by segment.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::gather::{Gatherer, ReadBudget};
use super::segment::Decoder;
use super::table::Segment;
use super::{Delta, SEGMENT};
use crate::fault::fail;
use crate::image::decode::explain;
use crate::image::input::Input;
use crate::image::packed::Mender;
use crate::slot::Device;

/// What a server has sent of a request is lost in a power cut, so a delta is asked for
/// in about this many parts.
const REQUESTS: u64 = 64;
const SHORTEST_REQUEST: u64 = 128 << 10;

pub struct Patcher {
    segments: Vec<Segment>,
    old: Device,
    spare: Device,
    /// Delivers the segments that the spare slot lacks, one after the other.
    input: Input,
    decoder: Decoder,
    gatherer: Gatherer,
    budget: ReadBudget,
    mender: Mender,
    encoded: Vec<u8>,
    /// The segment before the `next`, and what is left to read of it.
    built: Vec<u8>,
    unread: Range<usize>,
    next: usize,
}

impl Patcher {
    pub fn new(delta: Delta, mender: Mender) -> Result<Self> {
        let enough = SHORTEST_REQUEST.max(delta.source.length().unwrap_or(0) / REQUESTS);
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for Segment { place, .. } in delta.needed() {
            match ranges.last_mut() {
                Some(last) if last.end == place.start && last.end - last.start < enough => {
                    last.end = place.end
                }
                _ => ranges.push(place.clone()),
            }
        }
        Ok(Self {
            budget: ReadBudget::for_image(delta.segments.last().map_or(0, |it| it.raw.end)),
            segments: delta.segments,
            old: delta.old,
            spare: delta.spare,
            input: Input::new(Vec::new(), delta.source, ranges, false),
            decoder: Decoder::new()?,
            gatherer: Gatherer::new(),
            mender,
            encoded: Vec::new(),
            built: vec![0; SEGMENT],
            unread: 0..0,
            next: 0,
        })
    }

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
        let (start, built) = (segment.raw.start, &mut self.built[..segment.raw_length()]);
        if segment.is_in_spare {
            gatherer.read(&self.spare, start, built);
        } else {
            let counters = self.input.counters.clone();
            counters.decoded.fetch_add(built.len() as u64, Relaxed);
            let length = segment.place.end - segment.place.start;
            self.encoded.resize(length as usize, 0);
            let read = self.input.read_exact(&mut self.encoded);
            read.map_err(|error| explain(error, "delta", &counters))?;
            // A malformed segment fails the check, like any other that is wrong.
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
                    "the delta would read the running slot too many times over"
                );
            }
        }
        if !segment.is(built) {
            self.mender.mend(start, built)?;
        }
        (self.unread, self.next) = (0..built.len(), self.next + 1);
        if self.next == self.segments.len() {
            self.mender.log_total();
        }
        Ok(())
    }
}
