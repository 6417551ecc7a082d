//! Tests packed images: which parts of one a board fetches, and that a wrong index never spoils an
//! install.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::rig::{Board, Image, Running, SLOT_SIZE, Server, eventually, tool, upgrade};

const BLOCK: usize = 4096;
const FRAME: usize = 64 * BLOCK;

/// Returns an image that reuses most of the factory image, shifted by one block. Frames 0 and 5
/// have changed, and frames 8 and 9 are all zeros.
fn successor() -> Image {
    let mut image = Image::sized("v1.32.1", BLOCK);
    image
        .bytes
        .extend(&Image::sized("v1.32.0", SLOT_SIZE).bytes[..SLOT_SIZE - BLOCK]);
    image.bytes[5 * FRAME + 7] ^= 1;
    image.bytes[8 * FRAME..10 * FRAME].fill(0);
    image
}

/// Runs `slotup pack` on `image` with `more` arguments, which writes the board's `packed.zst`.
/// Returns the bytes of that file and its catalog entry.
pub fn pack(board: &Board, image: &Image, more: &[&str]) -> (Vec<u8>, Value) {
    let (raw, output) = (board.write("raw", &image.bytes), board.path("packed.zst"));
    let arguments = [
        "pack",
        &raw,
        "--version",
        &image.version,
        "--output",
        &output,
        "--level",
        "1",
    ];
    let entry = board.slotup(&[&arguments, more].concat()).ok().text();
    (
        board.read("packed.zst"),
        serde_norway::from_str(&entry).unwrap(),
    )
}

/// Returns the offsets at which the index begins and ends, according to the documented format.
fn index_of(file: &[u8]) -> (usize, usize) {
    let text_end = file[8..].windows(2).position(|pair| pair == b"\n\n");
    let length = u32::from_le_bytes(file[4..8].try_into().unwrap());
    (8 + text_end.unwrap() + 2, 8 + length as usize)
}

/// Has the board install `image` from `server`, asserts that this succeeds, and returns the log.
fn installs(board: &Board, image: &Image, server: &Server) -> String {
    board.ask(&upgrade(&[image.entry(&server.url("/image"))]));
    let log = board.run().exits(0, "rebooting").log().into();
    assert!(board.holds("b", image));
    log
}

#[test]
fn a_packed_image_is_an_ordinary_reproducible_zst_that_names_itself() {
    for size in [1, BLOCK + 1, FRAME, 1_500_003] {
        let (board, image) = (Board::new(), Image::sized("v1.32.1", size));
        let (file, entry) = pack(&board, &image, &["--compatible", "mono: #1"]);
        let mut expected = image.entry("packed.zst");
        (expected["size"], expected["compatible"]) = (size.into(), "mono: #1".into());
        assert_eq!(entry, expected);
        let path = board.path("packed.zst");
        tool("zstd", &["-dq", &path, "-o", &board.path("restored")]);
        assert!(board.read("restored") == image.bytes);

        // Packing the packed file again, on a single core, gives the same bytes.
        let again = [
            "pack",
            &path,
            "--version=1.32.1",
            "--output",
            &path,
            "--level=1",
            "--compatible=mono: #1",
        ];
        board.under(&["taskset", "1"], &again).ok();
        assert!(board.read("packed.zst") == file);

        board.configure(json!({"compatible": "mono: #1"}));
        for source in [&path, "-", &Server::of(file).url("/")] {
            board.write("slot-b", vec![0; SLOT_SIZE]);
            let mut install = board.command(&["install", source]);
            install.stdin(std::fs::File::open(&path).unwrap());
            Running::start(&mut install)
                .finish()
                .exits(0, "armed v1.32.1");
            assert!(board.holds("b", &image));
        }
    }
}

