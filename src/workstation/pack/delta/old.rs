//! The image that a delta starts from, indexed for the search.

use std::collections::HashMap;

use anyhow::Result;

use crate::image::delta::segment::word;
use crate::image::packed::index::{self, BLOCK};
use crate::image::{Activity, Observer, Progress};
use crate::wait;

/// A match is found by this many equal bytes.
pub const SEED: usize = 12;

/// A seed is indexed every so many bytes, or less often to stay within [`MOST_SEEDS`].
const CLOSEST_STRIDE: usize = 4;
/// Their index takes 2 GiB.
const MOST_SEEDS: usize = 400 << 20;

/// Places in units of the stride; 0 is none.
type Bucket = [u32; 4];

pub struct Old<'a> {
    pub bytes: &'a [u8],
    /// By hash, the first place of each block that is not zeros.
    blocks: HashMap<u64, usize>,
    buckets: Vec<Bucket>,
    stride: usize,
}

impl<'a> Old<'a> {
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
            // Five places for every four seeds.
            buckets: vec![Bucket::default(); 1 + filled / stride / 16 * 5],
            stride,
        };
        for (done, start) in distinct.into_iter().enumerate() {
            wait::check_cancelled()?;
            observer(Progress {
                activity: Activity("indexing the old image"),
                bytes: (done * BLOCK) as u64,
                fraction: Some((done * BLOCK) as f64 / filled as f64),
            });
            old.add_seeds(start);
        }
        Ok(old)
    }

    fn add_seeds(&mut self, block: usize) {
        let end = (block + BLOCK).min(self.bytes.len().saturating_sub(SEED));
        let mut place = block.next_multiple_of(self.stride);
        while place < end {
            let (number, unit) = (self.bucket_of(self.bytes, place), place / self.stride);
            let bucket = &mut self.buckets[number];
            let way = match *bucket {
                [0, ..] => 0,
                [_, 0, ..] => 1,
                [_, _, 0, _] => 2,
                [.., 0] => 3,
                // A common seed keeps places from all over the image.
                _ => (mix(unit as u64) >> 62) as usize,
            };
            bucket[way] = unit as u32;
            place += self.stride;
        }
    }

    #[inline(always)]
    fn bucket_of(&self, bytes: &[u8], at: usize) -> usize {
        let part = |offset| u64::from(word(bytes, at + offset) as u32);
        let hash = mix(mix(part(0) << 32 | part(4)).rotate_left(29) ^ part(8));
        (((hash >> 32) * self.buckets.len() as u64) >> 32) as usize
    }

    /// Places that may hold the seed at `at`, which has to be whole.
    pub fn places_of_seed(&self, bytes: &[u8], at: usize) -> [usize; 4] {
        let [a, b, c, d] = self.buckets[self.bucket_of(bytes, at)];
        let place = |unit| unit as usize * self.stride;
        [place(a), place(b), place(c), place(d)]
    }

    pub fn place_of_block(&self, block: &[u8], hash: u64) -> Option<usize> {
        let place = self.blocks.get(&hash).copied();
        place.filter(|&place| self.has(place, block))
    }

    pub fn has(&self, place: usize, bytes: &[u8]) -> bool {
        let rest = self.bytes.get(place..);
        rest.is_some_and(|rest| rest.starts_with(bytes))
    }
}

/// Its high bits depend on all of the `number`.
#[inline(always)]
pub fn mix(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
