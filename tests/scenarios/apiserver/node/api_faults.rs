//! Tests how a node copes with faulty answers from the apiserver. A proxy in front of a real
//! apiserver injects the faults. The requests also go through `kubectl proxy`, over plain HTTP.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::rig::{
    Board, Cluster, Fleet, Image, Proxy, Reply, Request, SLOT_SIZE, Server, UPGRADES, sweep,
    upgrade,
};

fn pass_on(reply: &mut Reply, forward: &dyn Fn() -> (u16, Vec<u8>)) {
    let (status, body) = forward();
    reply.whole(status, &body);
}

fn is_report(request: &Request) -> bool {
    request.path.contains("/osupgradeprogresses/") && request.path.ends_with("/status")
}

/// Returns the body of each status report that has reached the proxy.
fn patches(proxy: &Proxy) -> Vec<String> {
    let patches = proxy.front.requests().into_iter().filter(is_report);
    patches.map(|request| request.body).collect()
}

/// Takes the board through an update, and checks that it needs one download and one reboot.
fn completes(board: &Board, cluster: &Cluster, images: &Server) {
    board.slotup(&["run"]).exits(0, "rebooting");
    cluster.boot(board);
    board.slotup(&["run"]).exits(0, "up to date");
    assert_eq!(
        (
            cluster.phase().as_str(),
            images.downloads(),
            board.reboots()
        ),
        ("Completed", 1, 1)
    );
}

#[test]
fn a_conflict_on_every_first_patch_installs_once() {
    let (board, cluster, images) = asked_for(&Image::new("v1.32.1"));
    let count = AtomicUsize::new(0);
    let _proxy = cluster.proxy(&board, move |request, reply, forward| {
        match request.method == "PATCH" && count.fetch_add(1, Relaxed).is_multiple_of(2) {
            true => reply.whole(
                409,
                br#"{"kind": "Status", "message": "the object has been modified"}"#,
            ),
            false => pass_on(reply, forward),
        }
    });
    completes(&board, &cluster, &images);
}

