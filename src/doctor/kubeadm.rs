//! Looks for what would make `kubeadm upgrade` fail on this node, or drop a setting.

use super::cluster::APPLY_MANIFESTS;
use super::notes::Notes;
use crate::board::Board;
use crate::cluster::Node;
use crate::kubeadm::Kubeadm;
use crate::release::Kubernetes;

const CORRECT_ARGUMENTS: &str = "correct cluster.kubeadmArgs";

pub fn check(board: &Board, notes: &mut Notes) {
    let (Some(kubeadm), client) = (board.clients.kubeadm(), board.clients.apiserver()) else {
        if board.clients.kubelet().was_joined_by_kubeadm() {
            notes.warn(
                "kubeadm has set up this node, but the image has no kubeadm, so slotup cannot \
                 upgrade Kubernetes",
                "set cluster.kubeadm, or add kubeadm to the image",
            );
        }
        return;
    };
    // If the Node cannot be read, the check `cluster` has reported that already.
    let Ok(node) = Node::get(&client) else {
        return;
    };
    let config = board.clients.kubeadm_config(&client);
    let Some(Some(config)) = notes.require(config, APPLY_MANIFESTS) else {
        return;
    };
    let (Some(version), Some(repository)) = (config.version, config.image_repository) else {
        return notes.fail(
            "kubeadm-config names no kubernetesVersion or no imageRepository, or is not YAML",
            "correct it with `kubectl -n kube-system edit configmap kubeadm-config`",
        );
    };
    notes.fine(format!(
        "the cluster is at {version}; the next version's images have to be in {repository}"
    ));
    if let Some(kubelet) = node.kubelet.filter(|kubelet| *kubelet > version) {
        notes.warn(
            format!("this node's kubelet is {kubelet}, which is newer than the control plane"),
            "apply an OSUpgrade for that version that selects the control planes",
        );
    }

    let is_control_plane = node.is_control_plane();
    let arguments = kubeadm.check_configuration(false);
    let arguments = arguments.and_then(|()| kubeadm.check_configuration(is_control_plane));
    if notes.require(arguments, CORRECT_ARGUMENTS).is_some() {
        let fix = "correct what kubeadm reports, or add --ignore-preflight-errors=CHECK to \
                   cluster.kubeadmArgs";
        notes.require(kubeadm.check_node_preflight(version), fix);
    }
    if is_control_plane {
        dropped_edits(&kubeadm, version, notes);
        notes.require(
            kubeadm.check_room_for_backup(),
            "make room on that file system",
        );
    }
}

/// Warns if an upgrade would drop patches or manual edits from the control plane's manifests.
fn dropped_edits(kubeadm: &Kubeadm, version: Kubernetes, notes: &mut Notes) {
    if let Some(line) = kubeadm.first_dropped_edit(version) {
        let text = format!(
            "an upgrade would drop patches or edits from the control plane's manifests, such as \
             `{line}`"
        );
        notes.warn(text, "set cluster.kubeadmArgs to [--patches, FOLDER]");
    }
}
