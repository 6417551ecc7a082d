//! Tests that `pack` signs only what it has checked, and overwrites neither its inputs nor a
//! private key.

use std::fs::{self, File};

use serde_json::Value;

use crate::local::images::packed::pack;
use crate::local::images::signatures::trusted_key;
use crate::rig::{Board, Image, Outcome, Running, tool};

/// Runs `pack` from the board's file `input` to its file `output`, with `more` arguments.
fn repack(board: &Board, input: &str, output: &str, more: &[&str]) -> Outcome {
    let (input, output) = (board.path(input), board.path(output));
    let arguments = [
        "pack",
        &input,
        "--version=1.32.1",
        "--level=1",
        "--output",
        &output,
    ];
    board.slotup(&[&arguments, more].concat())
}

#[test]
fn a_private_key_of_any_kind_is_not_overwritten() {
    let board = Board::new();
    board.write("root.img", Image::new("v1.32.1").bytes);
    for kind in [
        "-algorithm ed25519 -aes256 -pass pass:word",
        "-algorithm ed25519 -outform DER",
        "-algorithm rsa",
        "-algorithm rsa -outform DER",
    ] {
        let command = format!("openssl genpkey {kind} -out {}", board.path("key"));
        tool("sh", &["-c", &command]);
        let key = board.read("key");
        repack(&board, "root.img", "key", &[]).exits(2, "a private key");
        assert_eq!(board.read("key"), key);
    }
}

#[test]
fn no_result_takes_the_place_of_an_input_or_a_private_key() {
    let (board, image) = (Board::new(), Image::new("v1.32.0"));
    let key = trusted_key(&board, "vendor");
    trusted_key(&board, "other");
    let packed = pack(&board, &image, &[]).0;
    let old = board.write("new.zst.from-v1.32.0.delta", &packed);
    board.write("root.img", &image.bytes);
    fs::hard_link(&key, board.path("linked")).unwrap();
    let (from, config) = (
        board.path("packed.zst"),
        board.path("etc/slotup/config.yaml"),
    );
    let names = [
        "vendor.key",
        "other.key",
        "packed.zst",
        "root.img",
        "new.zst.from-v1.32.0.delta",
        "etc/slotup/config.yaml",
    ];
    let before = names.map(|name| board.read(name));
    for (output, more) in [
        ("vendor.key", ["--key", &key]),
        ("etc/../linked", ["--key", &key]),
        ("other.key", ["--key", &key]),
        ("root.img", ["--key", &key]),
        ("packed.zst", ["--from", &from]),
        ("new.zst", ["--from", &old]),
        ("etc/slotup/config.yaml", ["--config", &config]),
    ] {
        repack(&board, "root.img", output, &more).exits(2, "would replace");
    }
    let input = board.path("root.img");
    let mut piped = board.command(&["pack", "-", "--version=1.0.0", "--output", &input]);
    Running::start(piped.stdin(File::open(&input).unwrap()))
        .finish()
        .exits(2, "would replace");
    assert!(names.map(|name| board.read(name)) == before);
    repack(&board, "root.img", "packed.zst", &[]).ok();
}

#[test]
fn a_packed_input_has_to_match_its_header_and_keeps_its_board_name() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let key = trusted_key(&board, "vendor");
    let (packed, _) = pack(&board, &image, &["--compatible", "gateway"]);
    let last_frame = packed.windows(4).rposition(|it| it == b"\x28\xb5\x2f\xfd");
    board.write("cut.zst", &packed[..last_frame.unwrap()]);
    board.write("garbled.zst", [&packed[..24], b"x", &packed[25..]].concat());
    for (input, words) in [
        ("cut.zst", "cut short"),
        ("garbled.zst", "header cannot be read"),
    ] {
        repack(&board, input, "signed.zst", &["--key", &key]).exits(1, words);
        assert!(board.read("signed.zst").is_empty());
    }
    let entry = |outcome: Outcome| serde_norway::from_str::<Value>(&outcome.ok().text()).unwrap();
    let signed = entry(repack(&board, "packed.zst", "signed.zst", &["--key", &key]));
    assert_eq!(signed["compatible"], "gateway");
    let again = entry(repack(&board, "signed.zst", "again.zst", &[]));
    assert!(again["signature"].is_string() && again["signature"] == signed["signature"]);
    repack(&board, "signed.zst", "signed.zst", &["--compatible=other"])
        .exits(2, "signature would be lost");
}

#[test]
fn the_printed_catalog_entry_holds_no_control_character() {
    let (board, url) = (Board::new(), "https://host/\u{9b}2J\u{85}\u{202e}.zst");
    board.write("root.img", Image::new("v1.32.1").bytes);
    let text = repack(&board, "root.img", "new.zst", &["--url", url])
        .ok()
        .text();
    assert!(text.is_ascii(), "{text:?}");
    assert_eq!(serde_norway::from_str::<Value>(&text).unwrap()["url"], url);
}
