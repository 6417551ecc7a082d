//! Decides where everything lies on the disk. Nothing in this file does I/O.
//!
//! ```text
//! table | firmware | boot | ab-state | rootfs.a | rootfs.b | NAME.a | NAME.b | ... | data
//! ```

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use super::arguments::DiskArguments;
use crate::release::{ImageMetadata, ROOT_PART};
use crate::uboot::partition;

/// Each partition starts at a multiple of this. `boot.scr` relies on that, to find the blocks of
/// the state partition.
pub const MIB: u64 = 1 << 20;

/// The label of the FAT partition, which holds `boot.scr`.
pub const BOOT: &str = partition::SCRIPT_LABEL;

/// No partition starts before this offset, which leaves room for the loader of most boards.
const LEAST_START: u64 = 16 * MIB;
/// A loader has to end within this many bytes.
const FIRMWARE_LIMIT: u64 = 1024 * MIB;
/// A part's partition is by default twice as large as the part, rounded up to a multiple of this.
const PART_STEP: u64 = 64 * MIB;
/// The size of the partition `data` until the first boot grows it.
const DATA_SIZE: u64 = 16 * MIB;

/// The size of one entry of a GPT, in bytes.
const ENTRY_SIZE: u64 = 128;
const USUAL_ENTRIES: u64 = 128;

/// A loader, and the bytes of the disk that it takes.
pub struct Firmware {
    pub name: String,
    pub file: File,
    pub range: Range<u64>,
}

/// The partitions of the disk, and the size of their table.
pub struct Layout {
    pub sector_size: u64,
    /// The number of entries in the GPT. There are fewer than usual if a loader needs their place.
    pub entries: u32,
    /// The label and the bytes of each partition, in their order on the disk.
    pub partitions: Vec<(String, Range<u64>)>,
}

impl Layout {
    /// Lays out a disk for `image`, with a FAT partition of `boot_size` bytes. Fails if a part does
    /// not fit into its partition, or if the `firmware` overlaps anything.
    pub fn new(
        arguments: &DiskArguments,
        image: &ImageMetadata,
        firmware: &[Firmware],
        boot_size: u64,
    ) -> Result<Self> {
        let mut sizes = vec![(BOOT.into(), boot_size), (partition::LABEL.into(), MIB)];
        for (name, size) in part_sizes(arguments, image)? {
            sizes.extend(["a", "b"].map(|slot| (format!("{name}.{slot}"), size)));
        }
        sizes.push(("data".into(), DATA_SIZE));

        let entries = table_entries(firmware, arguments.sector_size, sizes.len() as u64)?;
        let ends = firmware.iter().map(|it| it.range.end);
        let mut end = ends.fold(LEAST_START, u64::max).next_multiple_of(MIB);
        let place = |(label, size)| {
            end += size;
            (label, end - size..end)
        };
        Ok(Self {
            sector_size: arguments.sector_size,
            entries: entries as u32,
            partitions: sizes.into_iter().map(place).collect(),
        })
    }

    /// Returns the offset of the partition with this `label`.
    pub fn start_of(&self, label: &str) -> Result<u64> {
        let found = self.partitions.iter().find(|(its, _)| its == label);
        Ok(found
            .with_context(|| format!("there is no {label}"))?
            .1
            .start)
    }

    /// Returns the size of the disk, whose last MiB holds the backup of the table.
    pub fn size(&self) -> u64 {
        self.partitions.last().map_or(0, |(_, range)| range.end) + MIB
    }
}

/// Returns the name of each part, with the size of its partitions. The root comes first.
fn part_sizes(arguments: &DiskArguments, image: &ImageMetadata) -> Result<Vec<(String, u64)>> {
    if let Some((name, _)) = arguments
        .part_size
        .iter()
        .find(|it| !image.parts.has(&it.0))
    {
        bail!("--part-size names {name:?}, and the image has no such part besides its root");
    }
    let root_size = image.size.checked_sub(image.parts.root_offset());
    let root_size = root_size.filter(|size| (1..=1 << 40).contains(size));
    let root_size = root_size.context("the image's header gives an impossible size")?;
    let root = (ROOT_PART, root_size, arguments.slot_size, "--slot-size");
    let others = image.parts.iter().map(|part| {
        let asked = arguments.part_size.iter().rfind(|it| it.0 == part.name);
        (&*part.name, part.size, asked.map(|it| it.1), "--part-size")
    });
    let size_of = |(name, needed, asked, option): (&str, u64, Option<u64>, &str)| {
        let size = asked.unwrap_or((2 * needed).next_multiple_of(PART_STEP));
        ensure!(
            needed <= size,
            "the part {name} does not fit: it has {needed} bytes ({}), and {option} gives it {size}",
            ByteSize(needed)
        );
        Ok((name.into(), size.next_multiple_of(MIB)))
    };
    [root].into_iter().chain(others).map(size_of).collect()
}

/// Returns how many entries the GPT can have in front of the `firmware`. Fails if that is fewer
/// than `needed`, or if two loaders overlap.
fn table_entries(firmware: &[Firmware], sector_size: u64, needed: u64) -> Result<u64> {
    let table_start = 2 * sector_size;
    let table_end = (table_start + needed * ENTRY_SIZE).next_multiple_of(sector_size);
    let mut entries = USUAL_ENTRIES;
    for (number, Firmware { name, range, .. }) in firmware.iter().enumerate() {
        ensure!(
            range.start >= table_end,
            "{name} at byte {} overlaps the partition table, which ends at byte {table_end}",
            range.start
        );
        ensure!(
            range.end <= FIRMWARE_LIMIT,
            "{name} does not fit: a loader has to end within the first GiB of the disk"
        );
        let overlaps = |it: &&Firmware| it.range.start < range.end && range.start < it.range.end;
        if let Some(other) = firmware[..number].iter().find(overlaps) {
            bail!(
                "{name} at byte {} overlaps {}, which takes the bytes {} to {}",
                range.start,
                other.name,
                other.range.start,
                other.range.end - 1
            );
        }
        let sectors = (range.start - table_start) / sector_size;
        entries = entries.min(sectors * sector_size / ENTRY_SIZE);
    }
    Ok(entries)
}
