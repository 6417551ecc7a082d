//! What would make `kubeadm upgrade` fail here, or lose something.

use super::notes::Notes;
use crate::board::Board;
use crate::cluster::Node;
use crate::kubeadm::Kubeadm;
use crate::release::Kubernetes;

const ARGUMENTS: &str = "correct cluster.kubeadmArgs";

pub fn check(board: &Board, notes: &mut Notes) {
    let (Some(kubeadm), client) = (board.clients.kubeadm(), board.clients.apiserver()) else {
        if board.clients.kubelet().was_joined_by_kubeadm() {
            notes.warn(
                "kubeadm has joined this node and is not on it, so slotup cannot upgrade Kubernetes",
                "set cluster.kubeadm, or add kubeadm to the image",
            );
        }
        return;
    };
    // The cluster's own check has said what is wrong with it.
    let Ok(node) = Node::get(&client) else {
        return;
    };
    let fix = "as an admin: slotup manifests | kubectl apply -f -";
    let Some(Some(config)) = notes.require(board.clients.kubeadm_config(&client), fix) else {
        return;
    };
    let (Some(version), Some(repository)) = (config.version, config.image_repository) else {
        return notes.fail(
            "kubeadm-config names no kubernetesVersion or no imageRepository, or is not YAML",
            "kubectl -n kube-system edit configmap kubeadm-config",
        );
    };
    notes.fine(format!(
        "the cluster is at {version}; the next version's images have to be in {repository}"
    ));
    if let Some(kubelet) = node.kubelet.filter(|kubelet| *kubelet > version) {
        notes.warn(
            format!("this node's kubelet is {kubelet}, and so newer than the control plane"),
            "apply an OSUpgrade for that version that selects the control planes",
        );
    }

    let is_control_plane = node.is_control_plane();
    let arguments = kubeadm.check_configuration(false);
    let arguments = arguments.and_then(|()| kubeadm.check_configuration(is_control_plane));
    if notes.require(arguments, ARGUMENTS).is_some() {
        let fix = "mend it, or add --ignore-preflight-errors=CHECK to cluster.kubeadmArgs";
        notes.require(kubeadm.check_node(version), fix);
    }
    if is_control_plane {
        edits(&kubeadm, version, notes);
        notes.require(
            kubeadm.check_room_for_backup(),
            "make room on that file system",
        );
    }
}

/// Nothing records that a cluster was made with patches; only their effects show.
fn edits(kubeadm: &Kubeadm, version: Kubernetes, notes: &mut Notes) {
    if kubeadm.is_told_of_patches() {
        return;
    }
    let is_lost = |line: &String| line.starts_with('-') && !line.starts_with("--- ");
    if let Some(line) = kubeadm.diff(version).into_iter().flatten().find(is_lost) {
        let text = format!(
            "an upgrade would drop patches or edits from the control plane's manifests, such as `{}`",
            line[1..].trim()
        );
        notes.warn(text, "set cluster.kubeadmArgs to [--patches, FOLDER]");
    }
}
