//! Tests `env import`, which gives a board in the field a new boot script.

use crate::rig::bootloader::{Variables, parse};
use crate::rig::{Board, ENV_SIZE, Image, tool};

const CURRENT: &str = include_str!("../../../../board/common/boot.env");
const OUTDATED: &str = include_str!("../../../released/4840c94/boot.env");

/// Returns a board with an outdated boot script. Slot b is on trial, and the hold is on.
fn in_the_field() -> Board {
    let board = Board::new();
    board.make_environment(&format!("{OUTDATED}ab_load=x\nold=1\n"), ENV_SIZE, 2);
    board.install(&Image::new("v1.32.1")).ok();
    board.boot();
    board.slotup(&["hold", "on"]).ok();
    board
}

fn stored(board: &Board) -> Variables {
    parse(&tool(
        "fw_printenv",
        &["-c", &board.path("etc/fw_env.config")],
    ))
}

#[test]
fn an_import_is_one_write_that_leaves_the_state_and_other_variables_alone() {
    let board = in_the_field();
    let (mut expected, bytes) = (stored(&board), board.read("env"));
    let is_script = |(name, _): &(String, String)| name.starts_with("ab_");
    expected.extend(parse(CURRENT).into_iter().filter(is_script));
    expected.remove("old");
    expected.insert("bootlimit".into(), "5".into());

    let more = "bootlimit=5\nold=\nslotup_a=v1 bad\nslotup_b=\nslotup_hold=\n";
    let windows = format!("\u{feff}{CURRENT}{more}").replace('\n', "\r\n");
    let file = board.write("uboot.env", windows);
    let import = board.slotup(&["env", "import", &file]).ok();
    assert!(import.log().contains("NOT boot until ab_disk, ab_part_a"));
    assert_eq!(stored(&board), expected);
    let after = board.read("env");
    let copies = bytes.chunks(ENV_SIZE).zip(after.chunks(ENV_SIZE));
    assert_eq!(copies.filter(|(old, new)| old != new).count(), 1);

    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(0, "changed: 0")
    });
}

#[test]
fn a_script_goes_to_the_firmwares_environment_and_not_to_one_that_holds_only_the_state() {
    let board = Board::new();
    let file = board.write("uboot.env", CURRENT);
    board.make_environment("slot=a\naltbootcmd=run ab_other\n", ENV_SIZE, 2);
    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(1, "provision")
    });

    // The firmware's environment holds no slot records, so the import needs no room for them.
    let script: usize = CURRENT
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(str::len)
        .sum();
    let vendor = format!("bootcmd=vendor\nx={}\n", "y".repeat(0x2000 - script - 150));
    board.make_environment(&vendor, 0x2000, 1);
    let file = board.write(
        "uboot.env",
        format!("{CURRENT}ab_disk=x\nab_part_a=1\nab_part_b=2\nab_load=x\nab_start=x\n"),
    );
    board.slotup(&["env", "import", &file]).ok();
}

#[test]
fn the_slot_variable_is_the_configured_one() {
    let board = Board::new();
    board.configure(serde_json::json!({"env": {"slotVariable": "side"}}));
    board.fw_setenv("side", "a");
    let file = board.write("uboot.env", "side=b\nslot=pci\n");
    board.slotup(&["env", "import", &file]).ok();
    assert_eq!(
        ["side", "slot"].map(|name| board.fw_printenv(name)),
        ["a", "pci"]
    );
}

#[test]
fn an_import_that_is_malformed_or_would_break_the_fallback_is_refused() {
    let board = in_the_field();
    let free = ENV_SIZE - OUTDATED.len();
    let many: String = (0..6000).map(|number| format!("v{number}=1\n")).collect();
    for (text, status, words) in [
        ("x=1\nbootcmd=", 1, "removes `bootcmd`"),
        ("altbootcmd=", 1, "removes `altbootcmd`"),
        ("ab_enter=", 1, "removes `ab_enter`"),
        (
            &CURRENT[..CURRENT.find("ab_guard=").unwrap()],
            1,
            "would lack ab_guard",
        ),
        ("ab_load=", 1, "removes `ab_load`"),
        ("ab_disk=mmc\u{a0}0", 2, r"ab_disk holds \u{a0}"),
        ("altbootcmd=run bootcmd\n", 1, "could not fall back"),
        ("bootcmd=booti 0\n", 1, "no longer look at `slot`"),
        ("bootlimit=0", 1, "could then never fall back"),
        ("x=1\nab_boot = run x", 2, "line 2"),
        ("# nothing\n", 2, "no NAME=VALUE line"),
        (&many, 2, "over 5000 variables"),
        (&format!("x={}", "y".repeat(free + 450)), 1, "is full"),
    ] {
        let file = board.write("uboot.env", text);
        board.untouched_by(|| board.slotup(&["env", "import", &file]).exits(status, words));
    }
    let file = board.write("uboot.env", b"ab_disk=mmc\xa00");
    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(2, "the byte 0xa0")
    });
    board.write("env", [0; 2 * ENV_SIZE]);
    let file = board.write("uboot.env", CURRENT);
    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(1, "no valid environment")
    });
}

