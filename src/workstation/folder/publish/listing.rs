//! Puts a release in the catalog, or adds to the entry that it has there.

use anyhow::Result;
use log::warn;

use super::arguments::PublishArguments;
use super::files::Files;
use crate::release::{ImageMetadata, Signature};
use crate::workstation::folder::boards::{check_all_entries_are_read, describe};
use crate::workstation::folder::promote::{move_stable, warn_of_boards_without_stable};
use crate::workstation::folder::store::CatalogEdit;
use crate::workstation::folder::yaml::Node;
use crate::workstation::pack::entry::{entry, signature_keys};

/// Lists the image with this `metadata`, and gives its new `files` their names. Returns a line for
/// each thing that has changed.
pub fn list(
    mut edit: CatalogEdit,
    mut metadata: ImageMetadata,
    files: Option<Files>,
    arguments: &PublishArguments,
) -> Result<String> {
    check_all_entries_are_read(&edit.catalog)?;
    let (version, board) = (metadata.version.clone(), &metadata.compatible);
    let (name, listed) = (describe(&version, board), &edit.catalog.images);
    let place = listed
        .iter()
        .position(|it| (&it.version, &it.compatible) == (&version, board));
    let old = place.map(|place| &listed[place]);
    let entries = edit.document.root.list("images")?;
    if place.is_none() {
        entries.push(Node::parse("{}")?);
    }
    let (node, mut changes) = (&mut entries[place.unwrap_or(listed.len())], Vec::new());

    // The signatures that the entry has already stay first.
    let kept = old
        .iter()
        .flat_map(|it| &it.signatures)
        .flat_map(|it| it.parse());
    let kept: Vec<Signature> = kept.collect();
    metadata.signatures.retain(|it| !kept.contains(it));
    let has_new_signature = !metadata.signatures.is_empty();
    metadata.signatures.splice(..0, kept);
    if let Some(files) = &files {
        node.set(&entry(&metadata, &files.url))?;
        if !files.delta_items.is_empty() || old.is_some_and(|it| !it.deltas.is_empty()) {
            node.set(&format!("deltas:\n{}", files.delta_items))?;
        }
        changes.extend(
            files
                .drafts
                .iter()
                .map(|(_, path)| format!("wrote {}", path.display())),
        );
    }
    if old.is_some() && has_new_signature {
        // Boards may be downloading the image, so its header stays as it is.
        node.set(&signature_keys(&metadata.signatures))?;
        for key in &metadata.signers {
            node.list("signers")?.push(Node::parse(&key.to_string())?);
        }
        changes.push(format!("added a signature to {name}"));
    }
    if let Some(kubernetes) = arguments.kubernetes
        && old.is_none_or(|it| it.declared_kubernetes != Some(kubernetes))
    {
        node.set(&format!("kubernetes: {kubernetes}"))?;
        changes.push(format!("{name} holds Kubernetes {kubernetes}"));
    }
    if arguments.required && old.is_none_or(|it| !it.is_required) {
        node.set("required: true")?;
        changes.push(format!("{name} is now required"));
    }
    changes.push(match old {
        None => format!("published {name}"),
        Some(_) => format!("{name} was published already"),
    });

    let mut said = changes.join("\n") + "\n";
    match edit.catalog.stable.clone().ok().flatten() {
        _ if !arguments.stable => {}
        // An old job that is run again must not take the boards' stable release back.
        Some(stable) if place.is_some() && stable > version => {
            warn!(
                "stable stays at the later {stable}; `slotup catalog DIR stable` can move it back"
            )
        }
        _ => said += &move_stable(&mut edit, &version)?,
    }
    let drafts = files.map(|it| it.drafts).unwrap_or_default();
    warn_of_boards_without_stable(&edit.commit(drafts)?);
    Ok(said)
}
