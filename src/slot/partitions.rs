//! Reads the labels and UUIDs of partitions from the partition tables themselves, because a board
//! may have no udev, and sysfs lacks the UUID on most kernels.

use std::fs::File;

use uuid::Uuid;

use super::PartitionTable;
use super::sysfs::BlockDevice;

/// A partition that the kernel knows, with the label and UUID that its partition table gives it.
#[derive(Clone, Debug)]
pub struct Partition {
    /// The block device of the partition itself.
    pub block: BlockDevice,
    /// The disk that the partition is on.
    pub disk: BlockDevice,
    /// The number of the partition on its disk, counted from 1.
    pub number: u64,
    /// The name of the partition in a GPT. A partition in an MBR has none.
    pub label: Option<String>,
    /// The UUID of the partition in lower case, as `PARTUUID=` gives it.
    pub uuid: String,
}

impl Partition {
    /// Returns every partition that the kernel knows on the disks that `wanted` picks. A partition
    /// is left out if its table cannot be read, or if its GPT entry does not match it.
    pub fn scan(wanted: impl Fn(&BlockDevice) -> bool) -> Vec<Self> {
        let describe = |block: BlockDevice| {
            let (disk, number) = block.partition_of().filter(|(disk, _)| wanted(disk))?;
            let (label, uuid) = label_and_uuid(&block, number)?;
            Some(Self {
                block,
                disk,
                number,
                label,
                uuid,
            })
        };
        BlockDevice::all()
            .into_iter()
            .filter_map(describe)
            .collect()
    }
}

fn label_and_uuid(partition: &BlockDevice, number: u64) -> Option<(Option<String>, String)> {
    let disk = partition.disk();
    let (mut file, sector) = (File::open(disk.node()).ok()?, disk.sector_size());
    let entry = match PartitionTable::read(&mut file, sector)? {
        PartitionTable::Gpt(entries) => entries.into_iter().nth(number.checked_sub(1)? as usize)?,
        PartitionTable::Mbr(mbr) => {
            let signature = u32::from_le_bytes(mbr.disk_signature);
            return Some((None, format!("{signature:08x}-{number:02x}")));
        }
    };
    // The kernel may have taken its partitions from another table, or from its command line. The
    // entry therefore counts only if it covers the same sectors as the kernel's partition.
    let (start, end) = (partition.start(), partition.start() + partition.size());
    let is_same =
        (entry.starting_lba, entry.ending_lba.checked_add(1)?) == (start / sector, end / sector);
    let uuid = Uuid::from_bytes_le(entry.unique_partition_guid);
    is_same.then(|| (Some(entry.partition_name.as_str().into()), uuid.to_string()))
}
