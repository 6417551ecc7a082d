//! Where the bytes of one copy are kept.

mod disk;
mod nor;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Advice, fadvise, major};

use self::nor::Nor;
use super::fw_config::Place;
use crate::slot::Extent;

const MTD_CHARACTER_MAJOR: u32 = 90;
const MTD_BLOCK_MAJOR: u32 = 31;

pub struct Medium {
    pub path: PathBuf,
    pub size: usize,
    offset: u64,
    /// `None` for a block device or a file.
    nor: Option<Nor>,
}

impl Medium {
    pub fn locate(place: Place) -> Result<Self> {
        let path = match place
            .device
            .to_str()
            .and_then(|name| name.strip_prefix("mtd:"))
        {
            Some(label) => nor::find(label)?,
            None => place.device,
        };
        let name = path.display();
        let cannot_open = || format!("cannot open the environment's device {name}");
        let node = fs::metadata(&path).with_context(cannot_open)?;
        let kind = node.file_type();
        let is_flash = match major(node.rdev()) {
            MTD_CHARACTER_MAJOR if kind.is_char_device() => true,
            MTD_BLOCK_MAJOR if kind.is_block_device() => {
                bail!("{name} hides that it is flash; name the /dev/mtdN of the same number")
            }
            _ if kind.is_file() || kind.is_block_device() => false,
            _ => bail!("{name} is not a block device, a file or NOR flash"),
        };
        let mut file = File::open(&path).with_context(cannot_open)?;
        let nor = is_flash.then(|| Nor::probe(&file).with_context(|| name.to_string()));
        let nor = nor.transpose()?;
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
            path,
            size: place.size,
            offset,
            nor,
        })
    }

    pub fn is_nor(&self) -> bool {
        self.nor.is_some()
    }

    pub fn extent(&self) -> Result<Extent> {
        Ok(self.device()?.part(self.offset, self.size as u64))
    }

    /// All that a power cut can destroy while this copy is written: its erase
    /// blocks, or its sectors.
    pub fn extent_at_risk(&self) -> Result<Extent> {
        let unit = self.nor.as_ref().map_or(512, Nor::erase_size);
        let start = self.offset - self.offset % unit;
        let end = (self.offset + self.size as u64).next_multiple_of(unit);
        Ok(self.device()?.part(start, end - start))
    }

    fn device(&self) -> Result<Extent> {
        match self.nor {
            Some(_) => Ok(Extent::of_flash(fs::metadata(&self.path)?.rdev())),
            None => Extent::of(&self.path),
        }
    }

    /// Up to `length` bytes from the copy's start, not from the page cache.
    pub fn read(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut file = File::open(&self.path)?;
        if !self.is_nor() {
            fadvise(&file, 0, None, Advice::DontNeed)?;
            fadvise(&file, 0, None, Advice::Random)?;
        }
        file.seek(SeekFrom::Start(self.offset))?;
        let mut bytes = Vec::with_capacity(length);
        file.take(length as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Returns once the bytes are on the medium and have been read back.
    pub fn write(&self, copy: &[u8]) -> Result<()> {
        match &self.nor {
            Some(nor) => nor.rewrite(&self.path, self.offset, copy)?,
            None => disk::write(&self.path, self.offset, copy)?,
        }
        self.check_reads(0, copy)
    }

    /// Flash has no cache.
    pub fn flush(&self) -> Result<()> {
        if !self.is_nor() {
            File::open(&self.path)?.sync_all()?;
        }
        Ok(())
    }

    /// On NOR, clears every bit of one byte, which needs no erase.
    pub fn clear_byte(&self, index: usize) -> Result<()> {
        let nor = self
            .nor
            .as_ref()
            .context("only NOR flash is changed in place")?;
        nor.program(&self.path, self.offset + index as u64, &[0])?;
        self.check_reads(index, &[0])
    }

    pub fn check_writable(&self) -> Result<()> {
        match self.nor {
            Some(_) => nor::open(&self.path).map(drop),
            None => disk::write(&self.path, self.offset, &[]),
        }
    }

    fn check_reads(&self, index: usize, bytes: &[u8]) -> Result<()> {
        ensure!(
            self.read(index + bytes.len())?.get(index..) == Some(bytes),
            "it reads back different from what was written"
        );
        Ok(())
    }
}

impl fmt::Display for Medium {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {:#x}", self.path.display(), self.offset)
    }
}
