//! Puts a release in the catalog, or adds to the entry that it has there.

use std::path::Path;

use anyhow::{Context, Result};
use log::warn;
use serde_json::json;

use super::files::Files;
use crate::release::{Catalog, CatalogEntry, ImageMetadata, Signature, Version};
use crate::text;
use crate::workstation::folder::boards::{check_all_entries_are_read, describe};
use crate::workstation::folder::paths::warn_of_problems;
use crate::workstation::folder::promote::move_stable;
use crate::workstation::folder::store::{CatalogEdit, Drafts, file_name_in};
use crate::workstation::folder::yaml::Node;
use crate::workstation::pack::entry::{signature_keys, signers_key};

/// Lists a new release with this `entry`, and gives its files their names. Returns a line for each
/// thing that has changed.
pub fn add(files: &Files, metadata: &ImageMetadata, entry: &str, drafts: Drafts) -> Result<String> {
    let mut edit = files.folder.edit()?;
    let mut node = Node::parse(entry)?;
    let name = describe(&metadata.version, &metadata.compatible);
    let said = set_options(files, &mut node, None, &name)? + &format!("published {name}\n");
    edit.document.root.list("images")?.push(node);
    finish(files, edit, drafts, &said)
}

/// Adds to the entry of a release that is listed already, and puts its restored files in place.
/// Returns a line for each thing that has changed.
pub fn update(files: &Files, metadata: &ImageMetadata, drafts: Drafts) -> Result<String> {
    let mut edit = files.folder.edit()?;
    // The places of the entries are those in the document only if no entry was skipped.
    check_all_entries_are_read(&edit.catalog)?;
    let name = describe(&metadata.version, &metadata.compatible);
    let mut listed = edit.catalog.images.iter().enumerate();
    let (place, old) = listed
        .find(|(_, it)| (&it.version, &it.compatible) == (&metadata.version, &metadata.compatible))
        .with_context(|| format!("{name} has just been removed from the catalog"))?;
    let node = &mut edit.document.root.list("images")?[place];

    let mut said = set_options(files, node, Some(old), &name)?;
    let listed = Vec::from_iter(old.signatures.iter().flat_map(|it| it.parse::<Signature>()));
    if metadata.signatures.iter().any(|it| !listed.contains(it)) {
        // Boards may be downloading the image, so its header stays as it is.
        node.set(&format!("size: {}", metadata.size))?;
        node.set(&(signature_keys(&metadata.signatures) + &signers_key(&metadata.signers)))?;
        said += &format!("added a signature to {name}\n");
        warn_of_new_keys(&edit.catalog, old, metadata);
    }
    said += &set_url(files, node, &old.url, &drafts)?;
    for (index, delta) in old.deltas.iter().enumerate().rev() {
        let Ok(delta) = delta else { continue };
        // A delta that the folder lacks may still be on its server.
        let is_gone = !files.folder.is_on_server(&delta.url)
            && files.lost(&delta.url).is_some_and(|it| !has(&drafts, &it));
        let deltas = node.list("deltas")?;
        if is_gone {
            deltas.remove(index);
            said += &format!("the lost delta from {} is no longer listed\n", delta.from);
        } else {
            said += &set_url(files, &mut deltas[index], &delta.url, &drafts)?;
        }
    }
    said += &format!("{name} was published already\n");
    finish(files, edit, drafts, &said)
}

fn has(drafts: &Drafts, path: &Path) -> bool {
    drafts.iter().any(|(_, it)| it == path)
}

/// Warns if a signed release gets the signature of a key that has signed no earlier one. From then
/// on, the check of the upgrade paths assumes that the release's boards have that key.
fn warn_of_new_keys(catalog: &Catalog, old: &CatalogEntry, new: &ImageMetadata) {
    let version = &old.version;
    let listed = catalog.images.iter().map(|it| (&it.version, &it.signers));
    let pruned = catalog.pruned.iter().map(|it| (&it.version, &it.signers));
    let so_far = listed.chain(pruned).filter(|(its, _)| *its <= version);
    let keys = Vec::from_iter(so_far.flat_map(|(_, keys)| keys));
    if !old.signers.is_empty() && new.signers.iter().any(|it| !keys.contains(&it)) {
        warn!(
            "a signature gives no board a key; unless the image of {version} has the new public \
             key, its boards need a required release that holds the new key and is signed by the old"
        );
    }
}

/// Warns if this release is required for some boards and not for others. Each board's entry decides
/// that for itself, so --required is easily forgotten.
fn warn_if_partly_required(catalog: &Catalog, version: &Version) {
    let images = catalog.images.iter().filter(|it| it.version == *version);
    if images.clone().any(|it| it.is_required) {
        for image in images.filter(|it| !it.is_required) {
            warn!(
                "{} can be skipped, although it is required for another board; to change that, \
                 publish it again with --required",
                describe(version, &image.compatible)
            );
        }
    }
}

/// Sets the keys of `--kubernetes` and `--required` in the `entry`, unless the `old` one has them.
fn set_options(
    files: &Files,
    entry: &mut Node,
    old: Option<&CatalogEntry>,
    name: &str,
) -> Result<String> {
    let mut said = String::new();
    if let Some(kubernetes) = files.arguments.kubernetes
        && old.is_none_or(|it| it.declared_kubernetes != Some(kubernetes))
    {
        entry.set(&format!("kubernetes: {kubernetes}"))?;
        said += &format!("{name} holds Kubernetes {kubernetes}\n");
    }
    if files.arguments.required && old.is_none_or(|it| !it.is_required) {
        entry.set("required: true")?;
        said += &format!("{name} is now required\n");
    }
    Ok(said)
}

/// Moves a file of the folder from the `old` URL to the address of `--url`, if that is given.
fn set_url(files: &Files, item: &mut Node, old: &str, drafts: &Drafts) -> Result<String> {
    let Some(name) = file_name_in(old).filter(|_| files.arguments.url.is_some()) else {
        return Ok(String::new());
    };
    let path = files.folder.path.join(&name);
    let is_ours = has(drafts, &path) || files.folder.file_at(old) == Some(path);
    let url = files.arguments.url_of(&name);
    if !is_ours || url == old {
        return Ok(String::new());
    }
    item.set(&format!("url: {}", text::json(&json!(url))))?;
    Ok(format!("{name} is now listed under --url\n"))
}

/// Applies `--stable`, and commits the change. Returns all its lines, of which `said` is a part.
fn finish(files: &Files, mut edit: CatalogEdit, drafts: Drafts, said: &str) -> Result<String> {
    let written = drafts
        .iter()
        .map(|(_, path)| format!("wrote {}\n", path.display()));
    let mut said = String::from_iter(written) + said;
    let version = &files.arguments.input.version;
    match edit.catalog.stable.clone().ok().flatten() {
        _ if !files.arguments.stable => {}
        // Neither a fix for an old branch nor an old job that runs again may take `stable` back.
        Some(stable) if stable > *version && !edit.catalog.blocked.contains(&stable) => {
            warn!(
                "stable stays at the later {stable}; `slotup catalog DIR stable` can move it back"
            )
        }
        _ => said += &move_stable(&mut edit, version)?,
    }
    let catalog = edit.commit(drafts)?;
    warn_if_partly_required(&catalog, version);
    warn_of_problems(&catalog);
    Ok(said)
}
