//! Tests that the nodes become idle, without reboot loops or busy loops, and that an idle node
//! keeps its labels and its status true.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::rig::{Fleet, Image, LOCKS, PROGRESS, Server, usage};

/// Applies an OSUpgrade with this `name` that asks for `image`, with the further keys of `spec`.
pub fn apply(fleet: &Fleet, name: &str, image: &Image, spec: Value) {
    let mut document = Fleet::upgrade_to(std::slice::from_ref(image), spec);
    document["metadata"]["name"] = name.into();
    fleet.cluster.apply(&document);
}

#[test]
fn two_upgrades_that_would_undo_each_other_cause_one_reboot() {
    let fleet = Fleet::of(&["node-1"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    apply(
        &fleet,
        "august",
        &Image::new("v1.32.0"),
        json!({"allowDowngrade": true}),
    );
    member.board.slotup(&["run"]).exits(0, "up to date");
    let selector = json!({"matchLabels": {"monok8s.io/version": "v1.32.0"}});
    apply(
        &fleet,
        "december",
        &Image::new("v1.32.1"),
        json!({"nodeSelector": selector}),
    );
    member.board.slotup(&["run"]).exits(0, "rebooting");
    member.boot(&cluster.api);
    for _ in 0..2 {
        member
            .board
            .slotup(&["run"])
            .exits(0, "december would select");
    }
    assert_eq!(
        (member.board.reboots(), cluster.phase().as_str()),
        (1, "Completed")
    );

    cluster.admin("delete osupgrade december");
    member
        .board
        .slotup(&["run"])
        .exits(0, "rebooting into v1.32.0");
}

#[test]
fn a_catalog_that_alternates_between_two_answers_drains_nothing_and_is_left_for_later() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let images = [Image::new("v1.32.1"), Image::unhealthy("v1.32.1")];
    let entries = images
        .each_ref()
        .map(|image| image.entry(&Server::of(image.zstd()).url("/")));
    let times = Arc::new(Mutex::new(Vec::new()));
    let noted = times.clone();
    let catalog = Server::new(move |request, reply| {
        noted.lock().unwrap().push(Instant::now());
        let text = json!({"images": [entries[request.number % 2]]}).to_string();
        reply.whole(200, text.as_bytes());
    });
    let cordons = fleet.watch_cordons();
    fleet.ask_for(&images, json!({"catalog": {"url": catalog.url("/")}}));
    let _run = fleet.members[0].board.spawn(&["run", "--watch"]);
    fleet.until_phase("node-1", "Pending/KeepsChanging");
    fleet.until("it tries again", |_| times.lock().unwrap().len() > 4);
    let times = times.lock().unwrap();
    assert!((times[4] - times[0]).as_secs() >= 4, "{times:?}");
    assert_eq!(cordons.most(), 0);
}

#[test]
fn an_idle_node_repairs_its_own_objects_and_leaves_the_status_of_an_older_upgrade_alone() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, image) = (&fleet.cluster, [Image::new("v1.32.1")]);
    fleet.switch_on();
    fleet.ask_for(&image, json!({}));
    fleet.completes(&image[0]);
    let labels = || cluster.get("node", "node-1")["metadata"]["labels"].take();
    let before = labels();

    let lock = json!({
        "apiVersion": "monok8s.io/v1alpha1", "kind": "OSUpgradeLock",
        "metadata": {"name": "reboot-3"}, "spec": {"nodeName": "node-1"},
    });
    let cordon = json!({"metadata": {"annotations": {"monok8s.io/cordoned": "slotup"}}, "spec": {"unschedulable": true}});
    let false_status = json!({"status": {"phase": "Draining"}});
    let send = |method, path: &str, body| _ = cluster.api.send(method, path, body).unwrap();
    let disturbances: [&dyn Fn(); 6] = [
        &|| cluster.admin("delete osup --all -n mono-system --wait=false"),
        &|| {
            send(
                "PATCH",
                &format!("{PROGRESS}/december-node-1/status"),
                &false_status,
            )
        },
        &|| cluster.admin("label node node-1 monok8s.io/image- monok8s.io/version-"),
        &|| cluster.admin("label node node-1 --overwrite monok8s.io/version=v9.9.9"),
        &|| send("PATCH", "/api/v1/nodes/node-1", &cordon),
        &|| send("POST", LOCKS, &lock),
    ];
    for disturb in disturbances {
        disturb();
        fleet.until("all is as it was", |_| {
            labels() == before
                && cluster.cordons_and_locks().is_empty()
                && cluster.phase() == "Completed"
        });
    }

    let (history, next) = (cluster.status(), Image::new("v1.32.2"));
    apply(&fleet, "january", &next, json!({}));
    fleet.until("the newer one is done", |_| {
        cluster.get("osup", "january-node-1")["status"]["phase"] == "Completed"
    });
    assert_eq!(cluster.status(), history);
}

