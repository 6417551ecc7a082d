//! Tests downloads from servers that misbehave, for example by dropping the connection, stalling or
//! ignoring `Range`.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::rig::{Board, Image, Reply, Request, Server, tool, upgrade};

/// The offset at which a faulty server cuts its answer short.
const DROP_AT: usize = 700_001;

/// Returns a board with short download timeouts, whose OSUpgrade asks for `image` at `url`.
pub fn board_wanting(image: &Image, url: &str) -> Board {
    let board = Board::new();
    board.configure(json!({"download": {"stallTimeout": "2s", "giveUpAfter": "3s"}}));
    board.ask(&upgrade(&[image.entry(url)]));
    board
}

/// Installs an image from a server that answers with `handler`, once compressed and once raw, and
/// asserts that the slot holds it each time. Returns the offset of each request for the raw file.
fn install_through(handler: fn(&Request, &mut Reply, &[u8])) -> Vec<Option<usize>> {
    let image = Image::new("v1.32.1");
    let [_, offsets] = [image.zstd(), image.bytes.clone()].map(|file| {
        let server = Server::new(move |request, reply| handler(request, reply, &file));
        let board = board_wanting(&image, &server.url("/image"));
        board.run().ok();
        assert!(board.holds("b", &image));
        server.requests().iter().map(Request::offset).collect()
    });
    offsets
}

#[test]
fn a_link_that_keeps_dropping_resumes_each_time() {
    let offsets = install_through(|request, reply, file| {
        reply.part(
            file,
            request.offset(),
            request.offset().unwrap_or(0) + 400_000,
        );
    });
    assert_eq!(
        offsets,
        [None, Some(400_000), Some(800_000), Some(1_200_000)]
    );
}

#[test]
fn a_server_may_answer_range_with_the_whole_file() {
    let offsets = install_through(|request, reply, file| {
        reply.part(
            file,
            None,
            if request.number == 0 {
                DROP_AT
            } else {
                usize::MAX
            },
        );
    });
    assert_eq!(offsets, [None, Some(DROP_AT)]);
}

#[test]
fn a_server_may_answer_range_from_an_earlier_offset() {
    let offsets = install_through(|request, reply, file| match request.offset() {
        None => _ = reply.part(file, None, DROP_AT),
        Some(offset) => _ = reply.part(file, Some(offset - 1000), usize::MAX),
    });
    assert_eq!(offsets, [None, Some(DROP_AT)]);
}

#[test]
fn a_server_that_answers_range_from_a_later_offset_is_asked_for_it_all() {
    let offsets = install_through(|request, reply, file| match request.number {
        0 => _ = reply.part(file, None, DROP_AT),
        _ => {
            _ = reply.part(
                file,
                request.offset().map(|offset| offset + 1000),
                usize::MAX,
            )
        }
    });
    assert_eq!(offsets, [None, Some(DROP_AT), None]);
}

#[test]
fn a_server_may_refuse_any_range_or_not_know_the_total() {
    let offsets =
        install_through(
            |request, reply, file| match request.headers.contains("range:") {
                true => reply.whole(501, b""),
                false => reply.whole(200, file),
            },
        );
    assert_eq!(offsets, [None, None]);
    install_through(|request, reply, file| match request.offset().unwrap_or(0) {
        start if start == file.len() => reply.whole(416, b""),
        start => {
            let end = file.len().min(start + DROP_AT);
            let range = format!("Content-Range: bytes {start}-{}/*\r\n", end - 1);
            reply.head(206, &range).raw(&file[start..end]);
        }
    });
}

#[test]
fn a_stalled_connection_is_closed_and_the_download_resumed() {
    let offsets = install_through(|request, reply, file| match request.number {
        0 => reply.part(file, None, DROP_AT).stall(),
        _ => _ = reply.part(file, request.offset(), usize::MAX),
    });
    assert_eq!(offsets, [None, Some(DROP_AT)]);
}

#[test]
fn a_server_that_only_trickles_is_waited_for() {
    let offsets = install_through(|_, reply, file| {
        reply.part(file, None, 0);
        for byte in file[..16].chunks(1) {
            reply.raw(byte);
            sleep(Duration::from_millis(250));
        }
        reply.raw(&file[16..]);
    });
    assert_eq!(offsets, [None]);
}

#[test]
fn a_body_without_a_length_is_not_taken_for_complete_when_it_is_cut() {
    install_through(|request, reply, file| {
        reply.head(200, "").raw(
            &file[..if request.number == 0 {
                DROP_AT
            } else {
                file.len()
            }],
        );
    });
}

#[test]
fn a_server_that_sends_no_length_may_go_away_after_the_last_byte() {
    install_through(|request, reply, file| {
        if request.number == 0 {
            reply.head(200, "").raw(file);
        }
    });
}

#[test]
fn a_download_succeeds_through_a_503_a_redirect_and_chunked_encoding() {
    let offsets =
        install_through(
            |request, reply, file| match (request.number, request.path.as_str()) {
                (0, _) => reply.whole(503, b"busy"),
                (_, "/image") => _ = reply.head(302, "Location: /mirror\r\nContent-Length: 0\r\n"),
                _ => {
                    reply.head(200, "Transfer-Encoding: chunked\r\n");
                    reply
                        .raw(format!("{:x}\r\n", file.len()).as_bytes())
                        .raw(file)
                        .raw(b"\r\n0\r\n\r\n");
                }
            },
        );
    assert_eq!(offsets.len(), 3);
}

