//! Makes the files of a release, which are the packed image and its deltas.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use log::{info, warn};
use tempfile::NamedTempFile;

use super::arguments::PublishArguments;
use crate::fault::Reason;
use crate::image::{Format, Observer};
use crate::release::{Catalog, CatalogEntry, ImageMetadata, Tag};
use crate::workstation::folder::boards::earlier_releases;
use crate::workstation::folder::store::{Drafts, Folder, file_name_in};
use crate::workstation::pack::entry::{delta_entry, entry, signers_key};
use crate::workstation::pack::{DeltaBase, delta_path, name_of, open_file};

/// What making the files of a release needs.
pub struct Files<'a> {
    pub folder: &'a Folder,
    pub catalog: &'a Catalog,
    pub arguments: &'a PublishArguments,
}

impl Files<'_> {
    /// Makes the deltas from the board's last releases to a new `packed` image. Returns the image's
    /// catalog entry in YAML, and all its files.
    pub fn make(
        &self,
        packed: NamedTempFile,
        metadata: &ImageMetadata,
        observer: Observer,
    ) -> Result<(String, Drafts)> {
        let (draft, path) = (
            packed.path().to_owned(),
            choose_path(self.folder, self.catalog, metadata),
        );
        let url_of = |path: &Path| self.arguments.url_of(&name_of(path));
        let mut entry = entry(metadata, &url_of(&path)) + &signers_key(&metadata.signers);
        let mut drafts = vec![(packed, path.clone())];
        let earlier = earlier_releases(self.catalog, &metadata.version, &metadata.compatible);
        for release in earlier.into_iter().take(self.arguments.deltas.into()) {
            let path = delta_path(&path, &release.version);
            if drafts.iter().all(|(_, other)| *other != path)
                && let Some(delta) = self.make_delta(release, &draft, &draft, observer)?
            {
                if drafts.len() == 1 {
                    entry += "deltas:\n";
                }
                entry += &delta_entry(&release.version, release.checksum, &url_of(&path));
                drafts.push((delta, path));
            }
        }
        Ok((entry, drafts))
    }

    /// Makes the lost files of a `listed` release again, and leaves its other files alone. `packed`
    /// is the image, if that is lost. The new files lie beside `scratch`.
    pub fn restore(
        &self,
        listed: &CatalogEntry,
        packed: Option<NamedTempFile>,
        scratch: &Path,
        observer: Observer,
    ) -> Result<Drafts> {
        let mut urls = listed.urls();
        if self.arguments.url.is_none() && urls.any(|url| self.folder.is_on_server(url)) {
            warn!("a file of this release is not in the folder; to make it again, add --url");
        }
        let image = match &packed {
            Some(packed) => Some(packed.path().to_owned()),
            None => self.folder.file_at(&listed.url),
        };
        let mut drafts = Vec::from_iter(packed.zip(self.lost(&listed.url)));
        let earlier = earlier_releases(self.catalog, &listed.version, &listed.compatible);
        for delta in listed.deltas.iter().flatten() {
            if let Some((path, image)) = self.lost(&delta.url).zip(image.as_ref())
                && let Some(base) = earlier.iter().find(|it| it.version == delta.from)
                && let Some(delta) = self.make_delta(base, image, scratch, observer)?
            {
                drafts.push((delta, path));
            }
        }
        Ok(drafts)
    }

    /// Returns the path of the file at `url`, if that file belongs in the folder and is missing.
    /// A file at a server's URL belongs there only if `--url` says that the folder has an address.
    pub fn lost(&self, url: &str) -> Option<PathBuf> {
        let is_served = self.arguments.url.is_some() && self.folder.is_on_server(url);
        let name = file_name_in(url).filter(|name| url == name || is_served)?;
        Some(self.folder.path.join(name)).filter(|it| it.symlink_metadata().is_err())
    }

    /// Makes the delta from `release` to the packed `image`, as a temporary file beside `scratch`.
    /// Boards can do without a delta, so a release that is gone or damaged only gets a warning.
    fn make_delta(
        &self,
        release: &CatalogEntry,
        image: &Path,
        scratch: &Path,
        observer: Observer,
    ) -> Result<Option<NamedTempFile>> {
        let version = &release.version;
        let give_up = |error: anyhow::Error| warn!("making no delta from {version}: {error:#}");
        let Ok(base) = open_base(self.folder, release).map_err(give_up) else {
            return Ok(None);
        };
        info!("making the delta from {version}");
        match base.make_delta(image, scratch, self.arguments.input.level, observer) {
            Ok(delta) if delta.is_useful => return Ok(Some(delta.file)),
            Ok(_) => warn!("the delta from {version} saves too little, so it is left out"),
            Err(error) if Reason::of(&error).marks_image_bad() => give_up(error),
            Err(error) => return Err(error.context(format!("the delta from {version}"))),
        }
        Ok(None)
    }
}

/// Returns the path in the folder for the packed image with this `metadata`, such as
/// `gateway-v1.34.3.img.zst`. The name needs no escaping in a URL, and suits FAT.
///
/// If another image has the name, the name also gets a tag of this image. A file that is this same
/// image may be replaced, because an interrupted `publish` has left it.
fn choose_path(folder: &Folder, catalog: &Catalog, metadata: &ImageMetadata) -> PathBuf {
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
