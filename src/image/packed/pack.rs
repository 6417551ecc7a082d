//! Making a packed image.

use std::fs::File;

use anyhow::Result;
use zstd::bulk::Compressor;

use super::Header;
use super::index::{self, FRAME};
use crate::image::encoded::Encoded;
use crate::image::{Activity, Observer, Stream};
use crate::release::{Digest, Label};

/// An image's frames and index, which lack only the label.
pub struct Packer(Encoded);

impl Packer {
    pub fn compress(image: Stream, level: i32, scratch: File, observer: Observer) -> Result<Self> {
        let compress = |_, batch: &[u8], entries: &mut Vec<u8>| {
            let (mut compressor, mut frames) = (Compressor::new(level)?, Vec::new());
            compressor.include_checksum(true)?;
            for raw in batch.chunks(FRAME) {
                let frame = compressor.compress(raw)?;
                entries.extend(index::entry(raw, frame.len()));
                frames.extend(frame);
            }
            Ok(frames)
        };
        Encoded::new(image, &compress, scratch, Activity::Writing, observer).map(Self)
    }

    /// Of the raw image.
    pub fn digest_and_size(&self) -> (Digest, u64) {
        (self.0.digest, self.0.size)
    }

    pub fn write(self, label: &Label, output: &mut File) -> Result<()> {
        let header = Header::encode(label, self.0.table.len())?;
        self.0.write(&header, output)
    }
}
