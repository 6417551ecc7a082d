//! Fetching the frames that a delta got wrong.

use anyhow::Result;
use bytesize::ByteSize;
use log::info;
use zstd::bulk::Decompressor;

use super::Header;
use super::index::{FRAME, Index};
use crate::fault::fail;
use crate::source::Source;

pub struct Mender {
    source: Box<dyn Source>,
    header: Header,
    /// Fetched when it is first needed.
    index: Option<Index>,
    decompressor: Decompressor<'static>,
    fetched: u64,
}

impl Mender {
    pub fn new(source: Box<dyn Source>, header: Header) -> Result<Self> {
        Ok(Self {
            source,
            header,
            index: None,
            decompressor: Decompressor::new()?,
            fetched: 0,
        })
    }

    /// Replaces the frames that differ from the index. `bytes` are whole frames of
    /// the image, from its offset `start`.
    pub fn mend(&mut self, start: u64, bytes: &mut [u8]) -> Result<()> {
        let Some(length) = self.source.length() else {
            fail!(
                SourceUnavailable,
                "the packed image's server gives no length"
            );
        };
        // Then searching the slots for blocks is likely to save more.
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
                    info!("its server does not send ranges, so all before them is fetched too");
                }
                absent.insert(Index::fetch(&mut *self.source, &self.header, length)?)
            }
        };
        let first = (start / FRAME as u64) as usize;
        let numbered = (first..).zip(bytes.chunks_mut(FRAME));
        let mut wrong: Vec<_> = numbered.filter(|(it, raw)| !index.is(*it, raw)).collect();
        for run in wrong.chunk_by_mut(|(one, _), (next, _)| one + 1 == *next) {
            let place_of = |number: usize| index.frames[number].place.clone();
            let mut rest = place_of(run[0].0).start..place_of(run[run.len() - 1].0).end;
            self.fetched += rest.end - rest.start;
            for (number, raw) in run {
                let mut encoded = vec![0; (place_of(*number).end - rest.start) as usize];
                self.source.fill(&mut rest, &mut encoded)?;
                super::decompress(&mut self.decompressor, *number, &encoded, raw)?;
            }
        }
        Ok(())
    }

    pub fn log_total(&self) {
        if self.index.is_some() && self.source.reopen_for_parts().is_some() {
            info!(
                "fetched {} of the packed image's frames",
                ByteSize(self.fetched)
            );
        }
    }
}
