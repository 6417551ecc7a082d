//! Checks what a catalog says: its keys, its `stable`, and its upgrade paths. This does no I/O.

use anyhow::Result;

use super::report::Report;
use crate::kubeadm::versions::check_steps;
use crate::release::{
    BoardNames, Catalog, CatalogEntry, Kubernetes, RunningImage, UpgradePath, Version,
};
use crate::text::Tree;
use crate::workstation::folder::boards::{boards_lacking, boards_of, describe, releases_for};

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
const PRUNED_KEYS: [&str; 4] = ["version", "checksum", "compatible", "kubernetes"];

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
    boards_of(catalog).for_each(|board| check_paths(catalog, &board, report));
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

/// Checks that the board can get from each of its releases, even a pruned one, to `stable` and to
/// its newest release. The paths to the releases in between are parts of those. For each target
/// this reports the newest release that has no path.
fn check_paths(catalog: &Catalog, board: &BoardNames, report: &mut Report) {
    let releases = releases_for(catalog, board);
    let mut targets = releases.clone();
    targets.retain(|it| !catalog.blocked.contains(&it.version));
    let newest = targets.first().map(|it| &it.version);
    targets
        .retain(|it| Some(&it.version) == newest || catalog.stable == Ok(Some(it.version.clone())));
    let pruned = catalog
        .pruned
        .iter()
        .filter(|it| board.accepts(it.compatible.as_deref()));
    let starts = releases
        .iter()
        .map(|it| &it.version)
        .chain(pruned.map(|it| &it.version));
    for target in targets {
        let mut paths = starts
            .clone()
            .map(|from| check_path(catalog, board, from, target));
        if let Some(Err(error)) = paths.find(Result::is_err) {
            report.fail(format!(
                "{}: {error:#}",
                describe(&target.version, &board.configured)
            ));
        }
    }
}

fn check_path(
    catalog: &Catalog,
    board: &BoardNames,
    from: &Version,
    to: &CatalogEntry,
) -> Result<()> {
    let running = RunningImage {
        version: from.clone(),
        digest: None,
        kubernetes: None,
        kubelet: None,
        board: board.clone(),
        has_kubernetes: true,
    };
    let kubernetes = catalog
        .kubernetes_of(&running)
        .filter(|it| Kubernetes::is_plausible(*it));
    match catalog.path_to(&running, &to.version, false)? {
        UpgradePath::Images(path) if kubernetes.is_some() && catalog.counts_minors_of(to) => {
            check_steps(kubernetes, &path)
        }
        _ => Ok(()),
    }
}
