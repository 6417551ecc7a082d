//! Putting an image together from fetched frames and the slots' blocks.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use log::info;
use zstd::bulk::Decompressor;

use super::index::BLOCK;
use super::search::Matches;
use crate::image::decode::explain;
use crate::image::input::Input;
use crate::source::Source;

pub struct Assembler {
    matches: Matches,
    /// The parts of the file that `planned` delivers, one after the other.
    ranges: Vec<Range<u64>>,
    pub planned: Input,
    /// For a frame whose blocks have changed since they were found.
    unplanned: Box<dyn Source>,
    has_logged_change: bool,
    decompressor: Decompressor<'static>,
    encoded: Vec<u8>,
    next: usize,
}

impl Assembler {
    pub fn new(
        matches: Matches,
        ranges: Vec<Range<u64>>,
        source: Box<dyn Source>,
        unplanned: Box<dyn Source>,
    ) -> Result<Self> {
        Ok(Self {
            matches,
            unplanned,
            planned: Input::new(Vec::new(), source, ranges.clone(), false),
            ranges,
            has_logged_change: false,
            decompressor: Decompressor::new()?,
            encoded: Vec::new(),
            next: 0,
        })
    }

    /// Of the raw image.
    pub fn size(&self) -> u64 {
        self.matches.index.size
    }

    /// Fills the start of an aligned `buffer` that has room for a whole frame.
    pub fn next_frame(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let number = self.next;
        let Some(frame) = self.matches.index.frames.get(number) else {
            return Ok(0);
        };
        self.next += 1;
        let (mut place, length) = (frame.place.clone(), self.matches.index.raw_length(number));
        let (counters, ranges) = (&self.planned.counters, &self.ranges);
        counters.decoded.fetch_add(length as u64, Relaxed);
        let nearest = ranges.get(ranges.partition_point(|range| range.end <= place.start));
        let is_planned = nearest.is_some_and(|range| range.contains(&place.start));
        if !is_planned && self.build(number, buffer) {
            return Ok(length);
        }

        self.encoded.resize((place.end - place.start) as usize, 0);
        if is_planned {
            let read = self.planned.read_exact(&mut self.encoded);
            read.map_err(|error| explain(error, "zstd", &self.planned.counters))?;
        } else {
            if !std::mem::replace(&mut self.has_logged_change, true) {
                info!("a slot has changed since it was searched; fetching those parts too");
            }
            self.unplanned.fill(&mut place, &mut self.encoded)?;
        }
        let raw = &mut buffer[..length];
        super::decompress(&mut self.decompressor, number, &self.encoded, raw).map(|()| length)
    }

    /// Whether the slots still have all of the frame.
    fn build(&self, frame: usize, buffer: &mut [u8]) -> bool {
        let (matches, index) = (&self.matches, &self.matches.index);
        let place_of = |block| matches.place_of(block, index.hash_of(block)?);
        let places: Vec<_> = index.blocks_of(frame).map(place_of).collect();
        let mut rest = &mut *buffer;
        for run in places.chunk_by(|place, next| place.map(|place| place.after(1)) == *next) {
            let part;
            (part, rest) = rest.split_at_mut(run.len() * BLOCK);
            match run[0] {
                None => part.fill(0),
                Some(place) if matches.read(place, part) => {}
                Some(_) => return false,
            }
        }
        index.is(frame, &buffer[..index.raw_length(frame)])
    }
}
