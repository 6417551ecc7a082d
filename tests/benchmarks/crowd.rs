//! Measures how many bytes one node reads from the apiserver for one update, and how much memory it
//! uses, in a cluster of COUNT Nodes. Run it with `cargo bench --bench crowd [-- COUNT]`.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rig::{Fleet, Image, Member};
use serde_json::json;

static BYTES: AtomicUsize = AtomicUsize::new(0);

fn main() {
    let count = std::env::args()
        .find_map(|word| word.parse().ok())
        .unwrap_or(2000);
    let fleet = Fleet::of(&["node-1"]);
    let (api, member) = (&fleet.cluster.api, &fleet.members[0]);
    fleet.cluster.admin("label node node-1 ring=all");
    let images = ["v1.32.1", "v1.32.2"].map(Image::new);
    for number in 1..count {
        // Half of the Nodes have completed the second image, as in the middle of its rollout.
        let done = (number % 2 == 0).then(|| images[1].sha256()[..32].to_owned());
        let pulled = |n| json!({"names": [format!("images.example/app-{n}@sha256:{number:064}")], "sizeBytes": 1});
        let node = json!({
            "metadata": {"name": format!("other-{number}"), "labels": {"ring": "all", "monok8s.io/image": done}},
            "status": {
                "conditions": [{"type": "Ready", "status": "True"}],
                "addresses": [{"type": "InternalIP", "address": "192.0.2.100"}],
                "nodeInfo": {
                    "kubeletVersion": "v1.32.0", "osImage": "Buildroot 2026.02",
                    "kernelVersion": "6.18.7", "containerRuntimeVersion": "containerd://2.1.4",
                },
                "images": (0..30).map(pulled).collect::<Vec<_>>(),
            },
        });
        api.send("POST", "/api/v1/nodes", &node).unwrap();
    }
    count_bytes(member, &fleet.cluster.path("port"));
    let selector = json!({"matchLabels": {"ring": "all"}});
    for (image, spec) in images.iter().zip([
        json!({}),
        json!({"maxUnavailable": 5, "nodeSelector": selector}),
    ]) {
        fleet.ask_for(std::slice::from_ref(image), spec.clone());
        BYTES.store(0, Relaxed);
        member.update_by_hand(api);
        println!(
            "{} bytes among {count} Nodes, with {spec}",
            BYTES.load(Relaxed)
        );
    }
    let down = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    api.send("PATCH", "/api/v1/nodes/other-1/status", &down)
        .unwrap();
    fleet.ask_for(&[Image::new("v1.32.3")], json!({}));
    let run = member
        .board
        .spawn(&["run", "--watch"])
        .until("other-1 to be Ready");
    thread::sleep(Duration::from_secs(20));
    let [all, own] = ["VmRSS", "RssAnon"].map(|key| rig::usage(run.child.id(), key));
    println!("{all} KiB are resident, {own} of them anonymous, while slotup waits for a Node");
    let whole = api.get("/api/v1/nodes").to_string().len();
    println!("{whole} bytes are one list of the Nodes as objects");
}

/// Puts a relay between the board and the apiserver. The relay counts in `BYTES` all that the
/// apiserver sends, including the overhead of TLS.
fn count_bytes(member: &Member, port_file: &str) {
    let apiserver = format!(
        "127.0.0.1:{}",
        std::fs::read_to_string(port_file).unwrap().trim()
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (path, relay) = (
        "etc/kubernetes/kubelet.conf",
        listener.local_addr().unwrap(),
    );
    member.board.write(
        path,
        member
            .board
            .text(path)
            .replace(&apiserver, &relay.to_string()),
    );
    thread::spawn(move || {
        for board in listener.incoming().flatten() {
            let server = TcpStream::connect(&apiserver).unwrap();
            let (from, to) = (board.try_clone().unwrap(), server.try_clone().unwrap());
            thread::spawn(move || forward(from, to, &AtomicUsize::new(0)));
            thread::spawn(move || forward(server, board, &BYTES));
        }
    });
}

fn forward(mut from: TcpStream, mut to: TcpStream, count: &AtomicUsize) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..length]).is_ok()
    {
        count.fetch_add(length, Relaxed);
    }
    _ = to.shutdown(Shutdown::Both);
}
