//! Tests that a node which has completed an image still halts it, and goes back, if the image fails
//! there while other nodes have yet to go.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::rig::{Fleet, Image, pods};

const NAMES: [&str; 3] = ["node-1", "node-2", "node-3"];

/// Makes the nodes give up on a drain within seconds, if its pods are in doubt.
pub fn be_impatient(fleet: &Fleet) {
    for member in &fleet.members {
        member
            .board
            .configure(json!({"health": {"minUptime": "0s"}}));
    }
}

/// Updates `node-1`, and then lets its doubts last for this `timeout`.
pub fn update_the_canary(fleet: &Fleet, timeout: &str) {
    let canary = &fleet.members[0];
    canary.is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Completed");
    canary
        .board
        .configure(json!({"health": {"timeout": timeout, "minUptime": "0s"}}));
    canary.kill();
}

/// Returns a fleet in which `node-1` has completed v1.32.1. The other nodes are switched off.
fn after_the_canary(applications: &[Value]) -> Fleet {
    let fleet = Fleet::of(&NAMES);
    fleet.run_applications(applications);
    be_impatient(&fleet);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    update_the_canary(&fleet, "3s");
    fleet
}

/// Waits until `node-1` is back on its old image, and checks that no other node has rebooted.
/// Returns the OSUpgrade's condition.
#[track_caller]
fn goes_back_alone(fleet: &Fleet) -> String {
    fleet.until("node-1 is back in service", |_| {
        let is_released = fleet
            .cluster
            .cordons_and_locks()
            .split(", ")
            .all(|it| it.ends_with(" failed"));
        fleet.journal("boots").len() > 1 && is_released
    });
    assert_eq!(
        fleet.journal("boots"),
        ["node-1 boots v1.32.1", "node-1 boots v1.32.0"]
    );
    assert_eq!(
        fleet.members[0].board.slot_states(),
        "running a, next a; a good, b bad"
    );
    for node in &NAMES[1..] {
        fleet.until_phase(node, "Pending/RolloutHalted");
    }
    let events = fleet.cluster.upgrade_events();
    assert!(
        events.contains("Warning RolloutHalted: halted by node-1"),
        "{events}"
    );
    fleet.until_condition("Stalled/RolledBack: halted by node-1")
}

#[test]
fn an_application_that_crashes_on_the_canary_halts_the_image_before_a_second_node_boots_it() {
    let fleet = after_the_canary(&[pods::application("shop", 4, "crashes-on-v1.32.1")]);
    let serving = fleet.watch("/api/v1/pods", |pod| {
        pod["status"]["conditions"][0]["type"] == "Ready"
            && pod["metadata"]["deletionTimestamp"].is_null()
    });
    fleet.switch_on();
    let condition = goes_back_alone(&fleet);
    assert!(
        condition.contains("pod default/shop-") && condition.contains("CrashLoopBackOff"),
        "{condition}"
    );
    assert_eq!(serving.fewest(), 3);
}

#[test]
fn a_pod_that_the_canarys_kubelet_refuses_halts_the_image() {
    let fleet = after_the_canary(&[pods::application("shop", 4, "refused-on-v1.32.1")]);
    fleet.switch_on();
    assert!(goes_back_alone(&fleet).contains("Pod was rejected"));
}

#[test]
fn a_pod_that_runs_again_once_the_draining_node_is_back_does_not_halt_the_image() {
    let fleet = after_the_canary(&[pods::application("shop", 3, "crashes-on-v1.32.1")]);
    let (api, canary) = (&fleet.cluster.api, &fleet.members[0]);
    update_the_canary(&fleet, "1h");
    fleet.members[1].is_on.store(true, Relaxed);
    let message = fleet.until_phase("node-2", "Pending/WaitingForCanary");
    assert!(
        message.contains("node-1, which has this image"),
        "{message}"
    );
    assert_eq!(
        (
            fleet.cluster.cordons_and_locks(),
            fleet.members[1].board.reboots()
        ),
        ("".into(), 0)
    );

    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let on_canary = "/api/v1/pods?fieldSelector=spec.nodeName=node-1";
    let name = api.list(on_canary).unwrap()[0]["metadata"]["name"].clone();
    let path = format!("/api/v1/namespaces/default/pods/{}", name.as_str().unwrap());
    api.send("PATCH", &format!("{path}/status"), &ready)
        .unwrap();
    fleet.until_phase("node-2", "Completed");
    assert_eq!(canary.board.reboots(), 1);
}

#[test]
fn no_second_node_goes_while_the_canarys_slotup_is_down_before_or_during_the_drain() {
    let fleet = Fleet::of(&NAMES[..2]);
    let (canary, second) = (&fleet.members[0], &fleet.members[1]);
    let stop_the_canary = || {
        canary.is_on.store(false, Relaxed);
        canary.kill();
    };
    let waits_for_the_canary = || {
        let message = fleet.until_phase("node-2", "Pending/WaitingForCanary");
        assert!(message.contains("on the canary node-1"), "{message}");
        assert_eq!(second.board.reboots(), 0);
    };
    be_impatient(&fleet);
    fleet.run_applications(&[pods::application("shop", 1, "crashes-on-v1.32.1")]);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({"soak": {"canary": "1s"}}));
    update_the_canary(&fleet, "3s");
    stop_the_canary();
    let cordons = fleet.watch_cordons();
    second.is_on.store(true, Relaxed);
    waits_for_the_canary();
    assert_eq!(cordons.most(), 0);

    // The budget holds the drain up until the canary has stopped again.
    fleet
        .cluster
        .admin("create poddisruptionbudget shop --selector=app=shop --min-available=1");
    fleet.switch_on();
    fleet.until("node-2 is cordoned", |_| cordons.most() == 1);
    stop_the_canary();
    fleet.cluster.admin("delete poddisruptionbudget shop");
    waits_for_the_canary();

    // The second node is empty by now, so only the canary's memory says which pod to look at.
    fleet.switch_on();
    fleet.until_condition("Stalled/RolledBack: halted by node-1");
    assert_eq!(second.board.reboots(), 0);
}

