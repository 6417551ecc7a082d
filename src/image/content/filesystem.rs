//! The file systems that a slot usually holds, by their superblocks.

use super::{has, number};

pub struct Filesystem {
    pub name: &'static str,
    /// How many bytes it says that it has; 0 if that is not read.
    pub size: u64,
    /// Linux cannot mount it from a disk whose sectors are larger than this.
    pub block_size: Option<u64>,
    /// Running from it does not change it.
    pub is_immutable: bool,
}

impl Filesystem {
    pub fn of(start: &[u8]) -> Option<Self> {
        let at = |offset, length| number(start, offset, length);
        let (name, size) = if has(start, 0, b"hsqs") {
            ("SquashFS", at(40, 8) * u64::from(at(28, 2) == 4))
        } else if has(start, 1024, b"\xe2\xe1\xf5\xe0") {
            let shift = Some(at(1036, 1)).filter(|shift| (9..=16).contains(shift));
            ("EROFS", shift.map_or(0, |shift| at(1060, 4) << shift))
        } else if has(start, 0, b"\x45\x3d\xcd\x28") {
            ("cramfs", at(4, 4))
        // Two bytes alone would also be found in noise, so look at the block size and revision.
        } else if has(start, 1080, b"\x53\xef") && at(1048, 4) <= 6 && at(1100, 4) <= 1 {
            ("ext", at(1028, 4) << (10 + at(1048, 4)))
        } else {
            let others: [(_, _, &[u8]); 3] = [
                ("Btrfs", 0x10040, b"_BHRfS_M"),
                ("F2FS", 1024, b"\x10\x20\xf5\xf2"),
                ("XFS", 0, b"XFSB"),
            ];
            (others.iter().find(|it| has(start, it.1, it.2))?.0, 0)
        };
        let block_size = match name {
            "ext" => Some(1024 << at(1048, 4)),
            "EROFS" => 1_u64.checked_shl(at(1036, 1) as u32),
            "XFS" => Some((at(102, 2) as u16).swap_bytes().into()),
            _ => None,
        };
        Some(Self {
            block_size,
            name,
            size,
            is_immutable: ["SquashFS", "EROFS"].contains(&name),
        })
    }
}
