//! What a later slotup may write, and today's has to cope with.

use serde_json::{Value, json};

use crate::cluster::asked_for;
use crate::rig::{Board, Cluster, Image};

/// The image has failed, and its binary has written the record as `reword` says.
fn fallen_back(reword: fn(String) -> String) -> (Board, Value) {
    let board = Board::new().impatient();
    let document = board.ask_for(&Image::sick("v1.32.1"));
    board.run().ok();
    board.boot();
    board.run().exits(1, "failed its trial");
    board.fw_setenv("slotup_b", &reword(board.fw_printenv("slotup_b")));
    board.boot();
    (board, document)
}

#[test]
fn a_bad_record_of_a_later_format_is_left_alone() {
    let (board, _) = fallen_back(|record| record.replacen("v1", "v2", 1) + " colour=red");
    board.untouched_by(|| board.run().exits(1, "is bad"));
    assert_eq!(board.summary(), "running a, next a; a good, b bad");
    board.ask_for(&Image::new("v1.32.2"));
    board.run().exits(0, "rebooting");
}

#[test]
fn one_that_names_its_image_in_other_words_condemns_the_wanted_one_until_a_retry() {
    let (board, mut document) = fallen_back(|_| "v2 bad image:3f9a cause:gremlins".into());
    for _ in 0..2 {
        board.run().exits(1, "is bad");
    }
    assert!(
        board
            .fw_printenv("slotup_b")
            .ends_with("image:3f9a cause:gremlins")
    );
    document["spec"]["retryNonce"] = "2".into();
    board.ask(&document);
    board.run().exits(0, "rebooting");
}

#[test]
fn a_trial_in_a_later_format_that_fell_back_is_not_repeated() {
    let rewordings: [fn(String) -> String; 3] = [
        |record| record.replacen("v1 bad", "v3 trial", 1),
        |_| "v2 trial image:3f9a".into(),
        |_| "v2 trial".into(),
    ];
    for reword in rewordings {
        let (board, _) = fallen_back(reword);
        board.run().exits(1, "fell back");
        assert!(board.fw_printenv("slotup_b").starts_with("v1 bad"));
        board.untouched_by(|| board.run().exits(1, "fell back"));
    }
}

/// Gives the CRD of `kind` a key with a default, at this place in its schema.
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
        (cluster.phase(), cluster.holdings()),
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
