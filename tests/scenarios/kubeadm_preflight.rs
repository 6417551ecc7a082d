//! The arguments that the stand-in records, given to the real kubeadm.

use std::process::Command;

use serde_json::json;

use crate::kubeadm::fleet_with_kubeadm;
use crate::rig::{Fleet, Image, Running, pods, tool};

/// What `kubeadm init` leaves in a cluster, as far as the preflight reads it.
fn initialise(fleet: &Fleet, version: &str) {
    let map = |name, key: &str, kind, group| {
        let mut text = json!({"apiVersion": group, "kind": kind});
        if kind == "ClusterConfiguration" {
            text["kubernetesVersion"] = version.into();
        }
        let metadata = json!({"name": name, "namespace": "kube-system"});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {key: text.to_string()}})
    };
    let (cluster, kubelet) = ("kubeadm.k8s.io/v1beta4", "kubelet.config.k8s.io/v1beta1");
    let mut apiserver = pods::pod("kube-apiserver-cp-1", "cp-1");
    apiserver["metadata"] = json!({
        "name": "kube-apiserver-cp-1", "namespace": "kube-system",
        "labels": {"component": "kube-apiserver", "tier": "control-plane"},
        // kubeadm only reads this, and refuses loopback.
        "annotations": {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": "192.0.2.1:6443"},
    });
    fleet
        .cluster
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
            map("kubeadm-config", "ClusterConfiguration", "ClusterConfiguration", cluster),
            map("kubelet-config", "kubelet", "KubeletConfiguration", kubelet),
            apiserver,
        ]}));
    for words in [
        "annotate node --all kubeadm.alpha.kubernetes.io/cri-socket=unix:///absent.sock",
        "-n kube-system create role config --verb=get --resource=configmaps",
        "-n kube-system create rolebinding config --role=config --group=system:nodes",
    ] {
        fleet
            .cluster
            .kubectl(&words.split(' ').collect::<Vec<_>>())
            .ok();
    }
}

#[test]
#[ignore = "needs root"]
fn the_real_kubeadm_takes_the_recorded_arguments_through_its_preflight() {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/board/sim/kubernetes-tools");
    let kubeadm = tool(tools, &["kubeadm"]) + "/kubeadm";
    let version = tool(&kubeadm, &["version", "-o", "short"]);
    let minor: u32 = version.split('.').nth(1).unwrap().parse().unwrap();
    let before = format!("v1.{}.0", minor - 1);

    let fleet = fleet_with_kubeadm(&["cp-1", "node-1"]);
    initialise(&fleet, &before);
    fleet.ask_for(
        &[Image::new(&format!("{version}-r2"))],
        json!({"drain": {"enabled": false}}),
    );
    for member in &fleet.members {
        let (board, name) = (&member.board, &member.name);
        board.write("etc/os-release", format!("IMAGE_VERSION={before}"));
        board.slotup(&["run"]).exits(0, "rebooting");
        member.boot(&fleet.cluster.api);
        board.slotup(&["run"]).exits(0, "up to date");

        // kubeadm sees nothing outside the board's folder.
        let config = board.path("etc/kubernetes/kubelet.conf");
        let flatten = ["--kubeconfig", &config, "config", "view", "--flatten"];
        board.write(
            "etc/kubernetes/kubelet.conf",
            fleet.cluster.kubectl(&flatten).ok().text(),
        );
        if name == "cp-1" {
            let admin = fleet.cluster.kubectl(&["config", "view", "--flatten"]).ok();
            board.write("etc/kubernetes/admin.conf", admin.text());
            for part in [
                "kube-apiserver",
                "kube-controller-manager",
                "kube-scheduler",
                "etcd",
            ] {
                board.write(&format!("etc/kubernetes/manifests/{part}.yaml"), "");
            }
        }
        let deeds = fleet.journal(&format!("{name} kubeadm"));
        assert!(deeds.last().unwrap().contains("upgrade"));
        for deed in deeds {
            let mut command = Command::new(&kubeadm);
            command
                .args(["--rootfs", &board.path("")])
                .args(deed.split(' ').skip(2));
            if deed.contains("upgrade") {
                // These look for a kernel and for CoreDNS.
                let absent = "SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration";
                command.args(["--ignore-preflight-errors", absent]);
            }
            let outcome = Running::start(&mut command).finish();
            let said = String::from_utf8_lossy(&outcome.stdout) + outcome.stderr.as_str();
            // Each gets as far as it can without a container runtime or a kubelet.
            let end = match deed.split(' ').nth(4) {
                Some("list") => "/pause:",
                None => "Not a control plane node",
                _ => "failed to create new CRI runtime service",
            };
            assert!(
                said.contains(end) && !said.contains("[ERROR"),
                "{deed}: {said}"
            );
        }
    }
}
