//! Reads the index of a packed image, which has each frame's length and the hashes of its blocks.

use std::ops::Range;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::PackedHeader;
use crate::fault::fail;
use crate::source::Source;

/// The size of a block, which is the unit that is hashed and looked for in the slots.
pub const BLOCK: usize = 4096;
pub const BLOCKS_IN_FRAME: usize = 64;
/// The number of raw bytes in each frame but the last.
pub const FRAME: usize = BLOCKS_IN_FRAME * BLOCK;

/// The greatest length of a compressed frame. zstd adds under 1% to what it cannot compress.
const LONGEST_FRAME: u64 = FRAME as u64 + 4096;
/// The length of a frame's entry in the index, without its hashes.
const ENTRY: usize = 12;
/// The greatest length of an index. It is enough for nearly 16 GiB of blocks that are not zeros. In
/// memory, such an index takes twice this much.
const LONGEST_INDEX: u64 = 32 << 20;

/// The index of a packed image, which says where each frame is and what its blocks hash to.
pub struct Index {
    /// The size of the raw image, in bytes.
    pub size: u64,
    pub frames: Vec<Frame>,
    /// The hash of each block that is not all zeros, in the order of the image.
    pub hashes: Vec<u64>,
}

/// What the index says about one zstd frame of a packed image.
pub struct Frame {
    /// The range of the file that holds the compressed frame.
    pub range: Range<u64>,
    /// A mask with a bit for each block of the frame. The bit is set if the block has a hash.
    filled: u64,
    /// The position of the frame's first hash in [`Index::hashes`].
    first_hash: usize,
}

/// Whether all the bytes are zeros. This does not compare them with a block of zeros, since musl's
/// `memcmp` takes one byte at a time.
pub fn is_zero(block: &[u8]) -> bool {
    let (words, rest) = block.as_chunks();
    words.iter().all(|word| u128::from_ne_bytes(*word) == 0) && rest.iter().all(|&byte| byte == 0)
}

/// Returns the hash that the index has for `block`, or `None` if the block is all zeros.
pub fn hash(block: &[u8]) -> Option<u64> {
    (!is_zero(block)).then(|| xxh3_64(block))
}

impl Index {
    /// Fetches and parses the index of a file of `length` bytes that begins with this `header`.
    pub fn fetch(source: &mut dyn Source, header: &PackedHeader, length: u64) -> Result<Self> {
        let mut rest = header.index.clone();
        let read_exact = &mut |bytes: &mut [u8]| source.fill(&mut rest, bytes);
        Self::read(
            read_exact,
            header.index.clone(),
            header.metadata.size,
            length,
        )
    }

    /// Parses the index of a raw image of `size` bytes. `read_exact` delivers the index, which lies
    /// at `range` in a file of `length` bytes. Fails with `CorruptImage` if the index is
    /// inconsistent.
    pub fn read(
        read_exact: &mut dyn FnMut(&mut [u8]) -> Result<()>,
        range: Range<u64>,
        size: u64,
        length: u64,
    ) -> Result<Self> {
        let (extent, count) = (range.end - range.start, size.div_ceil(FRAME as u64));
        if extent > LONGEST_INDEX {
            fail!(CorruptImage, "the index is over 32 MiB");
        }
        let room = extent.checked_sub(count * ENTRY as u64);
        let Some(room) = room.filter(|_| range.end <= length) else {
            fail!(CorruptImage, "the index is cut short");
        };
        let (total, mut end) = (room as usize / 8, range.end);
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
            let range = end..end + bytes;
            end = range.end;
            index.frames.push(Frame {
                range,
                filled,
                first_hash,
            });
        }
        if end != length {
            fail!(CorruptImage, "the index does not match the file's length");
        }
        Ok(index)
    }

    /// Returns the hash of the image's block with this number. Returns `None` for a block of zeros,
    /// and for one past the end.
    pub fn hash_of(&self, block: usize) -> Option<u64> {
        let frame = self.frames.get(block / BLOCKS_IN_FRAME)?;
        let bit = 1 << (block % BLOCKS_IN_FRAME);
        let before = (frame.filled & (bit - 1)).count_ones() as usize;
        (frame.filled & bit != 0).then(|| self.hashes[frame.first_hash + before])
    }

    /// Whether each block of `raw` has the hash that the index lists for it in this frame.
    pub fn frame_matches(&self, frame: usize, raw: &[u8]) -> bool {
        let expected = self.blocks_of(frame).map(|block| self.hash_of(block));
        raw.chunks(BLOCK).map(hash).eq(expected)
    }

    /// Returns the numbers of a frame's blocks, counted from the start of the image.
    pub fn blocks_of(&self, frame: usize) -> Range<usize> {
        let first = frame * BLOCKS_IN_FRAME;
        first..first + self.raw_length(frame).div_ceil(BLOCK)
    }

    /// Returns how many raw bytes a frame holds.
    pub fn raw_length(&self, frame: usize) -> usize {
        (self.size - frame as u64 * FRAME as u64).min(FRAME as u64) as usize
    }
}
