//! Tests the order in which nodes with kubeadm upgrade, and that a kubeadm upgrade stays pending
//! until it has succeeded.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING};

pub fn fleet_with_kubeadm(names: &[&str]) -> Fleet {
    let fleet = Fleet::of(names);
    for member in &fleet.members {
        member.install_kubeadm();
    }
    fleet
}

#[test]
fn three_control_planes_and_two_workers_cross_two_minors_in_a_legal_order() {
    let fleet = fleet_with_kubeadm(&["cp-1", "cp-2", "cp-3", "node-1", "node-2"]);
    let (images, down) = (["v1.33.4", "v1.34.3"].map(Image::new), &fleet.members[2]);
    let cordoned_control_planes = fleet.watch("/api/v1/nodes", |node| {
        let name = node["metadata"]["name"].as_str().unwrap();
        name.starts_with("cp") && node["spec"]["unschedulable"] == true
    });
    down.report(&fleet.cluster.api, "Unknown").unwrap();
    fleet.switch_on();
    down.is_on.store(false, Relaxed);
    fleet.ask_for(&images, json!({"maxUnavailable": 3}));
    for name in ["cp-1", "cp-2"] {
        let message = fleet.until_phase(name, "Pending/ControlPlaneNotReady");
        assert!(message.contains("cp-3"), "{message}");
    }
    fleet.until_phase("node-1", "Pending/VersionSkew");
    assert_eq!(fleet.journal("boots"), [""; 0]);

    down.report(&fleet.cluster.api, "True").unwrap();
    fleet.switch_on();
    fleet.completes(&images[1]);
    assert_eq!(cordoned_control_planes.most(), 1);

    // How many minors each node has entered, and how many it has finished.
    let (mut entered, mut finished) = ([0; 5], [0; 5]);
    for line in fleet.journal("") {
        let (name, event) = line.split_once(' ').unwrap();
        let node = fleet.members.iter().position(|m| m.name == name).unwrap();
        if let Some(version) = event.strip_prefix("boots ") {
            assert_eq!(version, images[entered[node]].version, "{line}");
            entered[node] += 1;
            let needed = entered[node] - usize::from(node < 3);
            assert!(finished[..3].iter().all(|&done| done >= needed), "{line}");
        } else if let Some(words) = event.strip_prefix("kubeadm upgrade ") {
            let version = &images[entered[node] - 1].version;
            let apply = format!("apply -y {version} --ignore-preflight-errors=CreateJob");
            let is_first = finished.iter().all(|&done| done < entered[node]);
            assert_eq!(words, if is_first { &apply } else { "node" }, "{line}");
            finished[node] += 1;
        }
    }
    assert_eq!((entered, finished), ([2; 5], [2; 5]));
}

