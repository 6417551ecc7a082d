//! Telling an image's encoding by its first bytes, and undoing it.

use std::io::{self, BufRead, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use flate2::bufread::MultiGzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::{CONCATENATED, Stream};

use super::input::{Counters, Input, SourceError};
use crate::fault::{Reason, fail};

/// Enough for any magic number, and for a zstd frame header.
const HEAD_SIZE: u64 = 32;

/// 64 MiB, which `xz -9` and `zstd --ultra -21` stay within.
const WINDOW_LOG: u32 = 26;

/// What the first bytes tell of the raw size.
#[derive(Clone, Copy)]
pub enum SizeHint {
    Exactly(u64),
    /// A zstd frame may be followed by more.
    AtLeast(u64),
}

pub struct Decoder {
    raw: Box<dyn Read + Send>,
    encoding: &'static str,
    pub size: SizeHint,
    counters: Arc<Counters>,
}

impl Decoder {
    pub fn new(mut input: Input) -> Result<Self> {
        let mut head = Vec::new();
        let read = (&mut input).take(HEAD_SIZE).read_to_end(&mut head);
        read.map_err(|error| explain(error, "raw"))?;
        let lower = head.trim_ascii_start().to_ascii_lowercase();
        if lower.starts_with(b"<!doctype html") || lower.starts_with(b"<html") {
            fail!(
                SourceUnavailable,
                "the source sent a web page, not an image"
            );
        }
        let (counters, mut size) = (input.counters.clone(), SizeHint::AtLeast(0));
        let whole = Cursor::new(head.clone()).chain(input);
        let (encoding, raw): (_, Box<dyn Read + Send>) = match head[..] {
            [0x28, 0xb5, 0x2f, 0xfd, ..] => {
                let declared = zstd::zstd_safe::get_frame_content_size(&head);
                size = SizeHint::AtLeast(declared.ok().flatten().unwrap_or(0));
                ("zstd", unzstd(whole)?)
            }
            // A skippable frame.
            [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => ("zstd", unzstd(whole)?),
            [0x1f, 0x8b, 0x08, ..] => ("gzip", Box::new(MultiGzDecoder::new(whole))),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
                let stream =
                    Stream::new_stream_decoder((1 << WINDOW_LOG) + (1 << 20), CONCATENATED)?;
                ("xz", Box::new(XzDecoder::new_stream(whole, stream)))
            }
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => return unsupported("bzip2"),
            [0x04, 0x22, 0x4d, 0x18, ..] => return unsupported("lz4"),
            [b'P', b'K', 3, 4, ..] => return unsupported("zip"),
            _ => {
                size = counters.length.map_or(size, SizeHint::Exactly);
                ("raw", Box::new(whole))
            }
        };
        Ok(Self {
            raw,
            encoding,
            size,
            counters,
        })
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.raw.read(buffer);
        let count = read.map_err(|error| explain(error, self.encoding))?;
        self.counters.decoded.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

fn unzstd(source: impl BufRead + Send + 'static) -> Result<Box<dyn Read + Send>> {
    let mut decoder = zstd::Decoder::with_buffer(source)?;
    decoder.window_log_max(WINDOW_LOG)?;
    Ok(Box::new(decoder))
}

fn unsupported(encoding: &str) -> Result<Decoder> {
    fail!(
        UnsupportedImage,
        "the image is compressed with {encoding}; use zstd, gzip, xz or none"
    )
}

/// The source's own error, or else what the decoder's error means for the image.
pub fn explain(error: io::Error, encoding: &str) -> anyhow::Error {
    let of_source = error.downcast().map(|SourceError(error)| error);
    of_source.unwrap_or_else(|error| match error.to_string() {
        _ if error.kind() == io::ErrorKind::UnexpectedEof => Reason::CorruptImage.error(format!(
            "the image is truncated: its {encoding} data is incomplete"
        )),
        cause if cause.contains("too much memory") || cause.contains("memory limit") => {
            Reason::UnsupportedImage.error(format!(
                "the image's {encoding} window is over 64 MiB; compress it with a smaller one"
            ))
        }
        cause => {
            Reason::CorruptImage.error(format!("the image does not decode as {encoding}: {cause}"))
        }
    })
}
