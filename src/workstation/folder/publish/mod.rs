//! `slotup publish` packs and signs an image, makes its deltas, and lists it in a folder's catalog.

mod arguments;
mod files;
mod listing;

use anyhow::{Result, ensure};
use log::info;

pub use self::arguments::PublishArguments;
use self::files::Files;
use super::boards::{check_all_entries_are_read, describe, earlier_releases};
use super::paths::check_names_kubernetes;
use super::promote::check_is_not_blocked;
use super::store::Folder;
use crate::config::DownloadSettings;
use crate::fault::fail;
use crate::host::visible_files;
use crate::image::{Format, Observer};
use crate::release::{Catalog, CatalogEntry, ImageMetadata, Version};
use crate::workstation::hangup::catch_hangup;
use crate::workstation::pack::{Input, name_of, open_file};

/// Publishes the image, and returns a line for each thing that has changed.
pub fn run(
    arguments: &PublishArguments,
    settings: &DownloadSettings,
    observer: Observer,
) -> Result<String> {
    catch_hangup()?;
    arguments.check()?;
    let mut input = Input::open(&arguments.input, settings)?;
    let folder = Folder::create(arguments.to.clone())?;
    let lock = folder.lock_files()?;
    let catalog = folder.edit()?.catalog;
    check_all_entries_are_read(&catalog)?;

    let (version, board) = (&arguments.input.version, input.compatible());
    let (name, scratch) = (describe(version, &board), lock.drafts.path().join("image"));
    check_catalog_is_not_lost(&folder, version)?;
    if arguments.stable {
        check_is_not_blocked(&catalog, version)?;
    }
    let files = Files {
        folder: &folder,
        catalog: &catalog,
        arguments,
    };
    let mut images = catalog.images.iter();
    if let Some(listed) = images.find(|it| (&it.version, &it.compatible) == (version, &board)) {
        input.published = Some(metadata_of(listed));
        let (packed, metadata) = if files.lost(&listed.url).is_some() {
            info!("packing {name} again, since the folder lacks its image");
            let (packed, metadata) = input.pack(&scratch, observer)?;
            (Some(packed), metadata)
        } else {
            (None, input.identify(&scratch, observer)?)
        };
        check_is_only_image(&catalog, &metadata)?;
        let drafts = files.restore(listed, packed, &scratch, observer)?;
        return listing::update(&files, &metadata, drafts);
    }

    let mut pruned = catalog.pruned.iter();
    if pruned.any(|it| (&it.version, &it.compatible) == (version, &board)) {
        check_is_only_image(&catalog, &input.identify(&scratch, observer)?)?;
        let said = format!(
            "{name} has been pruned, so nothing was changed; to bring it back, first remove it \
             from `pruned` in the catalog"
        );
        ensure!(!arguments.stable && !arguments.required, said);
        return Ok(said + "\n");
    }

    check_is_not_blocked(&catalog, version)?;
    if let Some(previous) = earlier_releases(&catalog, version, &board).first() {
        check_names_kubernetes(&catalog, previous, version, arguments.kubernetes)?;
    }
    info!("packing {name}");
    let (packed, metadata) = input.pack(&scratch, observer)?;
    check_is_only_image(&catalog, &metadata)?;
    let (entry, drafts) = files.make(packed, &metadata, observer)?;
    listing::add(&files, &metadata, &entry, drafts)
}

/// Returns what a catalog's `entry` says of its image, with the signatures that can be read.
fn metadata_of(entry: &CatalogEntry) -> ImageMetadata {
    let (version, board) = (entry.version.clone(), entry.compatible.clone());
    let size = entry.size.unwrap_or(0);
    let mut metadata = ImageMetadata::unsigned(version, board, size, entry.checksum);
    metadata.signatures = entry.signatures.iter().flat_map(|it| it.parse()).collect();
    let signatures = metadata.signatures.iter();
    let signers = signatures.filter_map(|it| metadata.signer_of(it, &entry.signers));
    metadata.signers = signers.collect();
    metadata
}

/// Fails if the folder has images of other versions and no catalog. A new catalog would lack those
/// releases, and boards would then skip the ones that are required.
fn check_catalog_is_not_lost(folder: &Folder, version: &Version) -> Result<()> {
    if folder.catalog_path().exists() {
        return Ok(());
    }
    for path in visible_files(&folder.path)? {
        let image = name_of(&path).ends_with(".img.zst");
        let image = image
            .then(|| open_file(&path, Format::Detected).ok())
            .flatten();
        if image.is_some_and(|it| it.metadata().is_some_and(|it| it.version != *version)) {
            fail!(
                Error,
                "{} is there, but {} is missing; restore that catalog, or write `images: []` in \
                 it to start a new one",
                path.display(),
                folder.catalog_path().display()
            );
        }
    }
    Ok(())
}

/// Fails if any board that would get the `new` image has, or once had, another image of the same
/// version.
fn check_is_only_image(catalog: &Catalog, new: &ImageMetadata) -> Result<()> {
    let listed = catalog
        .images
        .iter()
        .map(|it| (&it.version, &it.compatible, it.checksum));
    let pruned = catalog
        .pruned
        .iter()
        .map(|it| (&it.version, &it.compatible, it.checksum));
    for (version, board, checksum) in listed.chain(pruned) {
        let (is_for_same_board, cure) = match (board, &new.compatible) {
            (Some(old), Some(new)) => (old == new, ""),
            (Some(_), None) => (true, ", or name its board with --compatible"),
            (None, _) => (true, ""),
        };
        if *version == new.version && is_for_same_board && checksum != new.digest {
            fail!(
                Error,
                "{} is published already with another image, which boards may be running; give \
                 this one a new --version{cure}",
                describe(version, board)
            );
        }
    }
    Ok(())
}
