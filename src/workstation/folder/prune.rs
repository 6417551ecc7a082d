//! `slotup catalog DIR prune` deletes the old releases that no upgrade path needs.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use log::{info, warn};
use serde_json::json;

use super::boards::{boards_of, check_all_entries_are_read, describe, releases_for};
use super::store::Folder;
use super::yaml::Node;
use crate::fault::fail;
use crate::image::Format;
use crate::release::{Catalog, CatalogEntry, Digest};
use crate::text;
use crate::workstation::pack::entry::{as_yaml, signers_key};
use crate::workstation::pack::open_file;

/// Takes the old releases out of the catalog, and only then deletes their files.
pub fn run(folder: &Folder, keep: usize) -> Result<String> {
    // Like `publish`, this takes the lock of the files before that of the catalog.
    let _files = folder.lock_files()?;
    let mut edit = folder.edit()?;
    check_all_entries_are_read(&edit.catalog)?;
    if let Err(problem) = &edit.catalog.stable {
        fail!(InvalidCatalog, "correct the catalog first: {problem}");
    }
    let needed = needed(&edit.catalog, keep);
    let (root, mut removed) = (&mut edit.document.root, Vec::new());
    // No entry was skipped, so the images have the same places in the catalog as in the document.
    for (place, image) in edit.catalog.images.iter().enumerate() {
        if !needed.contains(&image) {
            root.list("images")?.remove(place - removed.len());
            root.list("pruned")?.push(pruned_entry(image)?);
            removed.push(image.clone());
        }
    }

    let catalog = edit.commit(Vec::new())?;
    let listed = folder
        .listed_files(&catalog)
        .flat_map(|it| it.canonicalize());
    let (listed, mut said, mut freed) = (HashSet::from_iter(listed), String::new(), 0);
    for image in &removed {
        for path in image.urls().filter_map(|url| folder.file_at(url)) {
            freed += delete(folder, &path, image.checksum, &listed)?;
        }
        said += &format!("removed {}\n", describe(&image.version, &image.compatible));
    }
    let kept = catalog.images.len();
    Ok(said
        + &format!(
            "kept {kept} of {} images, and freed {}\n",
            kept + removed.len(),
            ByteSize(freed)
        ))
}

/// Returns each image that some board may still install.
///
/// That is each board's newest `keep` releases, `stable`, and every release that an upgrade path
/// depends on. A board may be running any old release, so every path counts. Blocked releases among
/// the newest stay, but are not counted.
fn needed<'a>(catalog: &'a Catalog, keep: usize) -> Vec<&'a CatalogEntry> {
    let mut needed = Vec::new();
    let mut need = |image: &'a CatalogEntry, reason: &str| {
        if !needed.contains(&image) {
            needed.push(image);
            let name = describe(&image.version, &image.compatible);
            info!("keeping {name}, because {reason}");
        }
    };
    for board in boards_of(catalog) {
        let (mut minors, mut keys) = (HashSet::new(), HashSet::new());
        // These are the unblocked releases that are newer than the one in hand.
        let mut newer = Vec::<&CatalogEntry>::new();
        for image in releases_for(catalog, &board) {
            if catalog.is_stable(&image.version) {
                need(image, "it is stable");
            }
            if newer.len() < keep {
                need(image, "it is among the newest");
            }
            if catalog.blocked.contains(&image.version) {
                if let Some(&next) = newer.last().filter(|_| image.is_required) {
                    need(next, "it follows a required release that is blocked");
                }
                continue;
            }
            let kubernetes = image
                .kubernetes()
                .filter(|_| catalog.counts_minors_of(image));
            if kubernetes.is_some_and(|it| minors.insert(it.minor)) {
                need(image, "upgrade paths go through its Kubernetes minor");
            }
            for key in &image.signers {
                if keys.insert(key) {
                    need(
                        image,
                        "it is the last release that one of its keys has signed",
                    );
                }
            }
            // Nothing says which key has made a signature of `--signature`.
            let has_fewer = |next: &&CatalogEntry| next.signatures.len() < image.signatures.len();
            if !image.are_signers_known() && newer.last().is_some_and(has_fewer) {
                need(image, "it has more signatures than the next release");
            }
            newer.push(image);
        }
    }
    for image in catalog.images.iter().filter(|it| it.is_required) {
        need(image, "it is required");
    }
    needed
}

