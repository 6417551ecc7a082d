//! Reads the start of a delta. The header says which image the delta makes, and has samples of the
//! old image. The table says where the segments are.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use super::SEGMENT;
use super::segment::LONGEST_ENCODED;
use crate::release::{Digest, ImageMetadata};

/// The text with which a delta begins.
pub const NAME: &str = "slotup-delta ";
/// The version of the format, which follows [`NAME`].
pub const FORMAT: &str = "1\n";

/// The three lines that follow [`NAME`] end within this many bytes.
const LONGEST_LINES: usize = 128;

pub const MOST_SAMPLES: usize = 64;

/// The length of a sample, and of a segment's entry in the table. Both are a 32-bit number and a
/// hash.
pub const ENTRY: usize = 12;

/// A function that fills a buffer with the next bytes of a delta, or fails.
pub type ReadExact<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// The header of a delta, by which a board tells whether the delta fits its running slot.
pub struct DeltaHeader {
    /// The size of the raw image that the delta makes.
    pub size: u64,
    /// The SHA-256 of the raw image that the delta makes.
    pub digest: Digest,
    pub samples: Vec<Sample>,
    /// The range of the file that holds the segments' entries. The first segment follows it.
    pub table: Range<u64>,
}

/// The number and the hash of one block of the old image that the delta uses.
pub struct Sample {
    pub block: u32,
    pub hash: u64,
}

/// What the table says about one segment of a delta.
pub struct Segment {
    /// The range of the delta's file that holds the encoded segment.
    pub file_range: Range<u64>,
    /// The range of the new image that the segment makes.
    pub raw_range: Range<u64>,
    hash: u64,
    /// Whether the spare slot holds the segment already, so that it need not be fetched.
    pub is_in_spare: bool,
}

impl DeltaHeader {
    /// A header ends within this many bytes of the file.
    pub const LONGEST: u64 = 1024;

    /// Reads the header, whichever image the delta makes.
    pub fn read(read_exact: ReadExact) -> Result<Self> {
        let mut name = [0; NAME.len()];
        read_exact(&mut name)?;
        ensure!(name == NAME.as_bytes(), "it is not a delta");
        let mut text = String::new();
        while text.matches('\n').count() < 3 && text.len() < LONGEST_LINES {
            let mut byte = [0];
            read_exact(&mut byte)?;
            text.push(byte[0].into());
        }
        let lines = text
            .strip_prefix(FORMAT)
            .context("it is of a newer format")?;
        let parse = || {
            let (size, digest) = lines.strip_prefix("size=")?.split_once("\nsha256=")?;
            Some((size.parse().ok()?, digest.strip_suffix('\n')?.parse().ok()?))
        };
        let (size, digest): (u64, _) = parse().context("its header is damaged")?;
        let mut count = [0];
        read_exact(&mut count)?;
        let (count, mut samples) = (usize::from(count[0]), Vec::new());
        ensure!(count <= MOST_SAMPLES, "its header is damaged");
        for _ in 0..count {
            let (block, hash) = read_entry(read_exact)?;
            samples.push(Sample { block, hash });
        }
        let start = (NAME.len() + text.len() + 1 + count * ENTRY) as u64;
        let table = start..start + size.div_ceil(SEGMENT as u64) * ENTRY as u64;
        Ok(Self {
            size,
            digest,
            samples,
            table,
        })
    }

    /// Fails unless the delta makes the image with this `metadata`.
    pub fn check_makes(&self, metadata: &ImageMetadata) -> Result<()> {
        let is_same = (self.size, self.digest) == (metadata.size, metadata.digest);
        ensure!(is_same, "it makes another image");
        Ok(())
    }

    /// Reads the table. `length` is the length of the delta's file.
    pub fn segments(&self, read_exact: ReadExact, length: u64) -> Result<Vec<Segment>> {
        ensure!(
            self.table.end <= length,
            "it ends before the end of its table of segments"
        );
        let size = self.size;
        let (mut segments, mut end) = (Vec::new(), self.table.end);
        for start in (0..size).step_by(SEGMENT) {
            let (bytes, hash) = read_entry(read_exact)?;
            ensure!(bytes as usize <= LONGEST_ENCODED, "its table is damaged");
            let file_range = end..end + u64::from(bytes);
            end = file_range.end;
            let raw_range = start..size.min(start + SEGMENT as u64);
            segments.push(Segment {
                file_range,
                raw_range,
                hash,
                is_in_spare: false,
            });
        }
        ensure!(
            end == length,
            "it has {length} bytes, but its table says {end}"
        );
        Ok(segments)
    }
}

impl Segment {
    /// Whether `raw` has the hash that the table lists for this segment.
    pub fn matches(&self, raw: &[u8]) -> bool {
        xxh3_64(raw) == self.hash
    }

    pub fn raw_length(&self) -> usize {
        (self.raw_range.end - self.raw_range.start) as usize
    }
}

fn read_entry(read_exact: ReadExact) -> Result<(u32, u64)> {
    let mut bytes = [0; ENTRY];
    read_exact(&mut bytes)?;
    let [a, b, c, d, hash @ ..] = bytes;
    Ok((u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(hash)))
}
