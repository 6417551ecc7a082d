//! Opens a delta by itself, with no board and no packed image, for the commands that look into it.

use anyhow::{Context, Result};

use super::description::DeltaDescription;
use super::table::{DeltaHeader, Segment};
use crate::source::{END, Source};

/// All that a delta's file has before the bytes of its segments.
pub struct DeltaFile {
    pub header: DeltaHeader,
    #[cfg_attr(not(feature = "workstation"), expect(dead_code))]
    pub segments: Vec<Segment>,
    pub description: Option<DeltaDescription>,
}

impl DeltaFile {
    /// Reads the start of a delta, and fails unless the file has the length that its table says.
    pub fn read(source: &mut dyn Source) -> Result<Self> {
        let mut rest = 0..END;
        let header = DeltaHeader::read(&mut |bytes| source.fill(&mut rest, bytes))?;
        let length = source.length().context("its length is not known")?;
        let read_exact = &mut |bytes: &mut [u8]| source.fill(&mut rest, bytes);
        let segments = header.segments(read_exact, length)?;
        let description = match length > header.table.end {
            true => DeltaDescription::read(read_exact)?,
            false => None,
        };
        Ok(Self {
            header,
            segments,
            description,
        })
    }
}
