//! Tests that an image fails its trial if it would be unable to install the next update. Also tests
//! that a hook which cannot run counts as a hook that has failed.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::local::images::packed::pack;
use crate::rig::{ALTBOOTCMD, Board, ENV_SIZE, Image, upgrade};

/// A function that breaks something on a board.
pub type Flaw = fn(&Board);

fn in_trial() -> Board {
    let board = Board::new().without_health_timeout();
    board.ask_for(&Image::new("v1.32.1"));
    board.run().ok();
    board.boot();
    board
}

/// Asserts that the trial fails with these `words`, and that `status` still shows them once the old
/// image has booted.
#[track_caller]
fn rolls_back(board: &Board, words: &str) {
    board.run().exits(1, words);
    assert_eq!(board.boot(), "a");
    // The old image has its own configuration, so any flaw in the new image's `env` is gone.
    board.configure(json!({"env": null}));
    let detail = board.status()["slots"]["b"]["detail"].to_string();
    assert!(detail.contains(words), "{detail}");
}

#[test]
fn a_health_hook_that_cannot_run_has_failed() {
    let flaws: [(Flaw, &str); 8] = [
        (
            |b| _ = b.write("etc/slotup/hooks/health.d/20-net", "#!/bin/sh\ntrue\n"),
            "chmod +x",
        ),
        (
            |b| _ = b.write("etc/slotup/hooks/health.d/20-net", "true\n"),
            "chmod +x",
        ),
        (|b| b.hook("health.d/more/20-net", "true"), "it is a folder"),
        (
            |b| b.hook("heatlh.d/20-net", "true"),
            "heatlh.d would be ignored",
        ),
        (
            |b| b.hook("health/20-net", "true"),
            "health would be ignored",
        ),
        (
            |b| b.hook("healthcheck.d/20-net", "true"),
            "healthcheck.d would be ignored",
        ),
        (
            |b| _ = b.write("etc/slotup/hooks.d/health.d/20-net", ""),
            "hooks.d would be ignored",
        ),
        (
            |b| {
                fs::remove_dir_all(b.path("etc/slotup/hooks")).unwrap();
                symlink("/unmounted/hooks", b.path("etc/slotup/hooks")).unwrap();
            },
            "cannot list the hooks",
        ),
    ];
    for (flaw, words) in flaws {
        let board = in_trial();
        flaw(&board);
        rolls_back(&board, words);
    }
}

#[test]
fn a_hook_that_cannot_run_stops_an_install_before_anything_is_written() {
    for point in ["pre-install", "pre-reboot"] {
        let board = Board::new();
        board.write(&format!("etc/slotup/hooks/{point}.d/veto"), "#!/bin/sh\n");
        board.ask_for(&Image::new("v1.32.1"));
        board.untouched_by(|| board.run().exits(1, "hook veto cannot run"));
    }
}

#[test]
fn an_image_whose_keys_slots_hooks_or_settings_allow_no_update_is_rolled_back() {
    let flaws: [(Flaw, &str); 12] = [
        (
            |b| _ = b.write("etc/slotup/keys/vendor.pem", "no key"),
            "vendor.pem",
        ),
        (
            |b| b.configure(json!({"keys": "/unmounted/keys"})),
            "/unmounted/keys",
        ),
        (
            |b| b.configure(json!({"slots": {"a": "PARTLABEL=typo", "b": b.path("slot-b")}})),
            "PARTLABEL=typo",
        ),
        (
            |b| b.configure(json!({"slots": {"a": b.path("slot-b"), "b": b.path("slot-b")}})),
            "same device",
        ),
        (
            |b| b.configure(json!({"download": {"caFile": "/absent.pem"}})),
            "download.caFile",
        ),
        (
            |b| _ = b.write("etc/slotup/hooks/pre-install.d/check", "#!/bin/sh\n"),
            "hook check cannot run",
        ),
        (
            |b| _ = b.write("etc/slotup/hooks/post-confirm.d/note", "#!/bin/sh\n"),
            "hook note cannot run",
        ),
        (
            |b| b.fw_setenv("altbootcmd", "run bootcmd"),
            "`altbootcmd` does not set",
        ),
        (
            |b| b.configure(json!({"helth": {}})),
            "unknown field `helth`",
        ),
        (
            |b| b.configure(json!({"env": {"allowSingleCopies": true}})),
            "unknown field `allowSingleCopies`",
        ),
        (
            |b| _ = b.write("etc/slotup/key/vendor.pem", ""),
            "would be ignored",
        ),
        (|b| _ = b.write("slot-a", [0; 4096]), "too large"),
    ];
    for (flaw, words) in flaws {
        let board = in_trial();
        flaw(&board);
        rolls_back(&board, words);
    }
}

#[test]
fn a_manual_install_or_rollback_passes_its_trial_despite_flaws_that_it_does_not_depend_on() {
    let board = Board::new().without_health_timeout();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.configure(json!({"download": {"caFile": "/absent.pem"}}));
    board.write(
        "etc/slotup/hooks/health.d/README.md",
        "These hooks test a trial.",
    );
    board.slotup(&["run"]).exits(0, "confirmed");

    // A person may roll back to an image even if that image could not install an update.
    board.slotup(&["rollback"]).ok();
    board.boot();
    board.write("etc/slotup/keys/vendor.pem", "no key");
    board.slotup(&["run"]).exits(0, "confirmed");
}

#[test]
fn with_one_copy_of_the_environment_each_image_has_to_allow_that() {
    let (board, allowed) = (
        Board::new().without_health_timeout(),
        json!({"env": {"allowSingleCopy": true}}),
    );
    board.make_environment(&format!("{ALTBOOTCMD}slot=a\n"), ENV_SIZE, 1);
    board.ask_for(&Image::new("v1.32.1"));
    board.untouched_by(|| board.run().exits(1, "allowSingleCopy"));
    board.untouched_by(|| {
        board
            .install(&Image::new("v1.32.1"))
            .exits(1, "allowSingleCopy")
    });
    board.configure(allowed);
    board.run().ok();
    board.boot();
    board.configure(json!({"env": null}));
    rolls_back(&board, "allowSingleCopy: true");
}

#[test]
fn an_image_that_is_bound_to_a_board_has_to_know_that_name() {
    for is_bound in [true, false] {
        let (board, image) = (Board::new().without_health_timeout(), Image::new("v1.32.1"));
        let (_, mut entry) = pack(&board, &image, &["--compatible", "gateway"]);
        if !is_bound {
            entry["url"] = board.write("raw.img", &image.bytes).into();
        }
        board.configure(json!({"compatible": "gateway"}));
        board.ask(&upgrade(&[entry]));
        board.run().ok();
        board.boot();
        board.configure(json!({"compatible": null}));
        match is_bound {
            true => rolls_back(&board, "put `compatible:"),
            false => assert!(board.run().ok().log().contains("confirmed")),
        }
    }
}
