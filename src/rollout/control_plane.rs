//! How this node stands to the control plane. What counts is the version that the control plane
//! really runs, however a node came by its image. `kubeadm::versions` has kubeadm's own rules.

use super::action::Call;
use super::fact::{Known, Subject};
use super::facts::Facts;
use super::room;
use super::step::{Step, need};
use super::update::Update;
use crate::boot::{Record, Requester};
use crate::cluster::{Lock, Peer, Peers};
use crate::fault::Reason;
use crate::kubeadm::{KubeadmConfig, KubeadmUpgrade, versions};
use crate::release::Kubernetes;

/// Whether kubeadm looks after this node, even if the running image lacks the program.
pub(super) fn uses_kubeadm(facts: &Facts) -> bool {
    (facts.setup.has_kubeadm || facts.setup.was_joined_by_kubeadm) && facts.follows_cluster()
}

/// Returns the cluster's kubeadm-config, if the cluster has one and this node uses kubeadm.
pub(super) fn config(facts: &Facts) -> Known<Option<&KubeadmConfig>> {
    match uses_kubeadm(facts) {
        true => facts.kubeadm_config(),
        false => Ok(None),
    }
}

/// Whether kubeadm is to run for the running image as soon as the node has its turn.
pub fn is_kubeadm_deferred(facts: &Facts) -> bool {
    facts.board.is_kubeadm_deferred() && facts.setup.has_kubeadm && facts.follows_cluster()
}

/// Returns the Kubernetes version of the running image, if the cluster installed that image and its
/// kubeadm upgrade is not deferred.
pub(super) fn installed_by_cluster(facts: &Facts) -> Option<Kubernetes> {
    let record = facts.board.running_record()?;
    let is_by_cluster = record.by == Some(Requester::Cluster);
    let version = record.kubernetes_inside();
    version.filter(|_| is_by_cluster && !is_kubeadm_deferred(facts))
}

/// Returns the version that the control plane runs, if that keeps this node from being finished
/// with `version`.
pub fn blocking_version(facts: &Facts, version: Kubernetes) -> Known<Option<Kubernetes>> {
    let Some(config) = config(facts)? else {
        return Ok(None);
    };
    let own_pods = facts.node()?.is_control_plane().then(|| facts.pods());
    Ok(versions::blocking_version(
        config,
        own_pods.transpose()?,
        version,
    ))
}

/// Returns the kubeadm command that brings this node to `version`.
pub(super) fn kubeadm_command(facts: &Facts, version: Kubernetes) -> Known<KubeadmUpgrade> {
    let node = facts.node()?;
    if !node.is_control_plane() {
        let is_apply = false;
        return Ok(KubeadmUpgrade { version, is_apply });
    }
    Ok(match facts.kubeadm_config()? {
        Some(config) => KubeadmUpgrade::choose(node, facts.pods()?, config, version),
        None => KubeadmUpgrade::choose_by_peers(node, facts.peers(&Peers::ControlPlanes)?, version),
    })
}

/// Whether this node is a control plane, and nobody holds the `control-plane` lock.
pub(super) fn can_take_lock(facts: &Facts) -> Known<bool> {
    Ok(facts.node()?.is_in_quorum() && lock_holder(facts)?.is_none())
}

fn lock_holder(facts: &Facts) -> Known<Option<&String>> {
    let mut locks = facts.locks()?.iter();
    let lock = locks.find(|lock| lock.name == Lock::CONTROL_PLANE);
    Ok(lock.map(|lock| &lock.spec.node_name))
}

/// A control plane waits while another node holds the `control-plane` lock.
pub(super) fn wait_for_lock(facts: &Facts) -> Step {
    let node = need!(facts.node());
    match need!(lock_holder(facts)) {
        Some(holder) if node.is_in_quorum() && *holder != node.name => room::wait_for_a_lock(facts),
        _ => Step::Finished(()),
    }
}

/// Takes the `control-plane` lock for the image of `record`, if this node needs it and lacks it.
/// The lock names no OSUpgrade, so the summary does not mistake it for the start of an update.
pub(super) fn take_lock(facts: &Facts, record: &Record) -> Step {
    if !need!(can_take_lock(facts)) {
        return wait_for_lock(facts);
    }
    let node = need!(facts.node());
    let mut lock = Lock {
        name: Lock::CONTROL_PLANE.into(),
        was_not_ready: !node.is_ready,
        ..Lock::default()
    };
    (lock.spec.node_name, lock.spec.version) = (node.name.clone(), record.name());
    Step::call(Call::StoreLock(lock.into()))
}

