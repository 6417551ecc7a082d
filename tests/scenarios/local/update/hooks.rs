//! Tests how slotup runs hooks and `rebootCommand`, and what it does when they fail.

use serde_json::json;

use crate::rig::{Board, Image, eventually};

#[test]
fn hooks_run_in_name_order_and_get_the_update_in_their_variables() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let note = "echo ${0##*/} $SLOTUP_HOOK $SLOTUP_RUNNING_SLOT $SLOTUP_RUNNING_VERSION $SLOTUP_SLOT \
                $SLOTUP_VERSION $SLOTUP_REQUESTED_BY $SLOTUP_SHA256 >>\"$SLOTUP_ROOT/notes\"";
    for name in [
        "pre-install.d/2",
        "pre-install.d/1",
        "pre-install.d/1~",
        "pre-reboot.d/3",
        "health.d/4",
        "post-confirm.d/5",
    ] {
        board.hook(name, note);
    }
    board.write("etc/slotup/hooks/health.d/README", "not executable");
    board.ask_for(&image);
    board.run().ok();
    board.boot();
    board.run().ok();
    let expected = [
        "1 pre-install a v1.32.0",
        "2 pre-install a v1.32.0",
        "3 pre-reboot a v1.32.0",
        "4 health b v1.32.1",
        "5 post-confirm b v1.32.1",
    ]
    .map(|start| format!("{start} b v1.32.1 file {}\n", image.sha256()));
    assert_eq!(
        String::from_utf8(board.read("notes")).unwrap(),
        expected.concat()
    );
}

#[test]
fn a_failing_pre_install_hook_stops_the_install() {
    let board = Board::new();
    board.hook("pre-install.d/battery", "echo battery is low >&2; exit 3");
    board.untouched_by(|| {
        board
            .install(&Image::new("v1.32.1"))
            .exits(1, "battery is low")
    });
}

#[test]
fn a_hook_that_hangs_is_killed_with_its_children() {
    let board = Board::new();
    board.configure(json!({"hooks": {"timeout": "2s"}}));
    board.hook(
        "pre-install.d/hang",
        "sleep 600 & echo $! >\"$SLOTUP_ROOT/pid\"; yes",
    );
    let outcome = board
        .install(&Image::new("v1.32.1"))
        .exits(1, "did not finish");
    assert!(outcome.log().lines().count() < 1100);
    let pid = String::from_utf8(board.read("pid")).unwrap();
    let command_line = format!("/proc/{}/cmdline", pid.trim());
    eventually("the child is gone", || {
        std::fs::read(&command_line).unwrap_or_default().is_empty()
    });
}

#[test]
fn a_health_hook_is_tried_until_it_passes() {
    let board = Board::new();
    board.hook(
        "health.d/slow-starter",
        "echo >>\"$SLOTUP_ROOT/tries\"; [ $(wc -l <\"$SLOTUP_ROOT/tries\") = 3 ]",
    );
    board.hook("post-confirm.d/broken", "exit 1");
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.slotup(&["run", "--wait", "0s"]).exits(0, "confirmed");
    assert_eq!(board.read("tries").len(), 3);
}

#[test]
fn no_hook_stands_in_the_way_of_a_rollback() {
    let board = Board::new().without_health_timeout();
    board.install(&Image::unhealthy("v1.32.1")).ok();
    board.hook("pre-reboot.d/veto", "exit 1");
    board.boot();
    board
        .slotup(&["run", "--no-reboot"])
        .exits(1, "failed its trial");
    assert_eq!(board.reboots(), 0);
    board.slotup(&["run"]).exits(1, "is bad");
    assert_eq!((board.reboots(), board.boot().as_str()), (1, "a"));
}

#[test]
fn with_the_root_option_only_a_configured_command_reboots() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.configure(json!({"rebootCommand": null}));
    assert!(
        board
            .install_with(&image, &["--reboot"])
            .ok()
            .log()
            .contains("not rebooting")
    );
    board.configure(json!({"rebootCommand": ["false"]}));
    board
        .install_with(&image, &["--reboot"])
        .exits(1, "rebootCommand failed");
    assert_eq!(board.slot_states(), "running a, next b; a good, b trial");
}
