//! Stores the environment on a block device or in a file.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::warn;
use rustix::fs::{Access, Advice, access, fadvise};

use super::interface::{Medium, read_part};
use crate::slot::{BlockDevice, Extent, is_read_only};
use crate::uboot::format::FlagScheme;

/// A block device or a file that holds the environment, by its path. An eMMC boot area is one too.
pub struct Disk(pub PathBuf);

impl Medium for Disk {
    fn path(&self) -> &Path {
        &self.0
    }

    fn extent(&self) -> Result<Extent> {
        Extent::of(&self.0)
    }

    fn write_unit(&self) -> u64 {
        BlockDevice::at(&self.0).map_or(512, |block| block.sector_size())
    }

    fn flag_scheme(&self) -> FlagScheme {
        FlagScheme::Incremental
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = File::open(&self.0)?;
        fadvise(&file, 0, None, Advice::DontNeed)?;
        fadvise(&file, 0, None, Advice::Random)?;
        read_part(file, offset, length)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let _writable = ForceRoGuard::new(&self.0)?;
        let file = File::options().write(true).open(&self.0)?;
        ensure!(!is_read_only(&file)?, "the device is read-only");
        file.write_all_at(bytes, offset)?;
        Ok(file.sync_all()?)
    }

    /// Does nothing, because the new copy's higher flag has already made the old copy obsolete.
    fn mark_obsolete(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(File::open(&self.0)?.sync_all()?)
    }

    /// Checks the device without opening it for writing, because udev reads a disk's partition
    /// table again whenever such a handle is closed.
    fn check_writable(&self) -> Result<()> {
        let _writable = ForceRoGuard::new(&self.0)?;
        access(&self.0, Access::WRITE_OK).map_err(io::Error::from)?;
        ensure!(
            !is_read_only(&File::open(&self.0)?)?,
            "the device is read-only"
        );
        Ok(())
    }
}

/// A guard that makes an eMMC boot area writable. The kernel keeps those areas read-only through
/// `force_ro` in sysfs. The guard clears that attribute, and sets it again when it is dropped.
struct ForceRoGuard(PathBuf);

impl ForceRoGuard {
    /// Clears `force_ro` for `device`. Returns `None` if the attribute is absent or was not set.
    fn new(device: &Path) -> Result<Option<Self>> {
        let force_ro = BlockDevice::at(device).map(|block| block.attribute("force_ro"));
        let Some(force_ro) =
            force_ro.filter(|force_ro| fs::read(force_ro).is_ok_and(|v| v.starts_with(b"1")))
        else {
            return Ok(None);
        };
        fs::write(&force_ro, "0")
            .with_context(|| format!("cannot clear {}", force_ro.display()))?;
        Ok(Some(Self(force_ro)))
    }
}

impl Drop for ForceRoGuard {
    fn drop(&mut self) {
        if let Err(error) = fs::write(&self.0, "1") {
            warn!(
                "cannot set {} again, so the device stays writable: {error}",
                self.0.display()
            );
        }
    }
}
