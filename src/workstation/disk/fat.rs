//! Makes the file system of the FAT partition.

use std::fs::File;

use anyhow::{Error, Result, anyhow};
use hadris_fat::format::{FatFormatOptions, FatTypeSelection, FatVolumeFormatter, SectorSize};
use hadris_fat::{FatDir, FatVolume, FatVolumeWriteExt};

use super::files::{Entry, Folder};
use super::layout::MIB;

type Volume<'f> = FatVolume<&'f File>;

/// The partition's size is a multiple of this.
const SIZE_STEP: u64 = 64 * MIB;

/// No partition of up to 1 GiB gets larger clusters than this.
const LARGEST_CLUSTER: u64 = 32 << 10;

/// Returns the size of a partition that holds `files`, and has room for more.
pub fn size_for(files: &Folder) -> u64 {
    (files.size(LARGEST_CLUSTER) + 16 * MIB).next_multiple_of(SIZE_STEP)
}

/// Makes the empty file `volume` a FAT16 of `size` bytes that holds `files`. All its dates
/// are the same, so that the same files give the same bytes.
pub fn write(volume: &File, size: u64, sector_size: u64, files: &Folder) -> Result<()> {
    volume.set_len(size)?;
    let sector = SectorSize::try_from(sector_size as usize);
    // FAT16 needs between 4085 and 65524 clusters.
    let cluster = (size / 32768).next_power_of_two().max(sector_size);
    let options = FatFormatOptions::new(size)
        .fat_type(FatTypeSelection::Fat16)
        .sector_size(sector.map_err(|()| anyhow!("FAT has no such sectors"))?)
        .sectors_per_cluster((cluster / sector_size) as u8)
        .volume_label("BOOT")
        .volume_id(0x5107_0ab0);
    let fat = FatVolumeFormatter::format(volume, options).map_err(Error::msg)?;
    add(&fat, &fat.root_dir(), files)?;
    fat.sync().map_err(Error::msg)
}

/// Adds `files` to the folder `to`, with all that they hold.
fn add<'a, 'f>(fat: &'a Volume<'f>, to: &FatDir<'a, &'f File>, files: &Folder) -> Result<()> {
    for (name, entry) in &files.0 {
        let failed = |error| anyhow!("cannot add {name} to the FAT partition: {error}");
        match entry {
            Entry::Folder(folder) => add(fat, &fat.create_dir(to, name).map_err(failed)?, folder)?,
            Entry::File(bytes) => add_file(fat, to, name, bytes).map_err(failed)?,
        }
    }
    Ok(())
}

fn add_file<'f>(
    fat: &Volume<'f>,
    to: &FatDir<&'f File>,
    name: &str,
    mut bytes: &[u8],
) -> hadris_fat::Result<()> {
    let mut writer = fat.write_file(&fat.create_file(to, name)?)?;
    while !bytes.is_empty() {
        bytes = &bytes[writer.write(bytes)?..];
    }
    writer.finish()
}