/// A packed image has to stay readable by later versions of slotup, so this test pins the format.
#[test]
fn a_file_made_from_the_documented_format_alone_is_understood() {
    let (board, image) = (Board::new(), successor());
    let label = format!(
        "version=v1.32.1\ncompatible=\nsize={SLOT_SIZE}\nsha256={}\n",
        image.sha256()
    );
    let mut header = format!("slotup-packed 1\n{label}novelty=1\n\n").into_bytes();
    let mut frames = Vec::new();
    for raw in image.bytes.chunks(FRAME) {
        let frame = zstd::bulk::compress(raw, 2).unwrap();
        let filled = || {
            (0..)
                .zip(raw.chunks(BLOCK))
                .filter(|(_, block)| **block != [0; BLOCK])
        };
        header.extend((frame.len() as u32).to_le_bytes());
        header.extend(
            filled()
                .map(|(bit, _)| 1_u64 << bit)
                .sum::<u64>()
                .to_le_bytes(),
        );
        header.extend(
            filled().flat_map(|(_, block)| xxhash_rust::xxh3::xxh3_64(block).to_le_bytes()),
        );
        frames.extend(frame);
    }
    let start = [0x184d_2a5b, header.len() as u32]
        .map(u32::to_le_bytes)
        .concat();
    let log = installs(
        &board,
        &image,
        &Server::of([start, header, frames].concat()),
    );
    assert!(
        log.contains("in 2 ranges") && !log.contains("whole file"),
        "{log}"
    );
}

#[test]
fn a_packed_image_whose_header_does_not_match_is_refused_before_any_write() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    pack(&board, &image, &["--compatible", "toaster"]);
    let (path, zeros) = (board.path("packed.zst"), "0".repeat(64));
    board.untouched_by(|| {
        board
            .slotup(&["install", &path, "--sha256", &zeros])
            .exits(1, "says that it is v1.32.1");
        board
            .slotup(&["install", &path, "--size", "7"])
            .exits(1, "too large");
        board
            .slotup(&["install", &board.path("raw")])
            .exits(2, "needs --version");
        board.configure(json!({"compatible": "gateway"}));
        board
            .slotup(&["install", &path])
            .exits(1, "for the board \"toaster\"");
    });
}

#[test]
fn only_the_frames_that_the_slots_lack_are_fetched_and_neighbours_share_a_request() {
    let (board, mut image) = (Board::new(), successor());
    image.bytes[6 * FRAME] ^= 1;
    let (file, _) = pack(&board, &image, &[]);
    let (frame, (_, index_end)) = (file.len() / 14, index_of(&file));
    let server = Server::of(file);
    installs(&board, &image, &server);
    // The four requests are for the header, the index, frame 0, and frames 5 and 6 together.
    assert_eq!(server.requests().len(), 4);
    assert!((3 * frame..3 * frame + index_end + BLOCK).contains(&server.bytes_sent()));
}

#[test]
fn blocks_of_the_spare_slot_are_used_only_until_they_are_overwritten() {
    let image = Image::sized("v1.32.1", 12 * FRAME);
    // A block that lies later in the slot than its new place is read before it is overwritten. A
    // block that lies earlier is already overwritten when it is needed.
    for (shift, words) in [
        (FRAME + BLOCK, "fetching 0 B"),
        (SLOT_SIZE - 8 * FRAME, "in 1 ranges"),
    ] {
        let board = Board::new();
        let mut spare = image.bytes.clone();
        spare.resize(SLOT_SIZE, 0);
        spare.rotate_right(shift);
        board.write("slot-b", spare);
        let log = installs(&board, &image, &Server::of(pack(&board, &image, &[]).0));
        assert!(
            log.contains(words) && !log.contains("changed") && !log.contains("wrong"),
            "{log}"
        );
    }
}

#[test]
fn without_ranges_or_with_little_to_reuse_the_file_is_fetched_once_and_the_log_says_why() {
    let (board, image) = (Board::new(), successor());
    let (file, _) = pack(&board, &image, &[]);
    let server = Server::new(move |_, reply| reply.whole(200, &file));
    assert!(installs(&board, &image, &server).contains("does not send ranges"));
    assert_eq!(server.requests().len(), 1);

    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (file, _) = pack(&board, &image, &[]);
    let server = Server::of(file.clone());
    assert!(installs(&board, &image, &server).contains("hold little"));
    assert!((file.len()..file.len() + BLOCK).contains(&server.bytes_sent()));
}

