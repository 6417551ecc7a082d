//! Tests that `doctor` says of the bootloader and the watchdog only what this boot shows.

use crate::rig::{Board, Image};

/// Returns the levels of `doctor`'s findings on this `topic`, such as `ok warn`.
fn levels(board: &Board, topic: &str) -> String {
    let report = String::from_utf8(board.slotup(&["doctor"]).stdout).unwrap();
    let level = |line: &str| {
        line.get(5..)?
            .starts_with(topic)
            .then(|| line[..4].trim().to_owned())
    };
    Vec::from_iter(report.lines().filter_map(level)).join(" ")
}

#[test]
fn a_disk_with_boot_scr_passes_only_if_the_script_has_read_the_state_and_counted() {
    let board = Board::new().with_boot_scr();
    for (arguments, expected) in [
        ("slotup.read=1 slotup.boots=1", "ok"),
        ("slotup.read=1 slotup.boots=0", "FAIL"),
        ("slotup.read=0 slotup.boots=0", "FAIL"),
        (
            "slotup.read=1 slotup.boots=1 slotup.watchdog=0 a=\"b c\"",
            "ok",
        ),
        (
            "slotup.read=1 slotup.boots=1 slotup.watchdog=0 \"a b\"",
            "ok warn",
        ),
        (
            "slotup.read=1 slotup.boots=1 slotup.watchdog=0 a\u{a0}b",
            "ok warn",
        ),
        // Something else has started the kernel, such as an extlinux.conf or a stored script.
        ("", "FAIL"),
        ("slotup.script=3 slotup.read=1", "FAIL"),
    ] {
        board.start_with(&format!("slotup.slot=a {arguments}"));
        assert_eq!(levels(&board, "bootloader"), expected, "{arguments}");
    }
}

#[test]
fn a_stored_script_that_looks_right_is_not_taken_to_have_run() {
    let board = Board::new();
    for (arguments, expected) in [
        ("", "warn warn"),
        ("slotup.script=2", "warn warn"),
        ("slotup.script=3 slotup.read=0", "warn ok"),
        ("slotup.script=3 slotup.read=1", "ok ok"),
        ("slotup.script=3 slotup.read=1 slotup.boots=1", "FAIL"),
    ] {
        board.start_with(&format!("slotup.slot=a {arguments}"));
        assert_eq!(levels(&board, "bootloader"), expected, "{arguments}");
    }

    board.start_kernel("a");
    board.install(&Image::new("v1.32.1")).ok();
    board.start_kernel("b");
    assert_eq!(levels(&board, "bootloader"), "FAIL");
    board.boot();
    assert_eq!(levels(&board, "bootloader"), "ok");
}

#[test]
fn a_watchdog_passes_only_if_the_kernel_says_that_it_runs() {
    let board = Board::new();
    assert_eq!(levels(&board, "watchdog"), "warn");
    board.write("dev/watchdog", "");
    assert_eq!(levels(&board, "watchdog"), "warn");
    board.write("sys/class/watchdog/watchdog0/state", "inactive\n");
    assert_eq!(levels(&board, "watchdog"), "warn");
    board.write("sys/class/watchdog/watchdog1/state", "active\n");
    assert_eq!(levels(&board, "watchdog"), "ok");
    board.start_with("slotup.slot=a slotup.watchdog=0");
    assert_eq!(levels(&board, "watchdog"), "ok warn");
}
