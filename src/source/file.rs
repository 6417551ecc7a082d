//! A file, a device or a pipe on this machine.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;

use anyhow::Result;

use super::{Location, Source};
use crate::fault::{Reason, fail};

pub struct Local {
    location: Location,
    file: File,
    position: u64,
    length: Option<u64>,
}

impl Local {
    pub fn open(location: &Location) -> Result<Self> {
        let file = match location {
            Location::File(path) => File::open(path),
            _ => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        };
        let mut file = file.map_err(|error| unreadable(location, error))?;
        if file.is_terminal() {
            fail!(
                SourceUnavailable,
                "cannot read {location}: it is a terminal"
            );
        }
        // Standard input is read from where it stands, and a pipe cannot seek.
        let length = match location {
            Location::File(_) => file.seek(SeekFrom::End(0)).ok(),
            _ => None,
        };
        Ok(Self {
            location: location.clone(),
            file,
            position: length.unwrap_or(0),
            length,
        })
    }
}

impl Source for Local {
    fn read(&mut self, range: Range<u64>, buffer: &mut [u8]) -> Result<usize> {
        let failed = |error| unreadable(&self.location, error);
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

    /// Reading all of it costs less than searching the slots would.
    fn reopen_for_parts(&self) -> Option<Box<dyn Source>> {
        None
    }
}

fn unreadable(location: &Location, error: io::Error) -> anyhow::Error {
    Reason::SourceUnavailable.error(format!("cannot read {location}: {error}"))
}
