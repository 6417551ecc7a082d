//! Tests the updates of one node against a real kube-apiserver.

use std::sync::{Arc, Barrier};

use serde_json::{Value, json};

use crate::rig::{Board, Cluster, Image, Server, eventually, upgrade};

/// Returns a board that has joined a cluster, that cluster with an OSUpgrade that asks for `image`,
/// and the server that has the image.
pub fn asked_for(image: &Image) -> (Board, Cluster, Server) {
    let (board, server) = (Board::new(), Server::of(image.zstd()));
    let cluster = Cluster::with(&board);
    cluster.apply(&upgrade(&[image.entry(&server.url("/image"))]));
    (board, cluster, server)
}

fn progress_object(node: &str, source: &str) -> Value {
    json!({
        "apiVersion": "monok8s.io/v1alpha1",
        "kind": "OSUpgradeProgress",
        "metadata": {"name": "december-node-1", "namespace": "mono-system"},
        "spec": {"nodeName": node, "sourceRef": {"name": source}},
    })
}

#[test]
fn a_good_update_ends_completed() {
    let image = Image::new("v1.32.1");
    let (board, cluster, _) = asked_for(&image);
    board.untouched_by(|| {
        board
            .slotup(&["run", "--dry-run"])
            .exits(0, "would install")
    });
    assert_eq!(cluster.status(), json!(null));

    board.slotup(&["run"]).ok();
    assert!(board.holds("b", &image));
    assert_eq!(
        (cluster.phase().as_str(), board.reboots()),
        ("Rebooting", 1)
    );

    // The Node is still Ready, but that status dates from the previous boot.
    board.boot();
    board.untouched_by(|| {
        board
            .slotup(&["run", "--wait", "0s"])
            .exits(75, "not Ready in this boot")
    });
    assert_eq!(cluster.phase(), "Confirming");

    cluster.boot(&board);
    board.slotup(&["run"]).ok();
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    let table = cluster.kubectl(&["get", "osup", "-A"]).ok().text();
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(
        row[..7],
        [
            "mono-system",
            "december-node-1",
            "node-1",
            "v1.32.1",
            "v1.32.1",
            "Completed",
            "100"
        ]
    );
    assert!(cluster.status()["completedAt"].is_string());
    assert_eq!(
        cluster.get("node", "node-1")["metadata"]["labels"]["monok8s.io/version"],
        "v1.32.1"
    );

    let object = cluster.get("osup", "december-node-1");
    board.untouched_by(|| board.slotup(&["run"]).ok());
    assert_eq!(cluster.get("osup", "december-node-1"), object);
}

#[test]
fn a_bad_image_ends_rolled_back_and_is_not_tried_again() {
    let (board, cluster, server) = asked_for(&Image::unhealthy("v1.32.1"));
    let board = board.without_health_timeout();
    board.slotup(&["run"]).ok();
    cluster.boot(&board);
    board.slotup(&["run"]).exits(1, "failed its trial");
    for _ in 0..2 {
        assert_eq!(cluster.boot(&board), "a");
        board.untouched_by(|| board.slotup(&["run"]).exits(1, "is bad"));
        assert_eq!(cluster.phase(), "Failed/RolledBack");
    }
    let status = cluster.status();
    assert_eq!(
        (&status["currentVersion"], &status["targetVersion"]),
        (&json!("v1.32.0"), &json!("v1.32.1"))
    );
    assert!(
        status["message"]
            .as_str()
            .unwrap()
            .contains("health hook 10-rig")
    );
    assert_eq!(server.downloads(), 1);

    cluster.edit_spec(json!({"retryNonce": "again"}));
    board.slotup(&["run"]).ok();
    assert_eq!(
        (cluster.phase().as_str(), server.downloads()),
        ("Rebooting", 1)
    );
}

#[test]
fn a_path_over_two_minors_takes_a_reboot_each() {
    let board = Board::new();
    let cluster = Cluster::with(&board);
    let images = ["v1.33.1", "v1.33.4", "v1.33.5", "v1.34.3"].map(Image::new);
    let entries = images
        .each_ref()
        .map(|image| image.entry(&Server::of(image.zstd()).url("/")));
    let catalog = json!({"stable": "v1.34.3", "blocked": ["v1.33.5"], "images": entries});
    let mut document = upgrade(&entries);
    document["spec"] = json!({"version": "stable", "catalog": {"url": Server::of(catalog.to_string().into()).url("/")}});
    cluster.apply(&document);

    for (slot, image, path) in [
        ("b", &images[1], json!(["v1.33.4", "v1.34.3"])),
        ("a", &images[3], json!(["v1.34.3"])),
    ] {
        board.slotup(&["run"]).ok();
        assert!(board.holds(slot, image));
        let status = cluster.status();
        assert_eq!(
            (&status["plannedPath"], &status["targetVersion"]),
            (&path, &json!("v1.34.3"))
        );
        assert_eq!(cluster.boot(&board), slot);
    }
    board.slotup(&["run"]).exits(0, "running v1.34.3");
    assert_eq!(
        (cluster.phase().as_str(), board.reboots()),
        ("Completed", 2)
    );
}

