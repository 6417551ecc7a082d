//! An image's bytes, still encoded, read ahead by a thread of their own.
//!
//! They are passed on in chunks that end at fixed offsets, however they arrive. So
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

const CHUNK_SIZE: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 3;

/// Empty and skippable frames could go on for ever without filling the slot.
const MAX_PADDING: u64 = 128 << 20;

/// How far the decoding has got, in bytes.
#[derive(Default)]
pub struct Counters {
    pub consumed: AtomicU64,
    pub decoded: AtomicU64,
    /// Of the whole encoded file.
    pub length: Option<u64>,
    /// The length and the digest of the chunks that have been begun, if they are hashed.
    pub hashed: Mutex<Option<(u64, Digest)>>,
    /// The raw offsets at which compressed streams have ended, until they are taken.
    pub ends: Mutex<Vec<u64>>,
}

struct Chunk {
    bytes: Vec<u8>,
    hashed: Option<(u64, Digest)>,
}

pub struct Input {
    chunks: Receiver<Result<Chunk>>,
    current: Vec<u8>,
    position: usize,
    /// The chunks that have been used up. musl would map and unmap new ones again and again.
    spent: Arc<Mutex<Vec<Vec<u8>>>>,
    pub counters: Arc<Counters>,
    /// The thread that reads ahead. It ends when this is dropped.
    _reader: Task,
}

impl Input {
    /// Delivers `head`, and then the `ranges` of `source`, one after the other.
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

    /// At least `count` bytes, unless the file ends before that.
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
            let Chunk { mut bytes, hashed } = chunk.map_err(failed)?;
            *locked(&self.counters.hashed) = hashed;
            bytes.splice(..0, self.current[self.position..].iter().copied());
            locked(&self.spent).push(std::mem::replace(&mut self.current, bytes));
            self.position = 0;
        }
        Ok(&self.current[self.position..])
    }
}

fn read_ahead(
    mut head: Vec<u8>,
    mut source: Box<dyn Source>,
    ranges: Vec<Range<u64>>,
    mut hasher: Option<Sha256>,
    sender: SyncSender<Result<Chunk>>,
    spent: &Mutex<Vec<Vec<u8>>>,
) -> Result<(), SendError<Result<Chunk>>> {
    let mut total = 0;
    for mut range in ranges {
        let mut last = Ok(1);
        while matches!(last, Ok(1..)) {
            let reused = locked(spent).pop().filter(|it| it.len() == CHUNK_SIZE);
            let mut bytes = reused.unwrap_or_else(|| vec![0; CHUNK_SIZE]);
            let mut length = head.len();
            bytes[..length].copy_from_slice(&std::mem::take(&mut head));
            while length < CHUNK_SIZE && matches!(last, Ok(1..)) {
                last = source.advance(&mut range, &mut bytes[length..]);
                length += last.as_ref().unwrap_or(&0);
            }
            bytes.truncate(length);
            total += length as u64;
            let hashed = hasher.as_mut().map(|hasher| {
                hasher.update(&bytes);
                (total, hasher.clone().into())
            });
            sender.send(Ok(Chunk { bytes, hashed }))?;
        }
        if let Err(error) = last {
            return sender.send(Err(error));
        }
    }
    Ok(())
}

/// Takes a source's error, with its reason, through a decoder's `io::Error`.
#[derive(Debug)]
pub struct SourceError(pub anyhow::Error);

impl fmt::Display for SourceError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for SourceError {}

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
