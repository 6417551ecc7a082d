//! Partition labels and UUIDs, read from the tables themselves: a board has
//! no udev, and sysfs lacks the UUID on most kernels.

use std::fs::File;
use std::os::unix::fs::FileExt;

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
            let file = File::open(disk.node()).ok()?;
            let (label, uuid) = match gpt_entry(&file, disk.sector_size(), number) {
                Some((label, uuid)) => (Some(label), uuid),
                None => (None, mbr_uuid(&file, number)?),
            };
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

fn read<const N: usize>(disk: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    disk.read_exact_at(&mut bytes, offset).ok()?;
    Some(bytes)
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rfold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn gpt_entry(disk: &File, sector: u64, number: u64) -> Option<(String, String)> {
    let header = read::<92>(disk, sector).filter(|header| header.starts_with(b"EFI PART"))?;
    let table = little_endian(&header[72..80]).checked_mul(sector)?;
    let (count, stride) = (
        little_endian(&header[80..84]),
        little_endian(&header[84..88]),
    );
    let index = number.checked_sub(1).filter(|&index| index < count)?;
    let entry = read::<128>(disk, table.checked_add(index * stride)?)?;

    let units = entry[56..].chunks(2).map(|pair| little_endian(pair) as u16);
    let label: Vec<_> = units.take_while(|&unit| unit != 0).collect();
    let guid = &entry[16..32];
    let hex = |bytes: &[u8]| bytes.iter().map(|b| format!("{b:02x}")).collect::<String>();
    let uuid = format!(
        "{:08x}-{:04x}-{:04x}-{}-{}",
        little_endian(&guid[..4]),
        little_endian(&guid[4..6]),
        little_endian(&guid[6..8]),
        hex(&guid[8..10]),
        hex(&guid[10..]),
    );
    Some((String::from_utf16_lossy(&label), uuid))
}

fn mbr_uuid(disk: &File, number: u64) -> Option<String> {
    let mbr = read::<512>(disk, 0).filter(|mbr| mbr.ends_with(&[0x55, 0xaa]))?;
    Some(format!(
        "{:08x}-{number:02x}",
        little_endian(&mbr[440..444])
    ))
}
