//! What would make `kubeadm upgrade` fail here, or lose something.

use std::path::Path;

use bytesize::ByteSize;

use super::Notes;
use crate::cluster::Node;
use crate::host::kubeadm::Kubeadm;
use crate::host::visible_files;
use crate::release::Kubernetes;
use crate::update::Board;

const ARGUMENTS: &str = "correct cluster.kubeadmArgs";

pub fn check(board: &Board, notes: &mut Notes) {
    let (Some(kubeadm), client) = (board.kubeadm(), board.client()) else {
        if board.kubelet().was_joined_by_kubeadm() {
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
    let Some(Some(config)) = notes.require(board.kubeadm_config(&client), fix) else {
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
    let arguments = kubeadm.check_arguments(false);
    let arguments = arguments.and_then(|()| kubeadm.check_arguments(is_control_plane));
    if notes.require(arguments, ARGUMENTS).is_some() {
        let fix = "mend it, or add --ignore-preflight-errors=CHECK to cluster.kubeadmArgs";
        notes.require(kubeadm.check_node(version), fix);
    }
    patches(board, &kubeadm, is_control_plane.then_some(version), notes);
    if is_control_plane {
        room_for_backup(board, notes);
    }
}

/// Nothing records that a cluster was made with patches; only their effects show.
fn patches(board: &Board, kubeadm: &Kubeadm, control_plane: Option<Kubernetes>, notes: &mut Notes) {
    if kubeadm
        .values_of("--patches")
        .chain(kubeadm.values_of("--config"))
        .next()
        .is_some()
    {
        return;
    }
    let fix = "set cluster.kubeadmArgs to [--patches, FOLDER]";
    let usual = board.host.path("/etc/kubernetes/patches");
    if visible_files(&usual).is_ok_and(|files| !files.is_empty()) {
        let text = format!("an upgrade would drop the patches in {}", usual.display());
        return notes.warn(text, fix);
    }
    let diff = control_plane.and_then(|version| kubeadm.diff(version).ok());
    let is_lost = |line: &String| line.starts_with('-') && !line.starts_with("--- ");
    if let Some(line) = diff.into_iter().flatten().find(is_lost) {
        let text = format!(
            "an upgrade would drop patches or edits from the control plane's manifests, such as `{}`",
            line[1..].trim()
        );
        notes.warn(text, fix);
    }
}

/// kubeadm copies etcd's data before the older copy is removed.
fn room_for_backup(board: &Board, notes: &mut Notes) {
    let needed = size_of(&board.host.path("/var/lib/etcd"));
    let room = rustix::fs::statvfs(board.host.path("/etc/kubernetes"));
    if let Some(free) = room
        .ok()
        .map(|room| room.f_bavail * room.f_frsize)
        .filter(|free| *free < needed)
    {
        let (needed, free) = (ByteSize(needed), ByteSize(free));
        notes.fail(
            format!("kubeadm's backup of etcd takes {needed} in /etc/kubernetes/tmp, and {free} are free"),
            "make room on that file system",
        );
    }
}

fn size_of(path: &Path) -> u64 {
    let inside = |entry: &std::path::PathBuf| match entry.symlink_metadata() {
        Ok(file) if file.is_dir() => size_of(entry),
        file => file.map_or(0, |file| file.len()),
    };
    visible_files(path)
        .unwrap_or_default()
        .iter()
        .map(inside)
        .sum()
}
