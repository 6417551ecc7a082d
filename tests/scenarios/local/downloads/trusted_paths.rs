//! Tests that a board with no key accepts a checksum only by a trusted path. Also tests the other
//! checks that keep a wrong image off a board: `compatible` and a catalog's `blocked` list.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::local::images::packed::pack;
use crate::local::images::signatures::trusted_key;
use crate::rig::site::with_only;
use crate::rig::{Board, Image, Outcome, Running, Server, upgrade};

const REFUSED: &str = "anyone on the way could choose";

/// Starts a server that serves each file under every path that ends with the file's name. The
/// server can also act as an HTTP proxy.
fn serving(files: Vec<(String, Vec<u8>)>) -> Server {
    Server::new(move |request, reply| {
        match files.iter().find(|(name, _)| request.path.ends_with(name)) {
            Some((_, bytes)) => reply.range(bytes, request),
            None => reply.whole(404, b""),
        }
    })
}

/// Runs slotup with `proxy` as its HTTP proxy. Only that proxy knows the host `images.test`.
fn through(proxy: &Server, board: &Board, arguments: &[&str]) -> Outcome {
    let variables = format!("http_proxy={};no_proxy=127.0.0.1", proxy.url(""));
    Running::start(with_only(&mut board.command(arguments), &variables)).finish()
}

/// Returns an OSUpgrade that asks for `image`, and whose catalog is at `url`.
fn by_catalog(image: &Image, url: &str) -> Value {
    let mut document = upgrade(&[image.entry("")]);
    document["spec"]["catalog"] = json!({"url": url});
    document
}

#[test]
fn a_proxy_cannot_choose_the_image_unless_a_key_has_signed_it() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let key = trusted_key(&board, "vendor");
    std::fs::rename(board.path("etc/slotup/keys"), board.path("keys")).unwrap();
    let (packed, entry) = pack(
        &board,
        &image,
        &["--key", &key, "--url", "http://images.test/image"],
    );
    let proxy = serving(vec![
        ("image".into(), packed),
        (
            "catalog".into(),
            json!({"images": [entry]}).to_string().into(),
        ),
        ("upgrade".into(), upgrade(&[entry]).to_string().into()),
    ]);
    let moved = Server::new(|request, reply| {
        let location = format!(
            "Location: http://images.test{}\r\nContent-Length: 0\r\n",
            request.path
        );
        reply.head(302, &location);
    });
    board.ask(&by_catalog(&image, "http://images.test/catalog"));
    let (file, output) = (board.path("upgrade.yaml"), board.path("again.zst"));
    let ways: [&[&str]; 4] = [
        &["run", "--from", &file],
        &["run", "--from", "http://images.test/upgrade"],
        &["install", "http://images.test/image"],
        &["install", &moved.url("/image")],
    ];
    let packing = [
        "pack",
        "http://images.test/image",
        "--version=1.0.0",
        "--output",
        &output,
    ];
    for arguments in ways.into_iter().chain([&packing[..]]) {
        board.untouched_by(|| through(&proxy, &board, arguments).exits(1, REFUSED));
    }
    let redirected = ["run", "--wait=0s", "--from", &moved.url("/upgrade")];
    board.untouched_by(|| through(&proxy, &board, &redirected).exits(75, "less secure"));
    let pinned = [
        "install",
        "http://images.test/image",
        "--sha256",
        &image.sha256(),
    ];
    through(&proxy, &board, &pinned).exits(0, "armed");

    std::fs::rename(board.path("keys"), board.path("etc/slotup/keys")).unwrap();
    let waived = ["install", "http://images.test/image", "--allow-unsigned"];
    board.untouched_by(|| through(&proxy, &board, &waived).exits(1, REFUSED));
    for arguments in ways {
        board.fw_setenv("slot", "a");
        board.fw_setenv("slotup_b", "");
        through(&proxy, &board, arguments).ok();
        assert_eq!(board.slot_states(), "running a, next b; a good, b trial");
    }
}

#[test]
fn a_urls_digest_pins_the_bytes_whatever_the_registry_sends() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let digest = |bytes: &[u8]| {
        let digits: String = Sha256::digest(bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("sha256:{digits}")
    };
    let (other, right) = (
        pack(&board, &Image::unhealthy("v1.32.1"), &[]).0,
        pack(&board, &image, &[]).0,
    );
    let blob = digest(&right);
    let manifest = json!({"layers": [{"digest": blob}]})
        .to_string()
        .into_bytes();
    let registry = |bytes: &[u8]| {
        let names = [digest(&manifest), "manifests/v1".into()];
        let manifests = names.map(|name| (name, manifest.clone()));
        serving([&manifests[..], &[(blob.clone(), bytes.to_vec())]].concat())
    };
    let url = format!("oci+http://images.test/os@{}", digest(&manifest));
    let output = board.path("again.zst");
    for arguments in [
        &["install", &url][..],
        &["pack", &url, "--version=1.0.0", "--output", &output],
    ] {
        through(&registry(&other), &board, arguments).exits(1, "another file than the blob");
        assert_eq!(board.boot(), "a");
    }
    let by_tag = ["install", "oci+http://images.test/os:v1"];
    board.untouched_by(|| through(&registry(&right), &board, &by_tag).exits(1, REFUSED));
    through(&registry(&right), &board, &["install", &url]).exits(0, "armed");
    assert!(board.holds("b", &image));
}

