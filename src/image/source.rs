//! Where an image's bytes come from, still encoded.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::download::Download;
use crate::config;
use crate::fault::{Because, Reason};
use crate::source::Location;

const CHUNK_SIZE: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 6;

/// Empty and skippable frames could go on for ever without filling the slot.
const MAX_PADDING: u64 = 128 << 20;

/// What the threads of one transfer know of each other.
#[derive(Default)]
pub struct Transfer {
    /// Of the encoded image; set before its first byte is handed on.
    pub length: OnceLock<u64>,
    pub consumed: AtomicU64,
    /// Raw bytes that have come of those consumed.
    pub decoded: AtomicU64,
    pub abandoned: AtomicBool,
}

/// Dropping it tells the threads of a transfer that nobody waits for them.
#[derive(Default)]
pub struct Interest(pub Arc<Transfer>);

impl Drop for Interest {
    fn drop(&mut self) {
        self.0.abandoned.store(true, Relaxed);
    }
}

/// The encoded image, read as it is asked for.
pub enum Input {
    Local(File, Location, Arc<Transfer>),
    Web(Box<Download>),
}

impl Input {
    pub fn open(
        location: &Location,
        settings: &config::Download,
        patience: Duration,
        transfer: Arc<Transfer>,
    ) -> Result<Self> {
        if let Location::Url(url) = location {
            return Ok(Self::Web(Box::new(Download::new(
                url.clone(),
                settings,
                patience,
                transfer,
            )?)));
        }
        let file = local(open_local(location, &transfer), location)?;
        Ok(Self::Local(file, location.clone(), transfer))
    }

    /// Reads on until there are `length` `bytes`, or the image ends.
    pub fn read_up_to(&mut self, length: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let mut buffer = vec![0; length];
        while bytes.len() < length {
            match self.read(&mut buffer[bytes.len()..])? {
                0 => break,
                count => bytes.extend(&buffer[bytes.len()..][..count]),
            }
        }
        Ok(())
    }

    /// `head` comes before all that is still to be read.
    pub fn into_source(mut self, head: Vec<u8>) -> Source {
        let transfer = match &self {
            Self::Local(.., transfer) => transfer.clone(),
            Self::Web(download) => download.transfer.clone(),
        };
        Source::read_ahead(transfer, head, move |buffer| self.read(buffer))
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Local(file, location, _) => {
                local(file.read(buffer).map_err(Into::into), location)
            }
            Self::Web(download) => download.read(buffer),
        }
    }
}

fn local<T>(outcome: Result<T>, location: &Location) -> Result<T> {
    let outcome = outcome.with_context(|| format!("cannot read {location}"));
    outcome.because(Reason::SourceUnavailable)
}

/// The encoded image, read ahead by a thread of its own. The source's errors
/// travel through `io::Error`; [`Source::recover`] gets them back.
pub struct Source {
    chunks: Receiver<Result<Vec<u8>>>,
    current: Vec<u8>,
    position: usize,
    pub transfer: Arc<Transfer>,
}

#[derive(Debug)]
struct Carried(anyhow::Error);

impl fmt::Display for Carried {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Carried {}

impl Source {
    /// These parts of a file, one after the other.
    pub fn of_ranges(mut download: Download, ranges: Vec<Range<u64>>) -> Self {
        let mut ranges = ranges.into_iter();
        download.select(0, Some(0));
        Self::read_ahead(download.transfer.clone(), Vec::new(), move |buffer| {
            loop {
                match download.read(buffer)? {
                    0 => {}
                    count => return Ok(count),
                }
                let Some(range) = ranges.next() else {
                    return Ok(0);
                };
                download.select(range.start, Some(range.end));
            }
        })
    }

    fn read_ahead(
        transfer: Arc<Transfer>,
        head: Vec<u8>,
        mut read: impl FnMut(&mut [u8]) -> Result<usize> + Send + 'static,
    ) -> Self {
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_IN_FLIGHT);
        thread::spawn(move || {
            let mut buffer = vec![0; CHUNK_SIZE];
            loop {
                let chunk = read(&mut buffer).map(|count| buffer[..count].to_vec());
                let more = chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
                if sender.send(chunk).is_err() || !more {
                    return;
                }
            }
        });
        Self {
            chunks,
            current: head,
            position: 0,
            transfer,
        }
    }

    /// The source's own error, or else the one that a decoder made.
    pub fn recover(error: io::Error) -> Result<anyhow::Error, io::Error> {
        error.downcast().map(|Carried(error)| error)
    }
}

fn open_local(location: &Location, transfer: &Transfer) -> Result<File> {
    let mut file = match location {
        Location::File(path) => File::open(path)?,
        _ => io::stdin().as_fd().try_clone_to_owned()?.into(),
    };
    ensure!(!file.is_terminal(), "it is a terminal");
    // A pipe has no length, and standard input may have been read from.
    if *location != Location::Stdin
        && let Ok(length) = file.seek(SeekFrom::End(0))
    {
        file.rewind()?;
        transfer.length.get_or_init(|| length);
    }
    Ok(file)
}

impl BufRead for Source {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.current.len() {
            let Transfer {
                consumed, decoded, ..
            } = &*self.transfer;
            let chunk = match consumed.load(Relaxed) > 2 * decoded.load(Relaxed) + MAX_PADDING {
                true => {
                    Err(Reason::CorruptImage.error("over 128 MiB of the image decode to nothing"))
                }
                false => self.chunks.recv().unwrap_or(Ok(Vec::new())),
            };
            self.current = chunk.map_err(|error| io::Error::other(Carried(error)))?;
            self.position = 0;
        }
        Ok(&self.current[self.position..])
    }

    fn consume(&mut self, count: usize) {
        self.position += count;
        self.transfer.consumed.fetch_add(count as u64, Relaxed);
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
