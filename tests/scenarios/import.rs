//! `env import`, which brings a board in the field a new boot script.

use crate::rig::bootloader::{Variables, parse};
use crate::rig::{Board, ENV_SIZE, Image, tool};

const TODAY: &str = include_str!("../../board/common/boot.env");
const RELEASED: &str = include_str!("../released/boot.env");

/// In a trial of slot b, with the hold on.
fn in_the_field() -> Board {
    let board = Board::new();
    board.make_environment(&format!("{RELEASED}ab_load=x\nold=1\n"), ENV_SIZE, 2);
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
fn it_is_one_write_that_leaves_the_state_and_other_variables_alone() {
    let board = in_the_field();
    let (mut expected, bytes) = (stored(&board), board.read("env"));
    let is_script = |(name, _): &(String, String)| name.starts_with("ab_");
    expected.extend(parse(TODAY).into_iter().filter(is_script));
    expected.remove("old");
    expected.insert("bootlimit".into(), "5".into());

    let more = "bootlimit=5\nold=\nslotup_a=v1 bad\nslotup_b=\nslotup_hold=\n";
    let windows = format!("\u{feff}{TODAY}{more}").replace('\n', "\r\n");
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
    let file = board.write("uboot.env", TODAY);
    board.make_environment("slot=a\naltbootcmd=run ab_other\n", ENV_SIZE, 2);
    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(1, "provision")
    });

    // There it needs no room for records.
    let script: usize = TODAY
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(str::len)
        .sum();
    let vendor = format!("bootcmd=vendor\nx={}\n", "y".repeat(0x2000 - script - 100));
    board.make_environment(&vendor, 0x2000, 1);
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
fn it_refuses_what_would_lose_the_way_back() {
    let board = in_the_field();
    let free = ENV_SIZE - RELEASED.len();
    let many: String = (0..6000).map(|number| format!("v{number}=1\n")).collect();
    for (text, status, words) in [
        ("x=1\nbootcmd=", 1, "removes `bootcmd`"),
        ("altbootcmd=", 1, "removes `altbootcmd`"),
        ("ab_enter=", 1, "removes `ab_enter`"),
        (
            &TODAY[..TODAY.find("ab_guard=").unwrap()],
            1,
            "would lack ab_guard",
        ),
        ("ab_load=", 1, "removes `ab_load`"),
        ("ab_disk=mmc\u{a0}0", 2, r"ab_disk holds \u{a0}"),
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
    let file = board.write("uboot.env", TODAY);
    board.untouched_by(|| {
        board
            .slotup(&["env", "import", &file])
            .exits(1, "no valid environment")
    });
}
