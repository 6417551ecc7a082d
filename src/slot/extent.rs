//! Whether two names lead to the same bytes.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::sysfs::Block;

/// A range of a disk or file, seen through links, partitions and loop devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    base: Base,
    start: u64,
    length: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Base {
    Disk(Block),
    /// A device that sysfs does not describe, by its number.
    Device(u64),
    /// An MTD device, by its number.
    Flash(u64),
    File {
        device: u64,
        inode: u64,
    },
}

impl Extent {
    pub fn of(path: &Path) -> Result<Self> {
        let cannot_open = || format!("cannot open {}", path.display());
        let metadata = fs::metadata(path).with_context(cannot_open)?;
        ensure!(
            metadata.is_file() || metadata.file_type().is_block_device(),
            "{} is neither a block device nor a file",
            path.display()
        );
        let length = File::open(path).and_then(|mut file| file.seek(SeekFrom::End(0)));
        let length = length.with_context(cannot_open)?;
        let (base, start) = match Block::at(path) {
            Some(block) => {
                let disk = block.disk();
                // A loop device whose file was deleted is a disk of its own.
                if let Some((file, offset)) = disk.backing_file()
                    && let Ok(file) = Self::of(&file)
                {
                    return Ok(file.part(offset + block.start(), length));
                }
                (Base::Disk(disk), block.start())
            }
            None if metadata.is_file() => {
                let (device, inode) = (metadata.dev(), metadata.ino());
                (Base::File { device, inode }, 0)
            }
            None => (Base::Device(metadata.rdev()), 0),
        };
        Ok(Self {
            base,
            start,
            length,
        })
    }

    pub fn of_flash(device: u64) -> Self {
        Self {
            base: Base::Flash(device),
            start: 0,
            length: u64::MAX,
        }
    }

    pub fn part(self, offset: u64, length: u64) -> Self {
        Self {
            start: self.start + offset,
            length,
            ..self
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.base == other.base
            && self.start < other.start + other.length
            && other.start < self.start + self.length
    }
}
