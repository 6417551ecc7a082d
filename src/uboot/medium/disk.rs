//! A block device or a file, an eMMC boot area included.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::warn;
use rustix::fs::{Access, Advice, access, fadvise};

use super::{Flags, Medium, read_part};
use crate::slot::{Block, Extent, is_read_only};

pub struct Disk(pub PathBuf);

impl Medium for Disk {
    fn path(&self) -> &Path {
        &self.0
    }

    fn extent(&self) -> Result<Extent> {
        Extent::of(&self.0)
    }

    fn write_unit(&self) -> u64 {
        Block::at(&self.0).map_or(512, |block| block.sector_size())
    }

    fn flags(&self) -> Flags {
        Flags::Incremental
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = File::open(&self.0)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        fadvise(&file, 0, None, Advice::Random)?;
        read_part(file, offset, length)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _unprotected = Unprotected::new(&self.0)?;
        let file = File::options().write(true).open(&self.0)?;
        ensure!(!is_read_only(&file)?, "the device is read-only");
        file.write_all_at(bytes, offset)?;
        Ok(file.sync_all()?)
    }

    /// The new copy's higher flag has done that already.
    fn mark_obsolete(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(File::open(&self.0)?.sync_all()?)
    }

    /// The device is not opened for writing, since udev reads a disk's partition table again
    /// whenever such a handle is closed.
    fn check_writable(&self) -> Result<()> {
        let _unprotected = Unprotected::new(&self.0)?;
        access(&self.0, Access::WRITE_OK).map_err(io::Error::from)?;
        ensure!(
            !is_read_only(&File::open(&self.0)?)?,
            "the device is read-only"
        );
        Ok(())
    }
}

/// The kernel keeps an eMMC's boot areas read-only through `force_ro`. This
/// clears it, and sets it again however the write ends.
struct Unprotected(PathBuf);

impl Unprotected {
    fn new(device: &Path) -> Result<Option<Self>> {
        let switch = Block::at(device).map(|block| block.attribute("force_ro"));
        let Some(switch) =
            switch.filter(|switch| fs::read(switch).is_ok_and(|v| v.starts_with(b"1")))
        else {
            return Ok(None);
        };
        fs::write(&switch, "0").with_context(|| format!("cannot clear {}", switch.display()))?;
        Ok(Some(Self(switch)))
    }
}

impl Drop for Unprotected {
    fn drop(&mut self) {
        if let Err(error) = fs::write(&self.0, "1") {
            warn!("cannot set {} again: {error}", self.0.display());
        }
    }
}
