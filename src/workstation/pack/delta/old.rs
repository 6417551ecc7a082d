//! Indexes the image that a delta starts from, so that matches can be found in it.

use std::collections::HashMap;

use anyhow::Result;

use crate::image::delta::segment::word;
use crate::image::packed::index::{self, BLOCK};
use crate::image::{ImageStep, Observer, Progress};
use crate::wait;

/// The length of a seed, which is the run of equal bytes by which a match is found.
pub const SEED: usize = 12;

/// A seed is indexed every this many bytes, or less often to stay within [`MOST_SEEDS`].
const CLOSEST_STRIDE: usize = 4;
/// At most this many seeds are indexed. Their index then takes 2 GiB.
const MOST_SEEDS: usize = 400 << 20;

/// The offsets of up to four seeds with the same hash, each divided by the stride. An unused entry
/// is 0.
type Bucket = [u32; 4];

/// The image that a delta starts from, with an index of its blocks and an index of its seeds.
pub struct OldImage<'a> {
    pub bytes: &'a [u8],
    /// The offset of the first block with each hash. Blocks of zeros are left out.
    blocks: HashMap<u64, usize>,
    buckets: Vec<Bucket>,
    /// The distance between two indexed seeds, in bytes.
    stride: usize,
}

impl<'a> OldImage<'a> {
    pub fn index(bytes: &'a [u8], observer: Observer) -> Result<Self> {
        let (mut blocks, mut distinct) = (HashMap::new(), Vec::new());
        for (number, block) in bytes.chunks(BLOCK).enumerate() {
            if let Some(hash) = index::hash(block)
                && *blocks.entry(hash).or_insert(number * BLOCK) == number * BLOCK
            {
                distinct.push(number * BLOCK);
            }
        }
        let filled = distinct.len() * BLOCK;
        let stride = CLOSEST_STRIDE
            .max(filled.div_ceil(MOST_SEEDS))
            .max(bytes.len().div_ceil(u32::MAX as usize));
        let mut old = Self {
            bytes,
            blocks,
            // The buckets have five entries for every four seeds.
            buckets: vec![Bucket::default(); 1 + filled / stride / 16 * 5],
            stride,
        };
        for (done, start) in distinct.into_iter().enumerate() {
            wait::check_cancelled()?;
            observer(Progress {
                step: ImageStep::Packing("indexing the old image"),
                bytes: (done * BLOCK) as u64,
                fraction: Some((done * BLOCK) as f64 / filled as f64),
            });
            old.add_seeds(start);
        }
        Ok(old)
    }

    /// Indexes the seeds that start in the block at the offset `block`.
    fn add_seeds(&mut self, block: usize) {
        let end = (block + BLOCK).min(self.bytes.len().saturating_sub(SEED));
        let mut offset = block.next_multiple_of(self.stride);
        while offset < end {
            let (number, unit) = (self.bucket_of(self.bytes, offset), offset / self.stride);
            let bucket = &mut self.buckets[number];
            let way = match *bucket {
                [0, ..] => 0,
                [_, 0, ..] => 1,
                [_, _, 0, _] => 2,
                [.., 0] => 3,
                // A full bucket loses a pseudo-random entry, so that a common seed keeps offsets
                // from all over the image.
                _ => (mix(unit as u64) >> 62) as usize,
            };
            bucket[way] = unit as u32;
            offset += self.stride;
        }
    }

    #[inline(always)]
    fn bucket_of(&self, bytes: &[u8], at: usize) -> usize {
        let part = |offset| u64::from(word(bytes, at + offset) as u32);
        let hash = mix(mix(part(0) << 32 | part(4)).rotate_left(29) ^ part(8));
        (((hash >> 32) * self.buckets.len() as u64) >> 32) as usize
    }

    /// Returns the offsets at which this image may have the seed that `bytes` has at `at`. An
    /// offset of 0 ends the list. All [`SEED`] bytes have to lie within `bytes`.
    pub fn offsets_of_seed(&self, bytes: &[u8], at: usize) -> [usize; 4] {
        let [a, b, c, d] = self.buckets[self.bucket_of(bytes, at)];
        let offset = |unit| unit as usize * self.stride;
        [offset(a), offset(b), offset(c), offset(d)]
    }

    /// Returns an offset at which this image has `block`, whose hash is `hash`.
    pub fn offset_of_block(&self, block: &[u8], hash: u64) -> Option<usize> {
        let offset = self.blocks.get(&hash).copied();
        offset.filter(|&offset| self.has(offset, block))
    }

    /// Whether this image has these `bytes` at `offset`.
    pub fn has(&self, offset: usize, bytes: &[u8]) -> bool {
        let rest = self.bytes.get(offset..);
        rest.is_some_and(|rest| rest.starts_with(bytes))
    }
}

/// Returns a hash of `number` whose high bits depend on all bits of the number.
#[inline(always)]
pub fn mix(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
