//! Tests that the site's own faults and limits neither condemn a good image nor let a bad one pass.

use serde_json::{Value, json};

use super::shop::{self, NODES};
use super::site::{SOON, Site};

/// Returns a Deployment of three pods that run this `script`, with more keys in their `spec`.
fn deployment(name: &str, script: &str, mut spec: Value) -> String {
    spec["containers"] = json!([{"name": "main", "image": "registry.site.test/k8s/busybox:1", "args": ["-c", script]}]);
    spec["terminationGracePeriodSeconds"] = 1.into();
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"replicas": 3, "selector": {"matchLabels": labels}, "template": template},
    })
    .to_string()
}

#[test]
#[ignore = "needs root; tests/run field"]
fn a_broken_deployment_an_unschedulable_pod_and_a_bad_release_do_not_halt_a_good_image() {
    let site = shop::site();
    site.apply(&deployment("broken", "exit 1", json!({})));
    site.apply(&deployment(
        "nowhere",
        "sleep 9999",
        json!({"nodeSelector": {"absent": "label"}}),
    ));
    site.apply(&deployment("released", "sleep 9999", json!({})));
    shop::make_image(&site, ":");
    let document = site.run("upgrade", &["v1.34.4"]);
    let plan = site.plan(&document);

    site.keeps_answering("shop", || {
        site.apply(&document);
        site.until("the canary soaks", |view| {
            !view.in_phase("Soaking").is_empty()
        });
        // By the next node's drain, a pod of this release has crashed on the canary again and
        // again.
        let release = deployment("released", "sleep 1; exit 1", json!({}));
        let mut release: Value = serde_json::from_str(&release).unwrap();
        release["spec"]["strategy"] =
            json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 3}});
        site.apply(&release.to_string());
        site.until("both workers have gone", |_| {
            site.reboots("w1") + site.reboots("w2") == 2
        });
        assert_eq!(site.reboots("cp1"), 0);
        site.completes_on(&NODES, "v1.34.3");
    });
    let ready = site.watch("the OSUpgrade is Ready", |view| {
        Some(view.condition()).filter(|it| it.starts_with("Ready"))
    });
    assert_eq!(ready, "Ready/Finished: 3 of 3 nodes updated");
    assert_eq!(NODES.map(|node| site.reboots(node)), [1, 1, 1]);
    assert_eq!(plan["nodes"][2]["name"], "cp1", "{plan}");
}

/// The second worker's drain sends the canary a client whose database cannot leave that worker.
#[test]
#[ignore = "needs root; tests/run field"]
fn a_pod_that_needs_a_pinned_database_does_not_halt_a_good_image() {
    let site = shop::site();
    for (node, address) in [("w1", "10.96.7.1"), ("w2", "10.96.7.2")] {
        let manifest = include_str!("pinned.yaml");
        site.apply(&manifest.replace("$NODE", node).replace("$ADDRESS", address));
    }
    site.run(
        "kubectl",
        &[
            "wait",
            "deployment",
            "--all",
            "--for=condition=Available",
            "--timeout=3m",
        ],
    );
    shop::make_image(&site, ":");
    shop::ask_for(&site, "v1.34.4", &["soak: {canary: 90s}"]);
    site.completes_on(&NODES, "v1.34.3");
    assert_eq!(NODES.map(|node| site.reboots(node)), [1, 1, 1]);
    let cordons = |node| site.logged(node, &format!("uncordoned {node}"));
    assert!(
        cordons("w1") + cordons("w2") > 2,
        "no worker has given up its turn"
    );
}

/// A quota hides the pause pod from the apiserver, and a kubelet need not have kubeadm's file.
#[test]
#[ignore = "needs root; tests/run field"]
fn the_gates_run_under_a_quota_and_without_kubeadms_files() {
    let site = Site::up("1.34.3", &[]);
    site.run("workload", &[]);
    site.run(
        "kubectl",
        &[
            "create",
            "quota",
            "none",
            "--namespace=kube-system",
            "--hard=count/pods=0",
        ],
    );
    let moved = "sed -i s,/var/lib/kubelet/config.yaml,/data/kubelet.yaml,g usr/libexec/daemon";
    site.sh("w1", "mv /var/lib/kubelet/config.yaml /data/kubelet.yaml");
    let change = format!("{moved}; rm usr/lib/cni/bridge");
    let options = [
        "--kubernetes",
        "1.34.3",
        "--config",
        SOON,
        "--change",
        &change,
    ];
    site.roll_out("v1.34.4", &options);
    site.watch("w1 has failed its trial", |view| {
        assert_ne!(view.progress("w1").phase, "Completed");
        (site.reboots("w1") == 2).then_some(())
    });
    assert!(site.logged("w1", "failed its trial: the pause pod did not start") > 0);
    assert_eq!(site.logged("w1", "cannot run"), 0);
}
