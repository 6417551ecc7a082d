//! Which OSUpgrade applies to this node, and which images it leads through.

use anyhow::Result;

use super::fact::{Known, Unknown};
use super::facts::Facts;
use crate::cluster::{IMAGE_LABEL, KUBERNETES_LABEL, Node, Upgrade, VERSION_LABEL};
use crate::fault::{Reason, fail};
use crate::release::{
    CatalogEntry, Digest, Kubernetes, Labels, RunningImage, Spec, Tag, UpgradePath, Version,
    VersionRef,
};
use crate::text;

/// An OSUpgrade, resolved for this board by its catalog.
pub struct Resolved<'a> {
    pub upgrade: &'a Upgrade,
    pub spec: &'a Spec,
    /// The version that the spec asks for, with `stable` looked up.
    pub version: Version,
    /// A tag of the checksums that the catalog has for that version.
    pub images: Tag,
    pub path: UpgradePath,
    /// The Kubernetes version in the running image, if anything says what it is.
    pub kubernetes: Option<Kubernetes>,
    /// The digest of the running image, by its slot record or, for a factory image, by the catalog.
    pub digest: Option<Digest>,
}

/// Returns the OSUpgrade that applies to this node: the newest of those that select it.
pub fn current(facts: &Facts) -> Known<Option<&Upgrade>> {
    newest_selecting(facts, &facts.labels()?)
}

fn newest_selecting<'a>(facts: &'a Facts, labels: &Labels) -> Known<Option<&'a Upgrade>> {
    for upgrade in facts.upgrades()?.iter().rev() {
        if valid(&upgrade.selector)?.matches(labels) {
            return Ok(Some(upgrade));
        }
    }
    Ok(None)
}

/// Returns a part of an OSUpgrade's spec, unless that could not be parsed.
pub(super) fn valid<T>(part: &Result<T, String>) -> Known<&T> {
    let invalid = |problem| Unknown::Invalid(Reason::InvalidSpec.cause(problem));
    part.as_ref().map_err(invalid)
}

/// Looks up in its catalog what `upgrade` means for this board.
pub fn resolve<'a>(facts: &'a Facts, upgrade: &'a Upgrade) -> Known<Resolved<'a>> {
    let spec = valid(&upgrade.spec)?;
    let catalog = facts.catalog(&spec.catalog)?;
    let invalid = |error: anyhow::Error| match (Reason::of(&error), &spec.catalog.url) {
        (Reason::InvalidCatalog, Some(url)) => {
            Unknown::Invalid(error.context(text::redact(url)).into())
        }
        _ => Unknown::Invalid(error.into()),
    };
    let version = catalog.resolve(&spec.version).map_err(invalid)?;
    let installed = installed(facts).map_err(invalid)?;
    let path = catalog.path_to(&installed, &version, spec.allow_downgrade);
    Ok(Resolved {
        upgrade,
        spec,
        images: catalog.images_tag(&version),
        version,
        path: path.map_err(invalid)?,
        kubernetes: catalog.kubernetes_of(&installed),
        digest: catalog.digest_of(&installed),
    })
}

/// Returns another OSUpgrade that would select the node at the end of `path`, and send it up again.
///
/// Selectors on slotup's own labels can send a node round in such a circle. Every circle has a step
/// that does not go up, so only those steps are checked.
pub(super) fn rival<'a>(
    facts: &'a Facts,
    resolved: &Resolved,
    path: &[CatalogEntry],
) -> Known<Option<&'a Upgrade>> {
    let running = facts.board.running_version();
    let does_not_go_up = |last: &&CatalogEntry| running.as_ref() >= Some(&last.version);
    let Some(last) = path.last().filter(does_not_go_up) else {
        return Ok(None);
    };
    let mut labels = facts.labels()?;
    labels.insert(VERSION_LABEL.into(), last.version.as_label());
    labels.insert(IMAGE_LABEL.into(), Node::image_label(last.checksum));
    if let Some(inside) = last.kubernetes().filter(|_| facts.setup.has_kubeadm) {
        labels.insert(KUBERNETES_LABEL.into(), inside.to_string());
    }
    let goes_no_higher = |spec: &Spec| {
        matches!(&spec.version, VersionRef::Exactly(its) if *its <= last.version)
            && running.as_ref() != Some(&last.version)
    };
    Ok(newest_selecting(facts, &labels)?.filter(|other| {
        other.uid != resolved.upgrade.uid && !other.spec.as_deref().is_ok_and(goes_no_higher)
    }))
}

/// Returns a tag of the image in the spare slot and the `retryNonce` that is asked for now.
pub(super) fn attempt(facts: &Facts) -> Option<Tag> {
    let nonce = current(facts).ok()??.spec.as_ref().ok()?.nonce();
    let digest = facts.board.records[facts.spare()].as_ref()?.digest?;
    Some(Tag::of(&format!("{digest} {nonce}")))
}

fn installed(facts: &Facts) -> Result<RunningImage> {
    let Some(version) = facts.board.running_version() else {
        fail!(
            UnknownVersion,
            "the running version is unknown: IMAGE_VERSION in /etc/os-release, or without \
             one VERSION_ID, is no version such as v1.34.3 or 2026.02; `slotup install` works \
             without it"
        );
    };
    let record = facts.board.running_record();
    // Until the kubelet has reported in this boot, the Node may show another image's version.
    let node = facts.node().ok().filter(|_| facts.setup.has_kubeadm);
    let node = node.filter(|node| node.boot == Some(facts.board.boot.id));
    Ok(RunningImage {
        kubelet: node.and_then(|node| node.kubelet),
        version,
        digest: record.and_then(|record| record.digest),
        kubernetes: record.and_then(|record| record.kubernetes),
        board: facts.setup.board_names.clone(),
        has_kubernetes: facts.follows_cluster() || facts.setup.has_kubernetes,
    })
}
