//! Reads and writes the part of a medium that holds one copy of the environment.

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};

use super::fw_config::CopyLocation;
use super::medium::{self, Medium};
use crate::slot::Extent;

/// The part of a medium that holds one copy of the environment.
pub struct Area {
    pub medium: Box<dyn Medium>,
    /// The offset of the copy from the start of the medium, in bytes.
    pub offset: u64,
    /// The size of the copy in bytes, including its header.
    pub size: usize,
}

impl Area {
    /// Opens the medium that `location` names, and checks that the copy lies within it.
    pub fn locate(location: CopyLocation) -> Result<Self> {
        let (medium, size) = (medium::open(&location.device)?, location.size);
        let name = medium.path().display();
        let length = File::open(medium.path()).and_then(|mut file| file.seek(SeekFrom::End(0)));
        let length =
            length.with_context(|| format!("cannot open the environment's device {name}"))?;
        let offset = match location.offset {
            ..0 => length.checked_add_signed(location.offset),
            offset => Some(offset as u64),
        };
        let offset = offset.filter(|offset| offset + size as u64 <= length);
        let offset = offset.with_context(|| {
            format!(
                "{name} has {length:#x} bytes, so a copy of {size:#x} bytes at offset {} lies \
                 outside it",
                location.offset
            )
        })?;
        Ok(Self {
            medium,
            offset,
            size,
        })
    }

    /// Returns the range of bytes that this copy occupies.
    pub fn extent(&self) -> Result<Extent> {
        Ok(self.medium.extent()?.part(self.offset, self.size as u64))
    }

    /// Returns the range of bytes that a power cut can destroy while this copy is written. It
    /// covers all the sectors or erase blocks that the copy touches.
    pub fn extent_at_risk(&self) -> Result<Extent> {
        let unit = self.medium.write_unit();
        let start = self.offset - self.offset % unit;
        let end = (self.offset + self.size as u64).next_multiple_of(unit);
        Ok(self.medium.extent()?.part(start, end - start))
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        self.medium.read(self.offset, self.size)
    }

    /// Writes `copy` to the medium, and checks it by reading it back.
    pub fn write(&self, copy: &[u8]) -> Result<()> {
        self.medium.write(self.offset, copy)?;
        ensure!(
            self.read()? == copy,
            "it reads back different bytes than were written; the medium may be failing"
        );
        Ok(())
    }
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {:#x}", self.medium.path().display(), self.offset)
    }
}
