//! Tests which node goes first, and how long it soaks, when the OSUpgrade says nothing about that.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Value, json};

use crate::apiserver::status::plan::{introduce, plan};
use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING, Server, pods, upgrade};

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
    fleet.run_applications(&[application]);
}

#[test]
fn a_node_without_pods_waits_for_one_that_got_some_during_the_soak_until_that_is_cordoned() {
    let fleet = Fleet::of(&["cp-1", "w-1", "w-2", "w-3"]);
    let image = Image::new("v1.32.1");
    let [canary, tester] = ["w-3", "w-1"].map(|name| fleet.member(name));
    fleet.cluster.apply(&bare(&image));
    canary.is_on.store(true, Relaxed);
    fleet.until_phase("w-3", "Soaking");
    fleet.switch_on();
    fleet.until_phase("w-1", "Pending/WaitingForLock");
    start_pod_on(&fleet, "w-1");
    fleet.until("w-1 says that it has pods", |api| {
        let testers = api.list("/api/v1/nodes?labelSelector=monok8s.io/can-test");
        testers.unwrap().len() == 1
    });

    // The soak ends only after the tester's slotup has reported on the new spec and has stopped.
    canary.is_on.store(false, Relaxed);
    canary.kill();
    fleet.cluster.edit_spec(json!({"soak": {"canary": "1s"}}));
    fleet.until("w-1 has reported again", |_| {
        fleet.cluster.status_of("w-1")["sourceGeneration"] == 2
    });
    tester.is_on.store(false, Relaxed);
    tester.kill();
    canary.is_on.store(true, Relaxed);
    let message = fleet.until_phase("w-2", "Pending/WaitingForOtherNodes");
    assert!(message.starts_with("waiting for w-1 to go"), "{message}");
    fleet.until_condition("Reconciling/WaitingForOtherNodes: ");
    let (turns, obstacles) = plan(&fleet, &bare(&image));
    assert_eq!(obstacles, [""; 0]);
    assert_eq!(turns[0], "1 w-1 v1.32.0>v1.32.1 updated");

    fleet.cluster.admin("cordon w-1");
    fleet.until_phase("cp-1", "Completed");
    assert_eq!(fleet.journal("boots")[1], "w-2 boots v1.32.1");
}

#[test]
fn a_node_without_pods_waits_through_an_edit_for_one_that_downloads_and_then_asks_its_hook() {
    let fleet = Fleet::of(&["w-1", "w-2", "w-3"]);
    let (image, tester) = (Image::new("v1.32.1"), fleet.member("w-3"));
    let (is_slow, file) = (Arc::new(AtomicBool::new(false)), image.zstd());
    let throttle = is_slow.clone();
    let server = Server::new(move |_, reply| {
        reply.head(200, &format!("Content-Length: {}\r\n", file.len()));
        for part in file.chunks(file.len() / 200) {
            reply.raw(part);
            std::thread::sleep(Duration::from_secs(throttle.load(Relaxed).into()));
        }
    });
    start_pod_on(&fleet, "w-3");
    tester.board.hook("pre-drain.d/later", "exit 75");
    let mut document = upgrade(&[image.entry(&server.url("/"))]);
    document["spec"]["soak"] = json!({"canary": "1h"});
    fleet.cluster.apply(&document);
    for (node, phase) in [("w-1", "Soaking"), ("w-2", "Pending/WaitingForLock")] {
        fleet.member(node).is_on.store(true, Relaxed);
        fleet.until_phase(node, phase);
    }
    is_slow.store(true, Relaxed);
    fleet.switch_on();
    fleet.until_phase("w-3", "Downloading");
    fleet.cluster.edit_spec(json!({"soak": {"canary": "1s"}}));
    fleet.until_phase("w-2", "Pending/WaitingForOtherNodes");
    fleet.until("the download reports on the new spec", |_| {
        let status = fleet.cluster.status_of("w-3");
        status["sourceGeneration"] == 2 && status["phase"] == "Downloading"
    });

    is_slow.store(false, Relaxed);
    fleet.until_condition("Reconciling/WaitingForHook: w-3");
    tester.board.hook("pre-drain.d/later", "exit 0");
    fleet.completes(&image);
    assert_eq!(fleet.journal("boots")[1], "w-3 boots v1.32.1");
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
