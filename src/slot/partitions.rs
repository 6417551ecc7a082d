//! Partition labels and UUIDs, read from the tables themselves: a board has
//! no udev, and sysfs lacks the UUID on most kernels.

use std::fs::File;

use uuid::Uuid;

use super::Table;
use super::sysfs::Block;

#[derive(Clone, Debug)]
pub struct Partition {
    pub block: Block,
    pub disk: Block,
    pub number: u64,
    pub label: Option<String>,
    /// Lower case, as in `PARTUUID=`.
    pub uuid: String,
}

impl Partition {
    /// Every partition that the kernel knows on the disks that `wanted` picks.
    pub fn scan(wanted: impl Fn(&Block) -> bool) -> Vec<Self> {
        let describe = |block: Block| {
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
        Block::all().into_iter().filter_map(describe).collect()
    }
}

fn label_and_uuid(partition: &Block, number: u64) -> Option<(Option<String>, String)> {
    let disk = partition.disk();
    let (mut file, sector) = (File::open(disk.node()).ok()?, disk.sector_size());
    let entry = match Table::read(&mut file, sector)? {
        Table::Gpt(entries) => entries.into_iter().nth(number.checked_sub(1)? as usize)?,
        Table::Mbr(mbr) => {
            let signature = u32::from_le_bytes(mbr.disk_signature);
            return Some((None, format!("{signature:08x}-{number:02x}")));
        }
    };
    // The kernel may have its partitions from another table, or from its command line.
    let (start, end) = (partition.start(), partition.start() + partition.size());
    let is_same =
        (entry.starting_lba, entry.ending_lba.checked_add(1)?) == (start / sector, end / sector);
    let uuid = Uuid::from_bytes_le(entry.unique_partition_guid);
    is_same.then(|| (Some(entry.partition_name.as_str().into()), uuid.to_string()))
}