#[test]
fn a_node_that_is_not_selected_does_nothing() {
    let (board, cluster, server) = asked_for(&Image::new("v1.32.1"));
    let expression = json!({"key": "ring", "operator": "In", "values": ["canary", "early"]});
    cluster.edit_spec(json!({"nodeSelector": {"matchExpressions": [expression]}}));
    board.untouched_by(|| board.slotup(&["run"]).exits(0, "no OSUpgrade selects"));
    assert_eq!(
        (cluster.get("osup", "december-node-1"), server.downloads()),
        (json!(null), 0)
    );

    cluster
        .kubectl(&["label", "node", "node-1", "ring=early"])
        .ok();
    board.slotup(&["run"]).exits(0, "rebooting");
}

#[test]
fn the_status_says_why_nothing_happens() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let local = upgrade(&[Image::new("v1.32.1").entry("file:///etc/passwd")]);
    for (generation, (spec, status, phase)) in (2..).zip([
        (json!({"paused": true}), 0, "Pending/Paused"),
        (
            json!({"paused": false, "version": "v1.31.0"}),
            0,
            "Skipped/AlreadyNewer",
        ),
        (json!({"version": "v1.32.9"}), 1, "Failed/NotInCatalog"),
        (
            json!({"catalog": {"inline": "images: 7"}}),
            1,
            "Failed/InvalidCatalog",
        ),
        (local["spec"].clone(), 1, "Failed/InvalidCatalog"),
        (json!({"version": "v1.0.0-a..b"}), 1, "Failed/InvalidSpec"),
    ]) {
        cluster.edit_spec(spec);
        board.untouched_by(|| board.slotup(&["run"]).exits(status, ""));
        assert_eq!(cluster.phase(), phase);
        assert_eq!(cluster.status()["sourceGeneration"], generation);
    }

    let server = Server::of(Image::new("v1.32.2").zstd());
    cluster.edit_spec(upgrade(&[Image::new("v1.32.1").entry(&server.url("/"))])["spec"].take());
    board.slotup(&["run"]).exits(1, "checksum");
    assert_eq!(
        (cluster.phase().as_str(), board.boot().as_str()),
        ("Failed/ChecksumMismatch", "a")
    );
}

#[test]
fn the_newest_upgrade_counts_even_if_paused_and_on_a_later_page() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let named = |name: String, key: &str, value: Value| {
        let mut document = upgrade(&[Image::new("v1.32.2").entry("http://127.0.0.1/unused")]);
        document["metadata"]["name"] = name.into();
        document["spec"][key] = value;
        document
    };
    let elsewhere = |n| {
        named(
            format!("other-{n}"),
            "nodeSelector",
            json!({"matchLabels": {"a": "b"}}),
        )
    };
    let mut items: Vec<_> = (0..45).map(elsewhere).collect();
    items.push(named("zenith".into(), "paused", json!(true)));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));

    board.untouched_by(|| board.slotup(&["run"]).exits(0, "paused"));
    assert_eq!(cluster.phase(), "Skipped/Superseded");
    assert_eq!(
        cluster.get("osup", "zenith-node-1")["status"]["reason"],
        "Paused"
    );
}

#[test]
fn a_progress_object_is_adopted_unless_it_is_someone_elses() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    for (node, source) in [("node-2", "december"), ("node-1", "november")] {
        cluster.apply(&progress_object(node, source));
        let object = cluster.get("osup", "december-node-1");
        board.untouched_by(|| board.slotup(&["run"]).exits(1, "belongs to"));
        assert_eq!(cluster.get("osup", "december-node-1"), object);
    }
    cluster.apply(&progress_object("node-1", "december"));
    let uid = cluster.get("osup", "december-node-1")["metadata"]["uid"].take();
    board.slotup(&["run"]).ok();
    assert_eq!(cluster.phase(), "Rebooting");
    assert_eq!(
        cluster.get("osup", "december-node-1")["metadata"]["uid"],
        uid
    );
}

#[test]
fn the_update_goes_on_while_the_apiserver_is_down_and_a_brief_outage_fails_no_trial() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let cluster = Cluster::with(&board);
    let gate = Arc::new(Barrier::new(2));
    let (file, held) = (image.bytes.clone(), gate.clone());
    let server = Server::new(move |_, reply| {
        reply.part(&file, None, 1 << 20);
        held.wait();
        reply.raw(&file[1 << 20..]);
    });
    cluster.apply(&upgrade(&[image.entry(&server.url("/"))]));

    let run = board.spawn(&["run"]);
    eventually("the write is reported", || cluster.phase() == "Writing");
    cluster.script("stop-apiserver", &[]);
    gate.wait();
    eventually("the slot is staged", || {
        board.slot_states().ends_with("staged")
    });
    assert!(board.holds("b", &image));
    // The node needs the apiserver again to take its lock before it reboots.
    cluster.script("start-apiserver", &[]);
    run.finish().exits(0, "rebooting");
    cluster.script("stop-apiserver", &[]);

    board.configure(json!({"health": {"timeout": "10m"}}));
    assert_eq!(board.boot(), "b");
    let run = board.spawn(&["run"]).until("not healthy yet");
    cluster.script("start-apiserver", &[]);
    cluster.report_ready("node-1", &board.boot_id());
    run.finish().exits(0, "running v1.32.1");
    assert_eq!(
        (cluster.phase().as_str(), board.reboots()),
        ("Completed", 1)
    );
}

