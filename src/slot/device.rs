//! Reads and writes a slot with direct I/O, which bypasses the page cache.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use log::debug;
use rustix::fs::{
    Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_getfl, fcntl_setfl, ioctl_blksszget,
};

use super::Extent;
use super::sysfs::BlockDevice;
use crate::fault::{Because, Reason, fail};
use crate::host::lock;

/// An alignment that suits direct I/O on any device. Direct I/O needs buffers, offsets and lengths
/// in whole sectors, and this is a multiple of every sector size that Linux supports.
pub const ALIGNMENT: usize = 64 << 10;

/// The open block device or file that holds a slot, or one part of a slot.
pub struct Device {
    file: File,
    path: PathBuf,
    size: u64,
    unit: usize,
    /// The lock that keeps other slotup processes from writing, if the slot was opened for writing.
    _lock: Option<File>,
}

impl Device {
    /// Opens the slot for reading.
    pub fn open(path: &Path) -> Result<Self> {
        let device = Extent::of(path).and_then(|_| Self::new(File::open(path)?, path, None));
        device.because(Reason::SlotUnusable)
    }

    /// Opens the slot for writing, and waits up to `timeout` for another slotup process to release
    /// it. Fails if the slot is mounted or read-only. Nothing can mount it while it is open.
    pub fn claim(path: &Path, timeout: Duration) -> Result<Self> {
        let lock = Self::open(path)?.file;
        if !lock::acquire(&lock, lock::Access::Exclusive, timeout)? {
            fail!(Busy, "another process is writing {}", path.display());
        }
        Self::open_exclusive(path)
            .and_then(|file| Self::new(file, path, Some(lock)))
            .with_context(|| format!("cannot write {}", path.display()))
            .because(Reason::SlotUnusable)
    }

    /// Checks that the slot could be opened for writing. A slot that another slotup process is
    /// writing now passes the check.
    pub fn check_writable(path: &Path) -> Result<()> {
        match Self::claim(path, Duration::ZERO) {
            Err(error) if Reason::of(&error) != Reason::Busy => Err(error),
            _ => Ok(()),
        }
    }

    fn open_exclusive(path: &Path) -> Result<File> {
        // On a block device O_EXCL fails while it is mounted in any namespace.
        let open = |path: &Path, write| {
            let mut options = File::options();
            options
                .read(true)
                .write(write)
                .custom_flags(libc::O_EXCL)
                .open(path)
        };
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::ResourceBusy;
        // The same bytes may be mounted under another name.
        let extent = Extent::of(path)?;
        for block in BlockDevice::all() {
            let alias = block.node();
            if block.backing_file().is_some()
                && Extent::of(&alias).is_ok_and(|other| other == extent)
                && open(&alias, false).is_err_and(|error| is_busy(&error))
            {
                bail!("it is mounted or in use as {}; unmount it", alias.display());
            }
        }
        let file = match open(path, true) {
            Err(error) if is_busy(&error) => bail!("it is mounted or in use; unmount it"),
            file => file?,
        };
        ensure!(!is_read_only(&file)?, "the device is read-only");
        Ok(file)
    }

    fn new(mut file: File, path: &Path, lock: Option<File>) -> Result<Self> {
        if let Err(error) = fcntl_setfl(&file, OFlags::DIRECT) {
            debug!("no O_DIRECT on {}: {error}", path.display());
        }
        Ok(Self {
            size: file.seek(SeekFrom::End(0))?,
            unit: ioctl_blksszget(&file)
                .map_or(0, |sector| sector as usize)
                .max(4096),
            file,
            path: path.into(),
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the size of the slot, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the size of the disk's sectors, or `None` if the slot is a file.
    pub fn sector_size(&self) -> Option<u64> {
        ioctl_blksszget(&self.file).ok().map(u64::from)
    }

    /// Returns the smallest number of bytes that is written at a time: 4 KiB, or a sector if that
    /// is larger.
    pub fn unit(&self) -> usize {
        self.unit
    }

    /// Writes `bytes` at `offset`. The buffer and the offset have to be aligned to [`Self::unit`],
    /// and so does the length, except in the last piece of an image.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let end = offset + bytes.len() as u64;
        ensure!(end <= self.size, "refusing to write past the slot's end");
        let (whole, tail) = bytes.split_at(bytes.len() - bytes.len() % self.unit);
        let written = self.file.write_all_at(whole, offset);
        written
            .and_then(|()| self.write_tail(tail, end - tail.len() as u64))
            .with_context(|| format!("cannot write {} at byte {offset}", self.path.display()))
            .because(Reason::SlotUnusable)
    }

    /// Writes the last bytes of an image, which do not fill a unit, through the page cache. The
    /// cache merges them into their sector, so that whatever follows the image stays as it was.
    fn write_tail(&self, tail: &[u8], offset: u64) -> io::Result<()> {
        if tail.is_empty() {
            return Ok(());
        }
        let flags = fcntl_getfl(&self.file)?;
        fcntl_setfl(&self.file, flags - OFlags::DIRECT)?;
        let written = self.file.write_all_at(tail, offset);
        fcntl_setfl(&self.file, flags)?;
        written
    }

    /// Makes a range of whole units read as zeros, which many devices do without a transfer. The
    /// range stays allocated.
    pub fn clear(&self, offset: u64, length: u64) -> io::Result<()> {
        let mode = FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(&self.file, mode, offset, length)?)
    }

    /// Puts all writes on the medium, and makes later reads come from there
    /// even on a file system without O_DIRECT.
    pub fn flush(&self) -> Result<()> {
        let flushed = self.file.sync_all();
        flushed
            .and_then(|()| Ok(fadvise(&self.file, 0, None, Advice::DontNeed)?))
            .with_context(|| format!("cannot flush {}", self.path.display()))
            .because(Reason::SlotUnusable)
    }

    /// Reads from `offset` into an aligned `buffer`, and returns the number of bytes read. That is
    /// less than the buffer holds only at the end of the slot.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let wanted = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut filled = 0;
        while filled < wanted {
            let at = offset + filled as u64;
            match self.file.read_at(&mut buffer[filled..], at) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) => fail!(
                    SlotUnusable,
                    "cannot read {} at byte {at}: {error}",
                    self.path.display()
                ),
            }
        }
        Ok(filled)
    }
}

/// Whether `file` is a read-only block device. Such a device can be opened for writing, and only
/// the write itself fails.
#[allow(unsafe_code)]
pub fn is_read_only(file: &File) -> io::Result<bool> {
    nix::ioctl_read_bad!(blkroget, nix::request_code_none!(0x12, 94), libc::c_int);
    let mut flag = 0;
    if file.metadata()?.file_type().is_block_device() {
        // SAFETY: BLKROGET stores one int through the pointer.
        unsafe { blkroget(file.as_raw_fd(), &mut flag) }?;
    }
    Ok(flag != 0)
}
