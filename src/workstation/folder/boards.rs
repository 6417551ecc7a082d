//! Looks at a catalog as each of its boards does. This file does no I/O.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::fault::fail;
use crate::release::{BoardNames, Catalog, CatalogEntry, Version};

/// Returns each board that the catalog has an image for. A board without a name stands for all
/// those that get only the images for any board.
pub fn boards_of(catalog: &Catalog) -> impl Iterator<Item = BoardNames> {
    let names = BTreeSet::from_iter(catalog.images.iter().map(|it| it.compatible.clone()));
    names.into_iter().map(named)
}

fn named(name: Option<String>) -> BoardNames {
    BoardNames {
        configured: name,
        device_tree: Vec::new(),
    }
}

/// Returns the image that this board gets of each version, with the newest first.
pub fn releases_for<'a>(catalog: &'a Catalog, board: &BoardNames) -> Vec<&'a CatalogEntry> {
    let ours = catalog
        .images
        .iter()
        .filter(|it| board.accepts(it.compatible.as_deref()));
    let versions = BTreeSet::from_iter(ours.map(|it| &it.version)).into_iter();
    versions
        .rev()
        .flat_map(|it| catalog.image(it, board))
        .collect()
}

/// Returns the releases of the board `compatible` that come before `version`, with the newest
/// first. Blocked ones count too, because boards may be running them.
pub fn earlier_releases<'a>(
    catalog: &'a Catalog,
    version: &Version,
    compatible: &Option<String>,
) -> Vec<&'a CatalogEntry> {
    let mut releases = releases_for(catalog, &named(compatible.clone()));
    releases.retain(|it| it.version < *version);
    releases
}

/// Returns a sentence for each board that has no image of the version `stable`.
pub fn boards_lacking(catalog: &Catalog, stable: &Version) -> Vec<String> {
    let lacking = boards_of(catalog).filter(|board| catalog.image(stable, board).is_err());
    let describe = |board: BoardNames| match board.configured {
        Some(name) => format!("stable is {stable}, and the board {name:?} has no image of it"),
        None => format!("stable is {stable}, and the boards without a name have no image of it"),
    };
    lacking.map(describe).collect()
}

/// Returns the words for an image in a message, such as `v1.2.0 for "gateway"`.
pub fn describe(version: &Version, compatible: &Option<String>) -> String {
    match compatible {
        Some(board) => format!("{version} for {board:?}"),
        None => version.to_string(),
    }
}

/// Fails if the catalog has an entry that cannot be read. Nothing is known of such an entry, so
/// adding or removing images could harm it.
pub fn check_all_entries_are_read(catalog: &Catalog) -> Result<()> {
    let deltas = catalog.images.iter().flat_map(|it| &it.deltas);
    let deltas = deltas.filter_map(|it| it.as_ref().err().map(String::as_str));
    match catalog.skipped_entries().chain(deltas).next() {
        Some(problem) => fail!(InvalidCatalog, "correct the catalog first: {problem}"),
        None => Ok(()),
    }
}
