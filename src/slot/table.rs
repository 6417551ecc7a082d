//! A partition table, on a disk or in an image of one.

use std::io::{self, Read, Seek, SeekFrom};

use gptman::{GPTHeader, GPTPartitionEntry};
use mbrman::MBRHeader;

/// The usual table of 128 entries has 16 KiB.
const LARGEST_TABLE: u32 = 1 << 20;

/// The MBR's one entry has this type on a disk that has a GPT.
const PROTECTIVE: u8 = 0xee;

pub enum Table {
    Mbr(Box<MBRHeader>),
    Gpt(Vec<GPTPartitionEntry>),
}

pub trait Disk: Read + Seek {}
impl<T: Read + Seek> Disk for T {}

impl Table {
    /// Follows the kernel's rules: a GPT counts only behind a protective MBR, since a tool that
    /// writes an MBR may leave all of an earlier GPT in place.
    pub fn read(disk: &mut dyn Disk, sector: u64) -> Option<Self> {
        if let Ok(mbr) = MBRHeader::read_from(disk)
            && !mbr
                .iter()
                .any(|(_, entry)| entry.sys == PROTECTIVE && entry.starting_lba == 1)
        {
            return Some(Self::Mbr(mbr.into()));
        }
        let places = [SeekFrom::Start(sector), SeekFrom::End(-(sector as i64))];
        let entries = places.into_iter().find_map(|at| gpt_at(disk, at, sector));
        entries.map(Self::Gpt)
    }
}

/// Returns the entries of the header at `place`, if both have the right CRC. `GPT::read_from`
/// would allocate as many entries as any plugged-in disk claims.
fn gpt_at(disk: &mut dyn Disk, place: SeekFrom, sector: u64) -> Option<Vec<GPTPartitionEntry>> {
    disk.seek(place).ok()?;
    let header = GPTHeader::read_from(disk).ok()?;
    let entry_size = Some(header.size_of_partition_entry).filter(|&size| size >= 128)?;
    let length = header.number_of_partition_entries.checked_mul(entry_size);
    let mut table = vec![0; length.filter(|&length| length <= LARGEST_TABLE)? as usize];
    disk.seek(SeekFrom::Start(
        header.partition_entry_lba.checked_mul(sector)?,
    ))
    .ok()?;
    disk.read_exact(&mut table).ok()?;
    if crc32fast::hash(&table) != header.partition_entry_array_crc32 {
        return None;
    }
    // gptman asks for more bytes than an entry has.
    let entry = |bytes: &[u8]| GPTPartitionEntry::read_from(&mut bytes.chain(io::repeat(0))).ok();
    table.chunks(entry_size as usize).map(entry).collect()
}
