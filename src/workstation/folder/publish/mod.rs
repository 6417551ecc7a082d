//! `slotup publish` packs and signs an image, makes its deltas, and lists it in a folder's catalog.

mod arguments;
mod files;
mod listing;

use anyhow::Result;
use log::{info, warn};

pub use self::arguments::PublishArguments;
use self::files::Files;
use super::boards::{check_all_entries_are_read, describe, earlier_releases};
use super::promote::check_is_not_blocked;
use super::store::Folder;
use crate::config::DownloadSettings;
use crate::fault::fail;
use crate::image::Observer;
use crate::release::{Catalog, ImageMetadata};
use crate::workstation::hangup::catch_hangup;
use crate::workstation::pack::Input;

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
    let listed = catalog
        .images
        .iter()
        .find(|it| (&it.version, &it.compatible) == (version, &board));
    if listed.is_none() || arguments.stable {
        check_is_not_blocked(&catalog, version)?;
    }
    let is_there = |url| folder.file_at(url).is_none_or(|path| path.exists());
    let (metadata, files) = match listed.filter(|it| it.urls().all(is_there)) {
        Some(listed) => {
            info!("{name} is in the catalog already; comparing the images");
            let (digest, size) = input.measure(&scratch, observer)?;
            let mut metadata = ImageMetadata::unsigned(listed.version.clone(), board, size, digest);
            check_is_only_image(&catalog, &metadata)?;
            input.sign(&mut metadata)?;
            (metadata, None)
        }
        // The release is new, or one of its files has been lost and is made again.
        None => {
            info!("packing {name}");
            let (packed, metadata) = input.pack(&scratch, observer)?;
            check_is_only_image(&catalog, &metadata)?;
            warn_of_other_keys(&catalog, &metadata);
            let files = Files::make(&folder, &catalog, (packed, &metadata), arguments, observer)?;
            (metadata, Some(files))
        }
    };
    listing::list(folder.edit()?, metadata, files, arguments)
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

/// Warns if a board that trusts only the keys of the previous release would refuse the `new` one.
fn warn_of_other_keys(catalog: &Catalog, new: &ImageMetadata) {
    let Some(&previous) = earlier_releases(catalog, new).first() else {
        return;
    };
    let (version, size) = (previous.version.clone(), previous.size.unwrap_or(0));
    let old = ImageMetadata::unsigned(
        version,
        previous.compatible.clone(),
        size,
        previous.checksum,
    );
    let mut signatures = previous.signatures.iter().flat_map(|it| it.parse());
    let knows_all_keys = new.signers.len() == new.signatures.len();
    if !previous.signatures.is_empty()
        && knows_all_keys
        && !signatures.any(|it| old.signer_of(&it, &new.signers).is_some())
    {
        warn!(
            "no key that signed {} has signed {}, so boards that have only those keys will refuse \
             it; to add a signature, publish the same image again with --key",
            old.version, new.version
        );
    }
}
