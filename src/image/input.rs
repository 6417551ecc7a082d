//! An image's bytes, still encoded, read ahead by a thread of their own.

use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::{fmt, thread};

use anyhow::Result;

use crate::fault::Reason;
use crate::source::Source;

const CHUNK_SIZE: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 6;

/// Empty and skippable frames could go on for ever without filling the slot.
const MAX_PADDING: u64 = 128 << 20;

/// How far the decoding has got, in bytes.
#[derive(Default)]
pub struct Counters {
    pub consumed: AtomicU64,
    pub decoded: AtomicU64,
    /// Of the whole encoded file.
    pub length: Option<u64>,
}

pub struct Input {
    chunks: Receiver<Result<Vec<u8>>>,
    current: Vec<u8>,
    position: usize,
    pub counters: Arc<Counters>,
}

impl Input {
    /// Delivers `head`, and then the `ranges` of `source`, one after the other.
    pub fn new(head: Vec<u8>, mut source: Box<dyn Source>, ranges: Vec<Range<u64>>) -> Self {
        let counters = Arc::new(Counters {
            length: source.length(),
            ..Counters::default()
        });
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK_SIZE];
            for mut range in ranges {
                loop {
                    match source.advance(&mut range, &mut buffer) {
                        Ok(0) => break,
                        Ok(count) => sender.send(Ok(buffer[..count].to_vec()))?,
                        Err(error) => return sender.send(Err(error)),
                    }
                }
            }
            Ok(())
        });
        Self {
            chunks,
            current: head,
            position: 0,
            counters,
        }
    }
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
        if self.position == self.current.len() {
            let allowed = 2 * self.counters.decoded.load(Relaxed) + MAX_PADDING;
            let chunk = if self.counters.consumed.load(Relaxed) > allowed {
                Err(Reason::CorruptImage.error("over 128 MiB of the image decode to nothing"))
            } else {
                self.chunks.recv().unwrap_or(Ok(Vec::new()))
            };
            self.current = chunk.map_err(|error| io::Error::other(SourceError(error)))?;
            self.position = 0;
        }
        Ok(&self.current[self.position..])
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
