//! The bytes of one copy, on a block device or in a file.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};

use super::fw_config::Place;
use crate::slot::{Extent, is_read_only};

pub struct Medium {
    pub path: PathBuf,
    pub size: usize,
    offset: u64,
}

impl Medium {
    pub fn locate(place: Place) -> Result<Self> {
        let name = place.device.display();
        let cannot_open = || format!("cannot open the environment's device {name}");
        let kind = fs::metadata(&place.device).with_context(cannot_open)?;
        ensure!(
            kind.is_file() || kind.file_type().is_block_device(),
            "{name} is neither a block device nor a file; an environment on raw flash (MTD, \
             UBI) is not supported"
        );
        let mut file = File::open(&place.device).with_context(cannot_open)?;
        let length = file.seek(SeekFrom::End(0))?;
        let offset = match place.offset {
            ..0 => length.checked_add_signed(place.offset),
            offset => Some(offset as u64),
        };
        let offset = offset.filter(|offset| offset + place.size as u64 <= length);
        let offset = offset.with_context(|| {
            format!(
                "{name} has {length:#x} bytes, so a copy of {:#x} bytes at offset {} lies \
                 outside it",
                place.size, place.offset
            )
        })?;
        Ok(Self {
            path: place.device,
            size: place.size,
            offset,
        })
    }

    pub fn extent(&self) -> Result<Extent> {
        Ok(Extent::of(&self.path)?.part(self.offset, self.size as u64))
    }

    /// Up to `length` bytes from the copy's start, not from the page cache.
    pub fn read(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut file = File::open(&self.path)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        fadvise(&file, 0, None, Advice::Random)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut bytes = Vec::with_capacity(length);
        file.take(length as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns once the bytes are on the medium and have been read back.
    pub fn write(&self, copy: &[u8]) -> Result<()> {
        let file = self.open_for_writing()?;
        file.write_all_at(copy, self.offset)?;
        file.sync_all()?;
        ensure!(
            self.read(copy.len())? == copy,
            "it reads back different from what was written"
        );
        Ok(())
    }

    pub fn open_for_writing(&self) -> Result<File> {
        let file = File::options().write(true).open(&self.path)?;
        ensure!(!is_read_only(&file)?, "the device is read-only");
        Ok(file)
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {:#x}", self.path.display(), self.offset)
    }
}
