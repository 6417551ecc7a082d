//! Tests which node goes first, and how long it soaks, when the OSUpgrade says nothing about that.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::apiserver::status::plan::{introduce, plan};
use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING, pods};

/// Returns an OSUpgrade that has only a version and a catalog.
fn bare(image: &Image) -> Value {
    let mut document = Fleet::upgrade_to(std::slice::from_ref(image), json!({}));
    document["spec"].as_object_mut().unwrap().remove("soak");
    document
}

#[test]
fn a_worker_is_the_canary_for_ten_minutes_and_the_control_plane_goes_last_as_planned() {
    let (fleet, image) = (Fleet::of(&["cp-1", "w-1", "w-2"]), Image::new("v1.32.1"));
    introduce(&fleet);
    let (turns, _) = plan(&fleet, &bare(&image));
    assert_eq!(turns[2], "3 cp-1 v1.32.0>v1.32.1 updated");

    fleet.cluster.apply(&bare(&image));
    fleet.member("cp-1").is_on.store(true, Relaxed);
    fleet.until_phase("cp-1", "Pending/WaitingForOtherNodes");
    fleet.switch_on();
    let condition = fleet.until_condition("Reconciling/Soaking: w-");
    let message = fleet.until_phase(condition.split(' ').nth(1).unwrap(), "Soaking");
    assert!(message.ends_with("for 10m as the canary"), "{message}");
    fleet.cluster.edit_spec(json!({"soak": {"canary": "1s"}}));
    fleet.completes(&image);
    assert_eq!(fleet.journal("boots")[2], "cp-1 boots v1.32.1");
}

#[test]
fn a_control_plane_does_not_wait_for_a_worker_that_cannot_go() {
    let fleet = Fleet::of(&["cp-1", "w-1"]);
    fleet.member("w-1").board.slotup(&["hold", "on"]).ok();
    fleet.cluster.apply(&bare(&Image::new("v1.32.1")));
    fleet.switch_on();
    fleet.until_phase("cp-1", "Soaking");
}

#[test]
fn the_only_selected_node_has_no_default_soak() {
    let (fleet, image) = (Fleet::of(&["node-1", "node-2"]), Image::new("v1.32.1"));
    fleet.cluster.admin("label node node-1 ring=first");
    let mut document = bare(&image);
    document["spec"]["nodeSelector"] = json!({"matchLabels": {"ring": "first"}});
    fleet.cluster.apply(&document);
    fleet.members[0].update_by_hand(&fleet.cluster.api);
    assert_eq!(fleet.cluster.phase(), "Completed");
}

#[test]
fn version_skew_orders_the_nodes_of_a_cluster_without_kubeadm() {
    let fleet = Fleet::of(&["cp-1", "w-1"]);
    let (api, [control_plane, worker]) = (
        &fleet.cluster.api,
        ["cp-1", "w-1"].map(|name| fleet.member(name)),
    );
    let images = ["v1.32.0", "v1.33.0"].map(Image::new);
    fleet.ask_for(&images, json!({}));
    worker
        .board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "cp-1 to finish Kubernetes 1.33");
    control_plane.update_by_hand(api);
    worker.update_by_hand(api);

    fleet
        .cluster
        .edit_spec(json!({"version": "v1.32.0", "allowDowngrade": true}));
    control_plane
        .board
        .slotup(&RUN_WITHOUT_WAITING)
        .exits(75, "w-1 to go back to Kubernetes 1.32");
    worker.update_by_hand(api);
    control_plane.update_by_hand(api);
    fleet.completes(&images[0]);
}

/// Starts a pod of the site on this `node`.
fn start_pod_on(fleet: &Fleet, node: &str) {
    let mut application = pods::application("shop", 1, "main");
    application["spec"]["template"]["spec"]["nodeName"] = node.into();
    fleet.cluster.apply(&application);
    fleet.until("the pod runs", |api| {
        let running = api.list("/api/v1/pods?fieldSelector=status.phase=Running");
        running.unwrap().len() == 1
    });
}

#[test]
fn a_node_without_pods_waits_for_a_slow_one_that_got_some_during_the_soak() {
    let fleet = Fleet::of(&["node-1", "node-2", "node-3"]);
    let (image, tester) = (Image::new("v1.32.1"), fleet.member("node-3"));
    fleet.cluster.apply(&bare(&image));
    fleet.members[0].is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Soaking");
    fleet.switch_on();
    for node in ["node-2", "node-3"] {
        fleet.until_phase(node, "Pending/WaitingForLock");
    }
    start_pod_on(&fleet, "node-3");
    fleet.until("node-3 says that it has pods", |api| {
        let testers = api.list("/api/v1/nodes?labelSelector=monok8s.io/can-test");
        testers.unwrap().len() == 1
    });
    fleet.until_phase("node-3", "Pending/WaitingForLock");
    // Its last report stands while its slotup is killed, as it would on a slow link.
    tester.is_on.store(false, Relaxed);
    tester.kill();
    fleet.cluster.edit_spec(json!({"soak": {"canary": "1s"}}));
    let message = fleet.until_phase("node-2", "Pending/WaitingForOtherNodes");
    assert!(message.starts_with("waiting for node-3 to go"), "{message}");
    assert_eq!(fleet.cluster.cordons_and_locks(), "");

    // A node that cannot go is not waited for.
    tester.board.slotup(&["hold", "on"]).ok();
    fleet.switch_on();
    fleet.until_phase("node-2", "Completed");
}

#[test]
fn a_control_plane_goes_second_as_planned_if_no_worker_has_pods() {
    let (fleet, image) = (Fleet::of(&["cp-1", "w-1", "w-2"]), Image::new("v1.32.1"));
    start_pod_on(&fleet, "cp-1");
    introduce(&fleet);
    let (turns, _) = plan(&fleet, &bare(&image));
    assert_eq!(turns[1], "2 cp-1 v1.32.0>v1.32.1 updated");

    fleet.ask_for(&[image], json!({"soak": {"canary": "1s"}}));
    fleet.member("cp-1").is_on.store(true, Relaxed);
    fleet.until_phase("cp-1", "Pending/WaitingForOtherNodes");
    fleet.switch_on();
    fleet.until("a second node boots", |_| fleet.journal("boots").len() > 1);
    assert_eq!(fleet.journal("boots")[1], "cp-1 boots v1.32.1");
}

#[test]
fn a_node_that_an_admin_has_cordoned_is_not_the_canary() {
    let (fleet, image) = (Fleet::of(&["cp-1", "w-1"]), Image::new("v1.32.1"));
    fleet.cluster.admin("cordon w-1");
    introduce(&fleet);
    let (turns, _) = plan(&fleet, &bare(&image));
    assert_eq!(turns[1], "2 w-1 v1.32.0>v1.32.1 updated");

    fleet.cluster.apply(&bare(&image));
    fleet.member("w-1").is_on.store(true, Relaxed);
    fleet.until_phase("w-1", "Pending/WaitingForOtherNodes");
    fleet.switch_on();
    fleet.until_phase("cp-1", "Soaking");
}
