//! The index of a packed image: each frame's length, and its blocks' hashes.

use std::ops::Range;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::Header;
use crate::fault::fail;
use crate::source::Source;

pub const BLOCK: usize = 4096;
pub const BLOCKS_IN_FRAME: usize = 64;
pub const FRAME: usize = BLOCKS_IN_FRAME * BLOCK;

/// zstd adds under 1% to what it cannot compress.
const LONGEST_FRAME: u64 = FRAME as u64 + 4096;
const ENTRY: usize = 12;
/// Enough for nearly 16 GiB that are not zero; in memory it takes twice this.
const LONGEST_INDEX: u64 = 32 << 20;

pub struct Index {
    /// Of the raw image.
    pub size: u64,
    pub frames: Vec<Frame>,
    /// Of each block that is not all zeros.
    pub hashes: Vec<u64>,
}

pub struct Frame {
    /// Where it is in the file.
    pub place: Range<u64>,
    /// A bit for each block that has a hash.
    filled: u64,
    first_hash: usize,
}

/// This does not compare with a block of zeros, since musl's `memcmp` takes one byte at a time.
pub fn is_zero(block: &[u8]) -> bool {
    let (words, rest) = block.as_chunks();
    words.iter().all(|word| u128::from_ne_bytes(*word) == 0) && rest.iter().all(|&byte| byte == 0)
}

/// `None` if the block is all zeros.
pub fn hash(block: &[u8]) -> Option<u64> {
    (!is_zero(block)).then(|| xxh3_64(block))
}

impl Index {
    /// From a file of `length` bytes that begins with this `header`.
    pub fn fetch(source: &mut dyn Source, header: &Header, length: u64) -> Result<Self> {
        let mut rest = header.index.clone();
        let read_exact = &mut |bytes: &mut [u8]| source.fill(&mut rest, bytes);
        Self::read(read_exact, header.index.clone(), header.label.size, length)
    }

    /// The index is at `place` in a file of `length` bytes. If it does not add
    /// up, the reason is `CorruptImage`.
    pub fn read(
        read_exact: &mut dyn FnMut(&mut [u8]) -> Result<()>,
        place: Range<u64>,
        size: u64,
        length: u64,
    ) -> Result<Self> {
        let (extent, count) = (place.end - place.start, size.div_ceil(FRAME as u64));
        if extent > LONGEST_INDEX {
            fail!(CorruptImage, "the index is over 32 MiB");
        }
        let room = extent.checked_sub(count * ENTRY as u64);
        let Some(room) = room.filter(|_| place.end <= length) else {
            fail!(CorruptImage, "the index is cut short");
        };
        let (total, mut end) = (room as usize / 8, place.end);
        let mut index = Self {
            size,
            frames: Vec::with_capacity(count as usize),
            hashes: Vec::with_capacity(total),
        };
        for _ in 0..count {
            let (mut bytes, mut filled) = ([0; 4], [0; 8]);
            read_exact(&mut bytes)?;
            read_exact(&mut filled)?;
            let (bytes, filled) = (
                u64::from(u32::from_le_bytes(bytes)),
                u64::from_le_bytes(filled),
            );
            let (first_hash, more) = (index.hashes.len(), filled.count_ones() as usize);
            if !(1..=LONGEST_FRAME).contains(&bytes) || first_hash + more > total {
                fail!(CorruptImage, "the index is damaged");
            }
            let hashes = &mut [[0; 8]; BLOCKS_IN_FRAME][..more];
            read_exact(hashes.as_flattened_mut())?;
            index
                .hashes
                .extend(hashes.iter().copied().map(u64::from_le_bytes));
            let place = end..end + bytes;
            end = place.end;
            index.frames.push(Frame {
                place,
                filled,
                first_hash,
            });
        }
        if end != length {
            fail!(CorruptImage, "the index does not match the file's length");
        }
        Ok(index)
    }

    /// `None` for a block of zeros, or one past the end.
    pub fn hash_of(&self, block: usize) -> Option<u64> {
        let frame = self.frames.get(block / BLOCKS_IN_FRAME)?;
        let bit = 1 << (block % BLOCKS_IN_FRAME);
        let before = (frame.filled & (bit - 1)).count_ones() as usize;
        (frame.filled & bit != 0).then(|| self.hashes[frame.first_hash + before])
    }

    /// Whether each block of `raw` has the hash that it should have in this frame.
    pub fn is(&self, frame: usize, raw: &[u8]) -> bool {
        let expected = self.blocks_of(frame).map(|block| self.hash_of(block));
        raw.chunks(BLOCK).map(hash).eq(expected)
    }

    /// The numbers of a frame's blocks.
    pub fn blocks_of(&self, frame: usize) -> Range<usize> {
        let first = frame * BLOCKS_IN_FRAME;
        first..first + self.raw_length(frame).div_ceil(BLOCK)
    }

    pub fn raw_length(&self, frame: usize) -> usize {
        (self.size - frame as u64 * FRAME as u64).min(FRAME as u64) as usize
    }
}
