//! Tests how a board whose environment is lost is recovered, with `env init` or from a rescue
//! system.

use crate::rig::{Board, ENV_SIZE, Image, tool};

const TEXT: &str = "# A backup\nbootcmd=run x\nx=one; \\\n  two\naltbootcmd=run y\nslot=a\n";

#[test]
fn env_init_rebuilds_what_mkenvimage_would_and_replaces_nothing_unasked() {
    let board = Board::new();
    let list = || tool("fw_printenv", &["-c", &board.path("etc/fw_env.config")]);
    board.make_environment(TEXT, ENV_SIZE, 2);
    let expected = list();
    let file = board.write(
        "backup.txt",
        format!("\u{feff}{}", TEXT.replace('\n', "\r\n")),
    );
    board.untouched_by(|| board.slotup(&["env", "init", &file]).exits(1, "--force"));

    board.write("env", [0xff; 2 * ENV_SIZE]);
    board.slotup(&["env", "init", &file]).ok();
    assert_eq!(list(), expected);
    board.overwrite("env", ENV_SIZE, b"both copies were written");
    assert_eq!(list(), expected);

    board.fw_setenv("extra", "1");
    board.slotup(&["env", "init", &file, "--force"]).ok();
    assert_eq!(list(), expected);
}

#[test]
fn env_init_refuses_what_would_stop_the_board_booting() {
    let board = Board::new();
    let env = board.path("env");
    board.write(
        "etc/fw_env.config",
        format!("{env} 0 0x2000\n{env} 0x2000 0x2000"),
    );
    for (text, status, words) in [
        ("slot=a", 1, "no `bootcmd`"),
        ("bootcmd=x\nslot = a", 2, "line 2"),
        (TEXT, 1, "of size 0x4000"),
    ] {
        let file = board.write("backup.txt", text);
        board.untouched_by(|| board.slotup(&["env", "init", &file]).exits(status, words));
    }
}

#[test]
fn env_init_takes_the_slot_from_the_kernel_and_not_from_an_old_backup() {
    let board = Board::new();
    board.settle_on(&Image::new("v1.32.1"));
    board.write("env", [0; 2 * ENV_SIZE]);
    let file = board.write(
        "backup.txt",
        format!("{TEXT}upgrade_available=1\nslotup_a=v1 good"),
    );
    board
        .slotup(&["env", "init", &file])
        .exits(0, "`slot` is b");
    assert_eq!(board.slot_states(), "running b, next b; a unknown, b good");
    assert_eq!(board.fw_printenv("upgrade_available"), "0");
}

#[test]
fn without_an_environment_only_a_rescue_system_writes_a_slot() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.write("env", [0; 2 * ENV_SIZE]);
    board.untouched_by(|| {
        board
            .install_with(&image, &["--slot", "b"])
            .exits(1, "no valid environment")
    });
    board.start_with("root=/dev/ram0");
    board
        .install_with(&image, &["--slot", "b"])
        .exits(0, "setenv slot b");
    assert!(board.holds("b", &image) && board.read("env") == [0; 2 * ENV_SIZE]);
}
