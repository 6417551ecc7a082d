//! `slotup catalog DIR check` finds what would stop a board that follows the folder.
//!
//! `listing` checks what the catalog says, `files` reads every image and delta, and `signatures`
//! verifies the signatures.

mod files;
mod listing;
mod report;
mod signatures;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::report::Report;
use super::paths::PathProblems;
use super::store::Folder;
use crate::config::DownloadSettings;
use crate::host::visible_files;
use crate::image::Observer;
use crate::release::{Catalog, PublicKey};
use crate::text::{self, Tree};
use crate::workstation::pack::name_of;

/// Prints each fault, and fails if there is any. Otherwise it returns a line that says what was
/// checked. `key_files` hold the public keys of `--key`.
pub fn run(
    folder: &Folder,
    key_files: &[PathBuf],
    settings: &DownloadSettings,
    observer: Observer,
    print: fn(&[u8]) -> Result<()>,
) -> Result<String> {
    let mut trusted = Vec::new();
    for path in key_files {
        let keys = PublicKey::parse_all(&text::read_file(path)?);
        trusted.extend(keys.with_context(|| path.display().to_string())?);
    }
    let (mut catalog, text) = folder.read()?;
    let report = &mut Report::default();
    listing::check(&catalog, &Tree::parse(&text)?, report)?;
    let faults_in_catalog = report.faults;
    let headers = files::check(folder, &catalog, settings, observer, report)?;
    let cure = match report.faults > faults_in_catalog {
        true => "; to make a damaged file again, delete it and publish its image again",
        false => "",
    };
    signatures::check(&mut catalog, &headers, &trusted, report);
    let paths = PathProblems::of(&catalog);
    paths.broken.into_iter().for_each(|it| report.fail(it));
    paths.key_changes.into_iter().for_each(|it| report.warn(it));
    warn_of_unlisted_files(folder, &catalog, report)?;

    print(report.lines.as_bytes())?;
    let plural =
        |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    ensure!(
        report.faults == 0,
        "{} has {}{cure}",
        folder.path.display(),
        plural(report.faults, "fault")
    );
    let deltas = catalog.images.iter().map(|it| it.deltas.len()).sum();
    let (images, deltas) = (
        plural(catalog.images.len(), "image"),
        plural(deltas, "delta"),
    );
    Ok(format!(
        "ok: checked {images}, {deltas}, and every upgrade path\n"
    ))
}

/// Warns of the images and deltas that an interrupted `publish` or `prune` has left.
fn warn_of_unlisted_files(folder: &Folder, catalog: &Catalog, report: &mut Report) -> Result<()> {
    let listed: HashSet<_> = folder
        .listed_files(catalog)
        .map(|it| name_of(&it))
        .collect();
    for name in visible_files(&folder.path)?.iter().map(|it| name_of(it)) {
        if (name.ends_with(".img.zst") || name.ends_with(".delta")) && !listed.contains(&name) {
            report.warn(format!("the catalog does not list {name}"));
        }
    }
    Ok(())
}
