//! Reads the two documents that say what to install: the OSUpgrade and its catalog.

use std::sync::Mutex;

use anyhow::{Context, Result};

use super::location::Location;
use super::origin::UpgradeOrigin;
use crate::config::DownloadSettings;
use crate::fault::fail;
use crate::release::{Catalog, CatalogSource, Spec};
use crate::wait::locked;

/// Returns the spec in the `text` of the document at `from`, or a message that says what is wrong.
pub fn read_spec(from: &Location, text: &str) -> Result<Spec, String> {
    Spec::to_follow(text).map_err(|error| format!("{from}: {error:#}"))
}

/// Parses an inline catalog, or else the text that `read` fetches from the catalog's URL.
pub fn read_catalog(
    origin: &UpgradeOrigin,
    source: &CatalogSource,
    read: impl FnOnce(&Location) -> Result<String>,
) -> Result<Catalog> {
    let catalog = match (&source.inline, origin.locate_catalog(source)?) {
        (Some(text), None) => Catalog::parse(text).context("catalog.inline"),
        (None, Some(location)) => {
            Catalog::parse(&read(&location)?).with_context(|| location.to_string())
        }
        _ => fail!(InvalidSpec, "the catalog needs either `inline` or `url`"),
    };
    catalog.inspect(warn_of_skipped_entries)
}

/// Fetches and parses the catalog at `location`.
pub fn read_catalog_at(location: &Location, settings: &DownloadSettings) -> Result<Catalog> {
    let catalog = Catalog::parse(&location.read_text(settings)?);
    let catalog = catalog.with_context(|| location.to_string());
    catalog.inspect(warn_of_skipped_entries)
}

/// Warns of the first ten entries that the catalog skips. A catalog is read again and again, so
/// this leaves out the problems that it had the last time too.
fn warn_of_skipped_entries(catalog: &Catalog) {
    static LAST: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let problems: Vec<_> = catalog
        .skipped_entries()
        .take(10)
        .map(String::from)
        .collect();
    let last = std::mem::replace(&mut *locked(&LAST), problems.clone());
    for problem in problems.iter().filter(|problem| !last.contains(problem)) {
        log::warn!("skipping an entry of the catalog: {problem}");
    }
}
