//! Reads an image's encoded bytes ahead of the decoder, on a thread of its own.
//!
//! The thread passes the bytes on in chunks that end at fixed offsets, however the bytes arrive. So
//! the same damage always makes a decoder fail after the same bytes.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SendError, SyncSender};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use sha2::{Digest as _, Sha256};

use crate::fault::Reason;
use crate::release::Digest;
use crate::source::Source;
use crate::wait::{self, Task, locked};

const ENCODED_CHUNK_SIZE: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 3;

/// A file may be this much longer than twice what it has decoded to. Without a limit, empty and
/// skippable frames could go on for ever and never fill the slot.
const MAX_PADDING: u64 = 128 << 20;

/// How far the decoding of an image has got. The thread that decodes shares this with the thread
/// that checks the image and reports the progress.
#[derive(Default)]
pub struct Counters {
    /// How many encoded bytes the decoder has used.
    pub consumed: AtomicU64,
    /// How many raw bytes the decoder has produced.
    pub decoded: AtomicU64,
    /// The length of the whole encoded file, if the source knows it.
    pub length: Option<u64>,
    /// The total length and the digest of the encoded chunks that the decoder has begun to read. It
    /// is `None` if the input is not hashed.
    pub hashed: Mutex<Option<(u64, Digest)>>,
    /// The raw offsets at which compressed streams have ended. `Stream::take_stream_ends` removes
    /// them.
    pub stream_ends: Mutex<Vec<u64>>,
}

/// Consecutive bytes of the encoded file.
struct EncodedChunk {
    bytes: Vec<u8>,
    /// The length and the digest of all bytes up to the end of this chunk, if the input is hashed.
    hashed: Option<(u64, Digest)>,
}

/// A reader of an image's encoded bytes, which another thread fetches ahead of it.
pub struct Input {
    chunks: Receiver<Result<EncodedChunk>>,
    current: Vec<u8>,
    position: usize,
    /// The buffers that have been read to their end, and can be filled again. musl would map and
    /// unmap new ones again and again.
    spent: Arc<Mutex<Vec<Vec<u8>>>>,
    pub counters: Arc<Counters>,
    /// The thread that reads ahead. Dropping the `Input` cancels it.
    _reader: Task,
}

impl Input {
    /// Returns an input that delivers `head`, and then the `ranges` of `source`, one after the
    /// other. If `is_hashed` is true, it also computes the SHA-256 of those bytes.
    pub fn new(
        head: Vec<u8>,
        source: Box<dyn Source>,
        ranges: Vec<Range<u64>>,
        is_hashed: bool,
    ) -> Self {
        let counters = Arc::new(Counters {
            length: source.length(),
            ..Counters::default()
        });
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
        let hasher = is_hashed.then(Sha256::new);
        let spent = Arc::default();
        let reused = Arc::clone(&spent);
        let read = move || _ = read_ahead(head, source, ranges, hasher, sender, &reused);
        Self {
            chunks,
            current: Vec::new(),
            position: 0,
            spent,
            counters,
            _reader: Task::spawn(read),
        }
    }

    /// Returns the next bytes without consuming them. It returns at least `count` bytes, unless the
    /// file ends before that.
    pub fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        let failed = |error| io::Error::other(SourceError(error));
        while self.current.len() - self.position < count {
            let allowed = 2 * self.counters.decoded.load(Relaxed) + MAX_PADDING;
            if self.counters.consumed.load(Relaxed) > allowed {
                let cause =
                    Reason::CorruptImage.cause("over 128 MiB of the image decode to nothing");
                return Err(failed(cause.with_symptom(()).into()));
            }
            let Some(chunk) = wait::receive(&self.chunks, || {}).map_err(failed)? else {
                break;
            };
            let EncodedChunk { mut bytes, hashed } = chunk.map_err(failed)?;
            *locked(&self.counters.hashed) = hashed;
            bytes.splice(..0, self.current[self.position..].iter().copied());
            locked(&self.spent).push(std::mem::replace(&mut self.current, bytes));
            self.position = 0;
        }
        Ok(&self.current[self.position..])
    }
}

/// Sends `head` and the `ranges` of `source` in chunks, until they end, the source fails or the
/// receiver is gone.
fn read_ahead(
    mut head: Vec<u8>,
    mut source: Box<dyn Source>,
    ranges: Vec<Range<u64>>,
    mut hasher: Option<Sha256>,
    sender: SyncSender<Result<EncodedChunk>>,
    spent: &Mutex<Vec<Vec<u8>>>,
) -> Result<(), SendError<Result<EncodedChunk>>> {
    let mut total = 0;
    for mut range in ranges {
        let mut last = Ok(1);
        while matches!(last, Ok(1..)) {
            let reused = locked(spent)
                .pop()
                .filter(|it| it.len() == ENCODED_CHUNK_SIZE);
            let mut bytes = reused.unwrap_or_else(|| vec![0; ENCODED_CHUNK_SIZE]);
            let mut length = head.len();
            bytes[..length].copy_from_slice(&std::mem::take(&mut head));
            while length < ENCODED_CHUNK_SIZE && matches!(last, Ok(1..)) {
                last = source.advance(&mut range, &mut bytes[length..]);
                length += last.as_ref().unwrap_or(&0);
            }
            bytes.truncate(length);
            total += length as u64;
            let hashed = hasher.as_mut().map(|hasher| {
                hasher.update(&bytes);
                (total, hasher.clone().into())
            });
            sender.send(Ok(EncodedChunk { bytes, hashed }))?;
        }
        if let Err(error) = last {
            return sender.send(Err(error));
        }
    }
    Ok(())
}

/// A wrapper that carries a source's error, with its reason, through a decoder's `io::Error`.
#[derive(Debug)]
pub struct SourceError(pub anyhow::Error);

impl fmt::Display for SourceError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for SourceError {}

/// Whether the error lies with the source, and not with the slot or a cancellation.
pub fn is_caused_by_source(error: &anyhow::Error) -> bool {
    use Reason::*;
    matches!(
        Reason::of(error),
        ChecksumMismatch
            | ClockWrong
            | CorruptImage
            | DownloadFailed
            | InvalidConfig
            | SourceUnavailable
            | UnsupportedImage
    )
}

impl BufRead for Input {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek(1)
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
        self.counters.consumed.fetch_add(count as u64, Relaxed);
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
