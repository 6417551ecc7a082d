//! Which OSUpgrade counts for this node, and which image comes next.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::action::{Action, Next};
use super::{Facts, Origin};
use crate::boot::{Record, Requester, SlotState};
use crate::cluster::{IMAGE_LABEL, KUBERNETES_LABEL, Node, Upgrade, VERSION_LABEL};
use crate::fault::{Because, Reason, fail};
use crate::image::delta::{Offer, Offers};
use crate::release::{
    Digest, Image, Installed, Kubernetes, Labels, ListedDelta, Spec, UpgradePath, Version,
    VersionRef,
};
use crate::slot::Slot;
use crate::source::Location;
use crate::text;

/// The next image on the path.
#[derive(Clone, PartialEq)]
pub struct Target {
    pub slot: Slot,
    /// The record that the slot gets.
    pub request: Record,
    pub source: Location,
    /// Where the catalog that lists the image lies, unless it is inline.
    pub catalog: Option<Location>,
    pub deltas: Offers,
    /// This image's entry in the catalog, and those that follow it.
    pub path: Vec<Image>,
    /// The slot is read first, and nothing is fetched if it holds the image.
    pub may_be_there: bool,
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} in slot {}", self.request.name(), self.slot)
    }
}

/// An OSUpgrade, as it applies to this board.
pub struct Planned<'a> {
    pub upgrade: &'a Upgrade,
    pub spec: &'a Spec,
    pub version: Version,
    pub plan: UpgradePath,
    /// Of the running image, if anything says it.
    pub kubernetes: Option<Kubernetes>,
    /// By its record or, for a factory image, by the catalog.
    pub digest: Option<Digest>,
}

pub fn labels(facts: &Facts) -> Next<Labels> {
    Ok(match &facts.setup.origin {
        Origin::Cluster => facts.node()?.labels.clone(),
        Origin::Document { host_name, .. } => {
            [("kubernetes.io/hostname".into(), host_name.clone())].into()
        }
    })
}

/// Of those that select a node with these labels, the newest counts.
pub fn newest_selecting<'a>(facts: &'a Facts, labels: &Labels) -> Next<Option<&'a Upgrade>> {
    for upgrade in facts.upgrades()?.iter().rev() {
        if readable(&upgrade.selector)?.matches(labels) {
            return Ok(Some(upgrade));
        }
    }
    Ok(None)
}

fn readable<T>(part: &Result<T, String>) -> Next<&T> {
    let invalid = |flaw| Action::Fail(Reason::InvalidSpec.cause(flaw));
    part.as_ref().map_err(invalid)
}

pub fn plan<'a>(facts: &'a Facts, upgrade: &'a Upgrade) -> Next<Planned<'a>> {
    let spec = readable(&upgrade.spec)?;
    let catalog = facts.catalog(&spec.catalog)?;
    let name_catalog = |error: anyhow::Error| match (Reason::of(&error), &spec.catalog.url) {
        (Reason::InvalidCatalog, Some(url)) => Action::fail(error.context(text::redact(url))),
        _ => Action::fail(error),
    };
    let version = catalog.resolve(&spec.version).map_err(name_catalog)?;
    let installed = installed(facts).map_err(Action::fail)?;
    let plan = catalog.path_to(&installed, &version, spec.allow_downgrade);
    Ok(Planned {
        upgrade,
        spec,
        version,
        plan: plan.map_err(name_catalog)?,
        kubernetes: catalog.kubernetes_of(&installed),
        digest: catalog.digest_of(&installed),
    })
}

/// The OSUpgrade that would take the node over at the end of `path`, and send
/// it up again. Selectors on slotup's own labels can make such a circle, and every
/// circle has a step that does not go up.
pub fn rival<'a>(facts: &'a Facts, planned: &Planned, path: &[Image]) -> Next<Option<&'a Upgrade>> {
    let running = facts.board.running_version();
    let Some(last) = path
        .last()
        .filter(|last| running.as_ref() >= Some(&last.version))
    else {
        return Ok(None);
    };
    let mut labels = labels(facts)?;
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
        other.uid != planned.upgrade.uid && !other.spec.as_deref().is_ok_and(goes_no_higher)
    }))
}