#[test]
fn an_interrupted_install_resumes() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", SLOT_SIZE));
    let (file, _) = pack(&board, &image, &[]);
    let (length, cut, index_end) = (file.len(), file.len() / 100 * 78, index_of(&file).1);
    let copy = file.clone();
    let stalling = Server::new(move |request, reply| match request.offset() {
        Some(offset) if offset == index_end => reply.part(&copy, Some(offset), cut).stall(),
        _ => reply.range(&copy, request),
    });
    let run = board.spawn(&["install", &stalling.url("/")]);
    eventually("three quarters are written", || {
        board.read("slot-b")[..12 * FRAME] == image.bytes[..12 * FRAME]
    });
    drop(run);
    assert_eq!(board.boot(), "a");

    let server = Server::of(file);
    installs(&board, &image, &server);
    assert!(cut + server.bytes_sent() < length / 10 * 11);
}

#[test]
fn a_running_slot_that_changes_in_mid_install_costs_only_the_changed_frames() {
    let (board, image) = (Board::new(), successor());
    let (file, _) = pack(&board, &image, &[]);
    let (frame, index_end) = (file.len() / 14, index_of(&file).1);
    let (slot, has_changed) = (board.path("slot-a"), AtomicBool::new(false));
    // The running slot changes when slotup asks for the first frame. By then slotup has searched
    // the slots for blocks, but has not yet built a frame from them.
    let server = Server::new(move |request, reply| {
        if request.offset() == Some(index_end) && !has_changed.swap(true, Relaxed) {
            let mut bytes = std::fs::read(&slot).unwrap();
            bytes[12 * FRAME + 5] ^= 1;
            std::fs::write(&slot, bytes).unwrap();
        }
        reply.range(&file, request);
    });
    let log = installs(&board, &image, &server);
    assert!(
        log.contains("a slot has changed") && !log.contains("whole file"),
        "{log}"
    );
    assert!((3 * frame..4 * frame).contains(&server.bytes_sent()));
}

#[test]
fn a_wrong_index_costs_a_whole_download_and_marks_no_image_bad() {
    let image = successor();
    let (file, _) = pack(&Board::new(), &image, &[]);
    let (start, entry) = (index_of(&file).0, 12 + 64 * 8);
    let edit = |edit: &dyn Fn(&mut [u8])| {
        let mut file = file.clone();
        edit(&mut file);
        file
    };
    for (lie, words) in [
        // The index swaps the hashes of two blocks that the running slot has.
        (
            edit(&|file| file[start + 2 * entry + 12..][..16].rotate_left(8)),
            "fetching it again",
        ),
        // The index makes the first frame one byte longer, and the second one byte shorter.
        (
            edit(&|file| {
                (file[start], file[start + entry]) = (file[start] + 1, file[start + entry] - 1)
            }),
            "fetching it again",
        ),
        (
            edit(&|file| file[start + 1] ^= 1),
            "does not match the file's length",
        ),
        (
            edit(&|file| file[start..][..entry].fill(0xff)),
            "the index is damaged",
        ),
        (
            edit(&|file| file["....llllslotup-packed ".len()] = b'9'),
            "newer format",
        ),
    ] {
        let log = installs(&Board::new(), &image, &Server::of(lie));
        assert!(log.contains(words), "{words}: {log}");
    }

    // Only damage to the frames themselves makes the install fail.
    let board = Board::new();
    let damaged = Server::of(edit(&|bytes| bytes[index_of(&file).1 + 100_000] ^= 1));
    board.ask(&upgrade(&[image.entry(&damaged.url("/"))]));
    board.run().exits(1, "does not decode");
    assert_eq!(board.boot(), "a");
}

#[test]
fn fetching_by_ranges_survives_a_link_that_drops_and_a_server_that_stops_sending_ranges() {
    let image = successor();
    let (file, _) = pack(&Board::new(), &image, &[]);
    let copy = file.clone();
    let dropping = Server::new(move |request, reply| {
        let offset = request.offset().unwrap_or(0);
        reply.part(&copy, Some(offset), offset + 100_000);
    });
    assert!(installs(&Board::new(), &image, &dropping).contains("resuming"));
    let fickle = Server::new(move |request, reply| match request.number {
        0 | 1 => reply.range(&file, request),
        _ => reply.whole(200, &file),
    });
    installs(&Board::new(), &image, &fickle);
    assert_eq!(fickle.requests().len(), 3);
}
