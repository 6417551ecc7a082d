//! Telling an image's compression by its first bytes, and undoing it.

use std::io::{self, BufRead, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;
use log::info;
use zstd::stream::raw::{self, DParameter, Operation};
use zstd::zstd_safe::{self, zstd_sys::ZSTD_ErrorCode};

use super::input::{Counters, Input, SourceError};
use crate::fault::Reason;
use crate::wait::locked;

/// 64 MiB, which `xz -9` and `zstd --ultra -21` stay within.
const WINDOW_LOG: u32 = 26;

/// Room for the metadata and the signature that OpenWrt appends. More than that may be
/// a part of the image whose header is damaged.
const MAX_TRAILER: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Compression {
    Zstd,
    Gzip,
    Xz,
}

impl Compression {
    const LONGEST_MAGIC: usize = 6;

    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            // The second is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }

    /// Also that of its program.
    pub fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
            Self::Xz => "xz",
        }
    }
}

/// A file may hold several streams, one after the other. Each is read by itself, so
/// that other bytes after the last one spoil nothing.
pub struct Decoder {
    compression: Option<Compression>,
    reading: Reading,
    /// Between frames. A packed image has thousands, and a new one for each is slow.
    idle_zstd: Option<raw::Decoder<'static>>,
    counters: Arc<Counters>,
}

enum Reading {
    Raw(Input),
    Zstd(Input, raw::Decoder<'static>),
    Gzip(Box<GzDecoder<Input>>),
    Xz(XzDecoder<Input>),
    BetweenStreams(Input),
    Done,
}

impl Decoder {
    pub fn new(input: Input, compression: Option<Compression>) -> Self {
        Self {
            compression,
            counters: input.counters.clone(),
            idle_zstd: None,
            reading: match compression {
                Some(_) => Reading::BetweenStreams(input),
                None => Reading::Raw(input),
            },
        }
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.decode(buffer);
        let name = self.compression.map_or("raw", Compression::name);
        let count = read.map_err(|error| explain(error, name, &self.counters))?;
        self.counters.decoded.fetch_add(count as u64, Relaxed);
        Ok(count)
    }

    fn decode(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, has_ended) = match &mut self.reading {
                Reading::Raw(input) => return input.read(buffer),
                Reading::Done => return Ok(0),
                Reading::Zstd(input, decoder) => unzstd(input, decoder, buffer)?,
                Reading::Gzip(decoder) => decoder.read(buffer).map(|count| (count, count == 0))?,
                Reading::Xz(decoder) => decoder.read(buffer).map(|count| (count, count == 0))?,
                Reading::BetweenStreams(_) => (0, true),
            };
            if has_ended {
                self.note_end(count);
                self.reading = self.advance()?;
            }
            if count > 0 {
                return Ok(count);
            }
        }
    }

    fn note_end(&self, last_count: usize) {
        let end = self.counters.decoded.load(Relaxed) + last_count as u64;
        let mut ends = locked(&self.counters.ends);
        if end > 0 && ends.last() != Some(&end) {
            ends.push(end);
        }
    }

    fn advance(&mut self) -> io::Result<Reading> {
        let mut input = match std::mem::replace(&mut self.reading, Reading::Done) {
            Reading::BetweenStreams(input) => input,
            Reading::Zstd(input, decoder) => {
                self.idle_zstd = Some(decoder);
                return Ok(Reading::BetweenStreams(input));
            }
            Reading::Gzip(decoder) => return Ok(Reading::BetweenStreams(decoder.into_inner())),
            Reading::Xz(decoder) => return Ok(Reading::BetweenStreams(decoder.into_inner())),
            other => return Ok(other),
        };
        // xz allows zeros between its streams.
        while self.compression == Some(Compression::Xz) && input.peek(4)?.starts_with(&[0; 4]) {
            input.consume(4);
        }
        let next = Compression::of(input.peek(Compression::LONGEST_MAGIC)?);
        Ok(match next.filter(|_| next == self.compression) {
            Some(Compression::Zstd) => {
                let mut decoder = self.idle_zstd.take().map_or_else(raw::Decoder::new, Ok)?;
                decoder.set_parameter(DParameter::WindowLogMax(WINDOW_LOG))?;
                Reading::Zstd(input, decoder)
            }
            Some(Compression::Gzip) => Reading::Gzip(GzDecoder::new(input).into()),
            Some(Compression::Xz) => {
                let limit = (1 << WINDOW_LOG) + (1 << 20);
                let stream = liblzma::stream::Stream::new_stream_decoder(limit, 0)?;
                Reading::Xz(XzDecoder::new_stream(input, stream))
            }
            None => skip_trailer(input).map(|()| Reading::Done)?,
        })
    }
}

