//! Tells whether two paths lead to the same bytes, in whole or in part.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::sysfs::BlockDevice;

/// A range of bytes on a disk or in a file. Links, partitions and loop devices are resolved, so the
/// same bytes have the same extent under any name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    base: Base,
    start: u64,
    length: u64,
}

/// The device or file that the offsets of an extent refer to.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Base {
    /// A whole disk that sysfs describes.
    Disk(BlockDevice),
    /// A block device that sysfs does not describe, identified by its device number.
    Device(u64),
    /// An MTD device, identified by its device number.
    Flash(u64),
    /// A regular file, identified by the device of its file system and by its inode.
    File { device: u64, inode: u64 },
}

impl Extent {
    /// Returns the extent of the whole block device or file at `path`.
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
        let (base, start) = match BlockDevice::at(path) {
            Some(block) => {
                let disk = block.disk();
                // A loop device resolves to its file. If that was deleted, the loop device counts
                // as a disk of its own.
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

    /// Returns the extent of the whole MTD device that has the number `device`.
    pub fn of_flash(device: u64) -> Self {
        Self {
            base: Base::Flash(device),
            start: 0,
            length: u64::MAX,
        }
    }

    /// Returns the `length` bytes that start at `offset` within this extent.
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
