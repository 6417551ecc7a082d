//! How much of a slot is read and written, how fast, and at what priority.

use serde_json::json;

use crate::rig::{Board, Image, SLOT_SIZE, Server, eventually, tool, upgrade};

/// The size of each read of slot b that an install makes, and of each write.
fn traced(board: &Board, image: &Image) -> [Vec<usize>; 2] {
    let (file, slot, trace) = (
        board.write("image", &image.bytes),
        board.path("slot-b"),
        board.path("trace"),
    );
    let strace = [
        "strace",
        "-f",
        "-s0",
        "-o",
        &trace,
        "-P",
        &slot,
        "-e",
        "trace=pread64,pwrite64",
    ];
    let install = ["install", &file, "--version", &image.version];
    board.under(&strace, &install).ok();
    assert!(board.holds("b", image));
    let trace = String::from_utf8(board.read("trace")).unwrap();
    ["pread64", "pwrite64"].map(|call| {
        let calls = trace.lines().filter(|line| line.contains(call));
        calls
            .filter_map(|line| line.rsplit_once("= ")?.1.parse().ok())
            .collect()
    })
}

#[test]
fn only_what_differs_is_written_and_all_is_read_back() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", SLOT_SIZE));
    let mut noise = fastrand::Rng::with_seed(1);
    for percent in [0, 1, 30, 85] {
        let (mut old, mut differing) = (image.bytes.clone(), 0);
        for block in old.chunks_mut(4096).filter(|_| noise.u8(..100) < percent) {
            block[4095] ^= 1;
            differing += block.len();
        }
        board.write("slot-b", old);
        let [read, written] = traced(&board, &image).map(|sizes| sizes.iter().sum::<usize>());
        assert!(
            (differing..=differing / 8 * 9).contains(&written),
            "{written} for {differing}"
        );
        assert_eq!(read, 2 * SLOT_SIZE);
    }
}

#[test]
fn comparing_stops_where_it_does_not_pay_and_starts_again_where_it_does() {
    const MIB: usize = 1 << 20;
    let (board, mut image) = (Board::new(), Image::new("v1.32.1"));
    image.bytes.resize(96 * MIB, 1);
    for (same, reads, writes) in [(0, 16..20, 96..97), (40, 48..52, 56..73)] {
        board.write(
            "slot-b",
            [vec![0; (96 - same) * MIB], vec![1; same * MIB]].concat(),
        );
        let [read, written] = traced(&board, &image).map(|sizes| sizes.iter().sum::<usize>() / MIB);
        assert!(
            reads.contains(&(read - 96)) && writes.contains(&written),
            "{read}, {written}"
        );
    }
}

#[test]
fn what_cannot_be_read_for_comparing_is_written() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 1 << 20));
    board.overwrite("slot-b", 0, &image.bytes);
    let (file, slot) = (board.write("image", &image.bytes), board.path("slot-b"));
    let faulty = [
        "strace",
        "-f",
        "-P",
        &slot,
        "-e",
        "inject=pread64:error=EIO:when=2",
    ];
    // strace counts for each thread, so the read-back meets the error too.
    let outcome = board.under(&faulty, &["install", &file, "--version=1.32.1"]);
    assert!(
        outcome.stderr.contains("wrote 512.0 KiB of 1.0 MiB"),
        "{}",
        outcome.stderr
    );
    assert!(outcome.status == Some(1) && outcome.stderr.contains("cannot read"));
}

#[test]
fn a_download_limit_changes_no_byte() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.configure(json!({"download": {"limit": "3MB"}}));
    board.ask(&upgrade(&[image.entry(&Server::of(image.zstd()).url("/"))]));
    board.run().ok();
    assert!(board.holds("b", &image));
}

#[test]
fn a_write_limit_takes_small_steps() {
    let board = Board::new();
    board.configure(json!({"writeLimit": "2MiB"}));
    let [_, written] = traced(&board, &Image::new("v1.32.1"));
    assert!(written.iter().all(|&size| size <= 44 << 10), "{written:?}");
}

#[test]
fn run_writes_at_low_priority_and_its_hooks_do_not_inherit_that() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let usual = tool("ionice", &[]);
    board.hook("pre-reboot.d/priority", "echo I/O $(ionice)");
    board.configure(json!({"download": {"stallTimeout": "3s"}}));
    board.ask(&upgrade(&[
        image.entry(&Server::stalling(image.bytes.clone()).url("/"))
    ]));
    let run = board.spawn_run(&[]).until("writing");
    let pid = run.child.id().to_string();
    eventually("it is lowered", || {
        tool("ionice", &["-p", &pid]) == "best-effort: prio 7"
    });
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    assert!(stat.split(' ').nth(18).unwrap().parse::<i32>().unwrap() >= 10);
    assert!(run.finish().ok().log().contains(&format!("I/O {usual}\n")));
}
