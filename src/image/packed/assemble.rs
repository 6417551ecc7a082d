//! Assembles a packed image from fetched frames and from blocks that the slots hold.

use std::io::Read;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use log::info;
use zstd::bulk::Decompressor;

use super::frame::decompress;
use super::index::BLOCK;
use super::search::Matches;
use crate::image::decode::explain_decoding_error;
use crate::image::input::Input;
use crate::source::Source;

/// Produces a packed image frame by frame. It copies a frame from the slots if they hold all of its
/// blocks, and fetches it otherwise.
pub struct Assembler {
    matches: Matches,
    /// The ranges of the file that `planned` delivers, one after the other.
    ranges: Vec<Range<u64>>,
    /// The reader of the frames that the search has found to be missing.
    pub planned: Input,
    /// A second reader of the file. It fetches a frame whose blocks have changed in the slots since
    /// the search found them.
    unplanned: Box<dyn Source>,
    has_logged_change: bool,
    decompressor: Decompressor<'static>,
    encoded: Vec<u8>,
    /// The number of the next frame to produce.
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

    /// Returns the size of the raw image, in bytes.
    pub fn size(&self) -> u64 {
        self.matches.index.size
    }

    /// Puts the raw bytes of the next frame at the start of `buffer`, and returns their number,
    /// which is 0 after the last frame. The buffer has to be aligned, and to have room for a whole
    /// frame.
    pub fn next_frame(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let number = self.next;
        let Some(frame) = self.matches.index.frames.get(number) else {
            return Ok(0);
        };
        self.next += 1;
        let (mut in_file, length) = (frame.range.clone(), self.matches.index.raw_length(number));
        let (counters, ranges) = (&self.planned.counters, &self.ranges);
        counters.decoded.fetch_add(length as u64, Relaxed);
        let nearest = ranges.get(ranges.partition_point(|range| range.end <= in_file.start));
        let is_planned = nearest.is_some_and(|range| range.contains(&in_file.start));
        if !is_planned && self.copy_from_slots(number, buffer) {
            return Ok(length);
        }

        self.encoded
            .resize((in_file.end - in_file.start) as usize, 0);
        if is_planned {
            let read = self.planned.read_exact(&mut self.encoded);
            read.map_err(|error| explain_decoding_error(error, "zstd", &self.planned.counters))?;
        } else {
            if !std::mem::replace(&mut self.has_logged_change, true) {
                info!("a slot has changed since it was searched; fetching those parts too");
            }
            self.unplanned.fill(&mut in_file, &mut self.encoded)?;
        }
        let raw = &mut buffer[..length];
        decompress(&mut self.decompressor, number, &self.encoded, raw).map(|()| length)
    }

    /// Copies the blocks of a frame from the slots into `buffer`. Returns whether they could all be
    /// read, and still have the right hashes.
    fn copy_from_slots(&self, frame: usize, buffer: &mut [u8]) -> bool {
        let (matches, index) = (&self.matches, &self.matches.index);
        let address_of = |block| matches.address_of(block, index.hash_of(block)?);
        let addresses: Vec<_> = index.blocks_of(frame).map(address_of).collect();
        let mut rest = &mut *buffer;
        for run in
            addresses.chunk_by(|address, next| address.map(|address| address.after(1)) == *next)
        {
            let part;
            (part, rest) = rest.split_at_mut(run.len() * BLOCK);
            match run[0] {
                None => part.fill(0),
                Some(address) if matches.read(address, part) => {}
                Some(_) => return false,
            }
        }
        index.frame_matches(frame, &buffer[..index.raw_length(frame)])
    }
}
