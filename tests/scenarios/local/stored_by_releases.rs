//! Tests that slotup can still read what earlier releases have stored on a board or published. The
//! recorded files are in tests/released.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::rig::{Board, Image, Server, upgrade};

/// The commits of the recorded releases. Each has a folder in tests/released.
pub const RELEASES: [&str; 2] = ["4840c94", "0cba12c"];

/// Reads a file of tests/released, such as `4840c94/boards.json`.
pub fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!(
        "{}/tests/released/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// Reads a JSON file of tests/released, and returns its top-level entries.
pub fn entries(name: &str) -> serde_json::Map<String, Value> {
    serde_json::from_slice(&fixture(name)).unwrap()
}

/// Asserts that `today` has every value that `released` has. `today` may have more keys. `place`
/// names the value if the assertion fails.
#[track_caller]
pub fn assert_contains(today: &Value, released: &Value, place: &str) {
    match released.as_object() {
        Some(keys) => keys.iter().for_each(|(key, value)| {
            assert_contains(&today[key], value, &format!("{place}.{key}"))
        }),
        None => assert_eq!(today, released, "{place}"),
    }
}

/// Rebuilds the board that `release` has recorded as `name`, from its `entry` in `boards.json`.
/// Asserts that slotup reports the status that the release reported.
pub fn restore(release: &str, name: &str, entry: &Value) -> Board {
    let (board, env) = (
        Board::new(),
        fixture(&format!("{release}/environments/{name}.bin")),
    );
    board.make_environment("", env.len() / 2, 2);
    board.write("env", env);
    for (file, text) in entry["files"].as_object().unwrap() {
        board.write(file, text.as_str().unwrap());
    }
    assert_contains(&board.status(), &entry["status"], name);
    board
}

#[test]
fn environments_stored_by_releases_mean_the_same_in_every_situation() {
    for release in RELEASES {
        let mut situations = BTreeSet::new();
        for (name, entry) in entries(&format!("{release}/boards.json")) {
            let board = restore(release, &name, &entry);
            situations.insert(entry["status"]["situation"].to_string());
            let exit = board.slotup(&["run", "--wait", "0s", "--no-reboot"]).status;
            let records = ["slotup_a", "slotup_b"].map(|name| board.fw_printenv(name));
            let after = json!({"exit": exit, "summary": board.slot_states(), "records": records});
            assert_eq!(after, entry["afterRun"], "{release} {name}");
        }
        assert_eq!(situations.len(), 10);
    }
}

#[test]
fn an_image_packed_by_a_release_installs_with_its_index_and_its_signature() {
    for release in RELEASES {
        let (file, mut entry) = (
            fixture(&format!("{release}/packed.img.zst")),
            serde_norway::from_slice::<Value>(&fixture(&format!("{release}/packed.yaml"))).unwrap(),
        );
        let image = Image {
            version: "v1.32.1".into(),
            bytes: zstd::decode_all(&file[..]).unwrap(),
        };
        let board_with_key = || {
            let board = Board::new();
            board.configure(json!({"compatible": "gateway"}));
            board.write(
                "etc/slotup/keys/vendor.pem",
                fixture(&format!("{release}/vendor.pem")),
            );
            board
        };
        let board = board_with_key();
        board
            .slotup(&["install", &board.write("image", &file)])
            .exits(0, "armed v1.32.1");
        assert!(board.holds("b", &image));

        let (board, server) = (board_with_key(), Server::of(file));
        (entry["url"], entry["deltas"]) = (server.url("/").into(), Value::Null);
        board.ask(&upgrade(&[entry]));
        let log = board.run().exits(0, "rebooting").log().to_owned();
        assert!(
            board.holds("b", &image) && log.contains("fetch") && !log.contains("warning"),
            "{log}"
        );
    }
}

#[test]
fn a_delta_made_by_a_release_produces_its_image() {
    let raw = |name| zstd::decode_all(&fixture(name)[..]).unwrap();
    let board = Board::new();
    board.configure(json!({"compatible": "gateway"}));
    board.overwrite("slot-a", 0, &raw("0cba12c/old.img.zst"));
    let packed = Server::of(fixture("0cba12c/packed.img.zst"));
    let delta = Server::of(fixture("0cba12c/packed.img.zst.from-v1.32.0.delta"));
    let mut entry: Value = serde_norway::from_slice(&fixture("0cba12c/packed.yaml")).unwrap();
    (entry["url"], entry["deltas"][0]["url"]) = (packed.url("/").into(), delta.url("/").into());
    board.ask(&upgrade(&[entry]));
    board.run().exits(0, "rebooting");
    assert!(
        board
            .read("slot-b")
            .starts_with(&raw("0cba12c/packed.img.zst"))
    );
    assert!(packed.bytes_sent() <= 4096 && delta.bytes_sent() > 0);
}
