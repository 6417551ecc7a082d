//! Tests the output of a node in a cluster. It must hold no secret and no unescaped text from
//! outside, and a terminal that takes no output must not block the node.

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::local::console::blocked_output::{spawn, stopped_terminal};
use crate::rig::{Board, Image, Running, Server, eventually};

#[test]
fn a_signal_in_a_drain_releases_the_cordon_and_the_lock() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    cluster.join(&Board::new(), "node-2");
    board.hook("pre-reboot.d/slow", "seq 1000; sleep 600");
    let (_keyboard, terminal) = stopped_terminal();
    let run = spawn(&board, &["run"], &terminal);
    eventually("it holds both", || {
        cluster.cordons_and_locks() == "node-1 cordoned, node-1 reboot-0"
    });
    run.terminate().exits(75, "");
    assert_eq!(cluster.cordons_and_locks(), "");
}

#[test]
fn secrets_reach_no_log_status_or_event_and_hostile_text_stays_text() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let server = Server::new(|request, reply| match request.path.starts_with("/moved") {
        true => {
            _ = reply.head(
                302,
                "Location: ftp://me:hush@x/?hush\r\nContent-Length: 0\r\n",
            )
        }
        false => reply.whole(403, b"hush"),
    });
    let url = |path| server.url(path).replace("//", "//me:hush@") + "?key=hush";
    let entry = |url: &str| json!({"images": [Image::new("v1.32.1").entry(url)]});
    let hostile = "\u{1b}[2J`touch pwned`;$(touch pwned)\n";
    let mut said = String::new();
    for catalog in [
        entry(&url("/image")),
        entry(&url("/moved")),
        entry("http://127.0.0.1:hush#x@127.0.0.1:1/"),
        json!({"images": [url("/image")]}),
        json!({"images": [{"checksum": url("/image")}]}),
        json!({"images": [{"version": hostile}]}),
        entry(&server.url(hostile)),
    ] {
        cluster
            .edit_spec(json!({"catalog": {"inline": catalog.to_string()}, "retryNonce": hostile}));
        let mut run = board.command(&["run", "--wait=0s"]);
        run.env("SLOTUP_LOG", "trace").current_dir(board.path(""));
        let outcome = Running::start(&mut run).finish();
        assert!(matches!(outcome.status, Some(1 | 75)), "{}", outcome.stderr);
        said += &format!(
            "{}{}{}",
            outcome.stderr,
            cluster.status(),
            cluster.api.get("/api/v1/events")
        );
    }
    board.write(
        "etc/kubernetes/kubelet.conf",
        "users: [{name: u, user: hush}]",
    );
    said += board.slotup(&["run"]).exits(2, "users[0].user").log();
    assert!(
        !said.contains("hush") && !said.contains('\x1b') && !said.contains(r"\u001b"),
        "{said}"
    );
    assert!(said.contains("touch pwned") && !std::fs::exists(board.path("pwned")).unwrap());
}
