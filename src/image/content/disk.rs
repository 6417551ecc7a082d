//! Finding the root file system in an image of a whole disk.

use super::{has, number};

pub struct Partition {
    pub number: usize,
    /// In sectors of 512 bytes, as is the count.
    pub first: u64,
    pub count: u64,
    is_named_root: bool,
    is_plain: bool,
}

/// Empty if `start` has no GPT.
pub fn gpt(start: &[u8]) -> Vec<Partition> {
    let mut sectors = [512, 4096].into_iter();
    let Some(sector) = sectors.find(|&sector| has(start, sector, b"EFI PART")) else {
        return Vec::new();
    };
    let header = |offset| number(start, sector + offset, 4) as usize;
    let table = start.get(header(72).saturating_mul(sector)..);
    let entries = table.unwrap_or_default().chunks_exact(header(84).max(128));
    let scale = sector as u64 / 512;
    let partition = |(index, entry): (usize, &[u8])| {
        let (first, last) = (number(entry, 32, 6), number(entry, 40, 6));
        let name = entry[56..].to_ascii_lowercase();
        (first > 0 && last >= first).then(|| Partition {
            number: index + 1,
            first: first * scale,
            count: (last - first + 1) * scale,
            is_named_root: name.windows(8).any(|part| part == b"r\0o\0o\0t\0"),
            is_plain: true,
        })
    };
    let entries = entries.take(header(80)).enumerate();
    entries.filter_map(partition).collect()
}

/// Empty if `start` has no MBR. A file system's boot sector ends in the same two bytes,
/// but has no such entries.
pub fn mbr(start: &[u8]) -> Vec<Partition> {
    let entries = start.get(446..510).unwrap_or_default().chunks(16);
    if !has(start, 510, b"\x55\xaa") || entries.clone().any(|entry| entry[0] & 0x7f != 0) {
        return Vec::new();
    }
    let partition = |(index, entry): (usize, &[u8])| {
        let (first, count) = (number(entry, 8, 4), number(entry, 12, 4));
        // An extended partition holds no file system, only more partitions.
        let is_plain = ![0x05, 0x0f, 0x85].contains(&entry[4]);
        (entry[4] != 0 && first > 0 && count > 0).then_some(Partition {
            number: index + 1,
            first,
            count,
            is_named_root: false,
            is_plain,
        })
    };
    entries.enumerate().filter_map(partition).collect()
}

/// The first that is named so, else the largest.
pub fn likely_root(partitions: &[Partition]) -> Option<&Partition> {
    let named = partitions.iter().find(|partition| partition.is_named_root);
    named.or(partitions
        .iter()
        .rev()
        .max_by_key(|it| (it.is_plain, it.count)))
}
