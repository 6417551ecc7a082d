//! Checks that the node's credentials and state survive an update, and that the node may do in its
//! cluster all that an update needs.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::notes::Notes;
use crate::board::Board;
use crate::cluster::{Node, try_permissions};
use crate::fault::Reason;
use crate::kubeadm::{ETCD_FOLDER, KUBELET_FOLDER};
use crate::release::Spec;
use crate::source::Location;

/// The fix for a cluster that lacks the CRDs or the RBAC.
pub const APPLY_MANIFESTS: &str = "run `slotup manifests | kubectl apply -f -` as a cluster admin";

const STATE_FOLDERS: [&str; 3] = [KUBELET_FOLDER, ETCD_FOLDER, "/var/lib/containerd"];

/// Checks that the node's credentials and state are kept outside the slots, and not only in memory.
pub fn node_data(board: &Board, notes: &mut Notes) {
    let fix = "mend that, and run `slotup-data /data`";
    notes.require(board.check_data_is_mounted(), fix);
    let mut paths = board.clients.apiserver().credential_files();
    paths.extend(STATE_FOLDERS.map(|path| board.host.path(path)));
    paths.retain(|path| path.exists());
    let lost: Vec<_> = paths
        .iter()
        .filter(|path| is_lost_by_updating(board, path))
        .collect();
    for path in &lost {
        notes.fail(
            format!(
                "{} is inside a slot or in memory: an updated node would not have it",
                path.display()
            ),
            "move it to the data partition, and leave a symlink or a bind mount",
        );
    }
    if lost.is_empty() && !paths.is_empty() {
        notes.fine("the node's credentials and state are outside the slots");
    }
}

fn is_lost_by_updating(board: &Board, path: &Path) -> bool {
    let file_system = |path: &Path| path.metadata().map(|file| file.dev()).ok();
    let is_volatile =
        rustix::fs::statfs(path).is_ok_and(|info| info.f_type as u32 == libc::TMPFS_MAGIC as u32);
    // A simulated board uses the file systems of the machine that runs it, so their kind says
    // nothing about the board.
    let is_on_root = file_system(path) == file_system(Path::new("/"));
    board.is_inside_a_slot(path) || !board.host.is_simulated() && (is_on_root || is_volatile)
}

/// Checks that the OSUpgrade which `from` names can be read.
fn document(board: &Board, from: &str, notes: &mut Notes) {
    let read = || {
        let location = Location::from_argument(from)?;
        Spec::to_follow(&location.read_text(&board.config.download)?)?;
        Ok(location)
    };
    let fix = "correct `from` in /etc/slotup/config.yaml, or the document that it names";
    let Some(location) = notes.require(read(), fix) else {
        return;
    };
    match board.clients.apiserver().has_kubeconfig() {
        false => notes.fine(format!("the board follows {location}, and no cluster")),
        true => notes.warn(
            format!(
                "the board has a kubeconfig, but follows {location}, so it reboots with no lock \
                 and no drain"
            ),
            "remove `from` from /etc/slotup/config.yaml, unless this is the cluster's only node",
        ),
    }
}

/// Checks that the node can reach its cluster, is Ready, and has the permissions that it needs.
pub fn access(board: &Board, notes: &mut Notes) {
    if let Some(from) = &board.config.from {
        return document(board, from, notes);
    }
    let client = board.clients.apiserver();
    if !client.has_kubeconfig() {
        let fix = "join a cluster, or set `cluster.kubeconfig` or `from` in \
                   /etc/slotup/config.yaml; `install` needs neither";
        return notes.warn("there is no kubeconfig", fix);
    }
    let node = match Node::get(&client) {
        Ok(node) => node,
        Err(error) => {
            let fix = match Reason::of(&error) {
                Reason::ClockWrong => "set the clock",
                Reason::InvalidConfig => "correct the file or the setting that is named above",
                _ => {
                    "check the network, the kubeconfig, and that cluster.nodeName is the Node's \
                     name"
                }
            };
            return notes.fail(format!("{error:#}"), fix);
        }
    };
    match node.is_ready_in(board.boot.id) {
        true => notes.fine(format!("Node {} is Ready", node.name)),
        false => notes.warn(
            format!(
                "Node {} is not Ready in this boot, which would fail a trial",
                node.name
            ),
            "check that the kubelet runs, and read its log",
        ),
    }
    let tried = try_permissions(&client, &board.config.cluster.namespace, &node);
    let refused: Vec<_> = tried
        .iter()
        .filter_map(|(what, result)| Some((*what, result.as_ref().err()?)))
        .collect();
    match refused.first() {
        None => notes.fine("the CRDs are there, and the node has the rights that it needs"),
        Some((_, error)) => {
            let all: Vec<_> = refused.iter().map(|(what, _)| *what).collect();
            notes.fail(
                format!("the node cannot {}: {error:#}", all.join(", ")),
                APPLY_MANIFESTS,
            );
        }
    }
}
