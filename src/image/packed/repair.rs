//! Repairs the frames that a delta has got wrong, by fetching them from the packed image.

use anyhow::Result;
use bytesize::ByteSize;
use log::info;
use zstd::bulk::Decompressor;

use super::PackedHeader;
use super::frame::decompress;
use super::index::{FRAME, Index};
use crate::fault::fail;
use crate::source::Source;

/// Fetches frames from a packed image, to replace those that have come out wrong from a delta.
pub struct Repairer {
    source: Box<dyn Source>,
    header: PackedHeader,
    /// The index of the packed image, which is fetched for the first repair.
    index: Option<Index>,
    decompressor: Decompressor<'static>,
    /// How many bytes of frames have been fetched for repairs.
    fetched: u64,
}

impl Repairer {
    pub fn new(source: Box<dyn Source>, header: PackedHeader) -> Result<Self> {
        Ok(Self {
            source,
            header,
            index: None,
            decompressor: Decompressor::new()?,
            fetched: 0,
        })
    }

    /// Replaces those frames in `bytes` that differ from the index. `bytes` holds whole raw frames,
    /// from the offset `start` of the image on. Fails if earlier repairs have fetched over a
    /// quarter of the packed image.
    pub fn repair(&mut self, start: u64, bytes: &mut [u8]) -> Result<()> {
        let Some(length) = self.source.length() else {
            fail!(
                SourceUnavailable,
                "the packed image's server does not say how long the file is"
            );
        };
        // After so many repairs, a search of the slots for blocks is likely to save more than the
        // delta.
        if self.fetched > length / 4 {
            fail!(
                CorruptImage,
                "repairs have taken a quarter of the packed image"
            );
        }
        let index = match &mut self.index {
            Some(index) => index,
            absent => {
                info!(
                    "the delta does not come out right at byte {start}; such parts are \
                     fetched from the packed image"
                );
                if self.source.reopen_for_parts().is_none() {
                    info!(
                        "the packed image's server does not send ranges, so everything before \
                         those parts is fetched too"
                    );
                }
                absent.insert(Index::fetch(&mut *self.source, &self.header, length)?)
            }
        };
        let first = (start / FRAME as u64) as usize;
        let numbered = (first..).zip(bytes.chunks_mut(FRAME));
        let mut wrong: Vec<_> = numbered
            .filter(|(it, raw)| !index.frame_matches(*it, raw))
            .collect();
        for run in wrong.chunk_by_mut(|(one, _), (next, _)| one + 1 == *next) {
            let range_of = |number: usize| index.frames[number].range.clone();
            let mut rest = range_of(run[0].0).start..range_of(run[run.len() - 1].0).end;
            self.fetched += rest.end - rest.start;
            for (number, raw) in run {
                let mut encoded = vec![0; (range_of(*number).end - rest.start) as usize];
                self.source.fill(&mut rest, &mut encoded)?;
                decompress(&mut self.decompressor, *number, &encoded, raw)?;
            }
        }
        Ok(())
    }

    /// Logs how much the repairs have fetched, if there were any and the server sends ranges.
    pub fn log_total(&self) {
        if self.index.is_some() && self.source.reopen_for_parts().is_some() {
            info!(
                "fetched {} of the packed image's frames for repairs",
                ByteSize(self.fetched)
            );
        }
    }
}
