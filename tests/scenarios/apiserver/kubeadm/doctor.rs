//! Tests that `doctor` finds problems with the kubelet and kubeadm before an upgrade runs into
//! them.

use std::fs::{self, File};

use serde_json::json;

use crate::apiserver::kubeadm::cluster_config::made_by_kubeadm;
use crate::local::console::doctor::report;
use crate::rig::{Board, ENV_SIZE, kubelet};

#[test]
fn each_fault_that_would_spoil_an_upgrade_is_named_beforehand() {
    let fleet = made_by_kubeadm(&["cp-1"], "v1.32.0");
    let board = &fleet.members[0].board;
    kubelet::start(&fleet, &fleet.members[0]);
    board.make_environment(
        include_str!("../../../../board/common/boot.env"),
        ENV_SIZE,
        2,
    );
    board.configure(json!({"cluster": {"kubelet": kubelet::real()}}));
    let fine = report(board, 0);
    assert!(fine.contains("have to be in site.test/k8s"), "{fine}");
    assert!(!fine.contains("cannot start pods"), "{fine}");

    let gates = "featureGates: {DynamicKubeletConfig: true, AllBeta: false}";
    fleet.cluster.apply(&json!({
        "apiVersion": "v1", "kind": "ConfigMap", "data": {"kubelet": gates},
        "metadata": {"name": "kubelet-config", "namespace": "kube-system"},
    }));
    // Let the nodes read the ConfigMap, as kubeadm does.
    for words in [
        "create role config --verb=get --resource=configmaps",
        "create rolebinding config --role=config --group=system:nodes",
    ] {
        fleet.cluster.admin(&format!("-n kube-system {words}"));
    }

    fleet
        .cluster
        .admin("-n kube-system create quota site --hard=requests.cpu=8");
    let (hard, used) = (json!({"requests.cpu": 8}), json!({"requests.cpu": 0}));
    let quota = "/api/v1/namespaces/kube-system/resourcequotas/site/status";
    let status = json!({"status": {"hard": hard, "used": used}});
    fleet.cluster.api.send("PATCH", quota, &status).unwrap();

    type Fault = fn(&Board);
    let cases: [(Fault, i32, &str); 10] = [
        (|_| {}, 0, "failed quota: site: must specify requests.cpu"),
        (|_| {}, 0, "the feature gate DynamicKubeletConfig is"),
        (
            |b| _ = b.write("var/lib/kubelet/config.yaml", "{}"),
            0,
            "would pass its trial: the kubelet's configuration has no staticPodPath",
        ),
        (
            |b| {
                fs::remove_dir_all(b.path("etc/slotup/hooks/post-confirm.d")).unwrap();
                b.hook("post-confirm.d/notify", "true");
            },
            0,
            "no post-confirm hook restarts the kubelet",
        ),
        (
            |b| _ = b.write("refused", "\t[ERROR Swap]: it is on\n"),
            1,
            "[ERROR Swap]: it is on fix:",
        ),
        (
            |b| _ = b.write("etc/kubernetes/patches/etcd.yaml", ""),
            1,
            "an upgrade would drop the patches",
        ),
        (
            |b| {
                let cluster =
                    json!({"kubeadmArgs": ["--patches=/absent"], "kubelet": kubelet::real()});
                b.configure(json!({"cluster": cluster}));
            },
            1,
            "there is no /absent fix: correct cluster.kubeadmArgs",
        ),
        (
            |b| {
                let line = "KUBELET_KUBEADM_ARGS=\"--network-plugin=cni\"";
                b.write("var/lib/kubelet/kubeadm-flags.env", line);
            },
            1,
            "this kubelet exits on --network-plugin",
        ),
        (
            |b| {
                let sparse = File::create(b.write("var/lib/etcd/member/db", ""));
                sparse.unwrap().set_len(15 << 40).unwrap();
            },
            1,
            "kubeadm's backup of etcd takes 15.0 TiB",
        ),
        (
            |b| fs::remove_file(b.path("usr/bin/kubeadm")).unwrap(),
            1,
            "slotup cannot upgrade Kubernetes",
        ),
    ];
    for (add_fault, status, words) in cases {
        assert!(!fine.contains(words), "{fine}");
        add_fault(board);
        let said = report(board, status);
        assert!(said.contains(words) && !said.contains("AllBeta"), "{said}");
    }
}
