//! Tests that `slotup catalog DIR check` finds each kind of fault.

use std::fs;

use crate::local::images::signatures::{new_key, trusted_key};
use crate::rig::Releases;

const IMAGE: &str = "v1.33.0.img.zst";
const DELTA: &str = "v1.34.0.img.zst.from-v1.33.0.delta";

/// Returns a folder with three signed releases, one for each Kubernetes minor.
fn folder() -> Releases {
    let releases = Releases::new();
    let key = trusted_key(&releases.files, "vendor");
    for version in ["v1.32.0", "v1.33.0", "v1.34.0"] {
        releases.publish(version, &["--key", &key, "--stable", "--deltas", "1"]);
    }
    releases
}

#[track_caller]
fn assert_fault(releases: &Releases, options: &[&str], words: &str) {
    let outcome = releases.untouched_by(|| releases.catalog(&[&["check"], options].concat()));
    let report = outcome.exits(1, "fault").text();
    let is_it = |line: &str| line.starts_with("FAIL") && line.contains(words);
    assert!(report.lines().any(is_it), "{words}: {report}");
}

#[test]
fn a_file_that_is_missing_cut_short_or_damaged_anywhere_is_named() {
    let releases = folder();
    releases.catalog(&["check"]).exits(0, "3 images, 2 deltas");
    for name in [IMAGE, DELTA] {
        let (path, good) = (releases.file(name), fs::read(releases.file(name)).unwrap());
        let end = good.len() - 1;
        let flipped = |at: usize| {
            let mut bytes = good.clone();
            bytes[at] ^= 4;
            bytes
        };
        let damaged = [0, 20, 100, 400, end / 2, end].map(flipped);
        for bytes in damaged.iter().map(|it| &it[..]).chain([&good[..end], b""]) {
            fs::write(&path, bytes).unwrap();
            assert_fault(&releases, &[], name);
        }
        fs::remove_file(&path).unwrap();
        assert_fault(&releases, &[], name);
        fs::write(&path, good).unwrap();
    }
    fs::copy(
        releases.file("v1.33.0.img.zst.from-v1.32.0.delta"),
        releases.file(DELTA),
    )
    .unwrap();
    assert_fault(&releases, &[], "makes another image");
}

#[test]
fn a_mistake_in_the_catalog_is_named() {
    let releases = folder();
    let (good, catalog) = (releases.text(), releases.parsed());
    let value = |image: usize, key| catalog["images"][image][key].as_str().unwrap();
    for (old, new, words) in [
        ("stable:", "stabel:", "stabel"),
        ("size:", "sise:", "sise"),
        ("fromChecksum:", "fromchecksum:", "fromchecksum"),
        ("size: 6", "size: 7", "size"),
        ("stable: v1.34.0", "stable: v1.35.0", "no image of it"),
        ("stable:", "blocked: [v1.34.0]\nstable:", "is blocked"),
        ("stable:", "blocked: [v1.33.0]\nstable:", "Kubernetes 1.33"),
        (
            "- version: v1.32.0",
            "- version: v1.32.1",
            "its header says",
        ),
        (value(0, "checksum"), value(1, "checksum"), "SHA-256"),
        (
            value(0, "signature"),
            value(1, "signature"),
            "signature in the catalog",
        ),
        (value(0, "signature"), "x", "not 64 bytes"),
        ("from: v1.32.0", "from: x", "deltas[0].from"),
    ] {
        releases.edit(old, new);
        assert_fault(&releases, &[], words);
        fs::write(releases.file("catalog.yaml"), &good).unwrap();
    }
    releases.edit("images:", "images: [");
    releases.catalog(&["check"]).exits(1, "bad catalog");
}

#[test]
fn a_stable_that_a_board_lacks_is_a_fault_and_a_gap_without_kubernetes_is_none() {
    let releases = Releases::new();
    for (version, board) in [("v1.0.0", "a"), ("v1.0.0", "b"), ("v1.3.0", "a")] {
        releases.publish(version, &["--compatible", board, "--stable"]);
    }
    assert_fault(&releases, &[], "\"b\" has no image");
    releases.publish("v1.3.0", &["--compatible", "b"]);
    releases.catalog(&["check"]).ok();
}

#[test]
fn with_a_key_every_image_needs_a_signature_by_it() {
    let releases = folder();
    let vendor = releases.files.path("etc/slotup/keys/vendor.pem");
    releases.catalog(&["check", "--key", &vendor]).ok();
    let stranger = new_key(&releases.files, "stranger", "ed25519");
    releases.publish("v1.34.1", &["--key", &stranger]);
    releases.catalog(&["check"]).ok();
    assert_fault(&releases, &["--key", &vendor], "v1.34.1 has no signature");
}

#[test]
fn a_delta_from_a_pruned_release_is_still_checked() {
    let releases = Releases::new();
    releases.publish("v1.0.0", &[]);
    releases.publish("v1.0.1", &[]);
    releases.catalog(&["prune", "--keep", "1"]).ok();
    releases.catalog(&["check"]).exits(0, "1 image, 1 delta");
    let name = "releases/v1.0.1.img.zst.from-v1.0.0.delta";
    releases
        .files
        .overwrite(name, releases.files.read(name).len() - 8, b"x");
    assert_fault(&releases, &[], "damaged");
}
