//! The raw bytes of an image, whichever way it is encoded.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;

use super::blocks::{BLOCK_SIZE, Block, Blocks};
use super::source::{Location, Source, Transfer};
use super::{Activity, Observer, Progress};
use crate::config;
use crate::fault::{Reason, fail};
use crate::release::Digest;

/// Enough for any magic number, and for a zstd frame header.
const HEAD_SIZE: u64 = 32;

/// What the first bytes tell of the raw size.
#[derive(Clone, Copy)]
pub enum SizeHint {
    Exactly(u64),
    /// A zstd frame may be followed by more.
    AtLeast(u64),
}

/// An image whose first block has arrived and decodes.
pub struct Stream {
    blocks: Blocks,
    first: Option<Block>,
    /// What cut the first block short.
    early_error: Option<anyhow::Error>,
    hint: Arc<OnceLock<SizeHint>>,
    transfer: Arc<Transfer>,
}

impl Stream {
    pub fn open(
        location: &Location,
        settings: &config::Download,
        patience: Duration,
        observer: Observer,
    ) -> Result<Self> {
        let transfer = Arc::<Transfer>::default();
        let hint = Arc::<OnceLock<_>>::default();
        let source = Source::open(location, settings, patience, transfer.clone())?;

        // Telling the encoding waits for the source, so it is done on the
        // decoding thread too.
        let (shared, noted) = (transfer.clone(), hint.clone());
        let mut source = Some(source);
        let mut decoder: Box<dyn Read + Send> = Box::new(io::empty());
        let blocks = Blocks::spawn(move |buffer| {
            if let Some(source) = source.take() {
                let size;
                (decoder, size) = choose_decoder(source, &shared)?;
                noted.get_or_init(|| size);
            }
            decoder.read(buffer).map_err(explain)
        });

        let mut stream = Self {
            blocks,
            first: None,
            early_error: None,
            hint,
            transfer,
        };
        let waiting = Progress {
            activity: Activity::Downloading,
            bytes: 0,
            fraction: None,
        };
        stream.first = stream.blocks.next(|| observer(waiting))?;
        match &stream.first {
            None => fail!(SizeMismatch, "the image in {location} is empty"),
            Some(first) if first.len() < BLOCK_SIZE => {
                stream.early_error = stream.blocks.next(|| observer(waiting)).err();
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

    pub(super) fn size_hint(&self) -> SizeHint {
        *self.hint.get().unwrap_or(&SizeHint::AtLeast(0))
    }

    /// How much of the encoded image has been used.
    pub fn fraction(&self) -> Option<f64> {
        let length = *self.transfer.length.get()?;
        Some(self.transfer.consumed.load(Relaxed) as f64 / length as f64)
    }

    pub(super) fn next(&mut self, tick: impl FnMut() -> Result<()>) -> Result<Option<Block>> {
        match self.first.take() {
            None => self.blocks.next(tick),
            first => Ok(first),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.transfer.abandoned.store(true, Relaxed);
    }
}

fn choose_decoder(
    mut source: Source,
    transfer: &Transfer,
) -> Result<(Box<dyn Read + Send>, SizeHint)> {
    let mut head = Vec::new();
    (&mut source)
        .take(HEAD_SIZE)
        .read_to_end(&mut head)
        .map_err(explain)?;
    let lower = head.trim_ascii_start().to_ascii_lowercase();
    if lower.starts_with(b"<!doctype html") || lower.starts_with(b"<html") {
        fail!(
            SourceUnavailable,
            "the source sent a web page, not an image"
        );
    }
    let unsupported = match head[..] {
        // A frame, or a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let size = zstd::zstd_safe::get_frame_content_size(&head)
                .ok()
                .flatten();
            let size = size.filter(|_| head[0] == 0x28).unwrap_or(0);
            let decoder = zstd::Decoder::with_buffer(rejoin(head, source))?;
            return Ok((Box::new(decoder), SizeHint::AtLeast(size)));
        }
        [0x1f, 0x8b, 0x08, ..] => "gzip",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "xz",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => "bzip2",
        [0x04, 0x22, 0x4d, 0x18, ..] => "lz4",
        [b'P', b'K', 3, 4, ..] => "zip",
        _ => {
            let size = transfer.length.get().copied();
            let size = size.map_or(SizeHint::AtLeast(0), SizeHint::Exactly);
            return Ok((Box::new(rejoin(head, source)), size));
        }
    };
    fail!(
        UnsupportedImage,
        "the image is compressed with {unsupported}; use zstd, or none"
    )
}

fn rejoin(head: Vec<u8>, source: Source) -> impl BufRead + Send {
    Cursor::new(head).chain(source)
}

fn explain(error: io::Error) -> anyhow::Error {
    Source::recover(error).unwrap_or_else(|error| {
        Reason::CorruptImage.error(match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                "the image is truncated: its zstd frame is incomplete".into()
            }
            _ => format!("the image does not decode as zstd: {error}"),
        })
    })
}
