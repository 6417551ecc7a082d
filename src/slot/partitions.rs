//! Partition labels and UUIDs, read from the tables themselves: a board has
//! no udev, and sysfs lacks the UUID on most kernels.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use gptman::{GPTHeader, GPTPartitionEntry};
use mbrman::MBRHeader;
use uuid::Uuid;

use super::sysfs::Block;

/// The usual table of 128 entries has 16 KiB.
const LARGEST_TABLE: u32 = 1 << 20;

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

/// Reads the table by the kernel's rules: a GPT counts only behind a protective MBR, since a
/// tool that writes an MBR may leave all of an earlier GPT in place.
fn label_and_uuid(partition: &Block, number: u64) -> Option<(Option<String>, String)> {
    const PROTECTIVE: u8 = 0xee;
    let disk = partition.disk();
    let (mut file, sector) = (File::open(disk.node()).ok()?, disk.sector_size());
    if let Ok(mbr) = MBRHeader::read_from(&mut file)
        && !mbr
            .iter()
            .any(|(_, entry)| entry.sys == PROTECTIVE && entry.starting_lba == 1)
    {
        let signature = u32::from_le_bytes(mbr.disk_signature);
        return Some((None, format!("{signature:08x}-{number:02x}")));
    }
    let places = [SeekFrom::Start(sector), SeekFrom::End(-(sector as i64))];
    let (header, table) = places
        .into_iter()
        .find_map(|at| gpt_at(&mut file, at, sector))?;
    let mut entries = table.chunks(header.size_of_partition_entry.max(1) as usize);
    // gptman asks for more bytes than an entry has.
    let mut bytes = entries
        .nth(number.checked_sub(1)? as usize)?
        .chain(io::repeat(0));
    let entry = GPTPartitionEntry::read_from(&mut bytes).ok()?;
    // The kernel may have its partitions from another table, or from its command line.
    let (start, end) = (partition.start(), partition.start() + partition.size());
    let is_same =
        (entry.starting_lba, entry.ending_lba.checked_add(1)?) == (start / sector, end / sector);
    let uuid = Uuid::from_bytes_le(entry.unique_partition_guid);
    is_same.then(|| (Some(entry.partition_name.as_str().into()), uuid.to_string()))
}

/// Returns the header at `place` and its entries, if both have the right CRC. `GPT::read_from`
/// would allocate as many entries as any plugged-in disk claims.
fn gpt_at(disk: &mut File, place: SeekFrom, sector: u64) -> Option<(GPTHeader, Vec<u8>)> {
    disk.seek(place).ok()?;
    let header = GPTHeader::read_from(disk).ok()?;
    let length = header
        .number_of_partition_entries
        .checked_mul(header.size_of_partition_entry);
    let mut table = vec![0; length.filter(|&length| length <= LARGEST_TABLE)? as usize];
    disk.read_exact_at(&mut table, header.partition_entry_lba.checked_mul(sector)?)
        .ok()?;
    (crc32fast::hash(&table) == header.partition_entry_array_crc32).then_some((header, table))
}