/// Returns the bytes that it has made, and whether their frame has ended.
fn unzstd(
    input: &mut Input,
    decoder: &mut raw::Decoder,
    buffer: &mut [u8],
) -> io::Result<(usize, bool)> {
    // What is decoded already comes out first, since the source may fail next.
    let mut status = decoder.run_on_buffers(&[], buffer)?;
    if status.bytes_written == 0 && status.remaining > 0 {
        let encoded = input.fill_buf()?;
        if encoded.is_empty() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        status = decoder.run_on_buffers(encoded, buffer)?;
        input.consume(status.bytes_read);
    }
    Ok((status.bytes_written, status.remaining == 0))
}

/// Padding does not count.
fn skip_trailer(mut input: Input) -> io::Result<()> {
    // A file that is cut off within a magic number.
    if matches!(input.peek(Compression::LONGEST_MAGIC)?, [0x28 | 0x1f | 0xfd, rest @ ..] if rest.len() < 5)
    {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let (mut total, mut others) = (0, 0);
    while let rest @ [_, ..] = input.fill_buf()? {
        let length = rest.len();
        others += rest.iter().filter(|byte| ![0, 0xff].contains(byte)).count();
        if others > MAX_TRAILER {
            return Err(io::Error::other(
                "over 64 KiB of other bytes follow a stream, and only the image's right \
                 SHA-256 can show that they are no part of it",
            ));
        }
        input.consume(length);
        total += length;
    }
    if total > 0 {
        info!("ignoring {total} bytes after the compressed image");
    }
    Ok(())
}

/// The source's own error, or else what the decoder's error means for the image.
pub fn explain(error: io::Error, name: &str, counters: &Counters) -> anyhow::Error {
    let error = match error.downcast() {
        Ok(SourceError(error)) => return error,
        Err(error) => error,
    };
    // The digest of the bytes that were read tells one damage from another.
    let hashed = *locked(&counters.hashed);
    let bytes = hashed.map_or(String::new(), |(length, digest)| {
        format!(" (its first {length} bytes have the SHA-256 {digest})")
    });
    let cause = if error.kind() == ErrorKind::UnexpectedEof {
        Reason::CorruptImage.cause(format!(
            "the image is truncated: its {name} data is incomplete{bytes}"
        ))
    } else if is_window_too_large(&error) {
        let wide = if name == "zstd" { " --long=31" } else { "" };
        Reason::UnsupportedImage.cause(format!(
            "the image's {name} window is over 64 MiB; compress it with a smaller one: \
             `{name} -dc{wide} FILE | zstd -19 -o rootfs.img.zst`"
        ))
    } else {
        Reason::CorruptImage.cause(format!(
            "the image does not decode as {name}: {error}{bytes}"
        ))
    };
    cause.with_symptom(hashed).into()
}

/// Whether the decoder has refused a stream that needs more memory than [`WINDOW_LOG`] allows.
fn is_window_too_large(error: &io::Error) -> bool {
    let of_xz = error.get_ref().and_then(|inner| inner.downcast_ref());
    // The zstd crate turns an error's code into its name, so the names are compared.
    let code = ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge;
    let of_zstd = zstd_safe::get_error_name((code as usize).wrapping_neg());
    of_xz == Some(&liblzma::stream::Error::MemLimit) || error.to_string() == of_zstd
}