#[test]
fn an_image_for_a_named_board_needs_that_name_in_the_configuration_or_the_device_tree() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (packed, entry) = pack(&board, &image, &["--compatible", "acme,toaster"]);
    let mut later_format = packed.clone();
    later_format[22] = b'9';
    let later = board.write("later.zst", later_format);
    let mut listed = image.entry("image.zst");
    listed["compatible"] = entry["compatible"].clone();
    board.ask_for(&image);
    board.ask(&upgrade(&[listed]));
    let (file, document) = (board.path("packed.zst"), board.path("upgrade.yaml"));
    let ways: [&[&str]; 3] = [
        &["run", "--from", &document],
        &["install", &file],
        &["install", &later, "--version=1.32.1"],
    ];
    for tree in ["", "acme,kettle\0acme,soc\0"] {
        board.write("proc/device-tree/compatible", tree);
        for arguments in ways {
            board.untouched_by(|| {
                board
                    .slotup(arguments)
                    .exits(1, "put `compatible: \"acme,toaster\"`")
            });
        }
    }
    board.write(
        "proc/device-tree/compatible",
        "acme,toaster-2\0acme,toaster\0",
    );
    for arguments in ways {
        board.slotup(arguments).ok();
    }
    board.configure(json!({"compatible": "kettle"}));
    board.slotup(ways[1]).exits(1, "this one is \"kettle\"");
}

#[test]
fn the_last_fetch_of_the_catalog_bypasses_caches_and_has_to_succeed() {
    let image = Image::new("v1.32.1");
    for (is_down, status, words) in [(false, 1, "blocks v1.32.1"), (true, 75, "503")] {
        let (board, fetched) = (Board::new(), Server::of(image.zstd()));
        let mut catalog = json!({"images": [image.entry(&fetched.url("/"))]});
        let cached = catalog.to_string();
        catalog["blocked"] = json!([image.version]);
        // The catalog changes while the last hook runs.
        board.hook("pre-reboot.d/note", "touch \"$SLOTUP_ROOT/late\"");
        let (late, was_read) = (board.path("late"), AtomicBool::new(false));
        let cache = Server::new(move |request, reply| {
            let is_fresh = request.headers.contains("cache-control: no-cache");
            match was_read.swap(true, Relaxed) && is_fresh && std::fs::exists(&late).unwrap() {
                false => reply.whole(200, cached.as_bytes()),
                true if is_down => reply.whole(503, b""),
                true => reply.whole(200, catalog.to_string().as_bytes()),
            }
        });
        board.ask(&by_catalog(&image, &cache.url("/")));
        board
            .spawn_run(&["--wait=0s"])
            .finish()
            .exits(status, words);
        assert_eq!(board.slot_states(), "running a, next a; a good, b staged");
    }
}

#[test]
fn a_misspelled_or_misplaced_safety_setting_is_an_error() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let mut document = board.ask_for(&image);
    let mut run_with = |place: &str, key: &str| {
        let mut catalog = json!({"images": [image.entry("image.zst")]});
        catalog.pointer_mut(place).unwrap()[key] = json!(["v1.32.1"]);
        document["spec"]["catalog"]["inline"] = catalog.to_string().into();
        board.ask(&document);
        board.spawn_run(&["--dry-run"]).finish()
    };
    for key in [
        "blocekd",
        "Blocked",
        "block",
        "blocked_versions",
        "blocklist",
        "block_list",
        "compatible",
    ] {
        run_with("", key).exits(1, key);
    }
    for key in [
        "compatibel",
        "compatibility",
        "kubernetesVersion",
        "blocked",
    ] {
        run_with("/images/0", key).exits(1, key);
    }
    for (place, key) in [("", "blockSize"), ("", "notes"), ("/images/0", "comment")] {
        run_with(place, key).exits(0, "would install");
    }
    document["spec"]["catalog"]["blocked"] = json!(["v1.32.1"]);
    board.ask(&document);
    board
        .run()
        .exits(1, "spec.catalog: unknown field `blocked`");

    std::fs::rename(
        board.path("etc/slotup/config.yaml"),
        board.path("etc/slotup/config.yml"),
    )
    .unwrap();
    board.run().exits(2, "name it config.yaml");
    board.slotup(&["status"]).ok();
}
