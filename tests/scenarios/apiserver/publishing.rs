//! Tests a published folder on the real nginx and in the real registry, with the present binary and
//! with the released one.

use std::fs::File;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::local::images::signatures::{new_key, trusted_key};
use crate::rig::registry::{Access, Registry};
use crate::rig::{Board, Cluster, Nginx, Releases, eventually, upgrade};

/// Returns an OSUpgrade that follows the `stable` of the catalog at `url`.
fn following(url: &str) -> Value {
    let mut document = upgrade(&[json!({"version": "stable"})]);
    document["spec"]["catalog"] = json!({"url": url});
    document
}

#[test]
fn an_idle_node_asks_nginx_conditionally_and_takes_a_new_stable_by_its_delta() {
    let (releases, board) = (Releases::new(), Board::new());
    releases.publish("v1.32.0", &["--stable"]);
    let catalog = File::open(releases.file("catalog.yaml")).unwrap();
    catalog
        .set_modified(SystemTime::now() - Duration::from_secs(60))
        .unwrap();
    let nginx = Nginx::serving(&releases.path);
    let cluster = Cluster::with(&board);
    cluster.apply(&following(&nginx.url("catalog.yaml")));
    let run = board.spawn(&["run", "--watch"]).until("up to date");
    eventually("nginx answers 304", || {
        nginx.log().contains("304 /os/catalog.yaml")
    });

    let image = releases.publish("v1.32.1", &["--stable"]);
    eventually("it reboots", || board.reboots() == 1);
    run.terminate().ok();
    assert!(board.holds("b", &image));
    assert!(
        nginx.bytes_sent(".delta") > 0 && nginx.bytes_sent(".zst") < 20_000,
        "{}",
        nginx.log()
    );
}

#[test]
fn install_takes_a_folder_from_nginx_or_from_a_registry() {
    let releases = Releases::new();
    releases.publish("v1.32.0", &[]);
    let image = releases.publish("v1.32.1", &["--stable"]);
    let (nginx, registry) = (
        Nginx::serving(&releases.path),
        Registry::start(Access::Open),
    );
    registry.push(
        "os:all",
        &releases.path,
        &Vec::from_iter(releases.names().split(' ')),
    );
    let (catalog, artifact) = (nginx.url("catalog.yaml"), registry.url("os:all"));
    for arguments in [
        &["install", &nginx.url("")][..],
        &["install", &catalog],
        &["install", &artifact],
        &["run", "--from", &catalog],
        &["run", "--from", &artifact],
    ] {
        let board = Board::new();
        let installed = board.slotup(arguments).ok();
        assert!(
            installed.log().contains("using the delta"),
            "{}",
            installed.log()
        );
        assert!(board.holds("b", &image));
    }
}

#[test]
fn the_released_binary_refuses_a_relative_url_by_name_and_installs_all_else() {
    let (releases, board) = (Releases::new(), Board::new());
    let (old, new) = (
        trusted_key(&board, "old"),
        new_key(&board, "new", "ed25519"),
    );
    let keys = ["--key", &old, "--key", &new, "--stable", "--required"];
    releases.publish("v1.31.0", &keys);
    releases.publish("v1.32.0", &keys);
    releases.publish("v1.32.1", &keys);
    let nginx = Nginx::serving(&releases.path);
    board
        .as_released()
        .ask(&following(&nginx.url("catalog.yaml")));
    board.untouched_by(|| board.run().exits(1, "\"v1.32.1.img.zst\" is not an http"));

    let image = releases.publish("v1.32.2", &[&keys[..], &["--url", &nginx.url("")]].concat());
    releases.catalog(&["prune", "--keep", "1"]).ok();
    let updated = board.run().ok();
    assert!(updated.log().contains("using the delta") && board.holds("b", &image));
    // The mark of the released binary in the running image costs one frame of the three.
    assert!(nginx.bytes_sent(".zst") < 250_000, "{}", nginx.log());
    board.slotup(&["rollback"]).ok();
    board
        .slotup(&["install", &releases.file("v1.32.1.img.zst")])
        .ok();
    assert!(board.holds("b", &Releases::image("v1.32.1")));
}