/// Returns the item of `pruned` for `image`. It keeps another image from being published under that
/// version, and tells a board that still runs the image which Kubernetes it has.
fn pruned_entry(image: &CatalogEntry) -> Result<Node> {
    let (version, checksum) = (as_yaml(&image.version), image.checksum);
    let mut item = format!("version: {version}\nchecksum: sha256:{checksum}\n");
    if let Some(board) = &image.compatible {
        item += &format!("compatible: {}\n", text::json(&json!(board)));
    }
    if let Some(kubernetes) = image.declared_kubernetes {
        item += &format!("kubernetes: {kubernetes}\n");
    }
    Node::parse(&(item + &signers_key(&image.signers)))
}

/// Deletes a file of the image with this `digest`, and returns its length. A catalog can name any
/// file, so one is deleted only if it lies in the folder, is no longer `listed`, and says itself
/// that it is this image or a delta to it.
fn delete(folder: &Folder, path: &Path, digest: Digest, listed: &HashSet<PathBuf>) -> Result<u64> {
    let Some(real) = path.canonicalize().ok().filter(|it| !listed.contains(it)) else {
        return Ok(0);
    };
    let declared = || {
        let mut opened = open_file(path, Format::Detected).ok()?;
        let of_delta = opened.read_as_delta().ok()?.map(|it| it.header.digest);
        of_delta.or(opened.metadata().map(|it| it.digest))
    };
    if !real.starts_with(folder.path.canonicalize()?)
        || !real.is_file()
        || declared() != Some(digest)
    {
        warn!(
            "{} is not a file that slotup has published here, so it stays",
            path.display()
        );
        return Ok(0);
    }
    let length = real.metadata()?.len();
    fs::remove_file(path).with_context(|| format!("cannot delete {}", path.display()))?;
    Ok(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(head: &str, entries: &[&str], keep: usize) -> String {
        let checksum = Digest::of("");
        let images = entries
            .iter()
            .map(|it| format!("- {{url: u, checksum: {checksum}, version: {it}}}\n"));
        let catalog = Catalog::parse(&format!("{head}\nimages:\n{}", String::from_iter(images)));
        let catalog = catalog.unwrap();
        let kept = needed(&catalog, keep).into_iter();
        let mut kept = Vec::from_iter(kept.map(|it| describe(&it.version, &it.compatible)));
        kept.sort();
        kept.join(", ")
    }

    #[test]
    fn the_newest_the_stable_and_the_required_releases_stay() {
        let entries = [
            "1.0.0",
            "1.1.0, required: true",
            "1.2.0",
            "1.3.0",
            "1.4.0",
            "1.5.0",
        ];
        let kept = kept("stable: 1.2.0\nblocked: [1.5.0]", &entries, 1);
        assert_eq!(kept, "v1.1.0, v1.2.0, v1.4.0, v1.5.0");
    }

    #[test]
    fn the_last_unblocked_release_of_each_kubernetes_minor_stays() {
        let entries = ["1.32.1", "1.32.2", "1.33.0", "1.33.1", "1.34.0", "1.34.1"];
        assert_eq!(
            kept("blocked: [1.33.1]", &entries, 1),
            "v1.32.2, v1.33.0, v1.34.1"
        );
        assert_eq!(kept("stepping: direct", &entries, 1), "v1.34.1");
    }

    #[test]
    fn the_release_after_a_blocked_and_required_one_stays() {
        let entries = [
            "1.0.0, required: true",
            "1.0.1",
            "1.0.2",
            "1.0.3",
            "1.0.4, required: true",
        ];
        assert_eq!(
            kept("blocked: [1.0.0, 1.0.1]", &entries, 1),
            "v1.0.0, v1.0.2, v1.0.4"
        );
    }

    #[test]
    fn each_board_keeps_its_own_newest_releases() {
        let entries = [
            "1.0.0, compatible: a",
            "1.0.1",
            "1.0.2, compatible: b",
            "1.0.3, compatible: b",
        ];
        let kept = kept("", &entries, 2);
        assert_eq!(
            kept,
            r#"v1.0.0 for "a", v1.0.1, v1.0.2 for "b", v1.0.3 for "b""#
        );
    }
}
