//! Tests that slotup reads, writes and locks the environment in the same way as U-Boot's own tools:
//! `fw_printenv`, `fw_setenv` and `mkenvimage`.

use std::fs::File;

use rustix::fs::{FlockOperation, flock};
use serde_json::json;

use crate::rig::{ALTBOOTCMD, Board, ENV_SIZE, Image, Server, eventually, tool, upgrade};

fn get(board: &Board, name: &str) -> String {
    board.slotup(&["env", "get", name]).ok().text()
}

/// Returns the flag of each copy of the environment. The flag is a counter that tells which copy is
/// newer.
fn flags(board: &Board) -> [u8; 2] {
    let bytes = board.read("env");
    [bytes[4], bytes[ENV_SIZE + 4]]
}

#[test]
fn both_tools_take_turns_through_the_wrap_of_the_flag() {
    let board = Board::new();
    let mut wraps = Vec::new();
    // `fw_setenv` takes every third turn and the flag wraps every 256 turns, so each tool gets to
    // make the write that wraps it.
    for turn in 0..600 {
        let value = turn.to_string();
        let by_slotup = turn % 3 != 0;
        if by_slotup {
            board.slotup(&["env", "set", &format!("turn={value}")]).ok();
            assert_eq!(board.fw_printenv("turn"), value);
        } else {
            board.fw_setenv("turn", &value);
            assert_eq!(get(&board, "turn"), value);
        }
        if flags(&board).contains(&0) && flags(&board).contains(&255) {
            wraps.push(by_slotup);
        }
    }
    wraps.sort();
    assert_eq!(wraps, [false, true]);
}

#[test]
fn the_same_copy_wins_for_every_awkward_pair_of_flags() {
    let board = Board::new();
    board.slotup(&["env", "set", "slot=b"]).ok();
    let awkward = [0, 1, 2, 127, 128, 254, 255];
    for (first, second) in awkward.iter().flat_map(|&a| awkward.map(|b| (a, b))) {
        board.overwrite("env", 4, &[first]);
        board.overwrite("env", ENV_SIZE + 4, &[second]);
        assert_eq!(
            get(&board, "slot"),
            board.fw_printenv("slot"),
            "flags {first} and {second}"
        );
    }
}

#[test]
fn single_and_redundant_environments_match_fw_printenv_and_mkenvimage() {
    for copies in [1, 2] {
        let board = Board::new();
        let variables = "a=one two\nb=x=y \\\\ \"$z\" \u{e9}\n";
        board.make_environment(variables, ENV_SIZE, copies);
        board.slotup(&["env", "set", "c=3", "gone=1"]).ok();
        board.slotup(&["env", "unset", "gone"]).ok();
        let theirs = tool("fw_printenv", &["-c", &board.path("etc/fw_env.config")]);
        assert_eq!(board.slotup(&["env", "list"]).ok().text(), theirs);

        let (text, made) = (
            board.write("all.txt", format!("{variables}c=3\n")),
            board.path("made"),
        );
        tool(
            "mkenvimage",
            &["-r", "-p", "0", "-s", "0x4000", "-o", &made, &text][2 - copies..],
        );
        let mut ours = board.read("env")[..ENV_SIZE].to_vec();
        if copies == 2 {
            ours[4] = 1;
        }
        assert!(ours == board.read("made"));
    }
}

#[test]
fn an_import_keeps_bytes_that_are_not_utf_8() {
    let board = Board::new();
    let file = board.write("latin-1.env", b"city=K\xf6ln\r\n");
    board.slotup(&["env", "import", &file]).ok();
    let stored = board.read("env");
    assert!(
        stored
            .split(|&byte| byte == 0)
            .any(|entry| entry == b"city=K\xf6ln")
    );
}

#[test]
fn setting_what_is_already_there_writes_nothing() {
    let board = Board::new();
    board.untouched_by(|| {
        board.slotup(&["env", "set", "slot=a"]).ok();
        board.slotup(&["env", "unset", "absent"]).ok();
        board.slotup(&["hold", "off"]).ok();
        board.slotup(&["confirm"]).exits(0, "nothing to confirm");
    });
}

#[test]
fn a_torn_copy_loses_to_the_older_one_and_is_written_next() {
    let board = Board::new();
    board.slotup(&["env", "set", "turn=old"]).ok();
    let before = board.read("env");
    board
        .slotup(&[
            "env",
            "set",
            "turn=new",
            &format!("filler={}", "x".repeat(ENV_SIZE - 200)),
        ])
        .ok();
    let after = board.read("env");
    for boundary in (512..ENV_SIZE).step_by(512) {
        board.write("env", [&after[..boundary], &before[boundary..]].concat());
        assert_eq!(get(&board, "turn"), "old", "torn at {boundary}");
        board.slotup(&["env", "set", "turn=mended"]).ok();
        assert_eq!(board.fw_printenv("turn"), "mended");
        assert!(board.read("env")[ENV_SIZE..] == before[ENV_SIZE..]);
    }
}

