//! Tests `run --watch`, which keeps running between updates, and its wait for a maintenance window.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::apiserver::node::update::asked_for;
use crate::rig::{Api, Board, Cluster, Image, Server, eventually, upgrade};

#[test]
fn run_watch_survives_a_late_kubeconfig_a_restart_and_a_rotated_certificate_and_then_idles() {
    let (board, mut cluster, image) = (Board::new(), Cluster::audited(), Image::new("v1.32.1"));
    cluster.apply_manifests(&board);
    let run = board.spawn(&["run", "--watch"]).until("no kubeconfig");
    cluster.join(&board, "node-1");
    let run = run.until("no OSUpgrade selects");
    board.slotup(&["run"]).exits(75, "watching");

    // After this restart, the apiserver rejects the certificate that slotup started with.
    cluster.script("stop-apiserver", &[]);
    let kubeconfig = board.path("etc/kubernetes/kubelet.conf");
    cluster.script("rotate", &["node-1", &kubeconfig]);
    cluster.api = Api::of(&cluster.path(""));
    cluster.script("start-apiserver", &[]);
    cluster.apply(&upgrade(&[image.entry(&Server::of(image.zstd()).url("/"))]));
    eventually("it reboots", || board.reboots() == 1);
    run.terminate().ok();
    assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0");

    cluster.boot(&board);
    let run = board.spawn(&["run", "--watch"]).until("up to date");
    // An idle node sends no request and writes nothing, whatever the kubelet reports. The sleep is
    // longer than the time between two of its reads of the environment.
    board.untouched_by(|| {
        eventually("it is quiet", || {
            let before = cluster.requests();
            cluster.report_ready("node-1", &fastrand::u64(..).to_string());
            std::thread::sleep(Duration::from_secs(6));
            !before.is_empty() && cluster.requests() == before
        })
    });
    run.terminate().ok();
    assert_eq!(
        (cluster.cordons_and_locks().as_str(), board.reboots()),
        ("", 1)
    );
}

#[test]
fn a_watch_that_has_expired_or_is_garbled_starts_again_with_a_list() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    cluster.edit_spec(json!({"paused": true}));
    let count = AtomicUsize::new(0);
    let proxy = cluster.proxy(&board, move |request, reply, forward| {
        if !request.path.contains("watch=1") {
            let (status, body) = forward();
            return reply.whole(status, &body);
        }
        let expired = br#"{"type": "ERROR", "object": {"code": 410, "metadata": {}}}"#;
        match count.fetch_add(1, Relaxed) % 3 {
            0 => reply.whole(410, b"{}"),
            1 => reply.whole(200, b"{\"type\": \n"),
            _ => reply.head(200, "").raw(expired).raw(b"\n").stall(),
        }
    });
    let _run = board.spawn(&["run", "--watch"]).until("paused");
    eventually("each fault has been met", || {
        let requests = proxy.front.requests().into_iter();
        requests
            .filter(|request| request.path.contains("watch=1"))
            .count()
            > 6
    });
    cluster.edit_spec(json!({"paused": false}));
    eventually("it reboots", || board.reboots() == 1);
}

/// Returns a window of two hours, which opens `hours` hours after the start of the current hour.
fn window(hours: u64) -> Value {
    let hour = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    json!({"start": format!("{:02}:00", (hour + hours) % 24), "duration": "2h"})
}

#[test]
fn outside_the_window_the_image_is_staged_without_a_lock_or_a_cordon() {
    let (board, cluster, server) = asked_for(&Image::new("v1.32.1"));
    cluster.edit_spec(json!({"window": window(12)}));
    let run = board.slotup(&["run", "--wait", "0s"]);
    run.exits(75, "waiting for the window");
    assert_eq!(cluster.phase(), "Pending/OutsideWindow");
    assert_eq!(cluster.cordons_and_locks(), "");
    assert_eq!(board.boot(), "a");

    let _run = board
        .spawn(&["run", "--watch"])
        .until("waiting for the window");
    cluster.edit_spec(json!({"window": window(0)}));
    eventually("it reboots", || board.reboots() == 1);
    assert_eq!(server.downloads(), 1);
}

#[test]
fn without_a_cluster_run_watch_follows_a_file_and_the_hold() {
    let board = Board::new();
    board.slotup(&["hold", "on"]).ok();
    board.ask_for(&Image::new("v1.32.1"));
    let run = board.spawn_run(&["--watch"]).until("on hold");
    board.slotup(&["hold", "off"]).ok();
    eventually("it reboots", || board.reboots() == 1);
    board.boot();
    let run = run.until("up to date");

    board.ask_for(&Image::new("v1.32.2"));
    eventually("it reboots again", || board.reboots() == 2);
    run.terminate().ok();
    assert_eq!(board.slot_states(), "running b, next a; a trial, b good");
}
