//! Tests that slotup writes nothing on the disk but the slots and the environment, and that it
//! shares the disk with udev. Most of these scenarios need root.

use std::fs::File;

use rustix::fs::{FlockOperation, flock};
use serde_json::json;

use crate::local::images::packed::pack;
use crate::rig::{Board, ENV_SIZE, Image, Loop, Mount, Server, eventually, tool, upgrade};
use crate::root::block_devices::{gpt, use_labels};

#[track_caller]
fn refuses_install(board: &Board, status: i32, words: &str) {
    let before = board.read("disk");
    board.install(&Image::new("v1.32.1")).exits(status, words);
    assert!(board.read("disk") == before);
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_gpt_that_the_kernel_does_not_use_names_no_slot() {
    let board = Board::new();
    let disk = Loop::disk(&board.path("disk"), 512, &gpt(&use_labels(&board)));
    let protective = board.read("disk")[..512].to_vec();
    let scratch = board.write("scratch", vec![0; 32 << 20]);
    // A DOS table replaces the GPT, and its second partition holds data. That partition first lies
    // where slot b was, and then elsewhere.
    for layout in [
        "start=2MiB, size=4MiB\nsize=4MiB",
        "start=2MiB, size=8MiB\nsize=8MiB",
    ] {
        tool(
            "sh",
            &[
                "-c",
                "printf \"label: dos\n$1\" | sfdisk --quiet \"$0\"",
                &scratch,
                layout,
            ],
        );
        let write = |sector: &[u8]| {
            let input = format!("if={}", board.write("sector", sector));
            tool("dd", &[&input, &format!("of={}", disk.0), "conv=fsync"]);
        };
        write(&board.read("scratch")[..512]);
        tool("partx", &["--delete", &disk.0]);
        tool("partx", &["--add", "--type=dos", &disk.0]);
        refuses_install(&board, 1, "no partition has PARTLABEL=");
        if layout.contains("8MiB") {
            write(&protective);
            refuses_install(&board, 1, "no partition has PARTLABEL=");
        }
    }
}

#[test]
#[ignore = "needs root for loop devices"]
fn neither_a_slot_nor_a_copy_of_the_environment_may_lie_over_a_data_partition() {
    let board = Board::new();
    let disk = Loop::disk(&board.path("disk"), 512, &gpt("other"));
    tool("mke2fs", &["-q", "-F", &disk.partition(3)]);
    board.configure(json!({"slots": {"a": board.path("slot-a"), "b": disk.0}}));
    refuses_install(&board, 1, "overlaps the partition");

    board.configure(json!({"slots": {"a": disk.partition(1), "b": disk.partition(2)}}));
    let config = format!(
        "{} 0 {ENV_SIZE:x}\n{} 0xb00000 {ENV_SIZE:x}\n",
        board.path("env"),
        disk.0
    );
    board.write("etc/fw_env.config", config);
    let (before, text) = (board.read("disk"), board.write("text", "bootcmd=x\n"));
    for arguments in [&["hold", "on"][..], &["env", "init", "--force", &text]] {
        board.slotup(arguments).exits(2, "lies in the file system");
    }
    assert!(board.read("disk") == before);
}

#[test]
#[ignore = "needs root for loop devices"]
fn no_update_leaves_etcds_data_behind_in_a_slot() {
    let board = Board::new();
    let disk = Loop::disk(&board.path("disk"), 512, &gpt(&use_labels(&board)));
    tool("mke2fs", &["-q", "-F", &disk.partition(1)]);
    let _root = Mount::new(&[&disk.partition(1)], &board.path("var/lib"));
    board.write("var/lib/etcd/member/db", "");
    board.ask_for(&Image::new("v1.32.1"));
    board.untouched_by(|| board.run().exits(1, "an update would lose it"));
}

#[test]
#[ignore = "needs root for loop devices"]
fn a_file_system_whose_blocks_are_smaller_than_the_sectors_is_refused() {
    for (sector, block, is_refused) in [
        (4096, "1024", true),
        (4096, "4096", false),
        (512, "1024", false),
    ] {
        let board = Board::new();
        let disk = Loop::disk(&board.path("disk"), sector, &gpt(&use_labels(&board)));
        let file = board.write("root.img", "");
        tool("mke2fs", &["-q", "-t", "ext4", "-b", block, &file, "3M"]);
        let (version, bytes) = ("v1.32.1".into(), board.read("root.img"));
        let image = Image { version, bytes };
        let (packed, mut entry) = pack(&board, &image, &[]);
        // The running slot holds every block of the image, so slotup assembles the image from
        // there.
        tool(
            "dd",
            &[
                &format!("if={file}"),
                &format!("of={}", disk.partition(1)),
                "conv=fsync",
            ],
        );
        entry["url"] = Server::of(packed).url("/").into();
        board.ask(&upgrade(&[entry]));
        if is_refused {
            board.untouched_by(|| board.run().exits(1, "blocks of 1024 bytes"));
            board.untouched_by(|| board.install(&image).exits(1, "mke2fs -b 4096"));
        } else {
            board.run().ok();
            drop(Mount::new(
                &["-o", "ro", &disk.partition(2)],
                &board.path("mounted"),
            ));
        }
    }
}

/// udev holds a shared lock on a disk while it handles an event, and skips the event if it cannot
/// get that lock. It reads the partition table again whenever a handle that was open for writing is
/// closed.
#[test]
fn a_command_that_changes_nothing_shares_the_environments_device_and_never_opens_it_to_write() {
    let board = Board::new();
    board.ask_for(&Image::new("v1.32.1"));
    let (device, log, document) = (
        board.path("env"),
        board.path("trace"),
        board.path("upgrade.yaml"),
    );
    let udev = File::open(&device).unwrap();
    flock(&udev, FlockOperation::LockShared).unwrap();
    for arguments in [&["status"][..], &["run", "--dry-run", "--from", &document]] {
        board
            .under(&["strace", "-f", "-o", &log, "-P", &device], arguments)
            .ok();
        let trace = board.text("trace");
        assert!(trace.contains("LOCK_SH"), "{trace}");
        assert!(
            !["LOCK_EX", "O_WRONLY", "O_RDWR"]
                .iter()
                .any(|it| trace.contains(it)),
            "{trace}"
        );
    }
}

/// The test imitates udev, since a real one would manage this machine's own devices too.
#[test]
#[ignore = "needs root for loop devices"]
fn an_install_waits_while_the_table_is_read_again_and_then_keeps_the_partitions() {
    let board = Board::new();
    let disk = Loop::disk(&board.path("disk"), 512, &gpt(&use_labels(&board)));
    let udev = File::open(&disk.0).unwrap();
    flock(&udev, FlockOperation::LockExclusive).unwrap();
    tool("partx", &["--delete", &disk.0]);
    board.hook(
        "pre-install.d/udev",
        &format!("! partx --delete --nr 2 {}", disk.0),
    );
    let image = board.write("image", Image::new("v1.32.1").bytes);
    let install = board.spawn(&["install", &image, "--version=1.32.1"]);
    eventually("slotup waits for the disk", || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", install.child.id())).unwrap();
        open.flatten().any(|fd| {
            fd.path()
                .read_link()
                .is_ok_and(|it| it.as_os_str() == &*disk.0)
        })
    });
    tool("partx", &["--add", &disk.0]);
    drop(udev);
    install.finish().exits(0, "armed");
}
