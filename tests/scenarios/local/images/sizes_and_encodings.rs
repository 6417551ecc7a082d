//! Tests that images of every size and compression are installed exactly, and that an image with a
//! wrong size or wrong bytes is never armed.

use std::fs::File;

use serde_json::json;

use crate::rig::{Board, Image, Running, SLOT_SIZE, tool, upgrade};

const BOOTS_A: &str = "running a, next a; a good, b bad";

#[test]
fn every_size_arrives_exactly_and_what_follows_it_stays() {
    for slot_size in [SLOT_SIZE, SLOT_SIZE - 77] {
        for size in [1, 511, 4097, 512 << 10, slot_size - 1, slot_size] {
            let (board, mut image) = (Board::new(), Image::sized("v1.32.1", size));
            board.write("slot-b", vec![0xee; slot_size]);
            board.install(&image).ok();
            image.bytes.resize(slot_size, 0xee);
            assert!(board.read("slot-b") == image.bytes, "{size} of {slot_size}");
        }
    }
}

#[test]
fn zstd_is_recognised_by_content_on_standard_input_and_in_several_frames() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let raw = board.write("raw", &image.bytes);
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi";
    let frames = image
        .bytes
        .chunks(400_000)
        .flat_map(|part| zstd::encode_all(part, 1).unwrap());
    let frames = board.write(
        "frames.img",
        [skippable.to_vec(), frames.collect()].concat(),
    );
    tool("zstd", &["-9", "-q", &raw, "-o", &board.path("tool.img")]);
    for file in [raw, frames, board.path("tool.img")] {
        board.write("slot-b", vec![0; SLOT_SIZE]);
        let mut command = board.command(&[
            "install",
            "-",
            "--version",
            "1.32.1",
            "--sha256",
            &image.sha256(),
        ]);
        Running::start(command.stdin(File::open(&file).unwrap()))
            .finish()
            .ok();
        assert!(board.holds("b", &image), "{file}");
    }
    board
        .slotup(&["install", "-", "--version", "1.32.1"])
        .exits(2, "--sha256");
}

#[test]
fn gzip_and_xz_work_in_several_members_and_a_huge_window_is_named() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let install = |compressor: &str, length: isize| {
        let script =
            "(head -c 700000 \"$0\" | $1; tail -c +700001 \"$0\" | $1) | head -c $2 >\"$0.z\"";
        let raw = board.write("raw", &image.bytes);
        tool("sh", &["-c", script, &raw, compressor, &length.to_string()]);
        board.write("slot-b", vec![0; SLOT_SIZE]);
        board.slotup(&["install", &board.path("raw.z"), "--version=1.32.1"])
    };
    for compressor in ["gzip", "xz -9", "xz --check=sha256 -0", "zstd --long=26"] {
        install(compressor, 1 << 30).ok();
        assert!(board.holds("b", &image), "{compressor}");
        install(compressor, -3).exits(1, "truncated");
    }
    for compressor in ["xz --lzma2=preset=0,dict=96MiB", "zstd --long=27"] {
        install(compressor, 1 << 30).exits(1, "window is over 64 MiB");
    }
}

#[test]
fn an_image_that_arrives_wrong_is_marked_bad_and_never_armed() {
    let image = Image::new("v1.32.1");
    let oversized = Image::sized("v1.32.1", SLOT_SIZE + 1);
    // These frames do not say how large they are.
    let streamed = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let mut mangled = zstd::bulk::compress(&image.bytes[..700_000], 1).unwrap();
    mangled.extend(&image.bytes[700_000..]);
    for (file, wanted, size, words, reason) in [
        (
            Image::unhealthy("v1.32.1").bytes,
            &image,
            None,
            "checksum mismatch",
            "ChecksumMismatch",
        ),
        (
            image.bytes[..1_000_000].to_vec(),
            &image,
            None,
            "1000000 raw bytes",
            "ChecksumMismatch",
        ),
        (
            streamed(&image.bytes[..1_000_000]),
            &image,
            Some(1_500_003),
            "too small",
            "SizeMismatch",
        ),
        (
            streamed(&image.bytes),
            &image,
            Some(1_500_002),
            "declared size",
            "SizeMismatch",
        ),
        (
            streamed(&oversized.bytes),
            &oversized,
            None,
            "too large",
            "ImageTooLarge",
        ),
        (
            image.zstd()[..800_000].to_vec(),
            &image,
            None,
            "truncated",
            "CorruptImage",
        ),
        (mangled, &image, None, "does not decode", "CorruptImage"),
    ] {
        let board = Board::new();
        let mut entry = wanted.entry(&board.write("image", file));
        entry["size"] = json!(size);
        board.ask(&upgrade(&[entry]));
        board.run().exits(1, words);
        assert_eq!(board.slot_states(), BOOTS_A, "{words}");
        assert_eq!(board.status()["slots"]["b"]["reason"], reason);
        assert_eq!(
            (board.read("slot-b").len(), board.boot().as_str()),
            (SLOT_SIZE, "a")
        );
        board.untouched_by(|| board.run().exits(1, "is bad"));
    }
}

#[test]
fn a_fault_that_shows_in_the_first_bytes_is_refused_before_the_slot_is_touched() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    board.install(&image).ok();
    let oversized = Image::sized("v1.32.2", SLOT_SIZE + 1);
    let too_large = (SLOT_SIZE + 1).to_string();
    for (bytes, more, words) in [
        (oversized.bytes.clone(), &[][..], "too large"),
        (oversized.zstd(), &[], "too large"),
        (image.bytes.clone(), &["--size", &too_large], "too large"),
        (image.bytes.clone(), &["--size", "1500004"], "too small"),
        (Vec::new(), &[], "empty"),
        (image.zstd()[..200_000].to_vec(), &[], "truncated"),
        (b"\x1f\x8b\x08 and so on".to_vec(), &[], "gzip"),
        (b"\xfd7zXZ\0 and so on".to_vec(), &[], "xz"),
        (b"BZh91AY and so on".to_vec(), &[], "bzip2"),
        (
            b"\n<!DOCTYPE html><title>Log in</title>".to_vec(),
            &[],
            "web page",
        ),
        (
            b"\x28\xb5\x2f\xfd is not followed by a frame".to_vec(),
            &[],
            "zstd",
        ),
    ] {
        let wrong = Image {
            bytes,
            ..oversized.clone()
        };
        board.untouched_by(|| board.install_with(&wrong, more).exits(1, words));
    }
    board.untouched_by(|| {
        board
            .slotup(&["install", "absent", "--version", "1.0.0"])
            .exits(1, "No such file")
    });
}

#[test]
fn a_failed_install_over_an_armed_slot_leaves_it_disarmed() {
    let board = Board::new();
    board.install(&Image::new("v1.32.1")).ok();
    board
        .install_with(&Image::new("v1.32.2"), &["--sha256", &"0".repeat(64)])
        .exits(1, "checksum");
    assert_eq!(
        (board.slot_states().as_str(), board.boot().as_str()),
        (BOOTS_A, "a")
    );
}

#[test]
fn a_slot_that_reads_back_wrong_is_never_armed() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let file = board.write("image", &image.bytes);
    let slot = board.path("slot-b");
    // strace skips the second write to the slot, but reports it as successful.
    let lossy = [
        "strace",
        "-f",
        "-o",
        "/dev/null",
        "-P",
        &slot,
        "-e",
        "inject=pwrite64:retval=524288:when=2",
    ];
    board
        .under(&lossy, &["install", &file, "--version", "1.32.1"])
        .exits(1, "reads back different");
    assert_eq!(board.slot_states(), "running a, next a; a good, b writing");
}
