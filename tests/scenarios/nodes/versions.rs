//! Tests nodes whose image has another Kubernetes version than the cluster runs.

use serde_json::Value;

use super::site::{APPLY, Site, wait_for};
use super::view::text;

#[test]
#[ignore = "needs root; tests/run field"]
fn nodes_that_joined_from_a_newer_image_bring_the_cluster_to_it() {
    let site = Site::up("1.34.0", &["--workers", "0"]);
    site.run("image", &["v1.34.3"]);
    site.run("join", &["cp2", "v1.34.3"]);
    site.run("join", &["w1", "v1.34.3"]);
    assert_eq!(site.apiserver("cp2"), "v1.34.0");

    site.ask_for("v1.34.3", &[]);
    site.completes("v1.34.3");
    let reboots = ["cp1", "cp2", "w1"].map(|node| site.reboots(node));
    assert_eq!(reboots, [1, 0, 0]);
    assert_eq!(site.logged("cp1", APPLY) + site.logged("cp2", APPLY), 1);
}

#[test]
#[ignore = "needs root; tests/run field"]
fn an_image_installed_by_hand_gets_its_kubeadm_without_another_reboot() {
    let site = Site::up("1.34.0", &[]);
    let entry: Value = serde_norway::from_str(&site.run("image", &["v1.34.3"])).unwrap();
    let (url, checksum) = (text(&entry["url"]), text(&entry["checksum"]));
    let sha256 = checksum.trim_start_matches("sha256:");
    for node in ["w1", "cp1"] {
        let install = format!("slotup install {url} --version v1.34.3 --sha256 {sha256}");
        site.sh(node, &(install + "; reboot"));
        wait_for("the image is confirmed", || {
            assert!(site.reboots(node) < 2, "{node} rolled back");
            let is_good = "slotup status | grep -q 'v1.34.3, good, running'";
            site.succeeds(node, is_good).then_some(())
        });
    }
    assert_eq!(site.apiserver("cp1"), "v1.34.0");

    site.ask_for("v1.34.3", &[]);
    site.completes("v1.34.3");
    assert_eq!([site.reboots("cp1"), site.reboots("w1")], [1, 1]);
}

#[test]
#[ignore = "needs root; tests/run field"]
fn a_control_plane_that_goes_back_is_completed_only_with_the_old_apiserver() {
    let site = Site::up("1.34.0", &["--control-planes", "2", "--workers", "0"]);
    site.run("image", &["v1.34.3"]);
    let only_cp1 = "nodeSelector: {matchLabels: {kubernetes.io/hostname: cp1}}";
    site.ask_for("v1.34.3", &[only_cp1]);
    site.completes_on(&["cp1"], "v1.34.3");
    assert_eq!(site.apiserver("cp2"), "v1.34.0");

    site.ask_for("v1.34.0", &["allowDowngrade: true"]);
    site.completes("v1.34.0");
    assert_eq!([site.reboots("cp1"), site.reboots("cp2")], [2, 0]);
}
