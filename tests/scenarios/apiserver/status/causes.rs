//! Tests that the OSUpgrade's status gives the real cause, and says `Ready` only when that is true.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::rig::{Fleet, Image, RUN_WITHOUT_WAITING, Server, kubelet};

#[test]
fn a_blocked_drain_is_explained_by_its_pod_and_budget_in_the_message_and_in_an_event() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    fleet.run_pods(2, 2);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    fleet.switch_on();
    let names_both =
        |text: String| text.contains("pod default/web-") && text.contains("budget web");
    fleet.until("the message names them", |_| {
        names_both(fleet.cluster.condition())
    });
    fleet.until("an Event names them", |_| {
        names_both(fleet.cluster.upgrade_events())
    });
    assert!(
        fleet
            .cluster
            .upgrade_events()
            .starts_with("Warning DrainBlocked")
    );
    assert!(fleet.cluster.condition().starts_with("Reconciling"));
}

#[test]
fn a_finished_node_stays_updated_without_its_catalog_and_a_new_checksum_concerns_all_nodes() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let catalog_of = |image: Image| {
        let entry = image.entry(&Server::of(image.zstd()).url("/"));
        (200, json!({"images": [entry]}).to_string())
    };
    let answer = Arc::new(Mutex::new(catalog_of(Image::new("v1.32.1"))));
    let shared = answer.clone();
    let server = Server::new(move |_, reply| {
        let (status, text) = shared.lock().unwrap().clone();
        reply.whole(status, text.as_bytes());
    });
    fleet.ask_for(
        &[Image::new("v1.32.1")],
        json!({"catalog": {"url": server.url("/catalog")}}),
    );
    fleet
        .members
        .iter()
        .for_each(|member| member.update_by_hand(&cluster.api));
    assert!(cluster.condition().starts_with("Ready/Finished: 2 of 2"));

    *answer.lock().unwrap() = (503, String::new());
    fleet.members[0].boot(&cluster.api);
    board.slotup(&RUN_WITHOUT_WAITING).exits(75, "503");
    assert!(
        cluster.condition().starts_with("Ready/Finished: 2 of 2"),
        "{}",
        cluster.condition()
    );

    *answer.lock().unwrap() = catalog_of(Image::sized("v1.32.1", 1 << 20));
    fleet.members[0].update_by_hand(&cluster.api);
    assert_eq!(
        cluster.condition(),
        "Reconciling/Progressing: node-2 has yet to read the catalog again"
    );
    fleet.members[1].update_by_hand(&cluster.api);
    assert!(cluster.condition().starts_with("Ready/Finished: 2 of 2"));
}

#[test]
fn the_status_names_the_gates_that_could_not_run_and_the_others_run_without_kubeadms_files() {
    let (fleet, image) = (Fleet::of(&["node-1"]), Image::new("v1.32.1"));
    let member = &fleet.members[0];
    kubelet::start(&fleet, member);
    std::fs::remove_file(member.board.path("var/lib/kubelet/config.yaml")).unwrap();
    fleet.ask_for(std::slice::from_ref(&image), json!({}));
    member.is_on.store(true, Relaxed);
    let message = fleet.until_phase("node-1", "Completed");
    assert!(
        message.contains("could not run: the pause pod and traffic ("),
        "{message}"
    );
    fleet.until_condition(
        "Ready/Finished: 1 of 1 nodes updated; these gates could not run on node-1: the pause pod",
    );

    // The folder of static pods is found in its usual place, and a kubelet that cannot start one
    // fails.
    member.board.write("etc/kubernetes/manifests/.keep", "");
    member
        .board
        .hook("pre-reboot.d/break", "touch $SLOTUP_ROOT/no-cni");
    member.board.configure(json!({"health": {"timeout": "1s"}}));
    fleet.ask_for(&[Image::new("v1.32.2")], json!({}));
    assert!(
        fleet
            .until_phase("node-1", "Failed/RolledBack")
            .contains("pause pod")
    );
}