#[test]
fn an_apiserver_outage_for_the_whole_trial_causes_a_rollback_that_is_reported_later() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    board.slotup(&["run"]).ok();
    cluster.script("stop-apiserver", &[]);
    board.configure(json!({"health": {"timeout": "5s"}}));
    board.boot();
    // No single pass waits, but the trial's timeout keeps running from one pass to the next.
    eventually("the trial ends", || {
        board.slotup(&["run", "--wait", "0s"]).status != Some(75)
    });
    assert_eq!((board.reboots(), board.boot().as_str()), (2, "a"));
    board
        .slotup(&["run", "--wait", "0s"])
        .exits(75, "apiserver");

    cluster.script("start-apiserver", &[]);
    board.untouched_by(|| {
        board
            .slotup(&["run"])
            .exits(1, "the apiserver did not answer")
    });
    assert_eq!(cluster.phase(), "Failed/RolledBack");
}

#[test]
fn the_manifests_reject_bad_specs_and_grant_no_more_than_is_used() {
    let (_board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let valueless = json!({"matchExpressions": [{"key": "a", "operator": "In"}]});
    for (key, value, words) in [
        ("version", json!("latest"), "spec.version"),
        ("catalog", json!({}), "either inline or url"),
        ("catalog", json!({"url": "file:///x"}), "spec.catalog.url"),
        ("nodeSelector", valueless, "need values"),
    ] {
        let mut document = upgrade(&[Image::new("v1.32.1").entry("")]);
        document["metadata"]["name"] = "bad".into();
        document["spec"][key] = value;
        let outcome = cluster.apply_text(&document.to_string());
        assert!(
            outcome.status == Some(1) && outcome.stderr.contains(words),
            "{}",
            outcome.stderr
        );
    }

    let as_kubelet = [
        "--as=system:node:node-1",
        "--as-group=system:nodes",
        "-n",
        "mono-system",
    ];
    let rules = cluster
        .kubectl(&[&["auth", "can-i", "--list"][..], &as_kubelet].concat())
        .ok()
        .text();
    let ours = rules.lines().filter(|line| line.contains("monok8s"));
    let mut ours: Vec<_> = ours
        .map(|line| {
            line.replace("[]", "")
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        })
        .collect();
    ours.sort();
    let expected = [
        "osupgradelocks.monok8s.io [list watch create patch delete]",
        "osupgradeprogresses.monok8s.io [get list watch create patch]",
        "osupgradeprogresses.monok8s.io/status [patch]",
        "osupgrades.monok8s.io [list watch]",
        "osupgrades.monok8s.io/status [patch]",
    ];
    assert_eq!(ours, expected);
}

#[test]
fn missing_manifests_are_named() {
    let (board, cluster) = (Board::new(), Cluster::bare());
    cluster.join(&board, "node-1");
    board
        .slotup(&["run", "--wait", "0s"])
        .exits(75, "slotup manifests");
}

#[test]
fn a_pause_or_hold_at_the_last_moment_still_counts() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    board.hook(
        "pre-reboot.d/slow",
        "echo waiting; until [ -e $SLOTUP_ROOT/go ]; do sleep 0.1; done",
    );
    let run = board.spawn(&["run"]).until("waiting");
    cluster.edit_spec(json!({"paused": true}));
    board.write("go", "");
    run.finish().exits(0, "paused");
    assert_eq!(board.slot_states(), "running a, next a; a good, b staged");

    cluster.edit_spec(json!({"paused": false}));
    board.slotup(&["run", "--no-reboot"]).exits(0, "armed");
    board.slotup(&["hold", "on"]).ok();
    board.untouched_by(|| board.slotup(&["run"]).exits(0, "on hold"));
    assert_eq!(cluster.phase(), "Pending/Held");
}

#[test]
fn a_node_that_is_deselected_midway_still_reports_a_final_phase() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    for (boots, phase) in [(4, "Failed/RolledBack"), (1, "Skipped/NotSelected")] {
        cluster.edit_spec(json!({"nodeSelector": null, "retryNonce": phase}));
        board.slotup(&["run"]).exits(0, "rebooting");
        cluster.edit_spec(json!({"nodeSelector": {"matchLabels": {"ring": "none"}}}));
        (0..boots).for_each(|_| _ = cluster.boot(&board));
        board.slotup(&["run"]).exits(0, "no OSUpgrade selects");
        assert_eq!(cluster.phase(), phase);
    }
}
