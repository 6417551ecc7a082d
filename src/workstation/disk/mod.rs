//! `slotup disk` makes the whole disk of a new board, as a sparse file.
//!
//! - `layout` decides where everything lies, and `table` writes that down as a GPT.
//! - `files` collects `boot.scr` from `script` and the user's files, and `fat` stores them.
//! - `slot` unpacks the image into slot a, and `kernel` looks for the kernel there.
//! - `volume` reads the slot's file system for `kernel`.

mod arguments;
mod fat;
mod files;
mod kernel;
mod layout;
mod script;
mod slot;
mod table;
mod volume;

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

pub use self::arguments::DiskArguments;
use self::files::Folder;
use self::layout::{BOOT, Firmware, Layout, MIB};
use super::hangup::catch_hangup;
use super::output::{check_is_no_private_key, check_is_not_among};
use super::unpack::write_sparse;
use crate::boot::{RECORDS, Record, SlotState, initial_environment};
use crate::fault::{Because, Reason, fail};
use crate::host::temporary_beside;
use crate::image::{Format, Observer, OpenedImage};
use crate::release::ImageMetadata;
use crate::slot::Slot;
use crate::source::{Attempt, Location};
use crate::uboot::format::Form;
use crate::uboot::partition;

/// Writes the disk, and returns a table of its partitions. The disk is written as a temporary
/// draft, and gets its name only once it is complete.
pub fn run(arguments: DiskArguments, observer: Observer) -> Result<String> {
    catch_hangup()?;
    let output = &arguments.output;
    let (source, settings) = (Location::File(arguments.image.clone()), Default::default());
    let attempt = Attempt::default();
    let image = OpenedImage::new(&source, Format::Detected, &settings, attempt, observer)?;
    let Some(metadata) = image.metadata().cloned() else {
        fail!(
            InvalidConfig,
            "{source} is not a packed image; make one with `slotup pack`"
        );
    };
    let (files, firmware, layout) = plan(&arguments, &metadata).because(Reason::InvalidConfig)?;

    let draft = temporary_beside(output).context("--output")?;
    let disk = draft.as_file();
    let write_all_but_slots = || {
        disk.set_len(layout.size())?;
        table::write(disk, &layout, metadata.digest)?;
        for loader in &firmware {
            copy(&loader.file, disk, loader.range.start)?;
        }
        let volume = temporary_beside(output)?.into_file();
        fat::write(&volume, fat::size_for(&files), layout.sector_size, &files)?;
        copy(&volume, disk, layout.start_of(BOOT)?)?;
        write_state(disk, &layout, &metadata)
    };
    let cannot_write = || format!("cannot write {}", output.display());
    write_all_but_slots().with_context(cannot_write)?;
    slot::write(disk, &layout, image, files.sets_ab_load(), observer)
        .with_context(|| format!("cannot put {source} into slot a"))?;
    disk.sync_all().with_context(cannot_write)?;
    draft.persist(output).with_context(cannot_write)?;
    Ok(describe(&layout))
}

/// Reads and checks all input but the image's bytes. Returns the files for the FAT partition, the
/// loaders, and the layout.
fn plan(
    arguments: &DiskArguments,
    image: &ImageMetadata,
) -> Result<(Folder, Vec<Firmware>, Layout)> {
    let loaders = arguments.firmware.iter().map(|(path, _)| path.clone());
    let inputs: Vec<PathBuf> = loaders.chain([arguments.image.clone()]).collect();
    check_is_not_among(&inputs, &arguments.output)?;
    check_is_no_private_key(&arguments.output)?;
    if let Some(folder) = &arguments.files {
        check_is_outside(folder, &arguments.output)?;
    }
    let files = Folder::for_boot_partition(arguments.files.as_deref()).context("--files")?;

    let open = |(path, offset): &(PathBuf, u64)| open_loader(path, *offset);
    let firmware = arguments.firmware.iter().map(open);
    let firmware = firmware.collect::<Result<Vec<_>>>()?;
    let layout = Layout::new(arguments, image, &firmware, fat::size_for(&files))?;
    Ok((files, firmware, layout))
}

fn open_loader(path: &Path, offset: u64) -> Result<Firmware> {
    let name = path.display().to_string();
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {name}"))?;
    ensure!(
        metadata.is_file() && metadata.len() > 0,
        "the loader {name} is empty, or is not a plain file"
    );
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    let range = offset..offset + metadata.len();
    Ok(Firmware { name, file, range })
}

/// Fails if `output` lies in `folder`. It could replace one of the files, and the next disk would
/// hold this one.
fn check_is_outside(folder: &Path, output: &Path) -> Result<()> {
    let parent = output.with_file_name(".").canonicalize().ok();
    let both = parent.zip(folder.canonicalize().ok());
    ensure!(
        !both.is_some_and(|(parent, folder)| parent.starts_with(folder)),
        "--output lies in the folder of --files; choose another place"
    );
    Ok(())
}

/// Copies all of `file` to `offset` of the `disk`.
fn copy(mut file: &File, disk: &File, mut offset: u64) -> Result<()> {
    file.rewind()?;
    let mut bytes = Vec::new();
    while file.take(MIB).read_to_end(&mut bytes)? > 0 {
        write_sparse(disk, &bytes, offset)?;
        offset += bytes.len() as u64;
        bytes.clear();
    }
    Ok(())
}

/// Writes a cleared boot counter, and two copies of a state in which slot a is good and boots.
fn write_state(disk: &File, layout: &Layout, image: &ImageMetadata) -> Result<()> {
    let record = Record {
        version: Some(image.version.clone()),
        digest: Some(image.digest),
        size: Some(image.size),
        parts: image.parts.clone(),
        ..Record::new(SlotState::Good)
    };
    let mut env = initial_environment(Slot::A)?;
    env.set(RECORDS[Slot::A], record.to_string())?;
    let copy = Form::Redundant.encode(&env.to_bytes(), 1, partition::COPY_SIZE, 0xff)?;

    let (start, block) = (layout.start_of(partition::LABEL)?, layout.sector_size);
    disk.write_all_at(&vec![partition::CLEARED; block as usize], start)?;
    for number in partition::COPY_BLOCKS {
        disk.write_all_at(&copy, start + number * block)?;
    }
    Ok(())
}

fn describe(layout: &Layout) -> String {
    let mut text = format!(
        "{:>2}  {:<18}  {:>10}  {:>10}\n",
        "#", "NAME", "START", "SIZE"
    );
    for (number, (label, range)) in (1..).zip(&layout.partitions) {
        let [start, size] =
            [range.start, range.end - range.start].map(|it| ByteSize(it).to_string());
        text += &format!("{number:>2}  {label:<18}  {start:>10}  {size:>10}\n");
    }
    text
}
