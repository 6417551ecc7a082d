//! Where an image's bytes come from, still encoded.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::download::Download;
use super::pace::Pace;
use crate::config;
use crate::fault::{Because, Reason};
use crate::net::Url;

const CHUNK_SIZE: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 8;

#[derive(Clone, PartialEq)]
pub enum Location {
    File(PathBuf),
    Stdin,
    Url(Url),
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.strip_prefix("file://") {
            Some(path) => Self::File(path.into()),
            None if text == "-" => Self::Stdin,
            None if text.contains("://") => Self::Url(text.parse()?),
            None => Self::File(text.into()),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdin => f.write_str("standard input"),
            Self::Url(url) => url.fmt(f),
        }
    }
}

/// What the threads of one transfer know of each other.
#[derive(Default)]
pub struct Transfer {
    /// Of the encoded image; set before its first byte is handed on.
    pub length: OnceLock<u64>,
    pub consumed: AtomicU64,
    pub abandoned: AtomicBool,
}

/// The encoded image, read ahead by a thread of its own. The source's errors
/// travel through `io::Error`; [`Source::recover`] gets them back.
pub struct Source {
    chunks: Receiver<Result<Vec<u8>>>,
    current: Vec<u8>,
    position: usize,
    transfer: Arc<Transfer>,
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
    /// `patience` bounds the wait for a server that is down from the start.
    pub fn open(
        location: &Location,
        settings: &config::Download,
        patience: Duration,
        transfer: Arc<Transfer>,
    ) -> Result<Self> {
        let Location::Url(url) = location else {
            let name = format!("cannot read {location}");
            let file = open_local(location, &transfer).context(name.clone());
            let mut file = file.because(Reason::SourceUnavailable)?;
            return Ok(Self::read_ahead(transfer, move |buffer| {
                let count = file.read(buffer).with_context(|| name.clone());
                count.because(Reason::SourceUnavailable)
            }));
        };
        let mut download = Download::new(url.clone(), settings, patience, transfer.clone())?;
        let mut pace = Pace::new(settings.limit);
        Ok(Self::read_ahead(transfer, move |buffer| {
            let count = download.read(buffer)?;
            thread::sleep(pace.pause_after(count));
            Ok(count)
        }))
    }

    fn read_ahead(
        transfer: Arc<Transfer>,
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
            current: Vec::new(),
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
            let chunk = self.chunks.recv().unwrap_or(Ok(Vec::new()));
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
