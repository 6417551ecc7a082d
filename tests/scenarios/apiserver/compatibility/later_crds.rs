//! Tests how this build treats unknown keys, which the CRDs of a later release may add.

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::rig::{Cluster, Image};

/// Adds the key `later`, which has a default, at this `place` in the schema of the CRD of `kind`.
fn add_key(cluster: &Cluster, kind: &str, place: &str) {
    let path =
        format!("/spec/versions/0/schema/openAPIV3Schema/properties/{place}/properties/later");
    let patch = json!([{"op": "add", "path": path, "value": {"type": "string", "default": "x"}}]);
    let crd = format!("{kind}.monok8s.io");
    cluster
        .kubectl(&[
            "patch",
            "crd",
            &crd,
            "--type=json",
            "-p",
            &patch.to_string(),
        ])
        .ok();
}

/// Waits until the apiserver fills in the default of `later` under this `key` of the OSUpgrade's
/// spec.
#[track_caller]
fn until_served(cluster: &Cluster, key: &str) {
    crate::rig::eventually(key, || {
        let upgrade = cluster
            .api
            .get("/apis/monok8s.io/v1alpha1/osupgrades/december");
        upgrade["spec"][key]["later"] == "x"
    });
}

#[test]
fn keys_of_a_later_crd_are_ignored() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    for (kind, place) in [
        ("osupgradelocks", "spec"),
        ("osupgradeprogresses", "spec"),
        ("osupgradeprogresses", "status"),
        ("osupgrades", "spec"),
        ("osupgrades", "spec/properties/catalog"),
        ("osupgrades", "spec/properties/drain"),
    ] {
        add_key(&cluster, kind, place);
    }
    until_served(&cluster, "drain");
    board.slotup(&["run"]).exits(0, "rebooting");
    cluster.boot(&board);
    board.slotup(&["run"]).ok();
    assert_eq!(
        (cluster.phase(), cluster.cordons_and_locks()),
        ("Completed".into(), "".into())
    );
}

#[test]
fn a_later_key_in_a_window_or_a_selector_takes_no_node_down() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    for (key, value) in [
        ("window", json!({"start": "00:00", "duration": "24h"})),
        ("nodeSelector", json!({"matchLabels": {}})),
    ] {
        add_key(&cluster, "osupgrades", &format!("spec/properties/{key}"));
        cluster.edit_spec(json!({key: value}));
        until_served(&cluster, key);
        board.untouched_by(|| board.slotup(&["run"]).exits(1, "unknown field `later`"));
        cluster.edit_spec(json!({key: null}));
    }
}
