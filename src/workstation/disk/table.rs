//! Writes the partition table of the disk: a GPT, behind a hybrid MBR.

use std::fs::File;
use std::io::Seek;

use anyhow::Result;
use gptman::{GPT, GPTPartitionEntry};
use mbrman::{BOOT_ACTIVE, BOOT_INACTIVE, CHS, MBRHeader, MBRPartitionEntry};
use uuid::{Builder, Uuid, uuid};

use super::layout::{BOOT, Layout};
use crate::release::Digest;

/// The partition type of the FAT partition. A PC would hide an EFI system partition.
const BASIC_DATA: Uuid = uuid!("ebd0a0a2-b9e5-4433-87c0-68b6b72699c7");
const LINUX_DATA: Uuid = uuid!("0fc63daf-8483-4772-8e79-3d69d8477de4");

/// The attribute that makes U-Boot look for `boot.scr` in a partition.
const BOOTABLE: u64 = 1 << 2;

/// The MBR's types for FAT16 and for the sectors of a GPT.
const MBR_FAT: u8 = 0x0e;
const MBR_PROTECTIVE: u8 = 0xee;

/// Writes the table for `layout`. Its UUIDs depend only on the layout and on `seed`, so that the
/// same input gives the same bytes.
pub fn write(mut disk: &File, layout: &Layout, seed: Digest) -> Result<()> {
    let uuid_of = |label: &str| {
        let digest = Digest::of(format!("{seed} {:?} {label}", layout.partitions));
        let builder = Builder::from_random_bytes(digest.first_half());
        builder.into_uuid().to_bytes_le()
    };
    let sector = layout.sector_size;
    let mut gpt = GPT::new_from(&mut disk, sector, uuid_of(""))?;
    let mut partitions = Vec::new();
    for (label, range) in &layout.partitions {
        let is_boot = label == BOOT;
        partitions.push(GPTPartitionEntry {
            partition_type_guid: if is_boot { BASIC_DATA } else { LINUX_DATA }.to_bytes_le(),
            unique_partition_guid: uuid_of(label),
            starting_lba: range.start / sector,
            ending_lba: range.end / sector - 1,
            attribute_bits: if is_boot { BOOTABLE } else { 0 },
            partition_name: label.as_str().into(),
        });
    }
    let boot = partitions[0].clone();
    partitions.resize(layout.entries as usize, GPTPartitionEntry::empty());

    let header = &mut gpt.header;
    header.number_of_partition_entries = layout.entries;
    header.update_from(&mut disk, sector)?;
    // No tool may put a partition where the loaders are.
    header.first_usable_lba = boot.starting_lba;
    let mut backup = header.clone();
    (backup.primary_lba, backup.backup_lba) = (header.backup_lba, header.primary_lba);
    backup.partition_entry_lba = header.last_usable_lba + 1;
    header.write_into(&mut disk, sector, &partitions)?;
    backup.write_into(&mut disk, sector, &partitions)?;
    write_hybrid_mbr(disk, &boot)
}

/// Writes an MBR that lists the `boot` partition beside its protective entry.
///
/// sfdisk would rewrite a purely protective MBR when it grows the table, and a power cut could tear
/// that one sector, which has no backup. It leaves a hybrid MBR alone. A boot ROM that knows no GPT
/// can also find the FAT partition through it.
fn write_hybrid_mbr(mut disk: &File, boot: &GPTPartitionEntry) -> Result<()> {
    let entry = |boot, sys, start: u64, end: u64| MBRPartitionEntry {
        boot,
        first_chs: CHS::empty(),
        sys,
        last_chs: CHS::empty(),
        starting_lba: start as u32,
        sectors: (end - start) as u32,
    };
    let mut mbr = MBRHeader::new([0; 4]);
    mbr.partition_1 = entry(BOOT_ACTIVE, MBR_FAT, boot.starting_lba, boot.ending_lba + 1);
    mbr.partition_2 = entry(BOOT_INACTIVE, MBR_PROTECTIVE, 1, boot.starting_lba);
    disk.rewind()?;
    Ok(mbr.write_into(&mut disk)?)
}
