//! Reads a file, a device or a pipe on this machine.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;

use super::Source;
use crate::fault::{Reason, fail};

/// An open file, device or pipe on this machine, which may be standard input.
pub struct LocalFile {
    /// What messages call the file.
    name: String,
    file: File,
    position: u64,
    length: Option<u64>,
}

impl LocalFile {
    /// Opens the file at `path`, or standard input if there is no path. Messages call it `name`.
    /// Fails if it is a terminal.
    pub fn open(name: String, path: Option<&Path>) -> Result<Self> {
        let file = match path {
            Some(path) => File::open(path),
            None => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        };
        let mut file = file.map_err(|error| unreadable(&name, error))?;
        if file.is_terminal() {
            fail!(SourceUnavailable, "cannot read {name}: it is a terminal");
        }
        // Standard input is read from its current position, and a pipe cannot seek. So neither has
        // a length.
        let length = path.and_then(|_| file.seek(SeekFrom::End(0)).ok());
        Ok(Self {
            name,
            file,
            position: length.unwrap_or(0),
            length,
        })
    }
}

impl Source for LocalFile {
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let failed = |error| unreadable(&self.name, error);
        if range.start != self.position {
            let start = SeekFrom::Start(range.start);
            self.file.seek(start).map_err(failed)?;
        }
        let mut part = (&self.file).take(range.end - range.start);
        let count = part.read(buffer).map_err(failed)?;
        self.position = range.start + count as u64;
        Ok(count)
    }

    fn length(&self) -> Option<u64> {
        self.length
    }

    /// Returns `None`, because reading all of a local file costs less than searching the slots
    /// would.
    fn reopen_for_parts(&self) -> Option<Box<dyn Source>> {
        None
    }
}

fn unreadable(name: &str, error: io::Error) -> anyhow::Error {
    Reason::SourceUnavailable.error(format!("cannot read {name}: {error}"))
}
