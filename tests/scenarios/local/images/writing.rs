//! Tests how much of a slot an install reads and writes, how fast it does so, and at what priority.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::rig::{Board, Image, SLOT_SIZE, Server, eventually, tool, upgrade};

/// The size of each read and write that an install makes on slot b.
struct Calls {
    /// The reads before the last flush, which compare the slot with the image.
    compared: Vec<usize>,
    written: Vec<usize>,
    /// The reads after the last flush, which verify the slot.
    read_back: Vec<usize>,
}

fn total(sizes: &[usize]) -> usize {
    sizes.iter().sum()
}

/// Installs `image` under strace, and returns the calls that slotup has made on slot b.
fn traced(board: &Board, image: &Image) -> Calls {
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
        "trace=pread64,pwrite64,fsync",
    ];
    let install = ["install", &file, "--version", &image.version];
    board.under(&strace, &install).ok();
    assert!(board.holds("b", image));
    let trace = String::from_utf8(board.read("trace")).unwrap();
    let (before, after) = trace.rsplit_once("fsync").unwrap();
    let sizes = |trace: &str, call| {
        let calls = trace.lines().filter(|line| line.contains(call));
        calls
            .filter_map(|line| line.rsplit_once("= ")?.1.parse().ok())
            .collect()
    };
    Calls {
        compared: sizes(before, "pread64"),
        written: sizes(&trace, "pwrite64"),
        read_back: sizes(after, "pread64"),
    }
}

#[test]
fn only_what_differs_is_written_and_all_is_read_back() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", SLOT_SIZE));
    let mut noise = fastrand::Rng::with_seed(1);
    for percent in [0, 1, 30, 60] {
        let (mut old, mut differing) = (image.bytes.clone(), 0);
        for block in old.chunks_mut(4096).filter(|_| noise.u8(..100) < percent) {
            block[4095] ^= 1;
            differing += block.len();
        }
        board.write("slot-b", old);
        let calls = traced(&board, &image);
        let written = total(&calls.written);
        // Small gaps may be written along with their neighbours.
        assert!(written <= differing / 2 * 3, "{written} for {differing}");
        assert_eq!(total(&calls.read_back), SLOT_SIZE);
    }
}

#[test]
fn comparing_stops_where_it_does_not_pay_and_starts_again_where_it_does() {
    const SIZE: usize = 96 << 20;
    let (board, mut image) = (Board::new(), Image::new("v1.32.1"));
    image.bytes.resize(SIZE, 1);

    board.write("slot-b", vec![0; SIZE]);
    let compared = total(&traced(&board, &image).compared);
    assert!(compared < SIZE / 2, "{compared}");

    let second_half_is_there = [vec![0; SIZE / 2], vec![1; SIZE / 2]];
    board.write("slot-b", second_half_is_there.concat());
    let written = total(&traced(&board, &image).written);
    assert!(written < SIZE / 4 * 3, "{written}");
}

#[test]
fn what_cannot_be_read_for_comparing_is_written() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", SLOT_SIZE));
    board.overwrite("slot-b", 0, &image.bytes);
    let file = board.write("image", &image.bytes);
    // strace counts the reads of each thread separately, so the read-back also gets an error.
    let outcome = board.with_a_read_error("slot-b", &["install", &file, "--version=1.32.1"]);
    let log = &outcome.stderr;
    assert!(
        log.contains("was there already") && !log.contains("wrote 0 B"),
        "{log}"
    );
    assert!(outcome.status == Some(1) && log.contains("cannot read"));
}

#[test]
fn each_limit_slows_the_install_to_its_rate_and_changes_no_byte() {
    let image = Image::sized("v1.32.1", 1_500_000);
    for limit in [
        json!({"download": {"limit": "500kB"}}),
        json!({"writeLimit": "500kB"}),
    ] {
        let (board, server) = (Board::new(), Server::of(image.bytes.clone()));
        board.configure(limit.clone());
        board.ask(&upgrade(&[image.entry(&server.url("/"))]));
        let start = Instant::now();
        board.run().ok();
        let elapsed = start.elapsed();
        assert!(
            elapsed > Duration::from_millis(2900),
            "{limit}: {elapsed:?}"
        );
        assert!(board.holds("b", &image));
    }
}

#[test]
fn under_a_write_limit_each_write_is_less_than_a_tenth_of_a_seconds_worth() {
    let (board, rate) = (Board::new(), 2_000_000);
    board.configure(json!({"writeLimit": rate}));
    let written = traced(&board, &Image::new("v1.32.1")).written;
    assert!(written.iter().max().unwrap() * 10 < rate, "{written:?}");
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

/// Returns an image that has data at both ends, and over 3 MiB of zeros between them.
pub fn with_a_hole() -> Image {
    let mut image = Image::sized("v1.32.1", SLOT_SIZE - 3);
    image.bytes[400_000..SLOT_SIZE - 400_000].fill(0);
    image
}

#[test]
fn a_run_of_zeros_is_cleared_without_writes_except_under_a_write_limit() {
    let (board, image) = (Board::new(), with_a_hole());
    for (limit, written) in [(json!(null), 1 << 20), (json!("1GB"), SLOT_SIZE)] {
        board.configure(json!({"writeLimit": limit}));
        board.write("slot-b", vec![0xee; SLOT_SIZE]);
        let calls = traced(&board, &image);
        assert_eq!(total(&calls.written), written - 3);
        assert_eq!(total(&calls.read_back), SLOT_SIZE);
    }
}
