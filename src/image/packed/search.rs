//! Searches the two slots for the blocks of a packed image.

use std::ops::{ControlFlow, Range};

use anyhow::Result;
use log::warn;

use super::index::{self, BLOCK, BLOCKS_IN_FRAME, Index};
use crate::fault::Reason;
use crate::image::chunks::ChunkQueue;
use crate::image::{ImageStep, Observer};
use crate::slot::{SlotDevice, SlotPath};

/// Two ranges that are at most this far apart are fetched as one, because fetching the gap costs
/// less than another request.
const MERGED_GAP: u64 = 16 << 10;

/// The devices of the slots that are searched for parts of a new image.
pub struct SlotPaths {
    /// The slot that is about to be written, with the parts of the new image.
    pub spare: SlotPath,
    /// The other slot, which is usually the running one, with the parts of the image in it.
    pub other: Option<SlotPath>,
}

/// The address of a block in one of the slots. It is the block's number, with the bit
/// [`Self::OTHER`] set unless the block is in the spare slot.
#[derive(Clone, Copy, PartialEq)]
pub struct BlockAddress(u32);

impl BlockAddress {
    const OTHER: u32 = 1 << 31;
    const NOWHERE: Self = Self(u32::MAX);

    fn block(self) -> usize {
        (self.0 & !Self::OTHER) as usize
    }

    fn is_in_spare(self) -> bool {
        self.0 & Self::OTHER == 0
    }

    /// Returns the address that lies this many blocks further on in the same slot.
    pub fn after(self, blocks: usize) -> Self {
        Self(self.0.wrapping_add(blocks as u32))
    }
}

/// The result of a search: where in the slots the blocks of a packed image were found.
pub struct Matches {
    pub index: Index,
    /// The devices of the spare slot and of the other slot, as far as they were opened.
    devices: [Option<SlotDevice>; 2],
    /// One position in `index.hashes` for each distinct hash. The positions are sorted by their
    /// hashes.
    sorted: Vec<u32>,
    /// For each entry of `sorted`, the address at which a block with that hash was found.
    addresses: Vec<BlockAddress>,
    /// A mask for each frame, with a bit for each block that the spare slot has at the right offset
    /// already.
    in_place: Vec<u64>,
}

impl Matches {
    /// Searches the spare slot for the blocks of `index`, and then the other slot if any are still
    /// missing.
    pub fn search(index: Index, slots: &SlotPaths, observer: Observer) -> Result<Self> {
        let mut sorted: Vec<u32> = (0..index.hashes.len() as u32).collect();
        sorted.sort_unstable_by_key(|&position| index.hashes[position as usize]);
        sorted.dedup_by_key(|position| index.hashes[*position as usize]);
        let mut matches = Self {
            devices: [None, None],
            addresses: vec![BlockAddress::NOWHERE; sorted.len()],
            in_place: vec![0; index.frames.len()],
            sorted,
            index,
        };
        matches.devices[0] = matches.scan(&slots.spare, BlockAddress(0), observer)?;
        if let Some(other) = slots
            .other
            .as_ref()
            .filter(|_| !matches.ranges_to_fetch().is_empty())
        {
            matches.devices[1] =
                matches.scan(other, BlockAddress(BlockAddress::OTHER), observer)?;
        }
        Ok(matches)
    }

    /// Notes each block of the slot at `path`, and returns its device. A slot that cannot be read
    /// is no error, since that only means that more is fetched.
    fn scan(
        &mut self,
        path: &SlotPath,
        start: BlockAddress,
        observer: Observer,
    ) -> Result<Option<SlotDevice>> {
        let mut opened = None;
        let scanned = SlotDevice::open(path).and_then(|device| {
            let device = opened.insert(device);
            // In a large slot, what lies far beyond the image's size is older than both the old and
            // the new image.
            let size = device
                .size()
                .min(self.index.size.saturating_mul(2))
                .min(1 << 42);
            let mut address = start;
            ChunkQueue::read_device(device, size, ImageStep::Searching, observer, |chunk| {
                for block in chunk.chunks(BLOCK) {
                    self.note(address, block);
                    address = address.after(1);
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

    /// Remembers that `block` lies at `address`, if the image has such a block. Among several
    /// copies it prefers one in the other slot, which is not overwritten. Otherwise it takes the
    /// spare slot's last copy, which is overwritten last.
    fn note(&mut self, address: BlockAddress, block: &[u8]) {
        let (Some(hash), number) = (index::hash(block), address.block()) else {
            return;
        };
        if address.is_in_spare() && self.index.hash_of(number) == Some(hash) {
            self.in_place[number / BLOCKS_IN_FRAME] |= 1 << (number % BLOCKS_IN_FRAME);
        } else if let Some(rank) = self.rank_of(hash)
            && (self.addresses[rank] == BlockAddress::NOWHERE || self.addresses[rank].is_in_spare())
        {
            self.addresses[rank] = address;
        }
    }

    /// Returns the position of `hash` in `sorted`, if the image has a block with that hash.
    fn rank_of(&self, hash: u64) -> Option<usize> {
        let key = |&position: &u32| self.index.hashes[position as usize];
        self.sorted.binary_search_by_key(&hash, key).ok()
    }

    /// Returns the address from which the image's block with this number and hash can be copied.
    ///
    /// The spare slot is overwritten from its start. So when a block is needed, only those blocks
    /// of the spare slot can still be read that lie at its offset or later.
    pub fn address_of(&self, block: usize, hash: u64) -> Option<BlockAddress> {
        if self.in_place[block / BLOCKS_IN_FRAME] >> (block % BLOCKS_IN_FRAME) & 1 == 1 {
            return Some(BlockAddress(block as u32));
        }
        let address = self.addresses[self.rank_of(hash)?];
        (address != BlockAddress::NOWHERE && (!address.is_in_spare() || address.block() > block))
            .then_some(address)
    }

    /// Fills the aligned `buffer` from `address` on, and returns whether all of it could be read.
    pub fn read(&self, address: BlockAddress, buffer: &mut [u8]) -> bool {
        let device = self.devices[usize::from(!address.is_in_spare())].as_ref();
        let offset = address.block() as u64 * BLOCK as u64;
        device.and_then(|device| device.read_at(buffer, offset).ok()) == Some(buffer.len())
    }

    /// Returns the ranges of the file that hold the frames of which the slots lack a block.
    pub fn ranges_to_fetch(&self) -> Vec<Range<u64>> {
        let is_missing = |block| {
            let hash = self.index.hash_of(block);
            hash.is_some_and(|hash| self.address_of(block, hash).is_none())
        };
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (number, frame) in self.index.frames.iter().enumerate() {
            match ranges.last_mut() {
                _ if !self.index.blocks_of(number).any(is_missing) => {}
                Some(last) if frame.range.start - last.end <= MERGED_GAP => {
                    last.end = frame.range.end
                }
                _ => ranges.push(frame.range.clone()),
            }
        }
        ranges
    }
}