#[test]
fn a_dropped_connection_followed_by_404_fails_without_marking_the_image_bad() {
    let image = Image::new("v1.32.1");
    let file = image.bytes.clone();
    let server = Server::new(move |request, reply| match request.number {
        0 => _ = reply.part(&file, None, DROP_AT),
        _ => reply.whole(404, b""),
    });
    let board = board_wanting(&image, &server.url("/image"));
    board.run().exits(1, "404");
    assert_eq!(board.slot_states(), "running a, next a; a good, b writing");
    board.ask_for(&image);
    board.run().exits(0, "rebooting");
}

#[test]
fn a_content_encoding_is_refused_and_named() {
    let server = Server::new(|_, reply| {
        _ = reply
            .head(200, "Content-Encoding: gzip\r\n")
            .raw(b"\x1f\x8b\x08")
    });
    let board = board_wanting(&Image::new("v1.32.1"), &server.url("/image"));
    board.untouched_by(|| board.run().exits(1, "Content-Encoding: gzip"));
    assert!(
        server.requests()[0]
            .headers
            .contains("accept-encoding: identity")
    );
}

#[test]
fn the_secrets_in_a_url_reach_the_server_and_not_the_log() {
    let server = Server::new(|_, reply| reply.whole(403, b""));
    let url = server
        .url("/image?signature=hush")
        .replace("//", "//me:hush@");
    let board = board_wanting(&Image::new("v1.32.1"), &url);
    assert!(!board.run().exits(1, "403").log().contains("hush"));
    let request = &server.requests()[0];
    assert!(request.path.ends_with("=hush") && request.headers.contains("authorization: basic"));
}

#[test]
fn credentials_in_a_url_are_decoded_and_follow_the_same_redirects_as_with_curl() {
    let image = Image::new("v1.32.1");
    let elsewhere = Server::of(image.zstd());
    let away = elsewhere.url("/x");
    let server = Server::new(move |request, reply| {
        let next = match request.path.as_str() {
            "/a/b" => "../c d",
            _ => &away,
        };
        reply.head(307, &format!("Location: {next}\r\nContent-Length: 0\r\n"));
    });
    let url = server.url("/a/b").replace("//", "//me%40site:p%2F%3A%fc@");
    let seen = |skipped: usize| {
        let requests = [
            &server.requests()[2 * skipped..][..2],
            &elsewhere.requests()[skipped..][..1],
        ]
        .concat();
        let login = |headers: &str| {
            Some(
                headers
                    .split_once("authorization")?
                    .1
                    .lines()
                    .next()?
                    .to_owned(),
            )
        };
        requests
            .iter()
            .map(|it| (it.path.replace('+', "%20"), login(&it.headers)))
            .collect::<Vec<_>>()
    };
    tool("curl", &["-qfsSL", "-o", "/dev/null", &url]);
    board_wanting(&image, &url).run().ok();
    assert_eq!(seen(1), seen(0));
    assert!(seen(1)[1].1.is_some() && seen(1)[2].1.is_none());
}

/// Starts an HTTPS server for `file`, with a self-signed certificate that is valid from `year` on.
/// Returns the server and the certificate as PEM.
pub fn https_server(year: i32, file: Vec<u8>) -> (Server, String) {
    let mut parameters =
        rcgen::CertificateParams::new(["127.0.0.1", "images.test"].map(String::from)).unwrap();
    parameters.not_before = rcgen::date_time_ymd(year, 1, 1);
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate = parameters.self_signed(&key).unwrap();
    #[allow(deprecated)] // It picks ring, which slotup links.
    let tls = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(
            vec![certificate.der().clone()],
            key.serialize_der().try_into().unwrap(),
        );
    let file = Arc::new(file);
    (
        Server::start(Some(tls.unwrap()), move |_, reply| reply.whole(200, &file)),
        certificate.pem(),
    )
}

#[test]
fn a_certificate_that_is_not_yet_valid_points_to_the_clock_and_marks_no_image_bad() {
    let image = Image::new("v1.32.1");
    let (future, future_pem) = https_server(3000, image.zstd());
    let (present, present_pem) = https_server(2000, image.zstd());
    let board = board_wanting(&image, &present.url("/image"));
    board.untouched_by(|| {
        board
            .spawn_run(&["--wait", "0s"])
            .finish()
            .exits(75, "trusted CA")
    });

    board.configure(
        json!({"download": {"caFile": board.write("ca.pem", future_pem + &present_pem)}}),
    );
    board.ask(&upgrade(&[image.entry(&future.url("/image"))]));
    let outcome = board.untouched_by(|| {
        board
            .spawn_run(&["--wait", "2s"])
            .finish()
            .exits(75, "clock")
    });
    assert!(outcome.log().contains("trying again"));

    board.ask(&upgrade(&[image.entry(&present.url("/image"))]));
    board.run().ok();
    assert!(board.holds("b", &image));
}