#[test]
fn changes_to_a_waiting_node_cost_no_threads_and_no_sockets() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    fleet.members[1]
        .board
        .slotup(&["run"])
        .exits(0, "rebooting");
    fleet.members[0].is_on.store(true, Relaxed);
    fleet.until_phase("node-1", "Pending/WaitingForLock");
    let pid = fleet.members[0].pid();
    let descriptors = || {
        std::fs::read_dir(format!("/proc/{pid}/fd"))
            .unwrap()
            .count()
    };
    let most_during = |changes: std::ops::Range<u32>| {
        let usage = changes.map(|number| {
            let patch = json!({"metadata": {"labels": {"count": number.to_string()}}});
            fleet
                .cluster
                .api
                .send("PATCH", "/api/v1/nodes/node-1", &patch)
                .unwrap();
            std::thread::sleep(Duration::from_millis(110));
            usage(pid, "Threads") + descriptors()
        });
        usage.max().unwrap()
    };
    let (early, late) = (most_during(0..30), most_during(30..100));
    assert!(late < early + 5, "from {early} to {late}");
}

#[test]
fn any_edit_makes_an_idle_node_read_the_catalog_again_and_restate_its_status() {
    let fleet = Fleet::of(&["node-1"]);
    let (cluster, image) = (&fleet.cluster, Image::new("v1.32.1"));
    let entry = image.entry(&Server::of(image.zstd()).url("/"));
    let stable = Arc::new(Mutex::new("v1.32.0"));
    let served = stable.clone();
    let catalog = Server::new(move |_, reply| {
        let text = json!({"stable": *served.lock().unwrap(), "images": [entry]});
        reply.whole(200, text.to_string().as_bytes());
    });
    apply(
        &fleet,
        "december",
        &image,
        json!({"version": "stable", "catalog": {"url": catalog.url("/")}}),
    );
    fleet.switch_on();
    fleet.until_phase("node-1", "Completed");
    cluster.edit_spec(json!({"maxUnavailable": 2}));
    fleet.until("it has seen the edit", |_| {
        cluster.status()["sourceGeneration"] == 2
    });
    *stable.lock().unwrap() = "v1.32.1";
    cluster.edit_spec(json!({"retryNonce": "look again"}));
    fleet.completes(&image);
}

#[test]
fn a_node_whose_label_keeps_being_removed_puts_it_back_less_and_less_often() {
    let fleet = Fleet::of(&["node-1"]);
    let (cluster, image) = (&fleet.cluster, [Image::new("v1.32.0")]);
    fleet.switch_on();
    fleet.ask_for(&image, json!({}));
    let is_labelled = |_: &_| {
        !cluster.get("node", "node-1")["metadata"]["labels"]["monok8s.io/version"].is_null()
    };
    let removal = json!({"metadata": {"labels": {"monok8s.io/version": null}}});
    let mut last_pause = Duration::ZERO;
    fleet.until("it is labelled", is_labelled);
    for _ in 0..6 {
        let start = Instant::now();
        cluster
            .api
            .send("PATCH", "/api/v1/nodes/node-1", &removal)
            .unwrap();
        fleet.until("the label is back", is_labelled);
        last_pause = start.elapsed();
    }
    assert!(last_pause.as_secs() >= 3, "{last_pause:?}");
}
