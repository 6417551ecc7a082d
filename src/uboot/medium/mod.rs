//! The kinds of device that can hold the environment.

mod disk;
mod nor;

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::major;

use self::disk::Disk;
use self::nor::Nor;
use super::format::Flags;
use crate::slot::Extent;

const MTD_CHARACTER_MAJOR: u32 = 90;
const MTD_BLOCK_MAJOR: u32 = 31;

pub trait Medium: Send + Sync {
    fn path(&self) -> &Path;

    fn extent(&self) -> Result<Extent>;

    /// A power cut during a write can destroy whole units of this size.
    fn write_unit(&self) -> u64;

    /// How U-Boot tells the newer of two copies on this medium.
    fn flags(&self) -> Flags;

    /// Up to `length` bytes, from the medium itself and not from a cache.
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>>;

    /// Returns once the bytes are on the medium.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Makes the copy whose flag is at `offset` lose to the one that was just written.
    fn mark_obsolete(&self, offset: u64) -> Result<()>;

    /// Puts on the medium what any process has left in a cache.
    fn flush(&self) -> Result<()>;

    fn check_writable(&self) -> Result<()>;
}

/// `device` is a path, or `mtd:LABEL`.
pub fn open(device: &Path) -> Result<Box<dyn Medium>> {
    let path = match device.to_str().and_then(|name| name.strip_prefix("mtd:")) {
        Some(label) => nor::find(label)?,
        None => device.into(),
    };
    let name = path.display().to_string();
    let node = fs::metadata(&path);
    let node = node.with_context(|| format!("cannot open the environment's device {name}"))?;
    let kind = node.file_type();
    match major(node.rdev()) {
        MTD_CHARACTER_MAJOR if kind.is_char_device() => {
            Ok(Box::new(Nor::probe(path).context(name)?))
        }
        MTD_BLOCK_MAJOR if kind.is_block_device() => {
            bail!("{name} hides that it is flash; name the /dev/mtdN of the same number")
        }
        _ if kind.is_file() || kind.is_block_device() => Ok(Box::new(Disk(path))),
        _ => bail!("{name} is not a block device, a file or NOR flash"),
    }
}

fn read_part(mut file: File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::with_capacity(length);
    file.take(length as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
