//! Tests what `doctor` reports about a node's access to its cluster.

use crate::local::console::doctor::{healthy, report};
use crate::rig::Cluster;

#[test]
fn doctor_checks_the_crds_and_each_permission_and_changes_nothing() {
    let board = healthy();
    board.start_with("slotup.slot=a slotup.script=3 slotup.read=1 panic=3");
    let cluster = Cluster::with(&board);
    let node = cluster.get("node", "node-1");
    let fine = report(&board, 0);
    assert!(
        fine.contains("has the rights") && !fine.contains("warn"),
        "{fine}"
    );
    assert_eq!(cluster.kubectl(&["get", "osup", "-A"]).ok().text(), "");
    assert_eq!(cluster.get("node", "node-1"), node);

    let without_status = r#"[{"op": "remove", "path": "/rules/1"}]"#;
    cluster
        .kubectl(&[
            "patch",
            "role",
            "slotup",
            "-n",
            "mono-system",
            "--type=json",
            "-p",
            without_status,
        ])
        .ok();
    assert!(report(&board, 1).contains("the node cannot report its status: apiserver answers 403"));
    cluster
        .kubectl(&["delete", "crd", "osupgrades.monok8s.io"])
        .ok();
    assert!(report(&board, 1).contains("the node cannot list OSUpgrades, watch OSUpgrades"));
}