#[test]
fn a_wrong_size_or_form_is_refused_with_the_one_that_fits() {
    let board = Board::new();
    let env = board.path("env");
    for config in [
        format!("{env} 0 0x2000\n{env} 0x2000 0x2000"),
        format!("{env} 0 0x4000"),
    ] {
        board.write("etc/fw_env.config", config);
        board.untouched_by(|| {
            board
                .slotup(&["env", "set", "a=1"])
                .exits(1, "redundant (two lines) of size 0x4000")
        });
    }
}

#[test]
fn an_unusable_environment_is_refused_before_any_download() {
    type Spoil = fn(&Board);
    let cases: [(Spoil, &str); 5] = [
        (|board| _ = board.write("env", [0; 2 * ENV_SIZE]), "blank"),
        (
            |board| _ = board.write("env", [0xff; 2 * ENV_SIZE]),
            "blank",
        ),
        (|board| board.fw_setenv("altbootcmd", ""), "altbootcmd"),
        (
            |board| board.fw_setenv("filler", &"x".repeat(ENV_SIZE - 300)),
            "full",
        ),
        (|board| board.fw_setenv("slot", "2"), "\"2\" is not a slot"),
    ];
    for (spoil, words) in cases {
        let (board, server) = (Board::new(), Server::of(Vec::new()));
        board.ask(&upgrade(&[
            Image::new("v1.32.1").entry(&server.url("/image"))
        ]));
        spoil(&board);
        board.untouched_by(|| board.run().exits(1, words));
        assert!(server.requests().is_empty());
    }
}

#[test]
fn an_untidy_fw_env_config_reads_like_the_clean_one() {
    let board = Board::new();
    let env = board.path("env");
    board.fw_setenv("turn", "second copy");
    let untidy = format!(
        "\u{feff}\r\n  # device offset size\r\n\t{env}\t0 4000 # first\r\n\r\n{env} -16384 0X4000 200 20"
    );
    board.write("etc/fw_env.config", untidy);
    assert_eq!(get(&board, "turn"), "second copy");
}

#[test]
fn one_bad_change_keeps_all_the_changes_from_being_stored() {
    let board = Board::new();
    let huge = format!("huge={}", "x".repeat(ENV_SIZE));
    board.untouched_by(|| {
        board
            .slotup(&["env", "set", "fine=1", "=2"])
            .exits(2, "not a variable name");
        board
            .slotup(&["env", "set", "fine=1", "bare"])
            .exits(2, "NAME=VALUE");
        board
            .slotup(&["env", "set", "fine=1", &huge])
            .exits(1, "full");
        board.slotup(&["env", "get", "absent"]).exits(1, "not set");
    });
}

#[test]
fn the_slot_variable_may_have_another_name_and_a_boot_limit_is_kept() {
    let board = Board::new();
    let text = format!("{ALTBOOTCMD}bootlimit=5\nslot=a\n").replace("slot", "side");
    board.make_environment(&text, ENV_SIZE, 1);
    board.configure(json!({"env": {"slotVariable": "side", "allowSingleCopy": true}}));
    board.install(&Image::new("v1.32.1")).ok();
    assert_eq!(
        ["side", "slot", "bootlimit"].map(|name| board.fw_printenv(name)),
        ["b", "", "5"]
    );
}

/// Locks the file at `path`, and asserts that `slotup env set turn=1` writes nothing until the lock
/// is released, and then succeeds.
pub fn waits_for_lock(board: &Board, path: &str) {
    let lock = File::open(path).unwrap();
    flock(&lock, FlockOperation::LockExclusive).unwrap();
    let waiting = board.untouched_by(|| {
        let waiting = board.spawn(&["env", "set", "turn=1"]);
        // slotup sleeps only between two tries of a lock.
        let place = format!("/proc/{}/wchan", waiting.child.id());
        eventually("slotup waits for the lock", || {
            std::fs::read_to_string(&place).is_ok_and(|it| it.contains("nanosleep"))
        });
        waiting
    });
    flock(&lock, FlockOperation::Unlock).unwrap();
    waiting.finish().ok();
}

#[test]
fn the_locks_of_the_other_tools_are_waited_for() {
    for name in ["run/fw_printenv.lock", "var/lock/fw_printenv.lock"] {
        let board = Board::new();
        waits_for_lock(&board, &board.write(name, ""));
        assert_eq!(board.fw_printenv("turn"), "1");
    }
}

#[test]
fn the_two_locks_may_be_one_file() {
    let board = Board::new();
    board.write("var/placeholder", "");
    std::os::unix::fs::symlink("../run", board.path("var/lock")).unwrap();
    board.slotup(&["env", "set", "turn=1"]).ok();
    assert_eq!(board.fw_printenv("turn"), "1");
}
