//! Tests that too many nodes are never down at once: which nodes count as down, and what a node
//! that is down may do.

use serde_json::json;

use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING, pods};

#[test]
fn an_image_whose_node_dies_after_finishing_stops_at_that_node() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3", "node-4"]);
    let (cluster, first) = (&fleet.cluster, &fleet.members[0]);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    first.update_by_hand(&cluster.api);
    first.report(&cluster.api, "Unknown").unwrap();

    // The first node's new label takes it out of this selector, but it still counts as down.
    let unfinished = json!({"matchExpressions": [
        {"key": "monok8s.io/version", "operator": "NotIn", "values": ["v1.32.1", "not a label"]},
    ]});
    for spec in [
        json!({}),
        json!({"nodeSelector": unfinished}),
        json!({"maxUnavailable": 3}),
    ] {
        cluster.edit_spec(spec);
        for other in &fleet.members[1..] {
            other
                .board
                .slotup(&RUN_WITHOUT_WAITING)
                .exits(75, "node-1 to be Ready");
            assert_eq!(cluster.phase_of(&other.name), "Pending/NodesNotReady");
        }
        assert_eq!(cluster.cordons_and_locks(), "");
    }
}

#[test]
fn the_last_worker_waits_until_the_other_is_ready_or_out_of_service() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, [last, down]) = (&fleet.cluster, [0, 1].map(|at| &fleet.members[at]));
    let cures: [&dyn Fn(); 2] = [&|| _ = down.report(&cluster.api, "True"), &|| {
        cluster.admin("cordon node-2")
    }];
    for (version, cure) in ["v1.32.1", "v1.32.2"].into_iter().zip(cures) {
        down.report(&cluster.api, "False").unwrap();
        fleet.ask_for(&[Image::new(version)], json!({}));
        let run = last.board.spawn(&["run"]).until("node-2 to be Ready");
        assert_eq!(cluster.cordons_and_locks(), "");
        cure();
        run.finish().exits(0, "rebooting");
        last.boot(&cluster.api);
        last.board.slotup(&["run"]).exits(0, "up to date");
    }
}

#[test]
fn a_member_of_etcd_that_is_down_always_counts_for_its_peers() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    fleet.members[2].report(&cluster.api, "Unknown").unwrap();
    cluster.admin("cordon node-3");
    cluster.admin("label node node-1 ring=first");
    let spec = json!({"maxUnavailable": 3, "nodeSelector": {"matchLabels": {"ring": "first"}}});
    fleet.ask_for(&[Image::new("v1.32.1")], spec);
    for role in ["etcd", "master"] {
        cluster.admin(&format!("label node --all node-role.kubernetes.io/{role}="));
        board
            .slotup(&RUN_WITHOUT_WAITING)
            .exits(75, "node-3 to be Ready");
        assert_eq!(cluster.phase(), "Pending/ControlPlaneNotReady");
        cluster.admin(&format!("label node --all node-role.kubernetes.io/{role}-"));
    }
    board.slotup(&RUN_WITHOUT_WAITING).exits(0, "rebooting");
}

#[test]
fn a_node_that_is_down_already_may_try_an_image_and_its_failure_halts_nobody() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3"]);
    let (cluster, down) = (&fleet.cluster, &fleet.members[0]);
    // With no kubelet at work, an evicted pod never ends.
    let mut pod = pods::pod("stuck", "node-1");
    pod["metadata"]["finalizers"] = json!(["example.test/kubelet"]);
    cluster.apply(&pod);
    for member in &fleet.members[..2] {
        member.report(&cluster.api, "Unknown").unwrap();
    }
    let spec = json!({"drain": {"force": true}});
    fleet.ask_for(&[Image::new("v1.32.1")], spec);
    down.board.configure(json!({"health": {"timeout": "0s"}}));
    down.board.slotup(&["run"]).exits(0, "rebooting");
    down.board.boot();
    down.board.slotup(&["run"]).exits(1, "not Ready");
    down.board.boot();
    down.board.slotup(&["run"]).exits(1, "is bad");
    assert_eq!(cluster.cordons_and_locks(), "");

    cluster.edit_spec(json!({"maxUnavailable": 3}));
    fleet.members[2].update_by_hand(&cluster.api);
}
