//! Today's slotup opens all that the released one stored, and lives beside it:
//! on one board, and in one cluster. tests/released has the fixtures.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::rig::{Board, Cluster, Fleet, Image, LOCKS, PROGRESS, Server, UPGRADES, upgrade};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!(
        "{}/tests/released/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

fn entries(name: &str) -> serde_json::Map<String, Value> {
    serde_json::from_slice(&fixture(name)).unwrap()
}

/// Today's may have more keys.
#[track_caller]
fn assert_holds(today: &Value, released: &Value, place: &str) {
    match released.as_object() {
        Some(keys) => keys
            .iter()
            .for_each(|(key, value)| assert_holds(&today[key], value, &format!("{place}.{key}"))),
        None => assert_eq!(today, released, "{place}"),
    }
}

fn restore(name: &str, entry: &Value) -> Board {
    let (board, env) = (Board::new(), fixture(&format!("environments/{name}.bin")));
    board.make_environment("", env.len() / 2, 2);
    board.write("env", env);
    for (file, text) in entry["files"].as_object().unwrap() {
        board.write(file, text.as_str().unwrap());
    }
    assert_holds(&board.status(), &entry["status"], name);
    board
}

#[test]
fn its_environments_mean_the_same_in_every_situation() {
    let mut situations = BTreeSet::new();
    for (name, entry) in entries("boards.json") {
        let board = restore(&name, &entry);
        situations.insert(entry["status"]["situation"].to_string());
        let exit = board.slotup(&["run", "--wait", "0s", "--no-reboot"]).status;
        let records = ["slotup_a", "slotup_b"].map(|name| board.fw_printenv(name));
        let after = json!({"exit": exit, "summary": board.summary(), "records": records});
        assert_eq!(after, entry["afterRun"], "{name}");
    }
    assert_eq!(situations.len(), 10);
}

#[test]
fn its_packed_image_installs_by_its_index_and_its_signature() {
    let (file, mut entry) = (
        fixture("packed.img.zst"),
        serde_norway::from_slice::<Value>(&fixture("packed.yaml")).unwrap(),
    );
    let image = Image {
        version: "v1.32.1".into(),
        bytes: zstd::decode_all(&file[..]).unwrap(),
    };
    let trusting = || {
        let board = Board::new();
        board.configure(json!({"compatible": "gateway"}));
        board.write("etc/slotup/keys/vendor.pem", fixture("vendor.pem"));
        board
    };
    let board = trusting();
    board
        .slotup(&["install", &board.write("image", &file)])
        .exits(0, "armed v1.32.1");
    assert!(board.holds("b", &image));

    let (board, server) = (trusting(), Server::of(file));
    entry["url"] = server.url("/").into();
    board.ask(&upgrade(&[entry]));
    let log = board.run().exits(0, "rebooting").log().to_owned();
    assert!(
        board.holds("b", &image) && log.contains("fetch") && !log.contains("warning"),
        "{log}"
    );
}

/// Creates the stored objects under today's CRDs, and checks that they lose nothing.
fn restore_cluster(name: &str) -> (Board, Cluster) {
    let stored = &entries("clusters.json")[name];
    let board = restore(name, stored);
    let cluster = Cluster::with(&board);
    let (api, metadata) = (&cluster.api, &stored["node"]["metadata"]);
    let marks = json!({
        "metadata": {"labels": metadata["labels"], "annotations": metadata["annotations"]},
        "spec": stored["node"]["spec"],
    });
    let node = api.send("PATCH", "/api/v1/nodes/node-1", &marks).unwrap();

    // The apiserver chooses the UIDs, so what refers to one has to follow.
    let uid = |object: &Value| object["metadata"]["uid"].as_str().unwrap().to_owned();
    let mut uids = vec![(uid(&stored["node"]), uid(&node))];
    for (key, collection) in [
        ("upgrade", UPGRADES),
        ("lock", LOCKS),
        ("progress", PROGRESS),
    ] {
        let text = uids
            .iter()
            .fold(stored[key].to_string(), |text, (old, new)| {
                text.replace(old, new)
            });
        let mut object: Value = serde_json::from_str(&text).unwrap();
        object["metadata"]["resourceVersion"].take();
        let mut created = api.send("POST", collection, &object).unwrap();
        if key == "progress" {
            let path = format!("{PROGRESS}/december-node-1/status");
            created = api
                .send("PATCH", &path, &json!({"status": object["status"]}))
                .unwrap();
            assert_holds(&created["status"], &object["status"], key);
        }
        assert_holds(&created["spec"], &object["spec"], key);
        uids.push((uid(&object), uid(&created)));
    }
    let tag = |uid: &str| {
        format!(
            "uid={:08x}",
            u32::from_be_bytes(Sha256::digest(uid)[..4].try_into().unwrap())
        )
    };
    let (old, new) = &uids[1];
    board.fw_setenv(
        "slotup_b",
        &board.fw_printenv("slotup_b").replace(&tag(old), &tag(new)),
    );
    (board, cluster)
}