/// `path` is never empty.
pub fn first_of(facts: &Facts, planned: &Planned, path: &[Image]) -> Result<Target> {
    let origin = &facts.setup.origin;
    let is_cluster = matches!(origin, Origin::Cluster);
    let uses_kubeadm = facts.setup.has_kubeadm && is_cluster;
    if uses_kubeadm {
        check_steps(planned.kubernetes, path)?;
    }
    // Whatever came over the network may name no file on the board.
    let catalog = planned
        .spec
        .catalog
        .url
        .as_ref()
        .map(|url| origin.locate(url));
    let locate = |url: &str| match &catalog {
        Some(Ok(catalog)) if catalog.is_remote() => Origin::Cluster.locate(url),
        _ => origin.locate(url),
    };
    let source_of = |image: &Image| {
        locate(&image.url)
            .with_context(|| format!("the url of {}", image.version))
            .because(Reason::InvalidCatalog)
    };
    // A later step's bad URL is better found before the first reboot.
    let mut sources = path.iter().map(source_of).collect::<Result<Vec<_>>>()?;
    let (image, inside) = (&path[0], path[0].kubernetes());
    let request = Record {
        version: Some(image.version.clone()),
        digest: Some(image.checksum),
        size: image.size,
        kubernetes: inside.filter(|_| inside != image.version.kubernetes()),
        is_kubeadm_due: uses_kubeadm && inside != planned.kubernetes
            || is_cluster && facts.board.is_kubeadm_pending(),
        by: Some(if is_cluster {
            Requester::Cluster
        } else {
            Requester::File
        }),
        upgrade: is_cluster.then_some(planned.upgrade.tag),
        nonce: Some(planned.spec.nonce()),
        ..Record::new(SlotState::Writing)
    };
    let offer = |delta: &Result<ListedDelta, String>| {
        let delta = delta.as_ref()?;
        Ok(Offer {
            from: delta.from.clone(),
            source: locate(&delta.url).map_err(|error| format!("{error:#}"))?,
            is_likely: match planned.digest.zip(delta.from_checksum) {
                Some((running, its)) => running == its,
                None => facts.board.running_version().as_ref() == Some(&delta.from),
            },
        })
    };
    Ok(Target {
        slot: facts.spare(),
        request,
        source: sources.swap_remove(0),
        deltas: image.deltas.iter().map(offer).collect(),
        catalog: catalog.transpose()?,
        path: path.into(),
        may_be_there: false,
    })
}

/// The request to run kubeadm for the image that runs.
pub fn of_running(facts: &Facts, planned: &Planned) -> Record {
    let version = facts.board.running_version();
    let is_implied =
        |inside: &Kubernetes| version.as_ref().and_then(Version::kubernetes) == Some(*inside);
    Record {
        kubernetes: planned.kubernetes.filter(|inside| !is_implied(inside)),
        version,
        digest: planned.digest,
        is_kubeadm_due: facts.board.is_kubeadm_deferred(),
        upgrade: Some(planned.upgrade.tag),
        nonce: Some(planned.spec.nonce()),
        ..Record::new(SlotState::Good)
    }
}

impl Origin {
    pub fn of_document(from: &Location, host_name: String) -> Self {
        let path = match from {
            Location::Url(_) | Location::Oci(_) => None,
            Location::File(path) => Some(path.clone()),
            Location::Stdin => Some("".into()),
        };
        Self::Document { path, host_name }
    }

    /// Only a document on this board may name files, which are then relative to it.
    pub fn locate(&self, url: &str) -> Result<Location> {
        let Self::Document {
            path: Some(document),
            ..
        } = self
        else {
            return Location::remote(url.trim());
        };
        Ok(match url.trim().parse()? {
            Location::Stdin => bail!("\"-\" is neither a file nor a URL"),
            Location::File(path) => Location::File(Path::with_file_name(document, path)),
            url => url,
        })
    }
}

fn installed(facts: &Facts) -> Result<Installed> {
    let Some(version) = facts.board.running_version() else {
        fail!(
            UnknownVersion,
            "the running version is unknown: IMAGE_VERSION in /etc/os-release, or without \
             one VERSION_ID, is no version such as v1.34.3 or 2026.02; `slotup install` needs \
             none there"
        );
    };
    let record = facts.board.running_record();
    // Until it has reported in this boot, the Node may still show another image's.
    let node = facts.node().ok().filter(|_| facts.setup.has_kubeadm);
    let node = node.filter(|node| node.boot == Some(facts.board.boot.id));
    Ok(Installed {
        kubelet: node.and_then(|node| node.kubelet),
        version,
        digest: record.and_then(|record| record.digest),
        kubernetes: record.and_then(|record| record.kubernetes),
        board: facts.setup.board_names.clone(),
    })
}

/// kubeadm would refuse only after the reboot, when it is too late.
fn check_steps(mut from: Option<Kubernetes>, path: &[Image]) -> Result<()> {
    for image in path {
        let Some(to) = image.kubernetes().filter(|&to| to <= Kubernetes::LAST) else {
            fail!(
                InvalidCatalog,
                "this node has kubeadm, so the catalog's entry for {} needs the key `kubernetes`, \
                 such as v1.34.3",
                image.version
            );
        };
        let Some(from) = from.replace(to) else {
            fail!(
                UnknownVersion,
                "the running version does not say which Kubernetes it holds, and nor has the \
                 kubelet; list it in the catalog, with the key `kubernetes`"
            );
        };
        if !(0..=1).contains(&to.minor.ahead_of(from.minor)) {
            fail!(
                NoUpgradePath,
                "{} would take Kubernetes from {} to {}, and kubeadm can neither skip a minor nor go back one",
                image.version,
                from.minor,
                to.minor
            );
        }
    }
    Ok(())
}