#[test]
fn kubeadm_stays_pending_until_it_succeeds_even_after_a_console_confirm() {
    let fleet = fleet_with_kubeadm(&["cp-1", "node-1"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let board = &member.board;
    fleet.ask_for(&[Image::new("v1.33.0-r2")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    board.slotup(&["confirm"]).exits(0, "has yet to run");

    board.write("broken", "[preflight] Running\netcd is not healthy\n");
    for _ in 0..2 {
        let failed = board.untouched_by(|| board.slotup(&["run"]).exits(1, "etcd is not healthy"));
        assert!(failed.log().contains("kubeadm: [preflight] Running\n"));
        fleet.until_phase("cp-1", "Failed/KubeadmFailed");
        let held = "cp-1 cordoned, cp-1 control-plane, cp-1 reboot-0";
        assert_eq!(cluster.cordons_and_locks(), held);
        member.boot(&cluster.api);
    }
    let worker = fleet.members[1].board.slotup(&["run", "--wait", "0s"]);
    worker.exits(
        75,
        "waiting for control plane cp-1 to finish Kubernetes 1.33",
    );

    // The slot record is enough to finish the upgrade, even without the OSUpgrade.
    cluster.kubectl(&["delete", "osupgrade", "december"]).ok();
    std::fs::remove_file(board.path("broken")).unwrap();
    for _ in 0..2 {
        board.slotup(&["run"]).exits(0, "no OSUpgrade");
    }
    assert_eq!(cluster.cordons_and_locks(), "");
    let events = [
        "cp-1 kubeadm config images pull --kubernetes-version v1.33.0",
        "cp-1 kubeadm upgrade apply -y v1.33.0 --ignore-preflight-errors=CreateJob",
        "cp-1 kubelet restart",
    ];
    assert_eq!(fleet.journal("cp-1"), events);
}

#[test]
fn an_image_that_replaces_one_whose_kubeadm_failed_inherits_the_pending_upgrade_and_the_lock() {
    let fleet = fleet_with_kubeadm(&["node-1"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let board = &member.board;
    board.write("broken", "it is broken");
    fleet.ask_for(&[Image::new("v1.33.0")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    board.slotup(&["run"]).exits(1, "it is broken");
    board.install(&Image::new("v1.33.1")).ok();
    member.boot(&cluster.api);
    board.slotup(&["run"]).exits(1, "it is broken");

    fleet.ask_for(&[Image::new("v1.33.2")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    (0..4).for_each(|_| member.boot(&cluster.api));
    std::fs::remove_file(board.path("broken")).unwrap();
    board.slotup(&["run"]).exits(1, "is bad");
    assert_eq!(fleet.journal("upgrade"), ["node-1 kubeadm upgrade node"]);
    assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0 failed");
}

#[test]
fn a_control_plane_that_cannot_start_a_pod_rolls_back_before_kubeadm_runs() {
    let fleet = fleet_with_kubeadm(&["cp-1"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let board = &member.board;
    for (version, words) in [("v1.34.0", "from 1.32 to 1.34"), ("v1.31.0", "go back")] {
        let mut catalog = json!({"stepping": "direct"});
        catalog["images"] = json!([Image::new(version).entry("http://127.0.0.1/unused")]);
        let spec = json!({"allowDowngrade": true, "catalog": {"inline": catalog.to_string()}});
        fleet.ask_for(&[Image::new(version)], spec);
        board.untouched_by(|| board.slotup(&["run"]).exits(1, words));
    }

    board.write("pause", "absent");
    board.configure(json!({"health": {"timeout": "0s"}}));
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    let evidence = "container pause waiting: ErrImagePull; Event Failed no such image";
    board.slotup(&["run"]).exits(1, evidence);
    assert_eq!(cluster.api.list("/api/v1/pods"), Some(vec![]));
    member.boot(&cluster.api);
    board.slotup(&["run"]).exits(1, "is bad");
    assert!(
        fleet
            .until_phase("cp-1", "Failed/RolledBack")
            .contains(evidence)
    );
    assert_eq!(fleet.journal("upgrade"), [""; 0]);

    // An image with the same Kubernetes version needs neither kubeadm nor the pause pod.
    let before = fleet.journal("kubeadm");
    let image = [Image::new("v1.32.0+2")];
    fleet.ask_for(&image, json!({}));
    board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(
        (fleet.journal("kubeadm"), cluster.cordons_and_locks()),
        (before, "".into())
    );
}

#[test]
fn the_other_control_planes_are_checked_again_just_before_arming() {
    let fleet = Fleet::of(&["cp-1", "cp-2"]);
    let board = &fleet.members[0].board;
    let hook = "echo waiting; until [ -e $SLOTUP_ROOT/go ]; do sleep 0.1; done";
    board.hook("pre-reboot.d/slow", hook);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    let run = board.spawn(&["run", "--wait", "0s"]).until("waiting");
    fleet.members[1]
        .report(&fleet.cluster.api, "False")
        .unwrap();
    board.write("go", "");
    run.finish().exits(75, "control plane cp-2");
    assert_eq!(board.slot_states(), "running a, next a; a good, b staged");
    assert_eq!(fleet.cluster.cordons_and_locks(), "");
}

#[test]
fn a_control_plane_enters_a_minor_only_if_no_node_would_be_left_too_far_behind() {
    let fleet = fleet_with_kubeadm(&["cp-1", "cp-2", "node-1"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let set_kubelet = |node: &str, version: &str| {
        let status = json!({"status": {"nodeInfo": {"kubeletVersion": version}}});
        let path = format!("/api/v1/nodes/{node}/status");
        cluster.api.send("PATCH", &path, &status).unwrap();
    };
    fleet.ask_for(&[Image::new("v1.33.0")], json!({}));
    for (node, too_old, old_enough, words) in [
        (
            "cp-2",
            "v1.31.9",
            "v1.32.5",
            "cp-2 to finish Kubernetes 1.32",
        ),
        (
            "cp-2",
            "unknown",
            "v1.33.0",
            "cp-2 to finish Kubernetes 1.32",
        ),
        (
            "node-1",
            "v1.29.9",
            "v1.30.0",
            "node-1, whose kubelet would be over 3 minors",
        ),
    ] {
        set_kubelet(node, too_old);
        board.slotup(&RUN_WITHOUT_WAITING).exits(75, words);
        set_kubelet(node, old_enough);
    }
    // The label says that cp-2 has yet to run kubeadm, although its kubelet is at 1.33 already.
    cluster.admin("label node cp-2 monok8s.io/kubernetes=v1.32.0");
    fleet.members[0].update_by_hand(&cluster.api);
    assert_eq!(fleet.journal("upgrade apply").len(), 1);
}
