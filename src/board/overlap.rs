//! Checks that writing a slot or the environment would not destroy something else on the disk.

use std::path::Path;

use anyhow::Result;

use crate::fault::{Because, Reason, fail};
use crate::image;
use crate::slot::{BlockDevice, Device, Extent, Layout, Slot, SlotPath};
use crate::uboot::Store;

/// Refuses a `slot` that shares bytes with the other slot, the environment or another partition.
pub fn check_slot(layout: &Layout, store: Option<&Store>, slot: Slot) -> Result<()> {
    let path = layout.device(slot)?;
    let extent = Extent::of(path).because(Reason::SlotUnusable)?;
    let name = format!("slot {slot} ({})", path.display());
    let other = layout.device(slot.other()).and_then(Extent::of).ok();
    if other.as_ref().is_some_and(|other| other.overlaps(&extent)) {
        fail!(
            SlotUnusable,
            "{name} is the same device as slot {}, or overlaps it",
            slot.other()
        );
    }
    let copies = store.map_or(Ok(Vec::new()), Store::extents)?;
    if copies.iter().any(|copy| copy.overlaps(&extent)) {
        fail!(SlotUnusable, "{name} overlaps the U-Boot environment");
    }
    // Where both slots are whole disks, their partitions belong to the images.
    let is_partitioned =
        |path: &Path| BlockDevice::at(path).is_some_and(|it| !it.partitions().is_empty());
    if is_partitioned(path) && layout.device(slot.other()).is_ok_and(is_partitioned) {
        return Ok(());
    }
    if let Some(partition) = partitions_overlapping(path, &extent).first() {
        fail!(
            SlotUnusable,
            "{name} overlaps the partition {}; correct `slots` or the partition table",
            partition.node().display()
        );
    }
    Ok(())
}

/// Refuses a part of a slot whose partition shares bytes with a root, the environment or another
/// partition.
pub fn check_parts(layout: &Layout, store: Option<&Store>, slot: &SlotPath) -> Result<()> {
    if slot.others.is_empty() {
        return Ok(());
    }
    let mut taken = store.map_or(Ok(Vec::new()), Store::extents)?;
    taken.extend(
        Slot::BOTH
            .iter()
            .flat_map(|&it| Extent::of(layout.device(it)?)),
    );
    for (part, path) in slot.parts.iter().zip(&slot.others) {
        let extent = Extent::of(path).because(Reason::SlotUnusable)?;
        if taken.iter().any(|it| it.overlaps(&extent))
            || !partitions_overlapping(path, &extent).is_empty()
        {
            fail!(
                SlotUnusable,
                "the partition for the part {} ({}) overlaps a slot, the environment or another \
                 partition",
                part.name,
                path.display()
            );
        }
    }
    Ok(())
}

/// Refuses an environment whose next write would go into a file system. A mistyped offset has that
/// effect, and shows as a copy that is not valid, at a place that a file system uses.
pub fn check_environment(store: &Store) -> Result<()> {
    for (device, extent) in store.devices().iter().zip(store.extents()?) {
        let holds_files = |partition: &BlockDevice| {
            Device::open(&partition.node()).is_ok_and(|it| image::holds_filesystem(&it))
        };
        let overlapped = partitions_overlapping(device, &extent);
        let own = BlockDevice::at(device).filter(|block| block.partition_of().is_some());
        if let Some(partition) = overlapped.into_iter().chain(own).find(holds_files)
            && let Some((copy, _)) = store.validity().into_iter().find(|(_, is_valid)| !is_valid)
        {
            fail!(
                InvalidConfig,
                "the environment in {copy} is not valid, and a copy lies in the file system of {}; \
                 correct fw_env.config",
                partition.node().display()
            );
        }
    }
    Ok(())
}

/// Returns the partitions on the disk of `device` that overlap `extent`, except `device` itself.
fn partitions_overlapping(device: &Path, extent: &Extent) -> Vec<BlockDevice> {
    let Some(block) = BlockDevice::at(device) else {
        return Vec::new();
    };
    let mut partitions = block.disk().partitions();
    // Linux shows an MBR's extended partition as a stub, which may reach into the first logical
    // partition.
    let is_stub = |it: &BlockDevice| it.size() <= block.disk().sector_size().max(1024);
    partitions.retain(|it| {
        *it != block && !is_stub(it) && Extent::of(&it.node()).is_ok_and(|it| it.overlaps(extent))
    });
    partitions
}
