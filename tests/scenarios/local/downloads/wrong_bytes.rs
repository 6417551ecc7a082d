//! Tests downloads that deliver wrong bytes, such as a flipped bit or a captive portal's page.
//! slotup marks an image as bad only if it is wrong in the same way twice.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crate::local::downloads::faulty_servers::board_wanting;
use crate::local::images::packed::pack;
use crate::rig::{Board, Image, Reply, Server, upgrade};

/// Returns `image` in three forms: raw, compressed by zstd with a checksum, and packed.
fn forms(image: &Image) -> [Vec<u8>; 3] {
    let mut compressor = zstd::bulk::Compressor::new(1).unwrap();
    compressor.include_checksum(true).unwrap();
    let checked = compressor.compress(&image.bytes).unwrap();
    [
        image.bytes.clone(),
        checked,
        pack(&Board::new(), image, &[]).0,
    ]
}

/// Starts a server that flips one bit of `file`. `place` gets the number of the download, counted
/// from 1, and returns the offset of the byte to damage, if any.
fn flipping(
    file: Vec<u8>,
    place: impl Fn(usize) -> Option<usize> + Send + Sync + 'static,
) -> Server {
    let downloads = AtomicUsize::new(0);
    Server::new(move |request, reply| {
        downloads.fetch_add(request.offset().is_none().into(), Relaxed);
        let mut file = file.clone();
        if let Some(offset) = place(downloads.load(Relaxed)) {
            file[offset] ^= 4;
        }
        reply.range(&file, request);
    })
}

#[test]
fn a_bit_that_flips_once_costs_a_second_download_that_bypasses_caches() {
    let image = Image::new("v1.32.1");
    for file in forms(&image) {
        for offset in [1, 20_000, 900_000] {
            let server = flipping(file.clone(), move |count| (count == 1).then_some(offset));
            let board = board_wanting(&image, &server.url("/image"));
            board.run().exits(0, "rebooting");
            assert!(board.holds("b", &image));
            assert_eq!(server.downloads(), 2, "{offset}");
            let asks_anew = |index: usize| server.requests()[index].headers.contains("no-cache");
            assert!(!asks_anew(0) && asks_anew(server.requests().len() - 1));
        }
    }
}

#[test]
fn an_image_is_marked_bad_only_if_the_damage_is_the_same_each_time() {
    let image = Image::new("v1.32.1");
    for file in forms(&image) {
        let server = flipping(file.clone(), |count| Some(900_000 + count));
        let board = board_wanting(&image, &server.url("/image"));
        board.run().exits(75, "differently each time");
        assert_eq!(board.slot_states(), "running a, next a; a good, b writing");

        let server = flipping(file, |_| Some(900_000));
        let board = board_wanting(&image, &server.url("/image"));
        board.run().exits(1, "SHA-256");
        assert_eq!(board.slot_states(), "running a, next a; a good, b bad");
        // A packed image is first fetched by its index, which may fail in another way than a whole
        // download does. It may therefore take a third download.
        let downloads = server.downloads();
        assert!(matches!(downloads, 2 | 3));
        board.run().exits(1, "is bad");
        assert_eq!(server.downloads(), downloads);
    }
}

#[test]
fn the_same_wrong_size_with_other_bytes_or_an_empty_retry_marks_no_image_bad() {
    let image = Image::new("v1.32.1");
    for is_then_empty in [false, true] {
        let (bytes, downloads) = (image.bytes.clone(), AtomicUsize::new(0));
        let server = Server::new(move |request, reply| {
            downloads.fetch_add(request.offset().is_none().into(), Relaxed);
            match downloads.load(Relaxed) {
                2.. if is_then_empty => reply.whole(200, b""),
                count => {
                    let longer = [&bytes[..], &[count as u8]].concat();
                    reply.range(&zstd::encode_all(&longer[..], 1).unwrap(), request);
                }
            }
        });
        let (board, mut entry) = (Board::new(), image.entry(&server.url("/")));
        entry["size"] = image.bytes.len().into();
        board.ask(&upgrade(&[entry]));
        board.run().exits(75, "");
        assert_eq!(board.slot_states(), "running a, next a; a good, b writing");
    }
}