/// A control plane waits while another is NotReady, since etcd could lose its quorum.
pub(super) fn wait_for_quorum(facts: &Facts) -> Step {
    if !need!(facts.node()).is_in_quorum() {
        return Step::Finished(());
    }
    wait_for_peer(facts, Peers::All, Reason::ControlPlaneNotReady, |peer| {
        let message = || format!("waiting for control plane {} to be Ready", peer.name);
        (peer.is_in_quorum && !peer.is_ready).then(message)
    })
}

/// Waits until the control plane has been upgraded. The `situation` says what it runs now.
pub(super) fn wait_for_upgrade<T>(situation: String) -> Step<T> {
    let message = format!("{situation}; waiting for its upgrade");
    Step::wait(Reason::VersionSkew, message)
}

/// Returns the Kubernetes versions before and after the `update`, if they decide the nodes' order.
///
/// kubeadm has to run for any new version. Without kubeadm only a new minor matters, and the
/// image's version is taken for that of Kubernetes only if the catalog says so or the kubelet bears
/// it out.
pub(super) fn kubernetes_change(
    facts: &Facts,
    update: &Update,
) -> Known<Option<(Kubernetes, Kubernetes)>> {
    let (request, running) = (update.request(), update.resolved.kubernetes);
    if facts.setup.has_kubeadm {
        return Ok(update
            .kubeadm_version()
            .map(|to| (running.unwrap_or(to), to)));
    }
    let change = facts.node()?.kubelet.zip(request.kubernetes_inside());
    Ok(change.filter(|(from, to)| {
        let is_borne_out = running.is_some_and(|it| it.minor == from.minor);
        from.minor != to.minor && (request.kubernetes.is_some() || is_borne_out)
    }))
}

/// Waits until the update keeps to Kubernetes' version skew policy. The control planes go first,
/// and all of them finish one minor version before any begins the next. On the way back to an
/// earlier minor, the workers go first.
pub(super) fn wait_for_version_skew(facts: &Facts, update: &Update) -> Step {
    let Some((from, to)) = need!(kubernetes_change(facts, update)) else {
        return Step::Finished(());
    };
    if !need!(facts.node()).is_control_plane() {
        return wait_for_minor(facts, to).then(|()| let_control_plane_go_first(facts, update, to));
    }
    if from.minor == to.minor {
        return Step::Finished(());
    }
    if to < from {
        return wait_for_peer(facts, Peers::All, Reason::VersionSkew, |peer| {
            let is_ahead = !peer.is_in_quorum && peer.kubelet.is_some_and(|it| it.minor > to.minor);
            is_ahead.then(|| {
                format!(
                    "waiting for {} to go back to Kubernetes {}",
                    peer.name, to.minor
                )
            })
        });
    }
    wait_for_minor(facts, from).then(|()| {
        wait_for_peer(facts, Peers::All, Reason::VersionSkew, |peer| {
            versions::is_kubelet_too_old(peer, to).then(|| versions::explain_old_kubelet(peer, to))
        })
    })
}

/// Waits until all other control planes have finished the minor of this `version`.
fn wait_for_minor(facts: &Facts, version: Kubernetes) -> Step {
    wait_for_peer(facts, Peers::ControlPlanes, Reason::VersionSkew, |peer| {
        let (name, minor) = (&peer.name, version.minor);
        let is_behind = peer.finished_version().is_none_or(|it| it.minor < minor);
        is_behind.then(|| format!("waiting for control plane {name} to finish Kubernetes {minor}"))
    })
}

/// Only a control plane can find out that a version's container images are missing, so a worker
/// lets it go first even with a patch. A worker that is down does not, because the control plane
/// would in turn wait for that worker.
fn let_control_plane_go_first(facts: &Facts, update: &Update, to: Kubernetes) -> Step {
    let Some(runs) = need!(blocking_version(facts, to)) else {
        return Step::Finished(());
    };
    let is_up = need!(facts.node()).is_ready && !facts.is_down();
    let selected = room::selected(update.resolved.spec);
    let has_to_wait = runs.minor < to.minor
        || is_up
            && need!(facts.peers(&selected))
                .iter()
                .any(|peer| peer.is_in_quorum);
    match has_to_wait {
        true => wait_for_upgrade(format!("the control plane runs Kubernetes {runs}")),
        false => Step::Finished(()),
    }
}

/// Waits for the first of the other nodes for which `objection` returns a message.
fn wait_for_peer(
    facts: &Facts,
    which: Peers,
    reason: Reason,
    objection: impl Fn(&Peer) -> Option<String>,
) -> Step {
    let me = &need!(facts.node()).name;
    let peers = need!(facts.peers(&which)).iter();
    match peers.filter(|peer| peer.name != *me).find_map(objection) {
        Some(message) => Step::wait_watching(vec![Subject::Peers(which)], reason, message),
        None => Step::Finished(()),
    }
}
