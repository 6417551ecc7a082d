//! Finding the blocks of a packed image in the two slots.

use std::ops::{ControlFlow, Range};
use std::path::Path;

use anyhow::Result;
use log::warn;

use super::Slots;
use super::index::{self, BLOCK, BLOCKS_IN_FRAME, Index};
use crate::fault::Reason;
use crate::image::blocks::Blocks;
use crate::image::{Activity, Observer};
use crate::slot::Device;

/// Fetching this much again costs less than another request.
const MERGED_GAP: u64 = 16 << 10;

/// A block of the spare slot or, with [`Self::OTHER`] set, of the other one.
#[derive(Clone, Copy, PartialEq)]
pub struct Place(u32);

impl Place {
    const OTHER: u32 = 1 << 31;
    const NOWHERE: Self = Self(u32::MAX);

    fn block(self) -> usize {
        (self.0 & !Self::OTHER) as usize
    }

    fn is_in_spare(self) -> bool {
        self.0 & Self::OTHER == 0
    }

    pub fn after(self, blocks: usize) -> Self {
        Self(self.0.wrapping_add(blocks as u32))
    }
}

/// Where the blocks of an image were found.
pub struct Matches {
    pub index: Index,
    /// The spare slot and the other, if they can be read.
    devices: [Option<Device>; 2],
    /// One position in `index.hashes` for each distinct hash, sorted by hash.
    sorted: Vec<u32>,
    /// Where each of those was found.
    places: Vec<Place>,
    /// For each frame, a bit for each block that the spare slot has already.
    in_place: Vec<u64>,
}

impl Matches {
    pub fn search(index: Index, slots: &Slots, observer: Observer) -> Result<Self> {
        let mut sorted: Vec<u32> = (0..index.hashes.len() as u32).collect();
        sorted.sort_unstable_by_key(|&position| index.hashes[position as usize]);
        sorted.dedup_by_key(|position| index.hashes[*position as usize]);
        let mut matches = Self {
            devices: [None, None],
            places: vec![Place::NOWHERE; sorted.len()],
            in_place: vec![0; index.frames.len()],
            sorted,
            index,
        };
        matches.devices[0] = matches.scan(&slots.spare, Place(0), observer)?;
        if let Some(other) = slots
            .other
            .as_ref()
            .filter(|_| !matches.ranges_to_fetch().is_empty())
        {
            matches.devices[1] = matches.scan(other, Place(Place::OTHER), observer)?;
        }
        Ok(matches)
    }

    /// A slot that cannot be read only means that more is fetched.
    fn scan(&mut self, path: &Path, start: Place, observer: Observer) -> Result<Option<Device>> {
        let mut opened = None;
        let scanned = Device::open(path).and_then(|device| {
            let device = opened.insert(device);
            // What lies far beyond the image in a large slot is older than either.
            let size = device
                .size()
                .min(self.index.size.saturating_mul(2))
                .min(1 << 42);
            let mut place = start;
            Blocks::of_device(device, size, Activity::SEARCHING, observer, |piece| {
                for block in piece.chunks(BLOCK) {
                    self.note(place, block);
                    place = place.after(1);
                }
                ControlFlow::Continue(())
            })
        });
        match scanned {
            Err(error) if Reason::of(&error) == Reason::SlotUnusable => warn!("{error:#}"),
            scanned => _ = scanned?,
        }
        Ok(opened)
    }

    /// Prefers the other slot, which is not overwritten, and else the spare slot's
    /// last copy, which is overwritten last.
    fn note(&mut self, place: Place, block: &[u8]) {
        let (Some(hash), number) = (index::hash(block), place.block()) else {
            return;
        };
        if place.is_in_spare() && self.index.hash_of(number) == Some(hash) {
            self.in_place[number / BLOCKS_IN_FRAME] |= 1 << (number % BLOCKS_IN_FRAME);
        } else if let Some(rank) = self.rank_of(hash)
            && (self.places[rank] == Place::NOWHERE || self.places[rank].is_in_spare())
        {
            self.places[rank] = place;
        }
    }

    fn rank_of(&self, hash: u64) -> Option<usize> {
        let key = |&position: &u32| self.index.hashes[position as usize];
        self.sorted.binary_search_by_key(&hash, key).ok()
    }

    /// The spare slot is overwritten from its start, so of its blocks only
    /// those from the wanted one on can still be read then.
    pub fn place_of(&self, block: usize, hash: u64) -> Option<Place> {
        if self.in_place[block / BLOCKS_IN_FRAME] >> (block % BLOCKS_IN_FRAME) & 1 == 1 {
            return Some(Place(block as u32));
        }
        let place = self.places[self.rank_of(hash)?];
        (place != Place::NOWHERE && (!place.is_in_spare() || place.block() > block))
            .then_some(place)
    }

    /// Whether the whole of the aligned `buffer` could be read.
    pub fn read(&self, place: Place, buffer: &mut [u8]) -> bool {
        let device = self.devices[usize::from(!place.is_in_spare())].as_ref();
        let offset = place.block() as u64 * BLOCK as u64;
        device.and_then(|device| device.read_at(buffer, offset).ok()) == Some(buffer.len())
    }

    /// The parts of the file that hold frames with a missing block.
    pub fn ranges_to_fetch(&self) -> Vec<Range<u64>> {
        let is_missing = |block| {
            let hash = self.index.hash_of(block);
            hash.is_some_and(|hash| self.place_of(block, hash).is_none())
        };
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (number, frame) in self.index.frames.iter().enumerate() {
            match ranges.last_mut() {
                _ if !self.index.blocks_of(number).any(is_missing) => {}
                Some(last) if frame.place.start - last.end <= MERGED_GAP => {
                    last.end = frame.place.end
                }
                _ => ranges.push(frame.place.clone()),
            }
        }
        ranges
    }
}
