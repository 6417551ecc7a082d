//! The raw bytes of an image, decoded or assembled.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::blocks::{BLOCK_SIZE, Block, Blocks};
use super::decode::{Decoder, SizeHint};
use super::input::{Counters, Input};
use super::packed::{self, Fetch, Slots};
use super::verify::Sums;
use super::{Observer, Opened, Progress};
use crate::fault::fail;
use crate::release::Digest;
use crate::source::{CancelOnDrop, END};
use crate::wait;

/// An image whose first bytes have arrived and are of a known encoding.
pub struct Stream {
    blocks: Blocks,
    first: Option<Block>,
    /// What cut the first block short.
    early_error: Option<anyhow::Error>,
    pub(super) size: SizeHint,
    counters: Arc<Counters>,
    _cancel: CancelOnDrop,
    /// It is put together by a packed image's index, which may be wrong.
    pub is_assembled: bool,
}

impl Stream {
    /// A packed image on a server is made from the `slots`, as far as it can be.
    pub fn new(opened: Opened, slots: Option<Slots>, observer: Observer) -> Result<Self> {
        let (location, head) = (opened.location, opened.head);
        let stream = |blocks, size, counters, is_assembled| Self {
            blocks,
            first: None,
            early_error: None,
            size,
            counters,
            _cancel: opened.cancel,
            is_assembled,
        };
        let fetch = match opened.header.zip(slots) {
            Some((header, slots)) if location.is_remote() => {
                packed::choose_fetch(opened.source, &header, &slots, observer)?
            }
            _ => Fetch::Rest(opened.source),
        };
        let (source, rest, head) = match fetch {
            Fetch::Rest(source) => (source, head.len() as u64..END, head),
            Fetch::Frames(source, start) => (source, start..END, Vec::new()),
            Fetch::Parts(mut parts) => {
                let (size, counters) = (
                    SizeHint::Exactly(parts.size()),
                    parts.planned.counters.clone(),
                );
                let blocks = Blocks::spawn(move |buffer| parts.next_frame(buffer));
                return Ok(stream(blocks, size, counters, true));
            }
        };

        let input = Input::new(head, source, vec![rest]);
        let counters = input.counters.clone();
        let mut tick = || observer(Progress::WAITING);
        let mut decoder = wait::on_thread(|| Decoder::new(input), &mut tick)?;
        let size = decoder.size;
        let blocks = Blocks::spawn(move |buffer| decoder.read(buffer));
        let mut stream = stream(blocks, size, counters, false);
        stream.first = stream.blocks.next(&mut tick)?;
        match &stream.first {
            None => fail!(SizeMismatch, "the image in {location} is empty"),
            Some(first) if first.len() < BLOCK_SIZE => {
                stream.early_error = stream.blocks.next(tick).err();
            }
            Some(_) => {}
        }
        Ok(stream)
    }

    /// Fails if the source did within the first block, unless that block is
    /// the whole of the `wanted` image.
    pub(super) fn check_first_block(&mut self, wanted: Option<Digest>) -> Result<()> {
        match self.early_error.take() {
            Some(error) if self.first.as_deref().map(Digest::of) != wanted => Err(error),
            _ => Ok(()),
        }
    }

    /// Shows `consume` every block, and returns the image's digest and size.
    pub fn measure(
        mut self,
        observer: Observer,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(Digest, u64)> {
        self.check_first_block(None)?;
        let mut sums = Sums::default();
        loop {
            let progress = Progress::writing(sums.size, self.fraction());
            let Some(block) = self.next(|| observer(progress))? else {
                return Ok((sums.digest(), sums.size));
            };
            sums.add(&block);
            consume(&block)?;
        }
    }

    /// How much of the encoded image has been used.
    pub(super) fn fraction(&self) -> Option<f64> {
        Some(self.counters.consumed.load(Relaxed) as f64 / self.counters.length? as f64)
    }

    pub(super) fn next(&mut self, tick: impl FnMut() -> Result<()>) -> Result<Option<Block>> {
        match self.first.take() {
            None => self.blocks.next(tick),
            first => Ok(first),
        }
    }
}
