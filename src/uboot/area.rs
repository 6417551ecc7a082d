//! The part of a medium that holds one copy of the environment.

use std::fmt;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};

use super::fw_config::Place;
use super::medium::{self, Medium};
use crate::slot::Extent;

pub struct Area {
    pub medium: Box<dyn Medium>,
    pub offset: u64,
    pub size: usize,
}

impl Area {
    pub fn locate(place: Place) -> Result<Self> {
        let (medium, size) = (medium::open(&place.device)?, place.size);
        let name = medium.path().display();
        let length = File::open(medium.path()).and_then(|mut file| file.seek(SeekFrom::End(0)));
        let length =
            length.with_context(|| format!("cannot open the environment's device {name}"))?;
        let offset = match place.offset {
            ..0 => length.checked_add_signed(place.offset),
            offset => Some(offset as u64),
        };
        let offset = offset.filter(|offset| offset + size as u64 <= length);
        let offset = offset.with_context(|| {
            format!(
                "{name} has {length:#x} bytes, so a copy of {size:#x} bytes at offset {} lies \
                 outside it",
                place.offset
            )
        })?;
        Ok(Self {
            medium,
            offset,
            size,
        })
    }

    pub fn extent(&self) -> Result<Extent> {
        Ok(self.medium.extent()?.part(self.offset, self.size as u64))
    }

    /// All that a power cut can destroy while this copy is written.
    pub fn extent_at_risk(&self) -> Result<Extent> {
        let unit = self.medium.write_unit();
        let start = self.offset - self.offset % unit;
        let end = (self.offset + self.size as u64).next_multiple_of(unit);
        Ok(self.medium.extent()?.part(start, end - start))
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        self.medium.read(self.offset, self.size)
    }

    /// Returns once the bytes are on the medium and have been read back.
    pub fn write(&self, copy: &[u8]) -> Result<()> {
        self.medium.write(self.offset, copy)?;
        ensure!(
            self.read()? == copy,
            "it reads back different from what was written"
        );
        Ok(())
    }
}

impl fmt::Display for Area {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {:#x}", self.medium.path().display(), self.offset)
    }
}
