//! Unpacks an image into the partitions of slot a.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use log::warn;

use super::kernel;
use super::layout::Layout;
use super::volume::Volume;
use crate::image::{Filesystem, Observer, OpenedImage, Stream};
use crate::release::ROOT_PART;
use crate::workstation::unpack::{unpack, write_sparse};

/// Writes each part of the packed `image` to its partition. Fails if the image is not what its
/// header says, or if the board could not boot it. `has_own_loading` says whether the board has a
/// command of its own to load a kernel.
pub fn write(
    disk: &File,
    layout: &Layout,
    image: OpenedImage,
    has_own_loading: bool,
    observer: Observer,
) -> Result<()> {
    let header = image.metadata().cloned().context("it is not packed")?;
    let parts = &header.parts;
    // Each part has a name, a range of the raw image, and an offset on the disk.
    let mut places: Vec<(&str, Range<u64>, u64)> = Vec::new();
    let sizes = parts.iter().map(|part| (&*part.name, part.size));
    let root = (ROOT_PART, header.size - parts.root_offset());
    for (number, (name, size)) in sizes.chain([root]).enumerate() {
        let start = parts.offset_of(number);
        let partition = layout.start_of(&format!("{name}.a"))?;
        places.push((name, start..start + size, partition));
    }

    let mut stream = Stream::new(image, None, observer)?;
    stream.check_table_of_parts(observer)?;
    // A part starts at the start of a chunk, so no chunk has bytes of two parts.
    let store = |chunk: &[u8], offset: u64| {
        let Some((_, range, partition)) = places.iter().find(|it| it.1.contains(&offset)) else {
            return Ok(());
        };
        if let Some(filesystem) = Filesystem::of(chunk).filter(|_| offset == range.start) {
            filesystem.check_fits_sectors(layout.sector_size)?;
        }
        let length = (range.end - offset).min(chunk.len() as u64) as usize;
        write_sparse(disk, &chunk[..length], partition + offset - range.start)
    };
    unpack(stream, Some(&header), observer, store)?;

    let name = if parts.has("boot") { "boot" } else { ROOT_PART };
    let place = places.iter().find(|it| it.0 == name);
    let (_, range, start) = place.context("a part has no place on the disk")?;
    let checked = match Volume::open(disk, *start..start + range.end - range.start) {
        Ok(Some(files)) => kernel::check(&files, name, has_own_loading),
        _ if has_own_loading => Ok(()),
        Ok(None) => {
            warn!(
                "cannot check the kernel in the part {name}, because slotup does not read an ext4 \
                 with inodes of 128 bytes or with a rare feature"
            );
            Ok(())
        }
        Err(error) => Err(error),
    };
    checked.with_context(|| format!("the board would not boot from the part {name}"))
}
