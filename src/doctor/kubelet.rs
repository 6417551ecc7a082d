//! Whether a trial could show that the node works, and whether the next kubelet would start.

use std::fs;

use super::notes::Notes;
use crate::board::Board;
use crate::cluster::{Node, Pod, pause_pod};
use crate::fault::Reason;
use crate::host::hooks::{self, Hook, Point};
use crate::kubeadm::{Kubelet, OBSOLETE_FLAG, kubelet_config};
use crate::text::Tree;

pub fn check(board: &Board, notes: &mut Notes) {
    let kubelet = board.clients.kubelet();
    if !kubelet.config_file().exists() {
        return;
    }
    match kubelet.static_pod_folder() {
        Ok(folder) => notes.fine(format!(
            "a trial starts its pause pod from {}",
            folder.display()
        )),
        Err(error) => notes.warn(
            format!("an image that cannot start pods would pass its trial: {error:#}"),
            "set staticPodPath to a folder on the data partition",
        ),
    }
    let hooks = hooks::list(&board.host, Point::PostConfirm).unwrap_or_default();
    if board.clients.kubeadm().is_some() && !hooks.iter().any(mentions_kubelet) {
        notes.warn(
            "no post-confirm hook restarts the kubelet, so a configuration from kubeadm that \
             stops it would show only at the next boot, on every node",
            "put board/common/restart-kubelet, or a hook of your own that does so, into \
             /etc/slotup/hooks/post-confirm.d",
        );
    }
    flags(&kubelet, notes);

    // The cluster's own check has said what is wrong with it.
    let client = board.clients.apiserver();
    let Ok(node) = Node::get(&client) else {
        return;
    };
    if node.pause_image.is_none() && board.clients.kubeadm().is_none() {
        notes.warn(
            "the Node lists no pause image, and there is no kubeadm to name one for a trial",
            "raise the kubelet's nodeStatusMaxImages",
        );
    }
    if let Ok(Some(refusal)) = pause_pod::refusal(&client, &node) {
        notes.warn(
            format!("an image that cannot start pods would pass its trial: {refusal}"),
            "admit pods in kube-system that have the label app.kubernetes.io/managed-by=slotup",
        );
    }
    if let Err(error) = Pod::warnings(&client, "kube-system", "none")
        && Reason::of(&error).is_transient()
    {
        notes.warn(
            format!("a failed trial could not say why its pod did not start: {error:#}"),
            "as an admin: slotup manifests | kubectl apply -f -",
        );
    }
    if let Ok(config) = kubelet_config(&client) {
        feature_gates(&kubelet, &config, notes);
    }
}

/// `doctor` runs no hook, so it can only guess from a hook's contents that it restarts the kubelet.
fn mentions_kubelet(hook: &Hook) -> bool {
    let bytes = fs::read(&hook.path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).contains("kubelet")
}

fn flags(kubelet: &Kubelet, notes: &mut Notes) {
    if !kubelet.program.exists() {
        return notes.warn(
            format!(
                "there is no {}, so flags that the next kubelet has dropped would stop it",
                kubelet.program.display()
            ),
            "set cluster.kubelet",
        );
    }
    for flag in kubelet.flags() {
        if kubelet.refuses(&flag) {
            let text = format!("this kubelet exits on {flag}, which is in kubeadm-flags.env");
            notes.fail(text, "remove it from that file");
        } else if flag == OBSOLETE_FLAG {
            notes.fine(format!(
                "kubelet 1.35 exits on {flag}; the next update removes it"
            ));
        }
    }
}

/// `--help` lists a gate until it is final or deprecated, and its removal follows that.
fn feature_gates(kubelet: &Kubelet, config: &Tree, notes: &mut Notes) {
    let (gates, Ok(help)) = (config.get("featureGates"), kubelet.help()) else {
        return;
    };
    for gate in gates.keys() {
        if !help
            .iter()
            .any(|line| line.trim().starts_with(&format!("{gate}=")))
        {
            notes.warn(
                format!(
                    "the feature gate {gate} is one that this kubelet no longer lists; a kubelet \
                     that has dropped it exits after kubeadm, and halts the rollout"
                ),
                "remove it: kubectl -n kube-system edit configmap kubelet-config",
            );
        }
    }
}