#[test]
fn an_update_that_it_began_is_finished_and_its_cordon_and_lock_given_back() {
    let (board, cluster) = restore_cluster("cluster-down");
    assert_eq!(cluster.holdings(), "node-1 cordoned, node-1 reboot-0");
    board.overwrite("slot-b", 0, &Image::new("v1.32.1").bytes);
    cluster.boot(&board);
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(
        (cluster.phase(), cluster.holdings()),
        ("Completed".into(), "".into())
    );
}

#[test]
fn a_rollout_that_it_halted_stays_halted() {
    let (board, cluster) = restore_cluster("cluster-halted");
    board.untouched_by(|| board.slotup(&["run"]).exits(1, "is bad"));
    assert_eq!(cluster.phase(), "Failed/RolledBack");
    assert_eq!(cluster.holdings(), "node-1 reboot-0 failed");
}

/// Only today's binary knows `env import`.
fn runs_today(board: &Board) -> bool {
    board.slotup(&["env", "import", "--help"]).status == Some(0)
}

#[test]
fn it_falls_back_from_todays_binary_then_updates_to_it_and_can_be_returned_to() {
    let board = Board::new().impatient();
    board.as_released();
    board.ask_for(&Image::sick("v1.32.1"));
    board.run().exits(0, "rebooting");
    assert!(!runs_today(&board) && board.boot() == "b" && runs_today(&board));
    board.run().exits(1, "failed its trial");
    assert!(board.boot() == "a" && !runs_today(&board));
    board.untouched_by(|| board.run().exits(1, "the health hook 10-rig failed"));

    board.ask_for(&Image::new("v1.32.2"));
    board.run().exits(0, "rebooting");
    board.boot();
    board.run().exits(0, "up to date");
    assert!(runs_today(&board));

    board.slotup(&["rollback"]).ok();
    assert!(board.boot() == "a" && !runs_today(&board));
    board.run().exits(1, "rolled back by hand");
    assert_eq!(board.summary(), "running a, next a; a good, b bad");
}

#[test]
fn it_copes_with_what_todays_boot_script_does_after_a_load_error() {
    let board = Board::new();
    board
        .as_released()
        .install(&Image::new("v1.32.1").released())
        .ok();
    board.slotup(&["rollback"]).exits(0, "disarmed");
    let a_fails = crate::rig::bootloader::Faults {
        unloadable: "a",
        ..Default::default()
    };
    assert!(board.boot_with(a_fails).is_none() && board.boot() == "a");
    board
        .slotup(&["run", "--wait", "0s"])
        .exits(75, "kubeconfig");
    assert_eq!(board.fw_printenv("upgrade_available"), "0");

    while board.boot_with(a_fails).is_none() {}
    board
        .slotup(&["run", "--wait", "0s"])
        .exits(0, "confirmed v1.32.1");
}

#[test]
fn it_shares_a_cluster_and_todays_manifests_with_todays_binary() {
    let (cluster, old) = (Cluster::bare(), Board::new());
    cluster.apply_manifests(old.as_released());
    // This applies today's over them.
    let fleet = Fleet::in_cluster(cluster, &["old-1", "old-2", "new-1", "new-2"]);
    for member in &fleet.members {
        member.board.configure(json!({"health": {"timeout": "0s"}}));
        if member.name.starts_with("old") {
            member.board.as_released();
        }
    }
    let cordons = fleet.watch_cordons();
    fleet.switch_on();

    // Each kind halts for the other.
    for (round, canary) in ["old-1", "new-1"].into_iter().enumerate() {
        let others = fleet.members.iter().filter(|member| member.name != canary);
        let hold = |switch| {
            others
                .clone()
                .for_each(|other| _ = other.board.slotup(&["hold", switch]).ok())
        };
        hold("on");
        fleet.ask_for(&[Image::sick(&format!("v1.32.{}", round + 1))], json!({}));
        let held = format!("{canary} reboot-0 failed");
        fleet.until(&held, |_| fleet.cluster.holdings() == held);
        hold("off");
        for other in others.clone() {
            fleet.until_phase(&other.name, "Pending/RolloutHalted");
        }
    }
    assert_eq!(fleet.journal("boots").len(), 4);

    let good = [Image::new("v1.32.3")];
    for member in &fleet.members {
        member
            .board
            .configure(json!({"health": {"timeout": "60s"}}));
    }
    fleet.ask_for(
        &good,
        json!({"window": {"start": "00:00", "duration": "24h"}}),
    );
    fleet.completes(&good[0]);
    assert_eq!((fleet.journal("boots").len(), cordons.most()), (8, 1));
    assert!(fleet.members.iter().all(|member| runs_today(&member.board)));
}
