//! The start of a delta: which image it makes, a test of the old one, and where
//! its segments are.

use std::ops::Range;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::SEGMENT;
use super::segment::LONGEST_ENCODED;
use crate::release::ImageLabel;

pub const NAME: &str = "slotup-delta ";
pub const FORMAT: &str = "1\n";

pub const MOST_SAMPLES: usize = 64;

/// A sample and a segment's entry are both a 32-bit number and a hash.
const ENTRY: usize = 12;

pub type ReadExact<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

pub struct Header {
    pub samples: Vec<Sample>,
    /// Where the segments' entries are in the file. The first segment follows them.
    pub table: Range<u64>,
}

/// A block of the old image that the delta uses.
pub struct Sample {
    pub block: u32,
    pub hash: u64,
}

pub struct Segment {
    /// In the delta.
    pub place: Range<u64>,
    /// In the new image.
    pub raw: Range<u64>,
    hash: u64,
    /// It need not be fetched.
    pub is_in_spare: bool,
}

impl Header {
    pub const LONGEST: u64 = 1024;

    /// Fails unless the delta makes the image with this `label`.
    pub fn read(read_exact: ReadExact, label: &ImageLabel) -> Result<Self> {
        let image = image_lines(label);
        for (expected, complaint) in [
            (NAME, "it is not a delta"),
            (FORMAT, "it is of a newer format"),
            (&image, "it makes another image"),
        ] {
            let mut found = vec![0; expected.len()];
            read_exact(&mut found)?;
            ensure!(found == expected.as_bytes(), complaint);
        }
        let mut count = [0];
        read_exact(&mut count)?;
        let (count, mut samples) = (usize::from(count[0]), Vec::new());
        ensure!(count <= MOST_SAMPLES, "its header is damaged");
        for _ in 0..count {
            let (block, hash) = read_entry(read_exact)?;
            samples.push(Sample { block, hash });
        }
        let start = (NAME.len() + FORMAT.len() + image.len() + 1 + count * ENTRY) as u64;
        let table = start..start + label.size.div_ceil(SEGMENT as u64) * ENTRY as u64;
        Ok(Self { samples, table })
    }

    /// Reads the table of an image of `size` bytes, from a file of `length` bytes.
    pub fn segments(&self, read_exact: ReadExact, size: u64, length: u64) -> Result<Vec<Segment>> {
        let (mut segments, mut end) = (Vec::new(), self.table.end);
        for start in (0..size).step_by(SEGMENT) {
            let (bytes, hash) = read_entry(read_exact)?;
            ensure!(bytes as usize <= LONGEST_ENCODED, "its table is damaged");
            let place = end..end + u64::from(bytes);
            end = place.end;
            let raw = start..size.min(start + SEGMENT as u64);
            segments.push(Segment {
                place,
                raw,
                hash,
                is_in_spare: false,
            });
        }
        ensure!(end == length, "it has {length} bytes, and not {end}");
        Ok(segments)
    }
}

impl Segment {
    pub fn is(&self, raw: &[u8]) -> bool {
        xxh3_64(raw) == self.hash
    }

    pub fn raw_length(&self) -> usize {
        (self.raw.end - self.raw.start) as usize
    }
}

pub fn image_lines(label: &ImageLabel) -> String {
    format!("size={}\nsha256={}\n", label.size, label.digest)
}

fn read_entry(read_exact: ReadExact) -> Result<(u32, u64)> {
    let mut bytes = [0; ENTRY];
    read_exact(&mut bytes)?;
    let [a, b, c, d, hash @ ..] = bytes;
    Ok((u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(hash)))
}