#[test]
fn an_update_survives_every_transient_fault() {
    let (board, cluster, images) = asked_for(&Image::new("v1.32.1"));
    let lists = AtomicUsize::new(0);
    let writes = AtomicUsize::new(0);
    let proxy = cluster.proxy(&board, move |request, reply, forward| {
        if request.path.contains("/osupgrades?") {
            return match lists.fetch_add(1, Relaxed) {
                0 => {
                    _ = reply
                        .head(429, "Retry-After: 1\r\n")
                        .raw(b"Too many requests")
                }
                1 => reply.whole(403, b"{}"),
                2 => reply.whole(401, b"{}"),
                3 => reply.whole(404, b"404 page not found"),
                4 => reply.whole(503, b""),
                5 => reply.whole(200, br#"{"items": [], "metadata": {"continue": "a+b/c="}}"#),
                6 => reply.whole(410, br#"{"reason": "Expired"}"#),
                _ => pass_on(reply, forward),
            };
        }
        // The create and the first patches take effect, and their answers are lost.
        match request.method != "GET" && writes.fetch_add(1, Relaxed) < 3 {
            true => _ = forward(),
            false => pass_on(reply, forward),
        }
    });
    completes(&board, &cluster, &images);
    assert!(
        proxy
            .front
            .requests()
            .iter()
            .any(|request| request.path.ends_with("&continue=a%2Bb%2Fc%3D"))
    );
}

/// Counts the requests of an update, and then repeats the update with a different request failing
/// each time. If `is_carried_out`, that request takes effect and only its answer is lost. Every
/// update has to end in the phase `end`.
fn each_request_in_turn(is_carried_out: bool, image: fn(&str) -> Image, end: &str) {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, member) = (&fleet.cluster, &fleet.members[0]);
    let (board, countdown) = (&member.board, Arc::new(AtomicIsize::new(0)));
    let left = countdown.clone();
    let _proxy = cluster.proxy(board, move |request, reply, forward| {
        match (request.path.contains("watch=1"), left.fetch_sub(1, Relaxed)) {
            (_, 0) if !is_carried_out => reply.whole(500, b"{}"),
            (true, 0) => {}
            (true, _) => reply.head(200, "").stall(),
            (_, 0) => _ = forward(),
            _ => pass_on(reply, forward),
        }
    });
    board.configure(json!({"health": {"timeout": if end == "Completed" { "60s" } else { "0s" }}}));
    let mut patch_level = 0;
    // Runs one update in which the request with this `number` fails, or none if it is -1. Returns
    // how many requests the node has made.
    let mut update = |number: isize| {
        patch_level += 1;
        let image = image(&format!("v1.32.{patch_level}"));
        let server = Server::of(image.zstd());
        let spec = upgrade(&[image.entry(&server.url("/"))]);
        cluster
            .api
            .send("DELETE", &format!("{UPGRADES}/december"), &json!({}));
        cluster.api.send("POST", UPGRADES, &spec).unwrap();
        let reboots = board.reboots();
        // Until the first reboot, a bad image causes the same requests as a good one, so no fault
        // is injected there.
        if end != "Completed" {
            countdown.store(-1, Relaxed);
            board.slotup(&["run"]).exits(0, "rebooting");
            member.boot(&cluster.api);
        }
        countdown.store(number, Relaxed);
        loop {
            let before = board.reboots();
            let outcome = board.slotup(&["run"]);
            if board.reboots() > before {
                member.boot(&cluster.api);
            } else if outcome.status != Some(75) {
                break;
            }
        }
        let (left, expected) = match end {
            "Completed" => ("", 1),
            _ => ("node-1 reboot-0 failed", 2),
        };
        let found = (
            cluster.phase(),
            cluster.cordons_and_locks(),
            board.reboots() - reboots,
            server.downloads(),
        );
        assert_eq!(
            found,
            (end.into(), left.into(), expected, 1),
            "request {number}"
        );
        number - countdown.load(Relaxed)
    };
    let requests = update(-1);
    assert!(requests > 10);
    println!("{end}, carried out: {is_carried_out}: {requests} requests");
    for number in sweep::sample(0..requests, 8) {
        update(number);
    }
}

#[test]
fn each_request_of_an_update_may_fail() {
    each_request_in_turn(false, Image::new, "Completed");
}

#[test]
fn each_request_of_an_update_may_lose_its_answer() {
    each_request_in_turn(true, Image::new, "Completed");
}

#[test]
fn each_request_of_a_rollback_may_fail() {
    each_request_in_turn(false, Image::unhealthy, "Failed/RolledBack");
}

#[test]
fn each_request_of_a_rollback_may_lose_its_answer() {
    each_request_in_turn(true, Image::unhealthy, "Failed/RolledBack");
}

#[test]
fn a_report_that_is_refused_for_good_is_not_sent_again_and_stops_nothing() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let elsewhere = Server::of(b"{}".to_vec());
    let redirect = format!("Location: {}\r\nContent-Length: 0\r\n", elsewhere.url("/"));
    let count = AtomicUsize::new(0);
    let proxy = cluster.proxy(&board, move |request, reply, forward| {
        match is_report(request) {
            true => match count.fetch_add(1, Relaxed) {
                0 => reply.whole(422, br#"{"message": "invalid\u001b[2J"}"#),
                1 => _ = reply.head(302, &redirect),
                2 => reply.whole(200, b"{}"),
                _ => pass_on(reply, forward),
            },
            false => pass_on(reply, forward),
        }
    });
    cluster.edit_spec(json!({"paused": true}));
    for (sent, words) in (1..).zip([
        r"invalid\u{1b}[2J",
        "redirects are not followed",
        "dropped part of the status",
    ]) {
        let outcome = board.slotup(&["run"]).exits(0, "paused");
        assert!(outcome.log().contains(words), "{}", outcome.log());
        assert_eq!(patches(&proxy).len(), sent);
    }
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn a_patch_that_hangs_holds_up_neither_the_write_nor_the_reboot() {
    let image = Image::new("v1.32.1");
    let (board, cluster, _) = asked_for(&image);
    let proxy = cluster.proxy(&board, |request, reply, forward| match is_report(request) {
        true => reply.stall(),
        false => pass_on(reply, forward),
    });
    board.slotup(&["run"]).exits(0, "rebooting");
    assert!(board.holds("b", &image));
    // If slotup had waited for the first patch, that would have timed out and a second one would
    // have been sent.
    assert_eq!(patches(&proxy).len(), 1);
}

#[test]
fn progress_is_reported_now_and_then_and_not_for_every_block() {
    let (board, cluster, _) = asked_for(&Image::sized("v1.32.1", 16 << 20));
    board.write("slot-b", vec![0; 4 * SLOT_SIZE]);
    board.configure(json!({"writeLimit": "2MiB"}));
    let proxy = cluster.proxy(&board, |_, reply, forward| pass_on(reply, forward));
    board.slotup(&["run"]).ok();
    let writing: Vec<_> = patches(&proxy)
        .into_iter()
        .filter(|body| body.contains("Writing"))
        .collect();
    assert!(
        (2..8).contains(&writing.len()),
        "of 32 blocks: {writing:#?}"
    );
}
