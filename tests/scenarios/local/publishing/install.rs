//! Tests a board that installs from a folder or a catalog, or that follows one.

use std::sync::mpsc;
use std::time::Instant;

use serde_json::json;

use crate::rig::{Board, Image, Releases, Server, eventually, upgrade};

#[test]
fn install_takes_the_stable_release_of_a_folder_or_a_catalog_by_its_delta() {
    let releases = Releases::new();
    releases.publish("v1.32.0", &[]);
    let stable = releases.publish("v1.32.1", &["--stable"]);
    releases.publish("v1.32.2", &[]);
    let renamed = releases.files.write("releases/index", releases.text());
    for source in [&releases.path, &releases.file("catalog.yaml"), &renamed] {
        let board = Board::new();
        let installed = board.slotup(&["install", source]).exits(0, "armed v1.32.1");
        assert!(installed.log().contains("using the delta from v1.32.0"));
        assert!(board.holds("b", &stable));
    }
}

#[test]
fn install_goes_back_or_installs_again_only_for_a_version_that_is_named() {
    let (releases, board) = (Releases::new(), Board::new());
    let install = |more: &[&str]| board.slotup(&[&["install", &releases.path], more].concat());
    releases.publish("v1.31.0", &[]);
    board.untouched_by(|| install(&[]).exits(0, "nothing to install"));
    releases.publish("v1.32.0", &[]);
    releases.publish("v1.33.0", &["--compatible", "other"]);
    board.untouched_by(|| {
        install(&[]).exits(0, "nothing to install");
        install(&["--version", "v1.33.0"]).exits(1, "is for the board");
        install(&["--size", "5"]).exits(2, "is a catalog");
    });
    for version in ["v1.31.0", "v1.32.0"] {
        install(&["--version", version]).exits(0, &format!("armed {version}"));
    }
    // A rescue system has no running version, and takes the newest release.
    board.start_with("console=ttyS0");
    install(&["--slot", "b"]).exits(0, "v1.32.0");
}

#[test]
fn install_guesses_neither_the_running_version_nor_a_misspelt_stable() {
    let (releases, board) = (Releases::new(), Board::new());
    releases.publish("v1.32.1", &["--stable", "--required"]);
    releases.publish("v1.32.2", &[]);
    let install = |more: &[&str]| board.slotup(&[&["install", &releases.path], more].concat());
    releases.edit("stable:", "Stable:");
    board.untouched_by(|| install(&[]).exits(1, "write `stable`"));
    releases.edit("Stable:", "stable:");
    board.write("etc/os-release", "");
    board.untouched_by(|| install(&[]).exits(1, "--version"));
    install(&["--version", "v1.32.1"]).exits(0, "armed v1.32.1");
}

#[test]
fn a_board_follows_a_folder_that_appears_after_its_start() {
    let (releases, board) = (Releases::new(), Board::new());
    board.configure(json!({"from": releases.path}));
    let run = board.spawn(&["run", "--watch"]).until("cannot read");
    let image = releases.publish("v1.32.1", &["--stable"]);
    eventually("it reboots", || board.reboots() == 1);
    run.terminate().ok();
    assert!(board.holds("b", &image));
}

#[test]
fn a_catalog_that_differs_at_each_request_does_not_hasten_a_retry() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (requests, received) = mpsc::channel();
    let server = Server::new(move |request, reply| {
        if request.path != "/catalog.yaml" {
            return reply.whole(404, b"");
        }
        _ = requests.send(Instant::now());
        let entry = image.entry(&format!("os.zst?token={}", request.number));
        let catalog = json!({"images": [entry], "blocked": [format!("v0.{}.0", request.number)]});
        reply.whole(200, catalog.to_string().as_bytes());
    });
    let mut document = upgrade(&[json!({"version": "v1.32.1"})]);
    document["spec"]["catalog"] = json!({"url": server.url("/catalog.yaml")});
    board.ask(&document);
    let _run = board.spawn_run(&["--watch"]).until("404");
    let [first, second] = [(); 2].map(|()| received.recv().unwrap());
    assert!((second - first).as_secs() >= 4);
}

