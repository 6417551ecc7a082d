//! Recognises the file systems that a slot usually holds, by their superblocks.

use anyhow::Result;

use super::bytes::{has, number};
use crate::fault::fail;

/// What the superblock at the start of an image or a slot says about its file system.
pub struct Filesystem {
    pub name: &'static str,
    /// The size of the file system, in bytes. It is 0 if slotup does not read the size of this
    /// kind or version of file system.
    pub size: u64,
    /// The size of the file system's blocks, if that limits where it can be used. Linux cannot
    /// mount the file system from a disk whose sectors are larger than this.
    pub block_size: Option<u64>,
    /// Whether the bytes of the file system stay the same while a system runs from it.
    pub is_immutable: bool,
}

impl Filesystem {
    /// Checks that Linux could mount this from a disk whose sectors have `sector` bytes.
    pub fn check_fits_sectors(&self, sector: u64) -> Result<()> {
        match self.block_size.filter(|&block| block < sector) {
            Some(block) => fail!(
                UnsupportedImage,
                symptom = block,
                "the image's {} file system has blocks of {block} bytes, and Linux cannot mount it \
                 from a disk whose sectors have {sector} bytes; make the file system with blocks \
                 of at least that size, for example with `mke2fs -b {sector}`",
                self.name
            ),
            None => Ok(()),
        }
    }

    /// Returns the file system whose superblock is in `start`, the first chunk of an image.
    pub fn of(start: &[u8]) -> Option<Self> {
        let at = |offset, length| number(start, offset, length);
        let named = |name| Self {
            name,
            size: 0,
            block_size: None,
            is_immutable: false,
        };
        // The magic number of ext has only two bytes, which noise may have too. So its block size
        // and its revision have to be plausible as well.
        let is_ext = has(start, 1080, b"\x53\xef") && at(1048, 4) <= 6 && at(1100, 4) <= 1;
        Some(if has(start, 0, b"hsqs") {
            Self {
                size: at(40, 8) * u64::from(at(28, 2) == 4),
                is_immutable: true,
                ..named("SquashFS")
            }
        } else if has(start, 1024, b"\xe2\xe1\xf5\xe0") {
            let shift = Some(at(1036, 1)).filter(|shift| (9..=16).contains(shift));
            Self {
                size: shift.map_or(0, |shift| at(1060, 4) << shift),
                block_size: 1_u64.checked_shl(at(1036, 1) as u32),
                is_immutable: true,
                ..named("EROFS")
            }
        } else if has(start, 0, b"\x45\x3d\xcd\x28") {
            Self {
                size: at(4, 4),
                ..named("cramfs")
            }
        } else if is_ext {
            Self {
                size: at(1028, 4) << (10 + at(1048, 4)),
                block_size: Some(1024 << at(1048, 4)),
                ..named("ext")
            }
        } else if has(start, 0x10040, b"_BHRfS_M") {
            named("Btrfs")
        } else if has(start, 1024, b"\x10\x20\xf5\xf2") {
            named("F2FS")
        } else if has(start, 0, b"XFSB") {
            Self {
                block_size: Some((at(102, 2) as u16).swap_bytes().into()),
                ..named("XFS")
            }
        } else {
            return None;
        })
    }
}
