//! Tests the commands with which a person updates a board by hand: `install`, `confirm`,
//! `rollback`, `verify` and `status`.

use crate::rig::{Board, Image};

#[test]
fn install_arms_and_leaves_the_reboot_to_the_person() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.install(&image).exits(0, "armed v1.32.1 in slot b");
    board.ask_for(&Image::new("v1.32.2"));
    board.untouched_by(|| board.run().exits(0, "slot b is armed"));
    board.install_with(&image, &["--reboot"]).ok();
    assert_eq!(board.reboots(), 1);
}

#[test]
fn a_board_without_a_cluster_confirms_under_a_plain_run() {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.slotup(&["run"]).exits(0, "confirmed v1.32.1");
    board
        .slotup(&["run", "--wait", "0s"])
        .exits(75, "no kubeconfig");
}

#[test]
fn rollback_disarms_and_run_does_not_undo_that() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    board.spawn_run(&["--no-reboot"]).finish().ok();
    board.slotup(&["rollback", "--reboot"]).exits(0, "disarmed");
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running a, next a; a good, b bad", 0)
    );
    board.untouched_by(|| board.run().exits(1, "by hand"));
}

#[test]
fn during_a_trial_and_its_rollback_the_fallback_slot_is_not_written() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.install(&image).ok();
    board.boot();
    board.untouched_by(|| board.install(&image).exits(1, "on trial"));
    board
        .slotup(&["rollback"])
        .exits(0, "rolling back to v1.32.0 in slot a");
    board.untouched_by(|| {
        board.install(&image).exits(1, "cannot be overwritten now");
        board.slotup(&["rollback"]).exits(0, "already");
        board.slotup(&["confirm"]).exits(1, "confirm --force");
    });
    assert_eq!(board.boot(), "a");
    board.install(&image).ok();
}

#[test]
fn a_rollback_from_a_confirmed_image_is_a_trial_so_one_slot_is_always_good() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.settle_on(&image);
    board.slotup(&["rollback", "--reboot"]).ok();
    board.untouched_by(|| board.slotup(&["rollback"]).exits(0, "already"));
    assert_eq!(
        (board.slot_states().as_str(), board.reboots()),
        ("running b, next a; a trial, b good", 1)
    );

    board.boot();
    board.ask_for(&image);
    board.run().exits(1, "rolled back by hand");
    assert_eq!(board.slot_states(), "running a, next a; a good, b bad");
    board.untouched_by(|| board.run().exits(1, "rolled back by hand"));
}

#[test]
fn rollback_to_a_slot_that_is_not_good_needs_force_and_a_whole_image() {
    let board = Board::new();
    board.untouched_by(|| board.slotup(&["rollback"]).exits(1, "slot b is unknown"));
    board.slotup(&["rollback", "--force"]).ok();
    assert_eq!(board.slot_states(), "running a, next b; a good, b trial");

    board.slotup(&["confirm", "--force"]).ok();
    board
        .install_with(&Image::new("v1.32.1"), &["--sha256", &"0".repeat(64)])
        .exits(1, "checksum");
    board.untouched_by(|| {
        board
            .slotup(&["rollback", "--force"])
            .exits(1, "no complete image")
    });
}

#[test]
fn nothing_is_installed_while_a_bad_slot_runs_until_a_person_confirms_it() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.install(&image).ok();
    board.slotup(&["rollback"]).ok();
    board.fw_setenv("slot", "b");
    // The bad slot starts without a trial, as it might under a board's own boot script.
    board.start_kernel("b");
    board.untouched_by(|| board.install(&image).exits(1, "is not good"));
    board.slotup(&["confirm", "--force"]).ok();
    board.install(&image).exits(0, "slot a");
}

#[test]
fn a_rescue_system_guesses_nothing_and_writes_either_slot() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.start_with("root=/dev/ram0");
    board.ask_for(&image);
    board.untouched_by(|| {
        board.run().exits(1, "neither slot is running");
        board.install(&image).exits(1, "--slot");
        board
            .slotup(&["confirm"])
            .exits(1, "neither slot is running");
    });
    board.install_with(&image, &["--slot", "a"]).ok();
    assert!(board.holds("a", &image));
    assert_eq!(
        board.slot_states(),
        "running none, next a; a trial, b unknown"
    );
    assert_eq!(board.boot(), "a");
    board.untouched_by(|| {
        board
            .install_with(&image, &["--slot", "a"])
            .exits(1, "is running")
    });
}

#[test]
fn a_rescue_system_rolls_a_trial_back() {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board.start_with("root=/dev/ram0");
    board.slotup(&["rollback"]).exits(0, "slot a");
    assert_eq!(board.slot_states(), "running none, next a; a good, b bad");
}

#[test]
fn verify_tells_a_slot_that_ran_from_a_corrupt_one() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.slotup(&["verify", "a"]).exits(1, "slot a");
    board.install(&image).ok();
    board.slotup(&["verify"]).exits(0, "slot b: intact");
    board.overwrite("slot-b", 1_500_002, b"?");
    assert!(
        board
            .slotup(&["verify"])
            .exits(1, "slot b")
            .text()
            .contains("slot b: corrupt")
    );
    board.boot();
    board
        .slotup(&["verify", "b"])
        .exits(0, "changed by running");
}

#[test]
fn a_read_only_file_system_cannot_have_changed_by_running() {
    let (board, mut squashfs) = (Board::new(), Image::new("v1.32.1"));
    squashfs.bytes[..4].copy_from_slice(b"hsqs");
    board.settle_on(&squashfs);
    board.overwrite("slot-b", 5000, b"?");
    assert!(
        board
            .slotup(&["verify", "b"])
            .exits(1, "slot b")
            .text()
            .contains("corrupt")
    );
}

#[test]
fn status_fits_a_serial_console() {
    let board = Board::new();
    board.configure(serde_json::json!({"slots": {"a": "slot-a", "b": "slot-b"}}));
    board.fw_setenv(
        "slotup_b",
        &format!(
            "v1 bad ver=v1.32.1 sha={} why=node-not-ready",
            "0".repeat(64)
        ),
    );
    let text = board
        .slotup(&["status"])
        .exits(0, "v1.32.0, good, running, boots next")
        .text();
    assert!(text.contains("did not become Ready"), "{text}");
    assert!(
        text.is_ascii() && text.lines().all(|line| line.len() <= 80),
        "{text}"
    );
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 4 << 20));
    board.configure(serde_json::json!({"writeLimit": "2MiB"}));
    let file = board.write("image", &image.bytes);
    let in_terminal = ["sh", "-c", "script -qec \"$*\" /dev/null </dev/null", "-"];
    let screen = board
        .under(&in_terminal, &["install", &file, "--version", "1.32.1"])
        .exits(0, "armed")
        .text();
    assert!(
        screen.contains("\rwriting [#") && screen.contains("/s, 0:0"),
        "{screen:?}"
    );
}
