//! Measures the time and the peak memory of `slotup plan` in clusters of COUNT Nodes, each of which
//! runs four Ready pods. Run it with `cargo bench --bench plan [-- COUNT...]`. It needs GNU time.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

use std::process::Command;

use rig::{Api, Board, Cluster, Fleet, Image};
use serde_json::{Value, json};

const PODS: &str = "/api/v1/namespaces/default/pods";
const CONTROL_PLANES: usize = 3;

fn main() {
    let arguments = std::env::args().filter_map(|word| word.parse().ok());
    let mut counts: Vec<usize> = arguments.collect();
    if counts.is_empty() {
        counts = vec![100, 1000, 2000];
    }
    counts.sort_unstable();
    let (cluster, board) = (Cluster::bare(), Board::new());
    cluster.apply_manifests(&board);
    cluster.admin("create serviceaccount default");
    let config = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.32.0",
    });
    cluster.apply(&json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": {"ClusterConfiguration": config.to_string()},
        "metadata": {"name": "kubeadm-config", "namespace": "kube-system"},
    }));

    let (patch, minors) = (&["v1.32.1"][..], &["v1.33.4", "v1.34.3"][..]);
    let ring = json!({"matchLabels": {"ring": "even"}});
    let cases = [
        (patch, json!({})),
        (patch, json!({"maxUnavailable": 50})),
        (patch, json!({"nodeSelector": ring})),
        (patch, json!({"nodeSelector": ring, "maxUnavailable": 50})),
        (minors, json!({})),
        (minors, json!({"maxUnavailable": 50})),
    ];
    let measure = |situation: &str, versions: &[&str], spec: &Value| {
        let images: Vec<_> = versions.iter().map(|version| Image::new(version)).collect();
        let document = Fleet::upgrade_to(&images, spec.clone());
        let file = board.write("upgrade.json", document.to_string());
        println!(
            "{situation}, {versions:?}, {spec}: {}",
            plan(&cluster, &file)
        );
    };
    let mut created = 0;
    for count in counts {
        (created..count).for_each(|number| add_node(&cluster.api, number));
        created = count;
        for (versions, spec) in &cases {
            measure(&format!("{count} Nodes"), versions, spec);
        }
    }
    // Here the workers wait for the NotReady node, and not for a lock.
    let path = format!("/api/v1/nodes/{}/status", name_of(created - 1));
    let down = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    cluster.api.send("PATCH", &path, &down).unwrap();
    let situation = format!("{created} Nodes, one NotReady");
    measure(&situation, patch, &json!({"maxUnavailable": 2}));
}

/// Runs `slotup plan` on the OSUpgrade in `file`, and describes what it took and what it forecast.
fn plan(cluster: &Cluster, file: &str) -> String {
    let output = Command::new("/usr/bin/time")
        .args(["--format", "%e s, %U s user, %S s system, %M KiB"])
        .args([rig::binary(), "plan", "--json", file])
        .env("KUBECONFIG", cluster.path("admin.conf"))
        // With `RUST_BACKTRACE` set, each error that a rule drops would record a backtrace.
        .env("RUST_LIB_BACKTRACE", "0")
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let plan: Value = serde_json::from_slice(&output.stdout).expect(&log);
    let nodes = plan["nodes"].as_array().unwrap().iter();
    let updated = nodes.filter(|node| node["outcome"] == "updated").count();
    format!("{}; {updated} updated", log.lines().last().unwrap())
}

fn name_of(number: usize) -> String {
    format!("node-{number:04}")
}

/// Creates the Node of a board that has kubeadm, with two pods of DaemonSets and two of
/// ReplicaSets.
fn add_node(api: &Api, number: usize) {
    let name = name_of(number);
    let profile = json!({"version": "v1.32.0", "deviceTree": ["mono,gateway-dk"], "kubeadm": true});
    let pulled = |n| json!({"names": [format!("images.example/app-{n}@sha256:{number:064}")], "sizeBytes": 1});
    let mut node = json!({
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64",
                "monok8s.io/version": "v1.32.0", "ring": (["even", "odd"][number % 2]),
            },
            "annotations": {"monok8s.io/board": profile.to_string()},
        },
        "status": {
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "192.0.2.100"}],
            "nodeInfo": {
                "kubeletVersion": "v1.32.0", "osImage": "Buildroot 2026.02", "bootID": name,
                "kernelVersion": "6.18.7", "containerRuntimeVersion": "containerd://2.1.4",
            },
            "images": (0..30).map(pulled).collect::<Vec<_>>(),
        },
    });
    if number < CONTROL_PLANES {
        node["metadata"]["labels"]["node-role.kubernetes.io/control-plane"] = "".into();
    }
    api.send("POST", "/api/v1/nodes", &node).unwrap();
    for (app, kind) in [
        ("proxy", "DaemonSet"),
        ("network", "DaemonSet"),
        ("web", "ReplicaSet"),
        ("queue", "ReplicaSet"),
    ] {
        let mut pod = rig::pods::pod(&format!("{app}-{number}"), &name);
        pod["metadata"]["labels"] = json!({"app": app});
        pod["metadata"]["ownerReferences"] = json!([
            {"apiVersion": "apps/v1", "kind": kind, "name": app, "uid": app, "controller": true},
        ]);
        api.send("POST", PODS, &pod).unwrap();
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        let path = format!("{PODS}/{app}-{number}/status");
        api.send("PATCH", &path, &ready).unwrap();
    }
}
