//! The layout of the state partition, which slotup shares with `boot.scr`.

use std::path::Path;

use super::fw_config::CopyLocation;

/// The label of the partition that holds the A/B state and the boot counter.
pub const LABEL: &str = "ab-state";

/// The label of the FAT partition that holds `boot.scr`.
pub const SCRIPT_LABEL: &str = "boot";

/// The size of one copy of the A/B state, in bytes.
pub const COPY_SIZE: usize = 0x2000;

/// The numbers of the blocks at which the two copies start. The boot counter is in block 0.
pub const COPY_BLOCKS: [u64; 2] = [0x40, 0x80];

/// The byte that fills a cleared boot counter. It is not 0, so that `dd conv=sparse` also clears
/// the counter of an earlier life of the disk.
pub const CLEARED: u8 = 0xff;

/// Returns the places of the two copies and of the boot counter, in the partition at `device` whose
/// blocks have `block` bytes.
pub(super) fn places(device: &Path, block: u64) -> ([CopyLocation; 2], CopyLocation) {
    let place = |number: u64, size| CopyLocation {
        device: device.into(),
        offset: (number * block) as i64,
        size,
    };
    let copies = COPY_BLOCKS.map(|number| place(number, COPY_SIZE));
    (copies, place(0, block as usize))
}
