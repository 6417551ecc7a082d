//! Unpacks an image into the partitions of slot a.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};

use super::kernel;
use super::layout::Layout;
use crate::fault::fail;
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
    let kernel_part = if parts.has("boot") { "boot" } else { ROOT_PART };

    let mut stream = Stream::new(image, None, observer)?;
    stream.check_table_of_parts(observer)?;
    // A part starts at the start of a chunk, so no chunk has bytes of two parts.
    let store = |chunk: &[u8], offset: u64| {
        let Some((name, range, partition)) = places.iter().find(|it| it.1.contains(&offset)) else {
            return Ok(());
        };
        if let Some(filesystem) = Filesystem::of(chunk).filter(|_| offset == range.start) {
            filesystem.check_fits_sectors(layout.sector_size)?;
            if *name == kernel_part && !has_own_loading {
                check_u_boot_reads(&filesystem, name)?;
            }
        }
        let length = (range.end - offset).min(chunk.len() as u64) as usize;
        write_sparse(disk, &chunk[..length], partition + offset - range.start)
    };
    unpack(stream, Some(&header), observer, store)?;
    let offset = layout.start_of(&format!("{kernel_part}.a"))?;
    kernel::check(disk, offset, kernel_part, has_own_loading)
}

/// Fails unless a stock U-Boot can load a kernel from the `filesystem` of the part `name`.
fn check_u_boot_reads(filesystem: &Filesystem, name: &str) -> Result<()> {
    if filesystem.name != "ext" {
        fail!(
            UnsupportedImage,
            "the kernel would be in the part {name}, which is {}, and a stock U-Boot reads only \
             ext4 and FAT; pack the kernel in one of those with `--part boot=FILE`, or set ab_load \
             in board.env if your U-Boot reads more",
            filesystem.name
        );
    }
    Ok(())
}
