//! Tests a disk from `slotup disk` on a loop device: slotup with no configuration, and the script
//! that grows and formats `data`.

use std::fs;
use std::process::Command;

use crate::rig::{Board, Image, Loop, Outcome, Running, binary, sweep, tool};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/common/slotup-data");

/// A new board whose disk lies on a medium of 512 MiB. It has neither a `config.yaml` nor a
/// `fw_env.config`.
struct NewBoard {
    disk: Loop,
    board: Board,
}

impl NewBoard {
    fn new(sector_size: usize) -> Self {
        let board = Board::new();
        for name in ["etc/slotup/config.yaml", "etc/fw_env.config"] {
            fs::remove_file(board.path(name)).unwrap();
        }
        // The part is random, so that the disks of tests that run at once have different UUIDs.
        let part = fastrand::u128(..).to_le_bytes();
        let root = board.write("root", Image::new("v1.32.0").with_boot_part(&part).bytes);
        let (packed, file) = (board.path("packed"), board.path("disk"));
        board
            .slotup(&[
                "pack",
                &root,
                "--version=v1.32.0",
                "--level=1",
                "--output",
                &packed,
            ])
            .ok();
        let sector = format!("--sector-size={sector_size}");
        // The image has no kernel, which `slotup disk` accepts only if board.env sets ab_load.
        board.write("files/board.env", "ab_load=true\n");
        let files = format!("--files={}", board.path("files"));
        board
            .slotup(&["disk", &packed, "--output", &file, &sector, &files])
            .ok();
        tool("truncate", &["-s", "512M", &file]);
        let disk = Loop::over(&file, sector_size);
        tool("partx", &["--update", &disk.0]);
        let uuid = tool("partx", &["-gro", "UUID", "--nr", "3", &disk.0]);
        board.start_with(&format!("root=PARTUUID={uuid} slotup.slot=a"));
        board.program(
            "bin/slotup",
            &format!("exec {} --root {} \"$@\"", binary(), board.path("")),
        );
        Self { disk, board }
    }

    fn prepare(&self) -> Outcome {
        self.slotup_data(&[""])
    }

    /// Runs slotup-data once for each of the `folders`. It finds the board's own programs first.
    fn slotup_data(&self, folders: &[&str]) -> Outcome {
        let path = format!(
            "{}:{}",
            self.board.path("bin"),
            std::env::var("PATH").unwrap()
        );
        // A mount ends with the namespace.
        let mut command = Command::new("unshare");
        command
            .args([
                "--mount",
                "sh",
                "-ec",
                r#"for folder; do "$0" $folder; done"#,
                SCRIPT,
            ])
            .args(folders)
            .env("PATH", path)
            .env("SLOTUP_ROOT", self.board.path(""));
        Running::start(&mut command).finish()
    }

    /// Checks that `data` reaches to the end of the medium, and is filled by a sound file system.
    fn assert_is_prepared(&self) {
        let data = self.disk.partition(7);
        let size: usize = tool("blockdev", &["--getsize64", &data]).parse().unwrap();
        assert!(size > 173 << 20, "{size}");
        tool("e2fsck", &["-fn", &data]);
        let blocks =
            "dumpe2fs -h $0 | awk '/^Block (count|size)/ { n = n ? n * $3 : $3 } END { print n }'";
        assert!(tool("sh", &["-c", blocks, &data]).parse::<usize>().unwrap() > 173 << 20);
        let verified =
            Running::start(Command::new("sfdisk").args(["--verify", &self.disk.0])).finish();
        assert_eq!(verified.exits(0, "No errors").log(), "");
        self.board
            .slotup(&["env", "get", "slotup_data"])
            .exits(1, "not set");
    }

