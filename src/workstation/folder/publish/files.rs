//! Makes the files of a release, which are the packed image and its deltas.

use std::path::PathBuf;

use anyhow::{Context, Result};
use log::{info, warn};
use tempfile::NamedTempFile;

use super::arguments::PublishArguments;
use crate::fault::Reason;
use crate::image::{Format, Observer};
use crate::release::{Catalog, CatalogEntry, ImageMetadata, Tag};
use crate::workstation::folder::boards::earlier_releases;
use crate::workstation::folder::store::Folder;
use crate::workstation::pack::entry::delta_entry;
use crate::workstation::pack::{DeltaBase, name_of, open_file};

/// The packed image and the deltas of a release, which have yet to get their names.
pub struct Files {
    /// The URL of the packed image.
    pub url: String,
    /// The items of the entry's `deltas`, in YAML.
    pub delta_items: String,
    /// Each temporary file, and the path that it is going to have.
    pub drafts: Vec<(NamedTempFile, PathBuf)>,
}

impl Files {
    /// Makes the deltas from the board's last releases to the `packed` image. Boards can do without
    /// a delta, so an earlier image that is gone or damaged only gets a warning.
    pub fn make(
        folder: &Folder,
        catalog: &Catalog,
        (packed, metadata): (NamedTempFile, &ImageMetadata),
        arguments: &PublishArguments,
        observer: Observer,
    ) -> Result<Self> {
        let (draft, path) = (
            packed.path().to_owned(),
            choose_path(folder, catalog, metadata),
        );
        let mut files = Self {
            url: arguments.url_of(&name_of(&path)),
            delta_items: String::new(),
            drafts: vec![(packed, path.clone())],
        };
        let earlier = earlier_releases(catalog, metadata).into_iter();
        for release in earlier.take(arguments.deltas.into()) {
            let version = &release.version;
            let base = open_base(folder, release);
            let Ok(base) =
                base.inspect_err(|error| warn!("making no delta from {version}: {error:#}"))
            else {
                continue;
            };
            let path = base.delta_path(&path);
            if files.drafts.iter().any(|(_, other)| *other == path) {
                continue;
            }
            info!("making the delta from {version}");
            let item = delta_entry(&base.metadata, &arguments.url_of(&name_of(&path)));
            match base.make_delta(&draft, arguments.input.level, observer) {
                Ok(delta) if delta.is_useful => {
                    files.delta_items += &item;
                    files.drafts.push((delta.file, path));
                }
                Ok(_) => warn!("the delta from {version} saves too little, so it is left out"),
                Err(error) if Reason::of(&error).marks_image_bad() => {
                    warn!("making no delta from {version}: {error:#}")
                }
                Err(error) => return Err(error.context(format!("the delta from {version}"))),
            }
        }
        Ok(files)
    }
}

/// Returns the path in the folder for the packed image with this `metadata`, such as
/// `gateway-v1.34.3.img.zst`. The name needs no escaping in a URL, and suits FAT.
///
/// An image that is listed already keeps its name. If another image has the name, the name also
/// gets a tag of this image. A file that is this same image may be replaced, because an interrupted
/// `publish` has left it.
fn choose_path(folder: &Folder, catalog: &Catalog, metadata: &ImageMetadata) -> PathBuf {
    let mut listed = catalog.entries_of(metadata.digest);
    let own = listed
        .find(|it| (&it.version, &it.compatible) == (&metadata.version, &metadata.compatible));
    let own = own.and_then(|it| folder.file_at(&it.url));
    if let Some(path) =
        own.filter(|it| it.parent() == Some(&folder.path) && name_of(it).ends_with(".img.zst"))
    {
        return path;
    }
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let board = metadata.compatible.as_deref().unwrap_or_default();
    let board = String::from_iter(board.chars().map(plain).take(64));
    let stem = format!("{board}-{}", metadata.version.as_label());
    let stem = stem.trim_start_matches('-');
    let (name, statement) = (format!("{stem}.img.zst"), metadata.statement());
    let path = folder.path.join(&name);
    let is_listed = || {
        folder
            .listed_files(catalog)
            .any(|it| name_of(&it).eq_ignore_ascii_case(&name))
    };
    let is_this_image = || {
        let opened = open_file(&path, Format::Detected);
        opened.is_ok_and(|it| it.metadata().is_some_and(|it| it.statement() == statement))
    };
    let is_free = match path.symlink_metadata() {
        Ok(file) => file.is_file() && is_this_image(),
        Err(_) => true,
    };
    match is_free && !is_listed() {
        true => path,
        false => folder
            .path
            .join(format!("{stem}-{}.img.zst", Tag::of(&statement))),
    }
}

fn open_base(folder: &Folder, release: &CatalogEntry) -> Result<DeltaBase> {
    let path = folder
        .file_at(&release.url)
        .context("its image is not in the folder")?;
    let base = DeltaBase::new(open_file(path, Format::Detected)?);
    let base = base.filter(|it| it.metadata.digest == release.checksum);
    base.context("its file is not the packed image that the catalog lists")
}
