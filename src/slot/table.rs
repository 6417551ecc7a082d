//! Reads the partition table of a disk, or of an image of a disk.

use std::io::{self, Read, Seek, SeekFrom};

use gptman::{GPTHeader, GPTPartitionEntry};
use mbrman::MBRHeader;

/// The largest array of GPT entries that is read, in bytes. The usual 128 entries take 16 KiB.
const MAX_TABLE_SIZE: u32 = 1 << 20;

/// The partition type of the one entry in a protective MBR, which a disk with a GPT has.
const PROTECTIVE_TYPE: u8 = 0xee;

/// A partition table: an MBR, or the entries of a GPT.
pub enum PartitionTable {
    Mbr(Box<MBRHeader>),
    Gpt(Vec<GPTPartitionEntry>),
}

/// A disk or image that can be read at any position. The trait lets `Read` and `Seek` be used
/// together in one trait object.
pub trait ReadSeek: Read + Seek {}
impl<T: Read + Seek> ReadSeek for T {}

impl PartitionTable {
    /// Reads the table of a `disk` whose sectors have `sector` bytes, or returns `None` if it has
    /// no valid one. As in the kernel, an MBR that is not protective wins over a GPT, because a
    /// tool that writes an MBR may leave all of an earlier GPT in place. If the primary GPT is
    /// invalid, its backup in the last sector is used.
    pub fn read(disk: &mut dyn ReadSeek, sector: u64) -> Option<Self> {
        if let Ok(mbr) = MBRHeader::read_from(disk)
            && !mbr
                .iter()
                .any(|(_, entry)| entry.sys == PROTECTIVE_TYPE && entry.starting_lba == 1)
        {
            return Some(Self::Mbr(mbr.into()));
        }
        let positions = [SeekFrom::Start(sector), SeekFrom::End(-(sector as i64))];
        let entries = positions
            .into_iter()
            .find_map(|at| gpt_at(disk, at, sector));
        entries.map(Self::Gpt)
    }
}

/// Returns the entries of the GPT whose header is at `position`, if the header and the entries have
/// the right CRCs. `GPT::read_from` is not used, because it would allocate as many entries as any
/// plugged-in disk claims to have.
fn gpt_at(
    disk: &mut dyn ReadSeek,
    position: SeekFrom,
    sector: u64,
) -> Option<Vec<GPTPartitionEntry>> {
    disk.seek(position).ok()?;
    let header = GPTHeader::read_from(disk).ok()?;
    let entry_size = Some(header.size_of_partition_entry).filter(|&size| size >= 128)?;
    let length = header.number_of_partition_entries.checked_mul(entry_size);
    let mut table = vec![0; length.filter(|&length| length <= MAX_TABLE_SIZE)? as usize];
    disk.seek(SeekFrom::Start(
        header.partition_entry_lba.checked_mul(sector)?,
    ))
    .ok()?;
    disk.read_exact(&mut table).ok()?;
    if crc32fast::hash(&table) != header.partition_entry_array_crc32 {
        return None;
    }
    // gptman reads more bytes than an entry has, so each entry is followed by zeros.
    let entry = |bytes: &[u8]| GPTPartitionEntry::read_from(&mut bytes.chain(io::repeat(0))).ok();
    table.chunks(entry_size as usize).map(entry).collect()
}
