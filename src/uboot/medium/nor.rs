//! Stores the environment on NOR flash, through the kernel's MTD character devices.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use log::warn;

use super::interface::{Medium, read_part};
use crate::slot::Extent;
use crate::uboot::format::FlagScheme;

/// Returns the device of the MTD partition with this label. Fails unless there is exactly one.
pub fn find(label: &str) -> Result<PathBuf> {
    let entries = fs::read_dir("/sys/class/mtd")
        .into_iter()
        .flatten()
        .flatten();
    let has_label = |entry: &fs::DirEntry| {
        fs::read_to_string(entry.path().join("name")).is_ok_and(|name| name.trim_end() == label)
    };
    match &entries.filter(has_label).collect::<Vec<_>>()[..] {
        [only] => Ok(Path::new("/dev").join(only.file_name())),
        [] => bail!("no MTD partition has the label {label:?}; see /proc/mtd"),
        _ => bail!("several MTD partitions have the label {label:?}; name one as /dev/mtdN"),
    }
}

/// A partition of NOR flash that holds the environment.
pub struct Nor {
    path: PathBuf,
    erase_size: u64,
}

impl Nor {
    /// Asks the kernel about the MTD device at `path`. Fails unless that is NOR flash.
    pub fn probe(path: PathBuf) -> Result<Self> {
        let info = ioctl::info(&File::open(&path)?)?;
        let erase_size = info.erase_size.into();
        let kind = match info.kind {
            3 if erase_size > 0 => return Ok(Self { path, erase_size }),
            4 | 8 => "NAND flash",
            7 => "a UBI volume",
            _ => "an MTD device other than NOR flash",
        };
        bail!("an environment on {kind} is not supported")
    }

    fn open_for_writing(&self) -> Result<File> {
        let file = File::options().read(true).write(true).open(&self.path);
        file.context("cannot open it for writing; is the partition marked read-only?")
    }

    /// Unlocks the erase blocks that the `length` bytes at `offset` fall in, and calls `work` with
    /// the open device and those blocks. Blocks that were locked are locked again afterwards.
    fn while_unlocked(
        &self,
        offset: u64,
        length: usize,
        work: impl FnOnce(&File, &ioctl::EraseRange) -> Result<()>,
    ) -> Result<()> {
        let file = self.open_for_writing()?;
        let start = offset - offset % self.erase_size;
        let end = (offset + length as u64).next_multiple_of(self.erase_size);
        let blocks = ioctl::EraseRange {
            start: start.try_into()?,
            length: (end - start).try_into()?,
        };
        // Many chips cannot say whether they are locked, or cannot lock at all, so a failure to
        // unlock is ignored. If a chip stays locked, the write fails and reports that.
        let was_locked = ioctl::is_locked(&file, &blocks);
        if was_locked != Ok(false) {
            let _ = ioctl::unlock(&file, &blocks);
        }
        let worked = work(&file, &blocks);
        if was_locked == Ok(true)
            && let Err(error) = ioctl::lock(&file, &blocks)
        {
            warn!(
                "cannot write-protect {} again: {error}",
                self.path.display()
            );
        }
        worked
    }
}

impl Medium for Nor {
    fn path(&self) -> &Path {
        &self.path
    }

    fn extent(&self) -> Result<Extent> {
        Ok(Extent::of_flash(fs::metadata(&self.path)?.rdev()))
    }

    fn write_unit(&self) -> u64 {
        self.erase_size
    }

    fn flag_scheme(&self) -> FlagScheme {
        FlagScheme::Boolean
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        read_part(File::open(&self.path)?, offset, length)
    }

    /// Erases whole blocks, and writes them again with `bytes` and all else that they held.
    fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.while_unlocked(offset, bytes.len(), |file, blocks| {
            let start = u64::from(blocks.start);
            let mut content = vec![0; blocks.length as usize];
            file.read_exact_at(&mut content, start)?;
            content[(offset - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            ioctl::erase(file, blocks).context("cannot erase the flash")?;
            // Erased flash is all ones already, so trailing 0xff bytes need not be written.
            let last = content.iter().rposition(|&byte| byte != 0xff);
            Ok(file.write_all_at(&content[..last.map_or(0, |last| last + 1)], start)?)
        })
    }

    /// Programs the old copy's flag to 0. Turning ones into zeros needs no erase.
    fn mark_obsolete(&self, offset: u64) -> Result<()> {
        self.while_unlocked(offset, 1, |file, _| Ok(file.write_all_at(&[0], offset)?))?;
        ensure!(
            self.read(offset, 1)? == [0],
            "the old copy's flag does not read back as 0"
        );
        Ok(())
    }

    /// Does nothing, because writes to an MTD character device are not cached.
    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn check_writable(&self) -> Result<()> {
        self.open_for_writing().map(drop)
    }
}

/// The MTD requests and their arguments, as `<mtd/mtd-abi.h>` defines them.
#[allow(unsafe_code)]
mod ioctl {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    use nix::{Result, request_code_read, request_code_write};

    /// The kernel's description of an MTD device, `mtd_info_user`.
    #[derive(Default)]
    #[repr(C)]
    pub struct MtdInfo {
        /// The type of the device, such as 3 for `MTD_NORFLASH`.
        pub kind: u8,
        flags: u32,
        size: u32,
        pub erase_size: u32,
        write_size: u32,
        oob_size: u32,
        padding: u64,
    }

    /// A range of whole erase blocks, in bytes. The kernel calls it `erase_info_user`.
    #[repr(C)]
    pub struct EraseRange {
        pub start: u32,
        pub length: u32,
    }

    const RANGE_SIZE: usize = size_of::<EraseRange>();

    pub fn info(file: &File) -> Result<MtdInfo> {
        nix::ioctl_read!(memgetinfo, b'M', 1, MtdInfo);
        let mut info = MtdInfo::default();
        // SAFETY: MEMGETINFO fills one `mtd_info_user`, which `MtdInfo` mirrors.
        unsafe { memgetinfo(file.as_raw_fd(), &mut info) }?;
        Ok(info)
    }

    pub fn erase(file: &File, range: &EraseRange) -> Result<i32> {
        on_range(file, request_code_write!(b'M', 2, RANGE_SIZE), range)
    }

    pub fn lock(file: &File, range: &EraseRange) -> Result<i32> {
        on_range(file, request_code_write!(b'M', 5, RANGE_SIZE), range)
    }

    pub fn unlock(file: &File, range: &EraseRange) -> Result<i32> {
        on_range(file, request_code_write!(b'M', 6, RANGE_SIZE), range)
    }

    pub fn is_locked(file: &File, range: &EraseRange) -> Result<bool> {
        Ok(on_range(file, request_code_read!(b'M', 23, RANGE_SIZE), range)? > 0)
    }

    fn on_range(
        file: &File,
        request: nix::sys::ioctl::ioctl_num_type,
        range: &EraseRange,
    ) -> Result<i32> {
        // SAFETY: each of these requests only reads one `erase_info_user`,
        // which `EraseRange` mirrors.
        nix::errno::Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request, range) })
    }
}
