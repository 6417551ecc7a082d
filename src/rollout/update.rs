//! The update that the phases up to the arming work towards.

use anyhow::{Context, Result};

use super::action::Target;
use super::fact::Known;
use super::facts::Facts;
use super::selection::Resolved;
use crate::boot::{Record, Requester, SlotState};
use crate::cluster::{Peer, Peers};
use crate::fault::{Because, Reason};
use crate::image::delta::DeltaOffer;
use crate::kubeadm::versions;
use crate::release::{CatalogEntry, Kubernetes, Version};

/// One change to the node that an OSUpgrade asks for, and for which the node needs its turn.
pub struct Update<'a> {
    /// The OSUpgrade that asks for the change, with its spec.
    pub resolved: Resolved<'a>,
    pub work: Work,
}

/// The two kinds of [`Update`].
pub enum Work {
    /// Install this image, and reboot into it.
    Install(Box<Target>),
    /// Run kubeadm for the image that is running already. This needs no drain and no reboot.
    Kubeadm {
        /// The record that the running slot gets.
        request: Box<Record>,
        version: Kubernetes,
    },
}

impl Update<'_> {
    /// Returns the record of the image that the update is about.
    pub fn request(&self) -> &Record {
        match &self.work {
            Work::Install(target) => &target.request,
            Work::Kubeadm { request, .. } => request,
        }
    }

    /// Returns the image to install, unless the update only runs kubeadm.
    pub fn target(&self) -> Option<&Target> {
        match &self.work {
            Work::Install(target) => Some(target),
            Work::Kubeadm { .. } => None,
        }
    }

    /// Whether the update installs an earlier version than the one that is running.
    pub fn goes_back(&self, facts: &Facts) -> bool {
        self.target().is_some() && self.request().version < facts.board.running_version()
    }

    /// Whether a node that does not work goes back to an earlier version. It waits for nothing that
    /// the bad image may have broken, or a site that is down would stay down.
    pub fn is_rescue(&self, facts: &Facts) -> Known<bool> {
        Ok(self.goes_back(facts)
            && facts.follows_cluster()
            && (facts.is_down() || !facts.node()?.is_ready))
    }

    /// Returns the Kubernetes version of the image, if its record is to say that kubeadm is due.
    pub fn kubeadm_version(&self) -> Option<Kubernetes> {
        let request = self.request();
        let version = request.kubernetes_inside();
        version.filter(|_| request.is_kubeadm_due)
    }
}

/// Returns the first image of `path`, which is never empty, as a target for the spare slot. Fails
/// if any later step of the path is sure to fail, so that this is found before the first reboot.
pub fn first_image(facts: &Facts, resolved: &Resolved, path: &[CatalogEntry]) -> Result<Target> {
    let origin = &facts.setup.origin;
    if facts.setup.has_kubeadm && facts.follows_cluster() {
        versions::check_steps(resolved.kubernetes, path)?;
    }
    let locate = |url: &str| origin.locate_listed(&resolved.spec.catalog, url);
    let source_of = |image: &CatalogEntry| {
        locate(&image.url)
            .with_context(|| format!("the url of {}", image.version))
            .because(Reason::InvalidCatalog)
    };
    let mut sources = path.iter().map(source_of).collect::<Result<Vec<_>>>()?;
    let running = facts.board.running_version();
    Ok(Target {
        slot: facts.spare(),
        request: record_of_new_image(facts, resolved, &path[0]),
        source: sources.swap_remove(0),
        deltas: DeltaOffer::all_of(&path[0], &locate, running.as_ref(), resolved.digest),
        catalog: origin.locate_catalog(&resolved.spec.catalog)?,
        path: path.into(),
        may_be_in_slot: false,
    })
}

/// Adds to the `request` for an earlier version what sets such an update apart from one that goes
/// up.
pub fn note_going_back(facts: &Facts, request: &mut Record) -> Known<()> {
    let is_earlier = request.version < facts.board.running_version();
    let Some(version) = request
        .version
        .clone()
        .filter(|_| is_earlier && facts.follows_cluster())
    else {
        return Ok(());
    };
    let (node, spare) = (facts.node()?, facts.board.records[facts.spare()].as_ref());
    let spare = spare.filter(|spare| spare.is_same_image(request));
    // The image needs no test if this node has run it, if the node is down anyway, or if another
    // node runs it. A node that a rollout has given the image may be its canary, and does not
    // count.
    let is_run_elsewhere = || -> Known<bool> {
        let completed = request
            .digest
            .map(|it| facts.peers(&Peers::Completed(it)))
            .transpose()?;
        let counts = |peer: &Peer| {
            peer.is_ready
                && peer.name != node.name
                && !completed
                    .unwrap_or_default()
                    .iter()
                    .any(|it| it.name == peer.name)
        };
        Ok(facts.peers(&Peers::Running(version))?.iter().any(counts))
    };
    request.is_return = spare.is_some_and(|it| it.state == SlotState::Good || it.is_return)
        || !node.is_ready
        || is_run_elsewhere()?;
    // kubeadm refuses to run until all control planes are Ready, so it has to come after all of
    // them.
    if node.is_in_quorum() && !node.is_ready && request.is_kubeadm_due {
        (request.is_kubeadm_due, request.is_kubeadm_deferred) = (false, true);
    }
    Ok(())
}

fn record_of_new_image(facts: &Facts, resolved: &Resolved, image: &CatalogEntry) -> Record {
    let (inside, is_by_cluster) = (image.kubernetes(), facts.follows_cluster());
    let changes_kubernetes = facts.setup.has_kubeadm && inside != resolved.kubernetes;
    Record {
        version: Some(image.version.clone()),
        digest: Some(image.checksum),
        size: image.size,
        kubernetes: inside.filter(|_| inside != image.version.kubernetes()),
        is_kubeadm_due: is_by_cluster && (changes_kubernetes || facts.board.is_kubeadm_pending()),
        by: Some(match is_by_cluster {
            true => Requester::Cluster,
            false => Requester::File,
        }),
        upgrade: is_by_cluster.then_some(resolved.upgrade.tag),
        nonce: Some(resolved.spec.nonce()),
        ..Record::new(SlotState::Writing)
    }
}

/// Returns the request to run kubeadm for the running image.
pub fn record_of_running_image(facts: &Facts, resolved: &Resolved) -> Record {
    let version = facts.board.running_version();
    let is_implied =
        |inside: &Kubernetes| version.as_ref().and_then(Version::kubernetes) == Some(*inside);
    Record {
        kubernetes: resolved.kubernetes.filter(|inside| !is_implied(inside)),
        version,
        digest: resolved.digest,
        is_kubeadm_due: facts.board.is_kubeadm_deferred(),
        upgrade: Some(resolved.upgrade.tag),
        nonce: Some(resolved.spec.nonce()),
        ..Record::new(SlotState::Good)
    }
}
