//! Checks what a catalog says: its keys, its entries and its `stable`. This does no I/O.

use anyhow::Result;

use super::report::Report;
use crate::release::Catalog;
use crate::text::Tree;
use crate::workstation::folder::boards::boards_lacking;

const TOP_KEYS: [&str; 5] = ["stable", "blocked", "stepping", "images", "pruned"];
const IMAGE_KEYS: [&str; 11] = [
    "version",
    "url",
    "checksum",
    "size",
    "compatible",
    "kubernetes",
    "required",
    "signature",
    "otherSignatures",
    "signers",
    "deltas",
];
const DELTA_KEYS: [&str; 3] = ["from", "fromChecksum", "url"];
const PRUNED_KEYS: [&str; 5] = ["version", "checksum", "compatible", "kubernetes", "signers"];

pub fn check(catalog: &Catalog, tree: &Tree, report: &mut Report) -> Result<()> {
    check_keys(tree, report)?;
    catalog
        .skipped_entries()
        .for_each(|problem| report.fail(problem));
    for problem in catalog
        .images
        .iter()
        .flat_map(|it| &it.deltas)
        .filter_map(|it| it.as_ref().err())
    {
        report.fail(problem);
    }
    if tree.get("pruned").items().map(|all| all.len()).ok() != Some(catalog.pruned.len()) {
        report.fail("an item of `pruned` cannot be read; each needs a version and a checksum");
    }
    for version in catalog.blocked.iter().filter(|it| !catalog.mentions(it)) {
        report.warn(format!(
            "{version} is blocked, and the catalog has no such image"
        ));
    }
    match &catalog.stable {
        Err(problem) => report.fail(problem),
        Ok(None) => {}
        Ok(Some(stable)) if catalog.blocked.contains(stable) => {
            report.fail(format!("stable is {stable}, which is blocked"))
        }
        Ok(Some(stable)) if catalog.images.iter().all(|it| it.version != *stable) => report.fail(
            format!("stable is {stable}, and the catalog has no image of it"),
        ),
        Ok(Some(stable)) => boards_lacking(catalog, stable)
            .iter()
            .for_each(|it| report.fail(it)),
    }
    Ok(())
}

/// Boards ignore an unknown key, so only this check shows that one is misspelt.
fn check_keys(tree: &Tree, report: &mut Report) -> Result<()> {
    let mut check = |mapping: &Tree, known: &[&str]| {
        if let Err(error) = mapping.check_keys(known) {
            report.fail(error);
        }
    };
    check(tree, &TOP_KEYS);
    for image in tree.get("images").items()? {
        check(&image, &IMAGE_KEYS);
        for delta in image.get("deltas").items().unwrap_or_default() {
            check(&delta, &DELTA_KEYS);
        }
    }
    for item in tree.get("pruned").items().unwrap_or_default() {
        check(&item, &PRUNED_KEYS);
    }
    Ok(())
}