#[test]
fn following_a_folder_on_a_server_needs_the_name_of_its_catalog() {
    let server = Server::new(|_, reply| reply.whole(403, b""));
    let run = Board::new().slotup(&["run", "--from", &server.url("/os/")]);
    run.exits(1, "add catalog.yaml");
}

#[test]
fn only_a_board_with_kubernetes_steps_through_the_minors() {
    let releases = Releases::new();
    releases.publish("v1.33.0", &[]);
    releases.publish("v1.34.0", &["--stable"]);
    for (file, expected) in [
        ("nothing", "v1.34.0"),
        ("var/lib/kubelet/config.yaml", "v1.33.0"),
        ("var/lib/rancher/k3s/server/token", "v1.33.0"),
    ] {
        for command in [&["install"][..], &["run", "--no-reboot", "--from"]] {
            let board = Board::new();
            board.write(file, "");
            board.slotup(&[command, &[&releases.path]].concat()).ok();
            assert!(board.holds("b", &Releases::image(expected)), "{file}");
        }
    }
}

#[test]
fn a_board_that_follows_a_folder_takes_a_new_stable_even_after_a_bad_one() {
    let (releases, board) = (Releases::new(), Board::new().without_health_timeout());
    releases.publish("v1.32.0", &["--stable"]);
    let document = json!({"spec": {"version": "stable", "catalog": {"url": releases.path}},
        "apiVersion": "monok8s.io/v1alpha1", "kind": "OSUpgrade"});
    board.ask(&document);
    let run = board.spawn_run(&["--watch"]).until("up to date");
    releases
        .spawn(&Image::unhealthy("v1.32.1"), &["--stable"])
        .finish()
        .ok();
    eventually("it reboots", || board.reboots() == 1);
    run.terminate().ok();
    board.boot();
    board.run().exits(1, "failed its trial");
    board.boot();

    let run = board.spawn_run(&["--watch"]).until("v1.32.1");
    let fixed = releases.publish("v1.32.2", &["--stable"]);
    eventually("it reboots again", || board.reboots() == 3);
    run.terminate().ok();
    assert!(board.holds("b", &fixed));
}

#[test]
fn a_document_on_a_server_can_name_no_file_of_the_board() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let file = board.write("image", &image.bytes);
    for (url, words) in [(format!("file://{file}"), "not an http"), (file, "404")] {
        let catalog = json!({"stable": "v1.32.1", "images": [image.entry(&url)]}).to_string();
        let inline = upgrade(&[image.entry(&url)]).to_string();
        let server = Server::new(move |request, reply| match &*request.path {
            "/catalog.yaml" => reply.whole(200, catalog.as_bytes()),
            "/upgrade.yaml" => reply.whole(200, inline.as_bytes()),
            _ => reply.whole(404, b""),
        });
        let (catalog, mut document) = (server.url("/catalog.yaml"), upgrade(&[image.entry("")]));
        document["spec"]["catalog"] = json!({"url": catalog});
        board.ask(&document);
        board.untouched_by(|| {
            board.run().exits(1, words);
            board.slotup(&["install", &catalog]).exits(1, words);
            for from in [catalog, server.url("/upgrade.yaml")] {
                board.slotup(&["run", "--from", &from]).exits(1, words);
            }
        });
    }
}

#[test]
fn the_login_in_a_catalogs_url_also_goes_with_its_relative_urls() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (catalog, file) = (
        json!({"images": [image.entry("../b/os.zst")]}),
        image.zstd(),
    );
    let server = Server::new(move |request, reply| match &*request.path {
        _ if !request.headers.contains("authorization: basic") => reply.whole(401, b""),
        "/a/catalog.yaml" => reply.whole(200, catalog.to_string().as_bytes()),
        "/b/os.zst" => reply.range(&file, request),
        _ => reply.whole(404, b""),
    });
    let mut document = upgrade(&[image.entry("")]);
    let url = server
        .url("/a/catalog.yaml")
        .replace("://", "://me:secret@");
    document["spec"]["catalog"] = json!({"url": url});
    board.ask(&document);
    assert!(!board.run().ok().log().contains("secret"));
    assert!(board.holds("b", &image));
}
