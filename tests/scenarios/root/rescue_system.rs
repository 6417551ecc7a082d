//! Tests that slotup finds the environment and the slots on a real disk when it runs from a rescue
//! system.

use std::fs;

use crate::rig::{Board, Image, Loop};
use crate::root::block_devices::{gpt, use_labels};

#[test]
#[ignore = "needs root for loop devices"]
fn a_rescue_system_without_fw_env_config_finds_the_environment() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let disk = Loop::disk(&board.path("disk"), 512, &gpt(&use_labels(&board)));
    board.overwrite("disk", 1 << 20, &board.read("env"));
    fs::remove_file(board.path("etc/fw_env.config")).unwrap();
    board.slotup(&["status"]).exits(2, "fw_env.config");

    board.start_with("root=/dev/ram0");
    board
        .install_with(&image, &["--slot", "b"])
        .exits(0, "armed");
    board.write(
        "etc/fw_env.config",
        format!("{0} 0x100000 0x4000\n{0} 0x104000 0x4000\n", disk.0),
    );
    assert_eq!(board.fw_printenv("slot"), "b");
}