#[test]
fn a_good_image_goes_on_once_the_canarys_slotup_is_back() {
    let (fleet, images) = (Fleet::of(&NAMES[..2]), [Image::new("v1.32.1")]);
    be_impatient(&fleet);
    fleet.run_applications(&[pods::application("shop", 1, "main")]);
    fleet.ask_for(&images, json!({"soak": {"canary": "1s"}}));
    update_the_canary(&fleet, "1h");
    fleet.members[0].is_on.store(false, Relaxed);
    fleet.members[0].kill();
    fleet.members[1].is_on.store(true, Relaxed);
    fleet.until_phase("node-2", "Pending/WaitingForCanary");
    fleet.switch_on();
    fleet.completes(&images[0]);
}

#[test]
fn a_pod_that_crashes_after_it_was_steady_halts_the_image_at_the_next_turn() {
    let fleet = after_the_canary(&[pods::application("shop", 6, "main")]);
    let (api, third) = (&fleet.cluster.api, &fleet.members[2]);
    third.board.hook("pre-drain.d/later", "exit 75");
    fleet.switch_on();
    fleet.until_phase("node-2", "Completed");
    let down = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    for pod in api
        .list("/api/v1/pods?fieldSelector=spec.nodeName=node-1")
        .unwrap()
    {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let path = format!("/api/v1/namespaces/default/pods/{name}/status");
        api.send("PATCH", &path, &down).unwrap();
    }
    third.board.hook("pre-drain.d/later", "exit 0");
    fleet.until_condition("Stalled/RolledBack: halted by node-1");
    assert_eq!(third.board.reboots(), 0);
}

#[test]
fn applications_that_fail_on_the_old_image_too_do_not_halt_a_good_one() {
    let fleet = after_the_canary(&[
        pods::application("shop", 2, "main"),
        pods::application("broken", 4, "crashes"),
    ]);
    fleet
        .cluster
        .apply(&pods::application("shop-next", 3, "crashes"));
    fleet.switch_on();
    fleet.completes(&Image::new("v1.32.1"));
    assert_eq!(fleet.journal("boots").len(), 3);
}

/// Keeps the nodes after the canary waiting, and switches them on.
fn hold_the_others(fleet: &Fleet) {
    for member in &fleet.members[1..] {
        member.board.hook("pre-drain.d/later", "exit 75");
    }
    fleet.switch_on();
    fleet.until_phase("node-2", "Pending/WaitingForHook");
}

#[test]
fn a_finished_node_whose_hook_fails_halts_the_image_and_goes_back() {
    let fleet = after_the_canary(&[]);
    hold_the_others(&fleet);
    let fails = "[ $SLOTUP_SLOT = a ] || { echo no uplink; exit 1; }";
    fleet.members[0].board.hook("health.d/20-uplink", fails);
    assert!(goes_back_alone(&fleet).contains("no uplink"));
}

#[test]
fn a_finished_node_that_stops_being_ready_halts_the_image_and_goes_back() {
    let fleet = after_the_canary(&[]);
    hold_the_others(&fleet);
    fleet.members[0].report(&fleet.cluster.api, "Unknown");
    assert!(goes_back_alone(&fleet).contains("is not Ready"));
}

#[test]
fn a_node_that_stops_being_ready_after_the_rollout_is_reported_but_keeps_its_image() {
    let fleet = after_the_canary(&[]);
    let (api, member) = (&fleet.cluster.api, &fleet.members[0]);
    fleet.switch_on();
    fleet.until_condition("Ready/Finished: 3 of 3");
    member.report(api, "Unknown");
    fleet.until_condition(
        "Reconciling/WaitingForNode: waiting for node-1, which is updated, but is NotReady",
    );
    std::thread::sleep(std::time::Duration::from_secs(12));
    assert_eq!(
        (member.board.reboots(), fleet.cluster.cordons_and_locks()),
        (1, "".into())
    );
    fleet.cluster.admin("cordon node-1");
    fleet.until_condition("Ready/Finished: 3 of 3");
}

#[test]
fn the_released_binary_in_the_old_slot_takes_over_from_a_node_that_has_gone_back() {
    let fleet = Fleet::of(&NAMES[..1]);
    let member = &fleet.members[0];
    member.board.as_released();
    fleet.ask_for(&[Image::new("v1.32.1")], json!({"soak": {"canary": "1h"}}));
    fleet.switch_on();
    fleet.until_phase("node-1", "Soaking");
    member
        .board
        .hook("health.d/20-uplink", "[ $SLOTUP_SLOT = a ]");
    fleet.until("it is back in service", |_| {
        member.board.slot_states() == "running a, next a; a good, b bad"
    });
    fleet.until_condition("Stalled/");
    assert_eq!(
        (member.board.reboots(), fleet.cluster.cordons_and_locks()),
        (2, "node-1 reboot-0 failed".into())
    );
}