const QEMU_BOARD: &str = include_str!("../../../../board/qemu-aarch64/board.env");

#[test]
fn nothing_is_stored_of_a_file_that_is_cut_in_mid_line() {
    let (board, whole) = (Board::new(), format!("{CURRENT}{QEMU_BOARD}"));
    for stored in [format!("{OUTDATED}{QEMU_BOARD}"), "bootcmd=vendor\n".into()] {
        board.make_environment(&stored, ENV_SIZE, 2);
        let inside = |&end: &usize| !whole[..end].ends_with('\n');
        let ends = (1..whole.len())
            .step_by(41)
            .chain([whole.find("bootcmd=").unwrap() + 10]);
        for end in ends.filter(inside) {
            let file = board.write("uboot.env", &whole[..end]);
            let outcome = board.untouched_by(|| board.slotup(&["env", "import", &file]));
            assert!(
                matches!(outcome.status, Some(1 | 2)),
                "{end}: {}",
                outcome.stderr
            );
        }
    }
    let file = board.write("uboot.env", "slot=a\nbootcmd=ru");
    board.untouched_by(|| {
        board
            .slotup(&["env", "init", "--force", &file])
            .exits(2, "middle of a line")
    });
}

#[test]
fn env_init_does_not_take_an_unreadable_environment_for_a_blank_one() {
    let board = Board::new();
    let file = board.write("uboot.env", "bootcmd=x\n");
    let config = board.text("etc/fw_env.config");
    let mut strace = vec!["strace", "-f", "-o/dev/null", "-einject=read:error=EIO"];
    for copy in config.lines().filter_map(|line| line.split(' ').next()) {
        strace.extend(["-P", copy]);
    }
    let outcome = board.untouched_by(|| board.under(&strace, &["env", "init", &file]));
    outcome.exits(1, "no valid environment: cannot read");
}

#[test]
fn env_init_stores_no_script_that_is_cut_at_the_end_of_a_line() {
    let (board, whole) = (Board::new(), format!("{CURRENT}{QEMU_BOARD}"));
    board.make_environment(&whole, ENV_SIZE, 2);
    for (end, _) in whole[..whole.rfind("\nab_start=").unwrap()].match_indices('\n') {
        let file = board.write("uboot.env", &whole[..=end]);
        let outcome = board.untouched_by(|| board.slotup(&["env", "init", "--force", &file]));
        assert_eq!(outcome.status, Some(1), "{end}: {}", outcome.stderr);
    }
}

#[test]
fn a_value_that_u_boot_would_misread_replaces_no_working_script() {
    let (board, whole) = (Board::new(), format!("{CURRENT}{QEMU_BOARD}"));
    board.make_environment(&whole, ENV_SIZE, 2);
    for (line, words) in [
        ("bootcmd=\"run ab_boot\"", "bootcmd is in quotes"),
        ("bootlimit='3'", "bootlimit is in quotes"),
        ("ab_part_b=\"2\"", "ab_part_b is in quotes"),
        ("ab_disk=mmc 0 ", "ab_disk ends in a blank"),
        ("ab_disk=mmc\u{a0}0", "ab_disk holds"),
    ] {
        let file = board.write("uboot.env", format!("{whole}{line}\n"));
        for command in [
            &["env", "import", &file][..],
            &["env", "init", "--force", &file],
        ] {
            board.untouched_by(|| board.slotup(command).exits(2, words));
        }
    }
    let harmless = format!("{whole}ab_args=quiet \nnote=\"quoted\"\n");
    let file = board.write("uboot.env", harmless);
    board
        .slotup(&["env", "import", &file])
        .exits(0, "changed: 2");
}

#[test]
fn a_board_that_never_had_the_script_gets_all_of_it_and_goes_on_booting_the_running_slot() {
    let board = Board::new();
    board.start_kernel("b");
    for vendor in ["bootcmd=vendor\n", "bootcmd=vendor\nslot=a\n"] {
        board.make_environment(vendor, ENV_SIZE, 2);
        for (text, words) in [
            (CURRENT, "NOT boot until ab_disk"),
            ("bootcmd=run ab_boot\n", "would run `ab_boot`"),
        ] {
            let file = board.write("uboot.env", text);
            board.untouched_by(|| board.slotup(&["env", "import", &file]).exits(1, words));
        }
        let file = board.write("uboot.env", format!("{CURRENT}{QEMU_BOARD}"));
        board
            .slotup(&["env", "import", &file])
            .exits(0, "`slot` is now b");
        assert_eq!(board.fw_printenv("slot"), "b");
    }
    let file = board.write("uboot.env", CURRENT);
    board.untouched_by(|| {
        board
            .slotup(&["env", "init", "--force", &file])
            .exits(1, "without ab_disk")
    });
    board.fw_setenv("slot", "");
    let doctor = board.slotup(&["doctor"]).exits(1, "checks failed");
    assert!(doctor.text().contains("the environment has no `slot`"));
}
