//! `slotup catalog DIR stable` and `block` say which release the boards get.

use anyhow::Result;
use log::warn;

use super::boards::{boards_of, releases_for};
use super::paths::warn_of_problems;
use super::store::{CatalogEdit, Folder};
use super::yaml::Node;
use crate::fault::fail;
use crate::release::{Catalog, Version};
use crate::workstation::pack::entry::as_yaml;

pub fn set_stable(folder: &Folder, version: &Version) -> Result<String> {
    let mut edit = folder.edit()?;
    let mut images = edit.catalog.images.iter();
    let Some(version) = images
        .find(|it| it.version == *version)
        .map(|it| it.version.clone())
    else {
        fail!(NotInCatalog, "the catalog has no image of {version}");
    };
    let earlier = edit.catalog.stable.clone().ok().flatten();
    let said = move_stable(&mut edit, &version)?;
    warn_of_problems(&edit.commit(Vec::new())?);
    if let Some(earlier) = earlier.filter(|it| *it > version) {
        warn!("boards that run {earlier} stay on it, unless their OSUpgrade has allowDowngrade");
    }
    Ok(said)
}

/// Sets `stable` in the catalog that is being edited, and returns a line that says so.
pub fn move_stable(edit: &mut CatalogEdit, version: &Version) -> Result<String> {
    check_is_not_blocked(&edit.catalog, version)?;
    if edit.catalog.is_stable(version) {
        return Ok(format!("stable is {version} already\n"));
    }
    edit.document
        .root
        .set(&format!("stable: {}", as_yaml(version)))?;
    Ok(format!("stable is now {version}\n"))
}

pub fn check_is_not_blocked(catalog: &Catalog, version: &Version) -> Result<()> {
    if catalog.blocked.contains(version) {
        fail!(
            VersionBlocked,
            "the catalog blocks {version}; choose another version, or remove this one from `blocked` in {}",
            Catalog::FILE_NAME
        );
    }
    Ok(())
}

/// Blocks a version that the catalog knows. Any other is probably mistyped, and blocking it would
/// leave the bad one on offer.
pub fn block(folder: &Folder, version: &Version) -> Result<String> {
    let mut edit = folder.edit()?;
    if edit.catalog.blocked.contains(version) {
        return Ok(format!("{version} is blocked already\n"));
    }
    if !edit.catalog.mentions(version) {
        fail!(
            NotInCatalog,
            "the catalog has no image of {version}, so nothing was blocked"
        );
    }
    let item = Node::parse(&as_yaml(version))?;
    edit.document.root.list("blocked")?.push(item);
    let catalog = edit.commit(Vec::new())?;
    if catalog.is_stable(version) {
        warn!(
            "{version} is still the stable version, so boards that follow `stable` install nothing \
             until you make another version stable"
        );
    }
    let mut newest =
        boards_of(&catalog).flat_map(|it| releases_for(&catalog, &it).first().copied());
    if newest.any(|it| it.version == *version && it.is_required) {
        warn!("{version} is required, so publish the release that replaces it with --required");
    }
    warn_of_problems(&catalog);
    Ok(format!("{version} is now blocked\n"))
}
