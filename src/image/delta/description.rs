//! The description in a delta: which release it starts from, and which one it makes.
//!
//! It is a skippable zstd frame at the start of the first segment that is not empty. A board's
//! decoder skips it there, so only `slotup inspect` reads it.

use std::fmt;

use anyhow::{Context, Result};

use super::table::ReadExact;
use crate::image::packed::PackedHeader;
use crate::image::packed::header::MAGIC;
use crate::release::{Digest, ImageMetadata, Version};

/// What a delta says about its two images.
pub struct DeltaDescription {
    pub from_version: Version,
    pub from_digest: Digest,
    /// The metadata of the image that the delta makes.
    pub image: ImageMetadata,
}

impl DeltaDescription {
    /// Reads the start of the first segment that is not empty. Returns `None` if the delta has no
    /// description.
    pub fn read(read_exact: ReadExact) -> Result<Option<Self>> {
        let mut start = [[0; 4]; 2];
        read_exact(start.as_flattened_mut())?;
        let length = u32::from_le_bytes(start[1]) as usize;
        if start[0] != MAGIC || length > PackedHeader::LONGEST {
            return Ok(None);
        }
        let mut bytes = vec![0; length];
        read_exact(&mut bytes)?;
        let text = str::from_utf8(&bytes)?;
        let from = text
            .lines()
            .find_map(|line| line.strip_prefix("from=")?.split_once(' '));
        let (version, digest) = from.context("its description has no `from`")?;
        Ok(Some(Self {
            from_version: version.parse()?,
            from_digest: digest.parse()?,
            image: ImageMetadata::parse(text)?,
        }))
    }
}

impl fmt::Display for DeltaDescription {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "from={} {}", self.from_version, self.from_digest)?;
        self.image.fmt(f)
    }
}
