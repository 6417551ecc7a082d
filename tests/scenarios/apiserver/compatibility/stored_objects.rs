//! Tests that this build can continue from the objects that an earlier release has left in a
//! cluster.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::local::stored_by_releases::{RELEASES, assert_contains, entries, restore};
use crate::rig::{Board, Cluster, Image, LOCKS, PROGRESS, UPGRADES};

/// Creates the stored objects under today's CRDs, and checks that they lose nothing.
fn restore_cluster(release: &str, name: &str) -> (Board, Cluster) {
    let stored = &entries(&format!("{release}/clusters.json"))[name];
    let board = restore(release, name, stored);
    let cluster = Cluster::with(&board);
    let (api, metadata) = (&cluster.api, &stored["node"]["metadata"]);
    let marks = json!({
        "metadata": {"labels": metadata["labels"], "annotations": metadata["annotations"]},
        "spec": stored["node"]["spec"],
    });
    let node = api.send("PATCH", "/api/v1/nodes/node-1", &marks).unwrap();

    // The apiserver gives each object a new UID, so every reference to an old UID has to be
    // replaced.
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
        if !object["status"].is_null() {
            let path = format!(
                "{collection}/{}/status",
                object["metadata"]["name"].as_str().unwrap()
            );
            created = api
                .send("PATCH", &path, &json!({"status": object["status"]}))
                .unwrap();
            assert_contains(&created["status"], &object["status"], key);
        }
        assert_contains(&created["spec"], &object["spec"], key);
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
fn an_update_that_a_release_began_is_finished_and_its_cordon_and_lock_are_released() {
    for release in RELEASES {
        let (board, cluster) = restore_cluster(release, "cluster-down");
        assert_eq!(
            cluster.cordons_and_locks(),
            "node-1 cordoned, node-1 reboot-0"
        );
        board.overwrite("slot-b", 0, &Image::new("v1.32.1").bytes);
        cluster.boot(&board);
        board.slotup(&["run"]).exits(0, "up to date");
        assert_eq!(
            (cluster.phase(), cluster.cordons_and_locks()),
            ("Completed".into(), "".into())
        );
    }
}

#[test]
fn a_rollout_that_a_release_halted_stays_halted() {
    for release in RELEASES {
        let (board, cluster) = restore_cluster(release, "cluster-halted");
        board.untouched_by(|| board.slotup(&["run"]).exits(1, "is bad"));
        assert_eq!(cluster.phase(), "Failed/RolledBack");
        assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0 failed");
    }
}
