//! Tests that slotup reads an environment's text file as `mkenvimage` does, and `fw_env.config` as
//! `fw_printenv` does.

use std::process::Command;

use crate::local::environment::beside_fw_printenv::waits_for_lock;
use crate::rig::{Board, ENV_SIZE, Running, tool, trixie};

const TEXTS: [&[u8]; 4] = [
    b"city=M\xfcnchen\nmtdparts=\nz=1\nZ=2\n\xc3\xa9=3\n",
    b"a=1\nb=2\na=3\nb=\n\n\n# comment\n.flags=a:s\nlast=no newline",
    b"a=1\\\n  2\\\n# within\n\n3\nb=x=y \\\\ \"$z\" # kept \t\nc=\\\n",
    b"a=ends in a backslash\\",
];

/// Asserts that `slotup env list` prints the same bytes as `fw_printenv`.
fn listings_agree(board: &Board) {
    let ours = board.slotup(&["env", "list"]).ok().0.stdout;
    let mut theirs = Command::new(trixie("fw_printenv"));
    theirs.args(["-c", &board.path("etc/fw_env.config")]);
    let theirs = Running::start(&mut theirs).finish().ok().0.stdout;
    assert_eq!(
        ours.escape_ascii().to_string(),
        theirs.escape_ascii().to_string()
    );
}

#[test]
fn init_stores_what_mkenvimage_does_and_list_prints_what_fw_printenv_does() {
    for copies in [1, 2] {
        let board = Board::new();
        board.make_environment("old=1\n", ENV_SIZE, copies);
        for text in TEXTS {
            let file = board.write("text", [b"slot=a\nbootcmd=x\n", text].concat());
            board.slotup(&["env", "init", "--force", &file]).ok();
            let made = board.path("made");
            let arguments = ["-r", "-s", "0x4000", "-o", &made, &file];
            tool("mkenvimage", &arguments[2 - copies..]);
            let is_same = board.read("env") == board.read("made").repeat(copies);
            assert!(is_same, "{}", text.escape_ascii());
            listings_agree(&board);
        }
        board.make_environment(
            "  a=indented\n\t# indented=1\nbare\na=3\n",
            ENV_SIZE,
            copies,
        );
        listings_agree(&board);
    }
}

#[test]
fn init_creates_a_missing_file_but_never_a_device() {
    let board = Board::new();
    let text = board.write("text", "bootcmd=x\n");
    board.write("boot/empty.env", "");
    board.write("dev/null", "");
    std::os::unix::fs::symlink("dev", board.path("devices")).unwrap();
    let init = |config: &str| {
        board.write("etc/fw_env.config", config.replace('@', &board.path("")));
        board.slotup(&["env", "init", &text])
    };
    for config in [
        "@boot/uboot.env 0 0x4000",
        "@boot/empty.env 0x100 0x4000\n@boot/redund.env 0 0x4000",
        "@boot/both.env 0x4000 0x4000\n@boot/both.env 0 0x4000",
    ] {
        init(config).ok();
        assert_eq!(board.fw_printenv("bootcmd"), "x");
    }
    for (name, words) in [
        ("dev/mmcblk9", "no such device"),
        ("devices/mmcblk9", "no such device"),
        ("unmounted/uboot.env", "is the partition mounted"),
    ] {
        init(&format!("@{name} 0 0x4000")).exits(2, words);
        assert!(!std::fs::exists(board.path(name)).unwrap());
    }
}

#[test]
fn libubootenvs_yaml_configuration_means_the_same_to_slotup_and_to_fw_printenv() {
    let board = Board::new();
    let yaml = |text: &str| board.write("etc/fw_env.config", text.replace('@', &board.path("")));
    let application = "app:\n  size: 0x400\n  devices:\n    - path: @app\n";
    board.write("app", [0; 0x400]);
    for (turn, uboot) in [
        "uboot:\n  size : 0x4000\n  lockfile : @lock\n  devices:\n    - path : @env\n      \
         offset : 0x0\n      sectorsize : 0x200\n    - path : @env\n      offset : 0x4000\n      \
         disablelock : yes\n",
        "# two copies\n---\nuboot :\n  size: 16384\n  devices:\n  - {path: @env}\n  - {path: '@env', offset: '16384'}\n",
        "z: {size: 040000, devices: [{path: @env, offset: 0}, {path: @env, offset: 040000}]}\n",
    ]
    .iter()
    .enumerate()
    {
        let config = yaml(&format!("{uboot}{application}"));
        tool(&trixie("fw_setenv"), &["-c", &config, "theirs", &turn.to_string()]);
        board.slotup(&["env", "set", &format!("ours={turn}")]).ok();
        listings_agree(&board);
        board.slotup(&["env", "list"]).exits(0, &format!("ours={turn}\nslot=a\ntheirs={turn}"));
    }

    // U-Boot may say in the device tree which namespace of the configuration it uses.
    let uboot = "mmc: {size: 0x4000, lockfile: @lock, devices: [{path: @env}, {path: @env, offset: 0x4000}]}";
    yaml(&format!("{application}{uboot}"));
    let choose = |name| board.write("proc/device-tree/chosen/u-boot,env-config", name);
    choose("spi\0");
    board
        .slotup(&["env", "list"])
        .exits(2, "no namespace \"spi\"");
    choose("mmc\0");
    waits_for_lock(&board, &board.path("lock"));
    board.slotup(&["env", "get", "turn"]).exits(0, "1");
}
