//! Tests images and catalogs that arrive with `Content-Encoding: gzip`.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::local::downloads::faulty_servers::board_wanting;
use crate::rig::{Board, Image, Reply, Request, Server, upgrade};

const GZIP: &str = "Content-Encoding: gzip\r\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Starts an answer whose body has this `encoding` and `length`. If there is a `start`, the answer
/// claims to be the range from there to the end of a file of `total` bytes.
fn begin(reply: &mut Reply, encoding: &str, length: usize, start: Option<usize>, total: usize) {
    let headers = format!("{encoding}Content-Length: {length}\r\n");
    let range =
        start.map(|start| format!("Content-Range: bytes {start}-{}/{total}\r\n", total - 1));
    match range {
        Some(range) => reply.head(206, &(headers + &range)),
        None => reply.head(200, &headers),
    };
}

#[test]
fn a_file_that_is_stored_with_its_encoding_installs_and_resumes_and_is_checked() {
    let image = Image::new("v1.32.1");
    let file = gzip(&image.bytes);
    let server = Server::new(move |request, reply| {
        let start = request.offset().unwrap_or(0);
        begin(reply, GZIP, file.len() - start, Some(start), file.len());
        reply.raw(&file[start..file.len().min(start + 700_000)]);
    });
    let board = board_wanting(&image, &server.url("/os.img.gz"));
    assert!(board.run().ok().log().contains("resuming at byte"));
    assert!(board.holds("b", &image));

    let board = board_wanting(&Image::new("v1.32.2"), &server.url("/os.img.gz"));
    board.run().exits(1, "checksum mismatch");
}

#[test]
fn a_server_that_compresses_on_the_fly_marks_no_image_bad() {
    let image = Image::new("v1.32.1");
    let check = |words: &str, file: Vec<u8>, answer: fn(&Request, &mut Reply, &[u8])| {
        let server = Server::new(move |request, reply| answer(request, reply, &file));
        let board = board_wanting(&image, &server.url("/image"));
        board.configure(json!({"download": {"giveUpAfter": "1s"}}));
        board.run().exits(1, words);
        assert!(!board.slot_states().contains("bad"));
    };
    // This server compresses each range by itself.
    check(
        "Content-Encoding",
        image.bytes.clone(),
        |request, reply, file| {
            let start = request.offset().unwrap_or(0);
            let body = gzip(&file[start..]);
            begin(reply, GZIP, body.len(), Some(start), file.len());
            reply.raw(&body);
        },
    );
    // This server compresses the whole file, and sends ranges of the plain one.
    check(
        "Content-Encoding",
        image.bytes.clone(),
        |request, reply, file| {
            if request.offset().is_some() {
                return reply.range(file, request);
            }
            let body = gzip(file);
            begin(reply, GZIP, body.len(), None, 0);
            reply.raw(&body[..700_000]);
        },
    );
    // This server compresses a file that is compressed already.
    check("zstd inside gzip", image.zstd(), |_, reply, file| {
        let body = gzip(file);
        begin(reply, GZIP, body.len(), None, 0);
        reply.raw(&body);
    });
}

#[test]
fn an_encoded_catalog_is_decoded_within_the_limit_on_its_size() {
    let image = Image::new("v1.32.1");
    let images = Server::of(image.zstd());
    let entry = image.entry(&images.url("/image"));
    let catalog = json!({"images": [entry]}).to_string();
    let padded = catalog.clone() + &" ".repeat(4 << 20);
    for (encoding, body, status, words) in [
        (GZIP, gzip(catalog.as_bytes()), 0, "rebooting"),
        (GZIP, gzip(padded.as_bytes()), 1, "over 4 MiB"),
        (GZIP, catalog.into(), 1, "Content-Encoding: gzip"),
        (
            "Content-Encoding: br\r\n",
            vec![0],
            1,
            "Content-Encoding: br",
        ),
    ] {
        let server = Server::new(move |_, reply| {
            begin(reply, encoding, body.len(), None, 0);
            reply.raw(&body);
        });
        let (board, mut document) = (Board::new(), upgrade(std::slice::from_ref(&entry)));
        document["spec"]["catalog"] = json!({"url": server.url("/catalog.yaml")});
        board.ask(&document);
        board.run().exits(status, words);
    }
}
