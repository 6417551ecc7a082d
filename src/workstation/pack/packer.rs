//! Makes a packed image.

use std::fs::File;

use anyhow::{Context, Result};
use zstd::bulk::Compressor;

use super::encoded::Encoded;
use crate::image::packed::header::{FORMAT, FORMAT_WITH_PARTS, MAGIC, NAME};
use crate::image::packed::index::{BLOCK, FRAME, hash};
use crate::image::{ImageStep, Observer, Stream};
use crate::release::{Digest, ImageMetadata};

/// The compressed frames and the index of a packed image, which lack only the metadata.
pub struct Packer(Encoded);

impl Packer {
    /// Compresses and indexes `image` at this zstd `level`, and keeps the frames in `scratch`.
    pub fn compress(image: Stream, level: i32, scratch: File, observer: Observer) -> Result<Self> {
        let compress = |_, batch: &[u8], entries: &mut Vec<u8>| {
            let (mut compressor, mut frames) = (Compressor::new(level)?, Vec::new());
            compressor.include_checksum(true)?;
            for raw in batch.chunks(FRAME) {
                let frame = compressor.compress(raw)?;
                entries.extend(index_entry(raw, frame.len()));
                frames.extend(frame);
            }
            Ok(frames)
        };
        Encoded::new(
            image,
            &compress,
            scratch,
            ImageStep::Packing("packing"),
            observer,
        )
        .map(Self)
    }

    /// Returns the SHA-256 and the size of the raw image.
    pub fn digest_and_size(&self) -> (Digest, u64) {
        (self.0.digest, self.0.size)
    }

    /// Writes the whole packed image, with this `metadata`, to `output`.
    pub fn write(self, metadata: &ImageMetadata, output: &mut File) -> Result<()> {
        let format = match metadata.parts.is_empty() {
            true => FORMAT,
            false => FORMAT_WITH_PARTS,
        };
        let text = format!("{NAME}{format}\n{metadata}\n");
        let length =
            u32::try_from(text.len() + self.0.table.len()).context("the image is too large")?;
        let header = [&MAGIC, &length.to_le_bytes(), text.as_bytes()].concat();
        self.0.write(&header, output)
    }
}

/// Returns the index's entry for a frame that holds `raw` in `length` bytes.
fn index_entry(raw: &[u8], length: usize) -> Vec<u8> {
    let (mut filled, mut hashes) = (0_u64, Vec::new());
    for (number, block) in raw.chunks(BLOCK).enumerate() {
        if let Some(hash) = hash(block) {
            filled |= 1 << number;
            hashes.extend(hash.to_le_bytes());
        }
    }
    [
        &(length as u32).to_le_bytes()[..],
        &filled.to_le_bytes(),
        &hashes,
    ]
    .concat()
}
