//! Partition labels and UUIDs, read from the tables themselves: a board has
//! no udev, and sysfs lacks the UUID on most kernels.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use gptman::{GPTHeader, GPTPartitionEntry};
use mbrman::MBRHeader;
use uuid::Uuid;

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
            let (label, uuid) = label_and_uuid(&disk, number)?;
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

fn label_and_uuid(disk: &Block, number: u64) -> Option<(Option<String>, String)> {
    const PROTECTIVE: u8 = 0xee;
    let (mut file, sector) = (File::open(disk.node()).ok()?, disk.sector_size());
    let mbr = MBRHeader::read_from(&mut file).ok();
    let mut gpt_header = |place| {
        file.seek(place).ok()?;
        GPTHeader::read_from(&mut file).ok()
    };
    let header = match (gpt_header(SeekFrom::Start(sector)), mbr) {
        (Some(primary), _) => primary,
        // An MBR disk may still end with the backup of a GPT that it once had.
        (None, Some(mbr)) if mbr.iter().all(|(_, entry)| entry.sys != PROTECTIVE) => {
            let signature = u32::from_le_bytes(mbr.disk_signature);
            return Some((None, format!("{signature:08x}-{number:02x}")));
        }
        (None, _) => gpt_header(SeekFrom::End(-(sector as i64)))?,
    };
    // `GPT::read_from` would allocate as many entries as any plugged-in disk claims.
    let count = u64::from(header.number_of_partition_entries);
    let index = number.checked_sub(1).filter(|&index| index < count)?;
    let table = header.partition_entry_lba.checked_mul(sector)?;
    let place = table.checked_add(index * u64::from(header.size_of_partition_entry))?;
    file.seek(SeekFrom::Start(place)).ok()?;
    let entry = GPTPartitionEntry::read_from(&mut file).ok()?;
    let uuid = Uuid::from_bytes_le(entry.unique_partition_guid);
    Some((Some(entry.partition_name.as_str().into()), uuid.to_string()))
}
