//! The operations that every kind of medium provides.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;

use crate::slot::Extent;
use crate::uboot::format::FlagScheme;

/// A device or file that holds a copy of the environment.
pub trait Medium: Send + Sync {
    fn path(&self) -> &Path;

    /// Returns the extent of the whole medium, with which overlaps can be detected.
    fn extent(&self) -> Result<Extent>;

    /// Returns the size of a sector or erase block. A power cut during a write can destroy whole
    /// units of this size.
    fn write_unit(&self) -> u64;

    /// Returns how U-Boot tells the newer of two copies on this medium.
    fn flag_scheme(&self) -> FlagScheme;

    /// Reads up to `length` bytes, from the medium itself and not from a cache.
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>>;

    /// Writes `bytes` at `offset`, and returns once they are on the medium.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()>;

    /// Marks the copy whose flag is at `offset` as older than the copy that was just written.
    fn mark_obsolete(&self, offset: u64) -> Result<()>;

    /// Writes to the medium whatever any process has left in a cache.
    fn flush(&self) -> Result<()>;

    /// Checks that the medium could be written, without writing to it.
    fn check_writable(&self) -> Result<()>;
}

/// Reads `length` bytes of `file` at `offset`, or fewer if the file ends before that.
pub fn read_part(mut file: File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    file.seek(SeekFrom::Start(offset))?;
    let mut bytes = Vec::with_capacity(length);
    file.take(length as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