    fn digest(&self) -> String {
        tool("cksum", &[&self.board.path("disk")])
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_new_board_needs_no_configuration_and_prepares_its_data_once() {
    for sector_size in [512, 4096] {
        let new = NewBoard::new(sector_size);
        new.board.slotup(&["verify"]).exits(0, "slot a: intact");
        let mbr = || tool("od", &["-N512", &new.disk.0]);
        let before = mbr();
        new.prepare().ok();
        new.assert_is_prepared();
        assert_eq!(mbr(), before);
        let digest = new.digest();
        new.prepare().ok();
        assert_eq!(new.digest(), digest);

        let image = Image::new("v1.32.1").with_boot_part(&[5; 70_001]);
        new.board.install(&image).ok();
        new.board.slotup(&["verify", "b"]).exits(0, "intact");
        assert!(
            fs::read(new.disk.partition(6))
                .unwrap()
                .starts_with(&[5; 70_001])
        );
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_partition_that_holds_anything_is_left_alone() {
    for offset in [0, 1080, (16 << 20) - 1] {
        let new = NewBoard::new(512);
        let poke = "printf x | dd of=$0 bs=1 seek=$1 conv=fsync";
        tool(
            "sh",
            &["-c", poke, &new.disk.partition(7), &offset.to_string()],
        );
        let digest = new.digest();
        new.prepare().ok();
        assert_eq!(new.digest(), digest, "{offset}");
    }
    // That also holds if a person has made a file system after an interrupted first boot.
    let new = NewBoard::new(512);
    new.board
        .slotup(&["env", "set", "slotup_data=unfinished"])
        .ok();
    tool("mkfs.vfat", &[&new.disk.partition(7)]);
    new.prepare().ok();
    assert!(tool("blkid", &["--probe", &new.disk.partition(7)]).contains("vfat"));
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_damaged_file_system_is_formatted_only_on_request_even_if_a_copy_of_the_state_is_lost() {
    for block in [0x40, 0x80] {
        let new = NewBoard::new(512);
        new.prepare().ok();
        let poke = "printf x | dd of=$0 bs=1 seek=$1 conv=fsync";
        for (number, offset) in [(2, block * 512 + 9), (7, 1080)] {
            let partition = new.disk.partition(number);
            tool("sh", &["-c", poke, &partition, &offset.to_string()]);
        }
        let digest = || tool("cksum", &[&new.disk.partition(7)]);
        let (before, folder) = (digest(), new.board.path("etc"));
        new.slotup_data(&[&folder]).exits(1, "cannot mount");
        assert_eq!(digest(), before);

        tool("wipefs", &["--all", &new.disk.partition(7)]);
        new.board
            .slotup(&["env", "set", "slotup_data=unfinished"])
            .ok();
        new.slotup_data(&[&folder]).ok();
        new.assert_is_prepared();
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn an_image_fails_its_trial_if_it_cannot_mount_the_data_that_the_previous_one_has_mounted() {
    let on_trial = |folder: &str| {
        let new = NewBoard::new(512);
        fs::create_dir_all(new.board.path("run")).unwrap();
        fs::create_dir(new.board.path("data")).unwrap();
        _ = new.slotup_data(&[&new.board.path(folder)]);
        let image = Image::new("v1.32.1").with_boot_part(&[5; 512]);
        new.board.install(&image).ok();
        let uuid = tool("partx", &["-gro", "UUID", "--nr", "4", &new.disk.0]);
        let cmdline = format!("root=PARTUUID={uuid} slotup.slot=b slotup.read=1 slotup.boots=1");
        new.board.start_with(&cmdline);
        new.board
            .write("etc/slotup/config.yaml", "health: {timeout: 0s}");
        fs::create_dir_all(new.board.path("run")).unwrap();
        new
    };
    let new = on_trial("data");
    let folder = new.board.path("data");
    new.slotup_data(&[&folder, &folder]).ok();
    new.board.slotup(&["run"]).exits(0, "confirmed v1.32.1");

    let cause = "lacks the folder";
    for (before, status, words) in [("data", 1, cause), ("absent", 0, "confirmed")] {
        let new = on_trial(before);
        new.slotup_data(&[&new.board.path("absent")])
            .exits(1, cause);
        let report = String::from_utf8(new.board.slotup(&["doctor"]).stdout).unwrap();
        assert!(report.contains("FAIL node data   slotup-data has not mounted"));
        new.board.slotup(&["run"]).exits(status, words);
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn the_first_boot_starts_again_wherever_it_was_cut_short() {
    let cuts = [
        ("sfdisk", "write", 1..5),
        ("mke2fs", "fsync", 1..4),
        ("mke2fs", "pwrite64", 1..40),
    ];
    let cuts = cuts.into_iter().flat_map(|(program, call, numbers)| {
        sweep::sample(numbers, 4)
            .into_iter()
            .map(move |number| (program, call, number))
    });
    for (program, call, number) in cuts {
        let new = NewBoard::new(512);
        let device = if program == "sfdisk" {
            new.disk.0.clone()
        } else {
            new.disk.partition(7)
        };
        let real = tool("which", &[program]);
        let cut = format!(
            "exec strace -o /dev/null -P {device} -e inject={call}:signal=KILL:error=EIO:when={number} {real} \"$@\""
        );
        new.board.program(&format!("bin/{program}"), &cut);
        assert_ne!(new.prepare().status, Some(0), "{program} {call} {number}");
        fs::remove_file(new.board.path(&format!("bin/{program}"))).unwrap();
        new.prepare().ok();
        new.assert_is_prepared();
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_part_with_blocks_smaller_than_the_sectors_is_never_armed() {
    let new = NewBoard::new(4096);
    tool(
        "mke2fs",
        &[
            "-q",
            "-t",
            "ext4",
            "-b",
            "1024",
            &new.board.path("small"),
            "1M",
        ],
    );
    let image = Image::new("v1.32.1").with_boot_part(&new.board.read("small"));
    new.board.install(&image).exits(1, "blocks of 1024 bytes");
    assert_eq!(
        new.board.slot_states(),
        "running a, next a; a good, b writing"
    );
}
