//! Tests how slotup finds a file in an artifact or an index, and how seldom it fetches a manifest.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{LOGINS, by_catalog, install, pushed, trust};
use crate::local::images::deltas::{DELTA, Release};
use crate::rig::registry::{Access, Registry};
use crate::rig::{Board, Image, Server};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

fn digest(bytes: impl AsRef<[u8]>) -> String {
    let digits = Sha256::digest(bytes).into_iter();
    digits.fold("sha256:".into(), |text, byte| format!("{text}{byte:02x}"))
}

fn index(entries: &[Value]) -> String {
    let kind = "application/vnd.oci.image.index.v1+json";
    json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).to_string()
}

#[test]
fn a_pushed_folder_is_followed_by_its_tag_with_one_fetch_of_its_manifest_and_its_catalog() {
    let registry = Registry::start(Access::Token("127.0.0.1"));
    let release = Release::rebuilt(&["--url", "packed.zst"]);
    let board = &release.board;
    let catalog = json!({"images": [release.entry]}).to_string();
    board.write("catalog.yaml", &catalog);
    let files = ["catalog.yaml", "old.zst", "packed.zst", DELTA];
    registry.push("os:latest", &board.path(""), &files);
    trust(board, &registry);
    registry.log_in(&board.path(LOGINS));
    board.ask(&by_catalog(&release.entry, &registry.url("os:latest")));

    assert!(release.installs().contains("using the delta"));
    assert_eq!(registry.answered("GET /v2/os/manifests/"), 1);
    assert!(registry.answered("HEAD /v2/os/manifests/") >= 2);
    let of_catalog = format!("GET /v2/os/blobs/{}", digest(catalog));
    assert_eq!(registry.answered(&of_catalog), 1);
}

/// This uses a fake registry, whose tag moves as soon as its manifest has been fetched once. Only
/// the second manifest lists the image.
#[test]
fn a_moved_tag_is_noticed_whatever_the_registry_answers_to_head() {
    let image = Image::new("v1.32.1");
    let (file, entry) = (image.zstd(), image.entry("os.zst"));
    let catalog = json!({"images": [entry]}).to_string().into_bytes();
    let layers = [("catalog.yaml", &catalog), ("os.zst", &file)].map(|(title, bytes)| {
        json!({"digest": digest(bytes), "annotations": {"org.opencontainers.image.title": title}})
    });
    let manifests = [1, 2].map(|count| json!({"layers": layers[..count]}).to_string());
    let [old, new] = manifests
        .each_ref()
        .map(|it| format!("Docker-Content-Digest: {}\r\n", digest(it)));
    for (status, headers) in [(200, new), (200, String::new()), (405, old)] {
        let (manifests, blobs) = (manifests.clone(), [catalog.clone(), file.clone()]);
        let fetches = AtomicUsize::new(0);
        let server = Server::new(move |request, reply| {
            match blobs.iter().find(|it| request.path.ends_with(&digest(it))) {
                Some(blob) => reply.range(blob, request),
                None if request.method == "HEAD" => _ = reply.head(status, &headers),
                None => {
                    let manifest = &manifests[fetches.fetch_add(1, Relaxed).min(1)];
                    reply.whole(200, manifest.as_bytes())
                }
            }
        });
        let (board, url) = (Board::new(), format!("oci+{}", server.url("/os:latest")));
        board.ask(&by_catalog(&entry, &url));
        board.run().exits(0, "rebooting");
        let mut heads = server.requests();
        heads.retain(|it| it.method == "HEAD");
        assert!(!heads.is_empty() && heads.iter().all(|it| it.headers.contains("no-cache")));
    }
}

#[test]
fn an_index_installs_if_it_has_one_artifact_besides_attestations() {
    let registry = Registry::start(Access::Open);
    let (board, image) = pushed(&registry, "os:v1");
    registry.push("os:other", &board.path(""), &["raw"]);
    let [artifact, other] = ["os:v1", "os:other"].map(|name| {
        let manifest = registry.manifest(name, &board.path(LOGINS));
        json!({"mediaType": MANIFEST, "digest": digest(&manifest), "size": manifest.len()})
    });
    let mut attestation = other.clone();
    attestation["annotations"] = json!({"vnd.docker.reference.type": "attestation-manifest"});
    let one = index(&[attestation, artifact.clone()]);
    registry.push_manifest("os:one", &board.write("index.json", &one));
    let two = index(&[artifact, other]);
    registry.push_manifest("os:two", &board.write("index.json", two));

    let url = registry.url("os:two");
    board.untouched_by(|| install(&board, &url).exits(1, "it is an index of 2 artifacts"));
    for name in ["os:one", &format!("os@{}", digest(one))] {
        install(&board, &registry.url(name)).ok();
        assert!(board.holds("b", &image));
    }
}

#[test]
fn a_pinned_index_pins_the_manifest_in_it() {
    let listing = index(&[json!({"digest": digest("the published manifest")})]);
    let pinned = digest(&listing);
    let name = format!("/os@{pinned}");
    let server = Server::new(
        move |request, reply| match request.path.ends_with(&pinned) {
            true => reply.whole(200, listing.as_bytes()),
            false => reply.whole(200, br#"{"layers": [{}]}"#),
        },
    );
    let url = format!("oci+{}", server.url(&name));
    install(&Board::new(), &url).exits(1, "sent another manifest");
}
