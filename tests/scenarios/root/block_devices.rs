//! Tests slots and environments on real block devices.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use serde_json::json;

use crate::rig::{Board, ENV_SIZE, Image, Loop, Mount, SLOT_SIZE, tool};

/// Returns an sfdisk script for the partitions `LABEL.a`, `LABEL.b` and `LABEL.data`.
pub fn gpt(label: &str) -> String {
    format!(
        "label: gpt\nstart=2MiB, size=4MiB, name={label}.a\nsize=4MiB, name={label}.b\nsize=4MiB, name={label}.data"
    )
}

/// Makes the board find its slots by a random partition label, and returns that label. It is random
/// so that tests that run at the same time do not find each other's disks.
pub fn use_labels(board: &Board) -> String {
    let label = format!("t{}", fastrand::u32(..));
    board.configure(json!({"slots": {"a": format!("PARTLABEL={label}.a"), "b": format!("PARTLABEL={label}.b")}}));
    label
}

#[test]
#[ignore = "needs root for loop devices"]
fn direct_io_writes_exact_bytes_with_both_sector_sizes() {
    for sector_size in [512, 4096] {
        let board = Board::new();
        let disk = Loop::disk(&board.path("disk"), sector_size, &gpt(&use_labels(&board)));
        let mut expected = board.read("disk");
        let start = (2 << 20) + SLOT_SIZE;
        for size in [1, 511, 4097, SLOT_SIZE - 1, SLOT_SIZE] {
            let image = Image::sized("v1.32.1", size);
            board.install(&image).ok();
            expected[start..start + size].copy_from_slice(&image.bytes);
            assert!(
                board.read("disk") == expected,
                "{size} bytes, sectors of {sector_size}"
            );
        }
        assert_eq!(board.status()["slots"]["b"]["device"], disk.partition(2));

        let oversized = Image::sized("v1.32.2", SLOT_SIZE + 1);
        let bytes = zstd::encode_all(&oversized.bytes[..], 1).unwrap();
        board
            .install(&Image { bytes, ..oversized })
            .exits(1, "too large");
        assert!(board.read("disk")[start + SLOT_SIZE..] == expected[start + SLOT_SIZE..]);
        assert_eq!(board.boot(), "a");
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn the_image_goes_past_the_page_cache_and_is_flushed_before_it_is_read_back() {
    for sector_size in [512, 4096] {
        let (board, image) = (Board::new(), Image::sized("v1.32.1", 2 << 20));
        let slot = Loop::over(&board.path("slot-b"), sector_size);
        board.configure(json!({"slots": {"a": board.path("slot-a"), "b": slot.0}}));
        let (file, log) = (board.write("image", &image.bytes), board.path("trace"));
        let trace = [
            "strace",
            "-f",
            "-o",
            &log,
            "-P",
            &slot.0,
            "-e",
            "trace=fcntl,pwrite64,fsync,pread64",
        ];
        board
            .under(&trace, &["install", &file, "--version", "1.32.1"])
            .ok();

        let log = fs::read_to_string(log).unwrap();
        let kinds = [
            "O_DIRECT|O_LARGEFILE) = 0",
            "F_SETFL",
            "pwrite64(",
            "fsync(",
            "pread64(",
        ];
        let lines = log
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        let mut calls: Vec<_> = lines
            .filter_map(|line| kinds.into_iter().find(|kind| line.contains(kind)))
            .collect();
        // Reads before the flush only compare the slot's old content with the image, so they are
        // left out.
        let mut is_flushed = false;
        calls.retain(|&call| {
            is_flushed |= call == "fsync(";
            is_flushed || call != "pread64("
        });
        calls.dedup();
        assert_eq!(
            calls,
            [
                "O_DIRECT|O_LARGEFILE) = 0",
                "pwrite64(",
                "fsync(",
                "pread64("
            ],
            "{log}"
        );
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn the_environment_lives_on_a_disk_beside_the_slots() {
    for sector_size in [512, 4096] {
        let board = Board::new();
        let disk = Loop::disk(&board.path("disk"), sector_size, &gpt(&use_labels(&board)));
        let place = |offset: usize| {
            tool(
                "dd",
                &[
                    &format!("if={}", board.path("env")),
                    &format!("of={}", disk.0),
                    "bs=1M",
                    &format!("seek={offset}"),
                    "conv=fsync",
                ],
            );
            let line = |copy| format!("{} {} 0x4000\n", disk.0, (offset << 20) + copy * ENV_SIZE);
            board.write("etc/fw_env.config", line(0) + &line(1));
        };
        place(1);
        board.fw_setenv("turn", "theirs");
        board.install(&Image::new("v1.32.1")).ok();
        assert_eq!(board.fw_printenv("slot"), "b");
        board.slotup(&["env", "get", "turn"]).exits(0, "theirs");

        place(9);
        board
            .install(&Image::new("v1.32.1"))
            .exits(1, "overlaps the U-Boot environment");
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_mounted_or_read_only_spare_slot_is_not_written() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    tool("mke2fs", &["-q", "-F", &board.path("slot-b")]);
    let slot = Loop::over(&board.path("slot-b"), 512);
    let mount = Mount::new(&["-o", "ro", &slot.0], &board.path("mnt"));
    for name in [board.path("slot-b"), slot.0.clone()] {
        board.configure(json!({"slots": {"a": board.path("slot-a"), "b": name}}));
        board.untouched_by(|| board.install(&image).exits(1, "mounted"));
    }
    drop(mount);
    tool("blockdev", &["--setro", &slot.0]);
    board.untouched_by(|| board.install(&image).exits(1, "read-only"));
}

#[test]
#[ignore = "needs root for loop devices"]
fn root_may_name_its_partition_in_every_way_that_the_kernel_knows() {
    for table in ["gpt", "dos"] {
        let board = Board::new();
        let disk = Loop::disk(
            &board.path("disk"),
            512,
            &format!("label: {table}\n,4MiB\n,4MiB\n,4MiB"),
        );
        let uuid = |number: usize| {
            format!(
                "PARTUUID={}",
                tool(
                    "partx",
                    &["-go", "UUID", "--nr", &number.to_string(), &disk.0]
                )
            )
        };
        board.configure(json!({"slots": {"a": uuid(1), "b": uuid(2)}}));
        symlink(disk.partition(2), board.path("link")).unwrap();
        let numbers = tool("stat", &["-c", "%Hr:%Lr", &disk.partition(2)]);
        for root in [
            uuid(2).to_uppercase(),
            uuid(1) + "/PARTNROFF=1",
            board.path("link"),
            numbers,
        ] {
            board.start_with(&format!("root={root}"));
            assert_eq!(board.status()["running"], "b", "{root}");
        }
        board.start_with(&format!("root={} slotup.slot=a", uuid(3)));
        board
            .install(&Image::new("v1.32.1"))
            .exits(1, "means neither slot");
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_damaged_gpt_header_gives_way_to_its_backup() {
    let board = Board::new();
    let disk = Loop::disk(&board.path("disk"), 512, &gpt(&use_labels(&board)));
    let device = fs::File::options().write(true).open(&disk.0).unwrap();
    device.write_all_at(&[0; 512], 512).unwrap();
    assert_eq!(board.status()["slots"]["b"]["device"], disk.partition(2));
}

#[test]
#[ignore = "needs root for loop devices"]
fn of_two_disks_with_the_same_labels_the_running_one_is_used_or_none() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let table = gpt(&use_labels(&board));
    let disks = ["emmc", "usb"].map(|name| Loop::disk(&board.path(name), 512, &table));
    board.untouched_by(|| board.install(&image).exits(1, "is on both"));

    let emmc = board.read("emmc");
    board.start_with(&format!("root={}", disks[1].partition(1)));
    board.install(&image).ok();
    assert!(
        fs::read(disks[1].partition(2))
            .unwrap()
            .starts_with(&image.bytes)
    );
    assert!(board.read("emmc") == emmc);
}

#[test]
#[ignore = "needs root for mounts"]
fn an_update_works_with_nowhere_to_write_a_file() {
    for options in ["ro", "size=4k,nr_inodes=1"] {
        let (board, image) = (Board::new(), Image::new("v1.32.1"));
        let _mounts = ["run", "var"]
            .map(|name| Mount::new(&["-t", "tmpfs", "-o", options, "none"], &board.path(name)));
        assert!(fs::write(board.path("run/probe"), "").is_err());
        board.ask_for(&image);
        board.run().ok();
        board.boot();
        board.run().exits(0, "running v1.32.1");
    }
}
