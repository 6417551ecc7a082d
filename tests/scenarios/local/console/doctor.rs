//! Tests that `doctor` names each fault together with its fix, and changes nothing.

use std::os::unix::fs::symlink;

use serde_json::json;

use crate::rig::{Board, ENV_SIZE, Image, tool};

/// Runs `doctor`, and asserts that it exits with `status`, changes nothing and fits 80 columns.
/// Returns the report as one line, so that a search also finds a phrase that was wrapped.
#[track_caller]
pub fn report(board: &Board, status: i32) -> String {
    let text = board.untouched_by(|| board.slotup(&["doctor"]).exits(status, "").text());
    // A single word may be longer than 80 columns, because a path is never wrapped.
    let is_folded = |line: &str| line.len() <= 80 || line.split_whitespace().count() == 1;
    assert!(text.is_ascii() && text.lines().all(is_folded), "{text}");
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns a board on which no check of `doctor` fails.
pub fn healthy() -> Board {
    let board = Board::new();
    board.make_environment(
        include_str!("../../../../board/common/boot.env"),
        ENV_SIZE,
        2,
    );
    board.start_with("slotup.slot=a panic=3");
    board.write("dev/watchdog", "");
    board.write("sys/class/watchdog/watchdog0/state", "active\n");
    crate::local::images::signatures::trusted_key(&board, "vendor");
    board
}

#[test]
fn each_fault_of_a_board_comes_with_its_fix() {
    type Spoil = fn(&Board);
    let cases: [(Spoil, i32, &str); 19] = [
        (
            |b| b.fw_setenv("ab_enter", ""),
            1,
            "the boot script lacks ab_enter; `slotup env import`",
        ),
        (
            |b| b.configure(json!({"health": {"minUptime": "2h"}})),
            0,
            "after 1800 s, before health.minUptime is over fix: raise TRIAL_LIMIT",
        ),
        (
            |b| {
                b.make_environment(
                    include_str!("../../../released/4840c94/boot.env"),
                    ENV_SIZE,
                    2,
                )
            },
            0,
            "retrying a slot that never worked fix: run `slotup env import FILE`",
        ),
        (
            |b| {
                b.make_environment(
                    "slot=a\naltbootcmd=run ab_other; setenv slot ${ab_slot}; run ab_boot\n",
                    ENV_SIZE,
                    2,
                )
            },
            0,
            "never worked fix: it is in the firmware's environment",
        ),
        (
            |b| std::fs::remove_dir_all(b.path("etc/slotup/hooks")).unwrap(),
            0,
            "warn hooks nothing would test an image in its trial",
        ),
        (
            |b| _ = b.write("etc/slotup/hooks/health.d/20-net", "#!/bin/sh\n"),
            1,
            "20-net cannot run: it may not be executed fix: `chmod +x`",
        ),
        (
            |b| symlink("absent", b.path("etc/slotup/hooks/health.d/20-net")).unwrap(),
            1,
            "20-net cannot run: it is neither a file nor a link to one",
        ),
        (
            |b| _ = b.write("sys/class/watchdog/watchdog0/state", "inactive\n"),
            0,
            "no program feeds a watchdog",
        ),
        (
            |b| std::fs::remove_dir_all(b.path("etc/slotup/keys")).unwrap(),
            0,
            "holds no key, so unsigned",
        ),
        (
            |b| _ = b.write("etc/slotup/keys/x", ""),
            1,
            "FAIL keys no signature can be checked",
        ),
        (|_| {}, 0, "warn cluster there is no kubeconfig fix: join"),
        (
            |b| b.configure(json!({"slots": {"a": b.path("slot-a"), "b": "absent"}})),
            1,
            "fix: correct `slots`",
        ),
        (
            |b| b.overwrite("env", 0, b"torn"),
            0,
            "at 0x0 is not valid fix:",
        ),
        (
            |b| _ = b.write("env", [0; 2 * ENV_SIZE]),
            1,
            "`slotup env init FILE`",
        ),
        (
            |b| b.fw_setenv("altbootcmd", ""),
            1,
            "FAIL fallback the environment has no `altbootcmd`",
        ),
        (
            |b| b.fw_setenv("ab_save", "true"),
            0,
            "does not seem to save",
        ),
        (
            |b| b.start_with("slotup.slot=a panic=0"),
            1,
            "fix: add panic=",
        ),
        (
            |b| b.start_with("panic=3"),
            1,
            "FAIL state neither slot is running",
        ),
        (
            |b| _ = b.write("etc/os-release", ""),
            1,
            "fix: put IMAGE_VERSION",
        ),
    ];
    for (spoil, status, words) in cases {
        let board = healthy();
        spoil(&board);
        let report = report(&board, status);
        assert!(report.contains(words), "{words}: {report}");
    }
}

#[test]
fn a_hook_that_cannot_run_is_named_with_the_cause_by_doctor_and_by_run() {
    let binary = std::fs::read("/bin/true").unwrap();
    let (mut foreign, mut without_loader) = (binary.clone(), binary);
    // Byte 18 of an ELF file names its architecture, and 243 is RISC-V.
    foreign[18] = 243;
    let loader = without_loader.windows(4).position(|bytes| bytes == b"/ld-");
    without_loader[loader.unwrap() + 4] = b'_';
    for (bytes, cause) in [
        (&b"#!/bin/sh\r\nexit 0\r\n"[..], "carriage return (CRLF)"),
        (b"#!/usr/bin/env sh\r\nexit 0\r\n", "carriage return (CRLF)"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        (b"\n#!/bin/sh\n", "does not start with #!"),
        (b"#!/bin/absent -e\n", "interpreter /bin/absent is missing"),
        (b"#!/usr/bin/env absent\n", "interpreter absent is missing"),
        (&foreign, "is not built for"),
        (&without_loader, "its loader"),
    ] {
        let board = healthy().without_health_timeout();
        let hook = board.path("etc/slotup/hooks/health.d/20-net");
        tool("install", &[&board.write("source", bytes), &hook]);
        let report = report(&board, 1);
        assert!(
            report.contains("20-net cannot run") && report.contains(cause),
            "{report}"
        );

        board
            .install_with(&Image::new("v1.32.1"), &["--allow-unsigned"])
            .ok();
        board.boot();
        board.slotup(&["run"]).exits(1, cause);
    }
}

#[test]
fn a_misplaced_environment_is_found_with_its_size_and_form() {
    let board = healthy();
    let env = board.write("env", [vec![0; 0x8200], board.read("env")].concat());
    board.write("etc/fw_env.config", format!("{env} 0 0x2000"));
    let fix = format!(
        "redundant (two lines); put this in fw_env.config: {env} 0x8200 0x4000 {env} 0xc200 0x4000"
    );
    let report = report(&board, 1);
    assert!(report.contains(&fix), "{report}");
}
