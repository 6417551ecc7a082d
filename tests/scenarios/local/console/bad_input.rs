//! Tests that bad input gets a message that names the cause, and changes nothing on the board.

use std::fs;

use serde_json::json;

use crate::rig::{Board, Image, upgrade};

#[test]
fn an_error_in_the_configuration_names_the_file() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    for (text, words) in [
        ("helth: {}", "config.yaml: unknown field `helth`"),
        ("slots: [", "config.yaml: unclosed bracket '[' at line 1"),
        ("env: {config: /nonexistent}", "/nonexistent"),
    ] {
        board.write("etc/slotup/config.yaml", text);
        board.untouched_by(|| board.run().exits(2, words));
    }
    board
        .slotup(&["--config", "absent.yaml", "status"])
        .exits(2, "absent.yaml");
}

#[test]
fn an_error_in_an_osupgrade_or_a_catalog_names_the_cause() {
    let board = Board::new();
    let good = board.ask_for(&Image::new("v1.32.1"));
    let far = upgrade(&[Image::new("v1.35.0").entry("image.zst")]);
    for (key, value, words) in [
        ("pasued", json!(true), "unknown field `pasued`"),
        ("drain", json!({"froce": true}), "unknown field `froce`"),
        ("version", json!("latest"), "\"latest\" is not a version"),
        ("version", json!("v1.32.9"), "no image of v1.32.9"),
        ("version", json!("stable"), "no `stable` key"),
        ("catalog", json!({}), "either `inline` or `url`"),
        (
            "catalog",
            json!({"inline": "images: [{version: 1.2.3}]"}),
            "images[0]: missing field `url`",
        ),
        (
            "nodeSelector",
            json!({"matchLabel": {}}),
            "unknown field `matchLabel`",
        ),
        (
            "window",
            json!({"start": "02:00"}),
            "missing field `duration`",
        ),
    ] {
        let mut document = good.clone();
        document["spec"][key] = value;
        board.ask(&document);
        board.untouched_by(|| board.run().exits(1, words));
    }
    board.ask(&far);
    board.write("var/lib/kubelet/config.yaml", "");
    board.untouched_by(|| board.run().exits(1, "through Kubernetes 1.33"));
    board.ask(&json!({"kind": "Pod"}));
    board.untouched_by(|| board.run().exits(1, "not an OSUpgrade"));
}

#[test]
fn control_characters_from_a_document_are_escaped_in_the_log() {
    let board = Board::new();
    board.ask(&upgrade(&[
        Image::new("v1.32.1").entry("a\x1b[2J\nslotup: forged")
    ]));
    let outcome = board.run().exits(1, r"a\u{1b}[2J\nslotup: forged");
    assert!(!outcome.log().contains('\x1b'));
}

#[test]
fn an_unknown_running_version_is_not_guessed() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.write("etc/os-release", "VERSION_ID=12\n");
    board.untouched_by(|| board.run().exits(1, "IMAGE_VERSION"));
}

#[test]
fn a_missing_slot_is_not_created_and_status_still_works() {
    let board = Board::new();
    fs::remove_file(board.path("slot-b")).unwrap();
    board.untouched_by(|| {
        board
            .install(&Image::new("v1.32.1"))
            .exits(1, "slot-b: No such file")
    });
    assert!(!fs::exists(board.path("slot-b")).unwrap());
    assert_eq!(board.slot_states(), "running a, next a; a good, b unknown");
}

#[test]
fn a_spare_slot_that_is_really_the_running_slot_or_the_environment_is_not_written() {
    let board = Board::new();
    for (target, words) in [
        ("slot-a", "same device"),
        ("env", "overlaps the U-Boot environment"),
    ] {
        fs::remove_file(board.path("slot-b")).unwrap();
        std::os::unix::fs::symlink(target, board.path("slot-b")).unwrap();
        board.untouched_by(|| board.install(&Image::sized("v1.32.1", 100)).exits(1, words));
    }
}

#[test]
fn the_running_slot_is_resolved_or_refused_with_the_cause() {
    let board = Board::new();
    let (a, b) = (board.path("slot-a"), board.path("slot-b"));
    for (cmdline, running) in [
        (format!("root={b}"), json!("b")),
        (format!("root={b} root={a}"), json!("a")),
        ("root=/dev/mapper/absent slotup.slot=b".into(), json!("b")),
        ("root=/dev/mapper/absent".into(), json!(null)),
        ("quiet".into(), json!(null)),
    ] {
        board.start_with(&cmdline);
        assert_eq!(board.status()["running"], running, "{cmdline}");
    }
    for (cmdline, words) in [
        (format!("root={b} slotup.slot=a"), "means slot b"),
        ("slotup.slot=a slotup.slot=b".into(), "means slot b"),
        ("slotup.slot=c".into(), "\"c\" is not a slot"),
    ] {
        board.start_with(&cmdline);
        board.untouched_by(|| {
            board
                .install_with(&Image::new("v1.32.1"), &["--slot", "b"])
                .exits(1, words)
        });
        assert_eq!(board.status()["running"], json!(null));
    }
}
