//! Recognises an image's compression by its first bytes, and decompresses the image.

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

/// The binary logarithm of the largest window that a decoder may use. That window is 64 MiB, which
/// `xz -9` and `zstd --ultra -21` stay within.
const WINDOW_LOG: u32 = 26;

/// At most this many bytes other than padding may follow the last compressed stream. That leaves
/// room for the metadata and the signature that OpenWrt appends. A longer trailer may be a part of
/// the image whose header is damaged.
const MAX_TRAILER: usize = 64 << 10;

/// A compression format that slotup can decode.
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Compression {
    Zstd,
    Gzip,
    Xz,
}

impl Compression {
    const LONGEST_MAGIC: usize = 6;

    /// Returns the compression whose magic number `start` begins with, if there is one.
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            // The second pattern is the magic number of a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0x1f, 0x8b, 0x08, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }

    /// Returns the name of the format, which is also the name of the program that decodes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Gzip => "gzip",
            Self::Xz => "xz",
        }
    }
}

/// Turns an encoded file into the raw image.
///
/// A file may hold several compressed streams, one after the other. Each is decoded by itself, so
/// that other bytes after the last stream do no harm.
pub struct ImageDecoder {
    compression: Option<Compression>,
    position: Position,
    /// The zstd decoder, while it is between two frames. A packed image has thousands of frames,
    /// and making a new decoder for each would be slow.
    idle_zstd: Option<raw::Decoder<'static>>,
    counters: Arc<Counters>,
}

/// Which part of the file is being read. Each variant but the last owns the input.
enum Position {
    Raw(Input),
    Zstd(Input, raw::Decoder<'static>),
    Gzip(Box<GzDecoder<Input>>),
    Xz(XzDecoder<Input>),
    BetweenStreams(Input),
    Done,
}

impl ImageDecoder {
    pub fn new(input: Input, compression: Option<Compression>) -> Self {
        Self {
            compression,
            counters: input.counters.clone(),
            idle_zstd: None,
            position: match compression {
                Some(_) => Position::BetweenStreams(input),
                None => Position::Raw(input),
            },
        }
    }

    /// Fills the start of `buffer` with raw bytes, and returns their number, which is 0 at the end
    /// of the image.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let read = self.decode(buffer);
        let name = self.compression.map_or("raw", Compression::name);
        let count = read.map_err(|error| explain_decoding_error(error, name, &self.counters))?;
        self.counters.decoded.fetch_add(count as u64, Relaxed);
        Ok(count)
    }

    fn decode(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, has_ended) = match &mut self.position {
                Position::Raw(input) => return input.read(buffer),
                Position::Done => return Ok(0),
                Position::Zstd(input, decoder) => unzstd(input, decoder, buffer)?,
                Position::Gzip(decoder) => decoder.read(buffer).map(|count| (count, count == 0))?,
                Position::Xz(decoder) => decoder.read(buffer).map(|count| (count, count == 0))?,
                Position::BetweenStreams(_) => (0, true),
            };
            if has_ended {
                self.note_end(count);
                self.position = self.advance()?;
            }
            if count > 0 {
                return Ok(count);
            }
        }
    }

    /// Records the raw offset at which a stream has ended. Its last `last_count` bytes are not in
    /// the counters yet.
    fn note_end(&self, last_count: usize) {
        let end = self.counters.decoded.load(Relaxed) + last_count as u64;
        let mut stream_ends = locked(&self.counters.stream_ends);
        if end > 0 && stream_ends.last() != Some(&end) {
            stream_ends.push(end);
        }
    }

    /// Returns the position that follows the end of a stream, or the gap between two streams.
    fn advance(&mut self) -> io::Result<Position> {
        let mut input = match std::mem::replace(&mut self.position, Position::Done) {
            Position::BetweenStreams(input) => input,
            Position::Zstd(input, decoder) => {
                self.idle_zstd = Some(decoder);
                return Ok(Position::BetweenStreams(input));
            }
            Position::Gzip(decoder) => {
                return Ok(Position::BetweenStreams(decoder.into_inner()));
            }
            Position::Xz(decoder) => {
                return Ok(Position::BetweenStreams(decoder.into_inner()));
            }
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
                Position::Zstd(input, decoder)
            }
            Some(Compression::Gzip) => Position::Gzip(GzDecoder::new(input).into()),
            Some(Compression::Xz) => {
                let limit = (1 << WINDOW_LOG) + (1 << 20);
                let stream = liblzma::stream::Stream::new_stream_decoder(limit, 0)?;
                Position::Xz(XzDecoder::new_stream(input, stream))
            }
            None => skip_trailer(input).map(|()| Position::Done)?,
        })
    }
}

/// Decodes some of a zstd frame into `buffer`. Returns how many bytes it has produced, and whether
/// the frame has ended.
fn unzstd(
    input: &mut Input,
    decoder: &mut raw::Decoder,
    buffer: &mut [u8],
) -> io::Result<(usize, bool)> {
    // The bytes that are decoded already come out first, since the source may fail next.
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

/// Reads and discards all that follows the last stream. Fails if that has more than [`MAX_TRAILER`]
/// bytes other than 0x00 and 0xff, which are padding.
fn skip_trailer(mut input: Input) -> io::Result<()> {
    // A file that ends within a magic number has been cut off.
    let next = input.peek(Compression::LONGEST_MAGIC)?;
    if matches!(next, [0x28 | 0x1f | 0xfd, rest @ ..] if rest.len() < 5) {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let (mut total, mut others) = (0, 0);
    while let rest @ [_, ..] = input.fill_buf()? {
        let length = rest.len();
        others += rest.iter().filter(|byte| ![0, 0xff].contains(byte)).count();
        if others > MAX_TRAILER {
            return Err(io::Error::other(
                "over 64 KiB of other bytes follow the compressed data; if they are no part of \
                 the image, give the SHA-256 of the raw image, and slotup will ignore them",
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

/// Returns the source's own error if `error` carries one. Otherwise it returns an error that says
/// what the decoder's failure means for the image. `name` is the name of the encoding.
pub fn explain_decoding_error(error: io::Error, name: &str, counters: &Counters) -> anyhow::Error {
    let error = match error.downcast() {
        Ok(SourceError(error)) => return error,
        Err(error) => error,
    };
    // The digest of the bytes that were read shows whether two downloads have the same damage.
    let hashed = *locked(&counters.hashed);
    let bytes = hashed.map_or(String::new(), |(length, digest)| {
        format!(" (its first {length} bytes have the SHA-256 {digest})")
    });
    let cause = if error.kind() == ErrorKind::UnexpectedEof {
        Reason::CorruptImage.cause(format!(
            "the image is truncated: its {name} data is incomplete{bytes}"
        ))
    } else if let Some(compression) = window_too_large_for(&error) {
        let wide = match compression {
            Compression::Zstd => " --long=31",
            Compression::Gzip | Compression::Xz => "",
        };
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

/// Returns the compression whose decoder has refused a stream, if `error` says that the stream
/// needs more memory than [`WINDOW_LOG`] allows.
fn window_too_large_for(error: &io::Error) -> Option<Compression> {
    let of_xz = error.get_ref().and_then(|inner| inner.downcast_ref());
    if of_xz == Some(&liblzma::stream::Error::MemLimit) {
        return Some(Compression::Xz);
    }
    // The zstd crate keeps only the name of an error's code, so the names are compared.
    let code = ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge;
    let of_zstd = zstd_safe::get_error_name((code as usize).wrapping_neg());
    (error.to_string() == of_zstd).then_some(Compression::Zstd)
}
