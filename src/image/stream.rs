//! The raw bytes of an image, whichever way they are come by.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::blocks::{BLOCK_SIZE, Block, Blocks};
use super::decode::{Decoder, SizeHint};
use super::packed::{self, Slots, Way};
use super::source::{Input, Interest};
use super::verify::Tally;
use super::{Observer, Opened, Progress};
use crate::fault::fail;
use crate::release::Digest;
use crate::wait;

/// An image whose first bytes have arrived and make sense.
pub struct Stream {
    blocks: Blocks,
    first: Option<Block>,
    /// What cut the first block short.
    early_error: Option<anyhow::Error>,
    pub(super) size: SizeHint,
    interest: Interest,
    /// It is put together by a packed image's index, which may be wrong.
    pub is_assembled: bool,
}

impl Stream {
    /// A packed image on a server is made from the `slots`, as far as it can be.
    pub fn new(opened: Opened, slots: Option<Slots>, observer: Observer) -> Result<Self> {
        let Opened {
            location,
            input,
            head,
            header,
            interest,
        } = opened;
        let stream = |blocks, size, is_assembled| Self {
            blocks,
            first: None,
            early_error: None,
            size,
            interest,
            is_assembled,
        };
        let source = match (input, header.zip(slots)) {
            (Input::Web(download), Some((header, slots))) => {
                match packed::choose_way(*download, head, &header, &slots, observer)? {
                    Way::Whole(source) => source,
                    Way::Parts(mut parts) => {
                        let blocks = Blocks::spawn(move |buffer| parts.next_frame(buffer));
                        return Ok(stream(blocks, SizeHint::Exactly(header.label.size), true));
                    }
                }
            }
            (input, _) => input.into_source(head),
        };

        let mut tick = || observer(Progress::WAITING);
        let mut decoder = wait::on_thread(|| Decoder::new(source), &mut tick)?;
        let size = decoder.size;
        let mut stream = stream(
            Blocks::spawn(move |buffer| decoder.read(buffer)),
            size,
            false,
        );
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

    /// The digest and the size.
    pub fn measure(mut self) -> Result<(Digest, u64)> {
        self.check_first_block(None)?;
        let mut tally = Tally::default();
        while let Some(block) = self.next(|| Ok(()))? {
            tally.add(&block);
        }
        Ok((tally.digest(), tally.size))
    }

    /// How much of the encoded image has been used.
    pub(super) fn fraction(&self) -> Option<f64> {
        let transfer = &self.interest.0;
        Some(transfer.consumed.load(Relaxed) as f64 / *transfer.length.get()? as f64)
    }

    pub(super) fn next(&mut self, tick: impl FnMut() -> Result<()>) -> Result<Option<Block>> {
        match self.first.take() {
            None => self.blocks.next(tick),
            first => Ok(first),
        }
    }
}
