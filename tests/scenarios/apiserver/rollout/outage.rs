//! Tests the ways back to the old version from an image that has failed.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;

use super::probation::{be_impatient, update_the_canary};
use crate::apiserver::status::plan::plan;
use crate::rig::{Fleet, Image, SLOT_SIZE, pods};

/// Returns the image that the boards come with, and a newer one.
fn images() -> [Image; 2] {
    [Image::sized("v1.32.0", SLOT_SIZE), Image::new("v1.32.1")]
}

#[test]
fn the_old_version_brings_a_dead_site_back_whatever_else_the_spec_asks_for() {
    let (fleet, [old, new]) = (Fleet::of(&["cp-1", "cp-2", "w-1"]), images());
    let api = &fleet.cluster.api;
    fleet.ask_for(std::slice::from_ref(&new), json!({}));
    fleet.switch_on();
    fleet.completes(&new);
    fleet.run_pods(3, 3);
    let mut marked = pods::pod("marked", "w-1");
    marked["metadata"]["annotations"] = json!({"karpenter.sh/do-not-disrupt": "true"});
    fleet.cluster.apply(&marked);
    for member in &fleet.members {
        member.board.hook("pre-drain.d/storage", "exit 75");
        member.board.hook("pre-reboot.d/storage", "exit 1");
        member.report(api, "Unknown");
    }
    fleet.until_condition("Reconciling/WaitingForNode");

    let spec = json!({
        "allowDowngrade": true,
        "soak": {"canary": "1h", "others": "1h"},
        "window": {"start": "00:00", "duration": "1s"},
        "waitFor": [{"apiVersion": "v1", "kind": "ConfigMap", "namespace": "default", "name": "absent", "for": "create"}],
    });
    let mut document = Fleet::upgrade_to(&images(), spec);
    document["spec"]["version"] = "v1.32.0".into();
    assert_eq!(plan(&fleet, &document).1, [""; 0]);
    fleet.cluster.apply(&document);
    fleet.completes(&old);
    fleet.until_condition("Ready/Finished: 3 of 3");
}

#[test]
fn a_dead_site_that_kubeadm_took_to_a_new_minor_is_repaired_by_a_lower_version_of_that_minor() {
    let fleet = Fleet::of(&["cp-1", "cp-2", "w-1"]);
    fleet.members.iter().for_each(|it| it.install_kubeadm());
    let images = [
        Image::sized("v1.32.0", SLOT_SIZE),
        Image::new("v1.33.4-fix1"),
        Image::new("v1.33.4"),
    ];
    let [_, fixed, bad] = &images;
    fleet.ask_for(&images, json!({}));
    fleet.switch_on();
    fleet.completes(bad);
    for member in &fleet.members {
        member.report(&fleet.cluster.api, "Unknown");
    }
    fleet.until_condition("Reconciling/WaitingForNode");

    fleet
        .cluster
        .edit_spec(json!({"version": "v1.32.0", "allowDowngrade": true}));
    fleet.until_phase("w-1", "Failed/NoUpgradePath");
    fleet.cluster.edit_spec(json!({"version": fixed.version}));
    fleet.completes(fixed);
    fleet.until_condition("Ready/Finished: 3 of 3");
}

#[test]
fn a_canary_that_rebooted_in_its_soak_leaves_the_image_although_the_spec_has_gone_back_meanwhile() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (api, canary) = (&fleet.cluster.api, &fleet.members[0]);
    fleet.ask_for(&images(), json!({"soak": {"canary": "1h"}}));
    canary.is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Soaking");
    canary.lose_power(api);
    fleet.cluster.edit_spec(json!({"version": "v1.32.0"}));
    canary.boot(api);
    fleet.switch_on();
    fleet.until_condition("Ready/Finished: 2 of 2");
    assert_eq!(
        canary.board.slot_states(),
        "running a, next a; a good, b bad"
    );
    assert_eq!(fleet.cluster.cordons_and_locks(), "");
}

#[test]
fn a_node_that_kubeadm_has_upgraded_stays_cordoned_until_it_is_allowed_to_go_back() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let canary = &fleet.members[0];
    canary.install_kubeadm();
    fleet.ask_for(&images(), json!({"soak": {"canary": "1h"}}));
    canary.is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Soaking");
    canary
        .board
        .hook("health.d/20-once", "! mkdir $SLOTUP_ROOT/failed");
    let stays = || {
        let condition = fleet.until_condition("Stalled/SoakFailed: halted by node-1");
        fleet.until("it is cordoned", |_| {
            fleet.cluster.cordons_and_locks() == "node-1 cordoned, node-1 reboot-0 failed"
        });
        assert_eq!(canary.board.reboots(), 1);
        condition
    };
    stays();
    fleet.cluster.edit_spec(json!({"version": "v1.32.0"}));
    let condition = stays();
    assert!(
        condition.contains("kubeadm has upgraded it") && condition.contains("allowDowngrade"),
        "{condition}"
    );

    fleet.cluster.edit_spec(json!({"allowDowngrade": true}));
    fleet.switch_on();
    fleet.until_condition("Ready/Finished: 2 of 2");
    assert_eq!(
        (canary.board.reboots(), fleet.cluster.cordons_and_locks()),
        (2, "".into())
    );
}

#[test]
fn an_earlier_version_that_no_node_has_run_is_soaked_like_any_other() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    fleet.ask_for(
        &[Image::new("v1.31.9")],
        json!({"allowDowngrade": true, "soak": {"canary": "1h"}}),
    );
    fleet.switch_on();
    fleet.until_condition("Reconciling/Soaking");
}

#[test]
fn an_earlier_version_that_no_node_has_run_has_to_run_the_sites_pods() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    fleet.run_applications(&[pods::application("shop", 2, "crashes-on-v1.31.9")]);
    be_impatient(&fleet);
    fleet.ask_for(&[Image::new("v1.31.9")], json!({"allowDowngrade": true}));
    update_the_canary(&fleet, "3s");
    fleet.switch_on();
    fleet.until_condition("Stalled/RolledBack: halted by node-1");
    assert_eq!(fleet.members[1].board.reboots(), 0);
}

#[test]
fn a_node_that_cannot_be_drained_to_go_back_names_the_pod() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let canary = &fleet.members[0];
    fleet.ask_for(&images(), json!({"soak": {"canary": "1h"}}));
    canary.is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Soaking");
    let bare = pods::pod("debug", "node-1");
    fleet.cluster.apply(&bare);
    fleet.cluster.admin("wait pod/debug --for=condition=Ready");
    canary
        .board
        .hook("health.d/20-uplink", "[ $SLOTUP_SLOT = a ]");
    fleet.until("the status names the pod", |_| {
        let condition = fleet.cluster.condition();
        condition.starts_with("Stalled/SoakFailed")
            && condition.contains("default/debug has no controller")
    });
    fleet.cluster.admin("delete pod debug");
    fleet.until("it has gone back", |_| canary.board.reboots() == 2);
}
