//! kubeadm's rules about versions. kubeadm itself would apply them only after the reboot, when it
//! is too late, so slotup applies them first. This file does no I/O.

use anyhow::Result;

use super::config::KubeadmConfig;
use crate::cluster::{Node, Peer, Pod};
use crate::fault::fail;
use crate::release::{CatalogEntry, Kubernetes};

/// A kubelet may be this many minor versions behind the apiserver.
const KUBELET_SKEW: i128 = 3;

/// One run of `kubeadm upgrade`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KubeadmUpgrade {
    /// The Kubernetes version of the image that the node runs.
    pub version: Kubernetes,
    /// Whether the command is `upgrade apply`, which changes the cluster's version. Otherwise it is
    /// `upgrade node`.
    pub is_apply: bool,
}

impl KubeadmUpgrade {
    /// Chooses the command that brings `node`, which runs these `pods`, to `version`.
    ///
    /// `upgrade node` installs the cluster's version, whatever the node's image holds. That is
    /// right if the two versions are the same, or if the node is on its way up to the cluster's.
    pub fn choose(node: &Node, pods: &[Pod], config: &KubeadmConfig, version: Kubernetes) -> Self {
        let from = component_versions(pods).max();
        let from = from.or(Peer::from(node).finished_version());
        let is_on_its_way =
            from.is_none_or(|from| from < version) && Some(version) < config.version;
        Self {
            version,
            is_apply: node.is_control_plane() && config.version != Some(version) && !is_on_its_way,
        }
    }

    /// Chooses the command for a control plane in a cluster that has no kubeadm-config. It is
    /// `upgrade apply` unless one of the other `control_planes` has reached `version` already.
    pub fn choose_by_peers(node: &Node, control_planes: &[Peer], version: Kubernetes) -> Self {
        let from = Peer::from(node).finished_version();
        let goes_up = from.is_none_or(|from| from <= version);
        let others = control_planes.iter().filter(|peer| peer.name != node.name);
        let mut reached = others.filter_map(Peer::finished_version);
        let is_apply = !reached.any(|theirs| theirs == version || goes_up && theirs > version);
        Self { version, is_apply }
    }
}

/// Returns the versions of the control plane's static pods among these `pods`.
fn component_versions(pods: &[Pod]) -> impl Iterator<Item = Kubernetes> {
    pods.iter().filter_map(|pod| pod.control_plane_version)
}

/// Returns the version that the control plane runs, if that keeps a node whose image holds
/// `version` from completing its update. `own_pods` are the node's pods if it is itself a control
/// plane, and `None` if it is a worker.
pub fn blocking_version(
    config: &KubeadmConfig,
    own_pods: Option<&[Pod]>,
    version: Kubernetes,
) -> Option<Kubernetes> {
    let own = || component_versions(own_pods.unwrap_or_default());
    let older = own().chain(config.version).filter(|its| *its < version);
    let newest = own().max().or(config.version);
    let newer = newest.filter(|its| own_pods.is_some() && *its > version);
    older.min().or(newer)
}

/// Whether the kubelet of `peer` would be too far behind an apiserver of this `version`.
pub fn is_kubelet_too_old(peer: &Peer, version: Kubernetes) -> bool {
    let distance = |kubelet: Kubernetes| version.minor.ahead_of(kubelet.minor);
    peer.kubelet.is_some_and(|it| distance(it) > KUBELET_SKEW)
}

/// Returns the message for a node that waits because the kubelet of `peer` is too old.
pub fn explain_old_kubelet(peer: &Peer, version: Kubernetes) -> String {
    let (name, minor) = (&peer.name, version.minor);
    format!("waiting for {name}, whose kubelet would be over {KUBELET_SKEW} minors behind {minor}")
}

/// Checks that kubeadm could take each step of an upgrade `path` that starts at `from`.
pub fn check_steps(mut from: Option<Kubernetes>, path: &[CatalogEntry]) -> Result<()> {
    for image in path {
        let Some(to) = image.kubernetes().filter(|&to| to <= Kubernetes::MAX) else {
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
                "neither the running version nor the kubelet says which Kubernetes this node runs; \
                 list the running version in the catalog, with the key `kubernetes`"
            );
        };
        if !(0..=1).contains(&to.minor.ahead_of(from.minor)) {
            fail!(
                NoUpgradePath,
                "{} would take Kubernetes from {} to {}, and kubeadm can neither skip a minor nor \
                 go back one",
                image.version,
                from.minor,
                to.minor
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster_at(version: &str) -> KubeadmConfig {
        KubeadmConfig {
            version: version.parse().ok(),
            image_repository: None,
        }
    }

    #[test]
    fn only_the_first_control_plane_runs_upgrade_apply() {
        let (worker, version) = (Node::default(), "v1.34.3".parse().unwrap());
        let control_plane = Node {
            labels: [("node-role.kubernetes.io/control-plane".into(), "".into())].into(),
            ..Node::default()
        };
        let is_apply = |node, cluster| {
            KubeadmUpgrade::choose(node, &[], &cluster_at(cluster), version).is_apply
        };
        assert!(is_apply(&control_plane, "v1.34.0"));
        assert!(!is_apply(&control_plane, "v1.34.3"));
        assert!(!is_apply(&worker, "v1.34.0"));
    }

    #[test]
    fn a_worker_may_be_older_than_the_control_plane_but_not_newer() {
        let cluster = cluster_at("v1.34.0");
        let of_worker = |version: &str| blocking_version(&cluster, None, version.parse().unwrap());
        assert_eq!(of_worker("v1.33.4"), None);
        assert_eq!(of_worker("v1.34.3"), cluster.version);
    }
}