#[test]
fn a_bit_that_flips_once_in_a_packed_images_header_does_not_spoil_the_install() {
    let image = Image::new("v1.32.1");
    let [.., file] = forms(&image);
    let text = String::from_utf8_lossy(&file[8..200]).into_owned();
    for key in ["version=v", "size=", "sha256="] {
        let offset = 8 + text.find(key).unwrap() + key.len();
        let server = flipping(file.clone(), move |count| (count == 1).then_some(offset));
        let outcome = Board::new().slotup(&["install", &server.url("/")]);
        outcome.exits(0, "armed v1.32.1");
    }
}

/// Answers with a captive portal's login page. `variant`, from 0 to 3, chooses whether the answer
/// has a `Content-Type`, and how it gives its length.
fn portal(reply: &mut Reply, variant: usize) {
    let page = format!("<!-- -->\n<HTML>{}</HTML>", "log in ".repeat(9000));
    let (length, html) = (page.len(), "Content-Type: text/html\r\n");
    let chunked = format!("{length:x}\r\n{page}\r\n0\r\n\r\n");
    match variant {
        0 => reply.head(200, &format!("{html}Transfer-Encoding: chunked\r\n")),
        1 => reply.head(200, "Transfer-Encoding: chunked\r\n"),
        2 => reply.head(200, &format!("{html}Content-Length: {length}\r\n")),
        _ => reply.head(200, ""),
    }
    .raw(if variant < 2 { &chunked } else { &page }.as_bytes());
}

#[test]
fn a_portals_page_in_answer_to_any_one_request_is_never_taken_for_the_image() {
    let image = Image::new("v1.32.1");
    for file in forms(&image) {
        for (number, variant) in (0..2).flat_map(|number| (0..4).map(move |it| (number, it))) {
            let file = file.clone();
            let server = Server::new(move |request, reply| match request.number == number {
                true => portal(reply, variant),
                false => reply.range(&file, request),
            });
            let board = board_wanting(&image, &server.url("/image"));
            let log = board.run().exits(0, "rebooting").log().to_owned();
            assert!(!log.contains("fetching it again"), "{log}");
        }
    }
}

#[test]
fn a_portal_that_never_goes_away_marks_no_image_bad() {
    let image = Image::new("v1.32.1");
    for (from, status) in [(0, 1), (1, 75)] {
        let file = image.zstd();
        let server = Server::new(move |request, reply| match request.number >= from {
            true => portal(reply, 0),
            false => reply.range(&file, request),
        });
        let board = board_wanting(&image, &server.url("/image"));
        board.untouched_by(|| board.run().exits(status, "web page"));
    }
}

#[test]
fn a_server_that_asks_for_a_pause_gets_it() {
    let image = Image::new("v1.32.1");
    let by_its_clock = "Date: Thu, 01 Jan 2015 00:00:00 GMT\r\n\
                        Retry-After: Thu, 01 Jan 2015 00:00:04 GMT\r\n";
    for (status, headers) in [(429, "Retry-After: 4\r\n"), (503, by_its_clock)] {
        let (file, asked) = (image.zstd(), std::sync::OnceLock::new());
        let server = Server::new(move |request, reply| {
            match asked.get_or_init(Instant::now).elapsed().as_secs() {
                ..4 => _ = reply.head(status, headers),
                _ => reply.range(&file, request),
            }
        });
        let (url, sha256) = (server.url("/"), image.sha256());
        let install = ["install", &url, "--version=1.32.1", "--sha256", &sha256];
        Board::new().slotup(&install).ok();
        assert_eq!(server.downloads(), 2);
    }

    let server = Server::new(|_, reply| _ = reply.head(429, "Retry-After: 600\r\n"));
    let board = board_wanting(&image, &server.url("/"));
    board.run().exits(75, "a pause of");
    assert_eq!(server.requests().len(), 1);
}
