//! Tests the limits on input. slotup has to refuse input that is too large or never ends, name the
//! limit, and stay within 128 MiB of memory. A password in a mistyped URL has to stay hidden.

use std::sync::Arc;

use serde_json::json;

use crate::rig::{Board, Image, Outcome, Running, Server, eventually, upgrade};

const CAP: [&str; 2] = ["prlimit", "--data=134217728"];

/// Runs slotup with its memory limited to 128 MiB.
fn capped(board: &Board, arguments: &[&str]) -> Outcome {
    board.under(&CAP, arguments)
}

/// Starts a server that sends `start`, and then repeats `filler` for ever.
fn endless(start: &'static [u8], filler: Vec<u8>) -> Server {
    Server::new(move |_, reply| reply.head(200, "").raw(start).endlessly(&filler))
}

#[test]
fn a_document_past_a_limit_is_refused_and_the_limit_is_named() {
    let board = Board::new();
    let laughs: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1))
        .collect();
    // Each of these anchors keeps its own copy of the string and of the numbers.
    let anchors: String = (0..12).map(|n| format!("&a{n} [")).collect();
    let escaped = format!("\"\\n{}\",", "x".repeat(3 << 20));
    for (text, words) in [
        ("#".repeat(5 << 20), "over 4 MiB"),
        ("[".repeat(1 << 20), "recursion limit"),
        ("- ".repeat(100_000), "12 levels"),
        (format!("[{}]", "0,".repeat(1 << 20)), "65,000 values"),
        (format!("a0: &a0 x\n{laughs}"), "past a limit"),
        (anchors + &escaped + &"0,".repeat(100_000), "65,000 values"),
        (
            format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(999)),
            "4 MiB of text",
        ),
    ] {
        let file = board.write("huge.yaml", text);
        let mut document = upgrade(&[Image::new("v1.32.1").entry("")]);
        document["spec"]["catalog"] = json!({"url": file});
        board.ask(&document);
        capped(&board, &["run", "--from", &board.path("upgrade.yaml")]).exits(1, words);
        capped(&board, &["run", "--from", &file]).exits(1, words);
        capped(&board, &["--config", &file, "doctor"]).exits(2, words);
    }
    let url = endless(b"", vec![b'#'; 4096]).url("/");
    capped(&board, &["run", "--wait=0s", "--from", &url]).exits(75, "over 4 MiB");
}

#[test]
fn an_image_past_a_limit_is_refused_and_the_limit_is_named() {
    let (board, digest) = (Board::new(), "0".repeat(64));
    let redirect_loop =
        Server::new(|_, reply| _ = reply.head(302, "Location: /\r\nContent-Length: 0\r\n"));
    let zeros = endless(b"", zstd::bulk::compress(&vec![0; 1 << 20], 1).unwrap());
    let skippable_frames = endless(
        b"",
        [&b"\x50\x2a\x4d\x18\0\0\x01\0"[..], &[0; 1 << 16]].concat(),
    );
    // This is the header of a zstd frame that asks for a window of 2 GiB.
    let huge_window = endless(b"\x28\xb5\x2f\xfd\x00\xa8", vec![0; 4096]);
    for (server, status, words) in [
        (redirect_loop, 75, "redirects"),
        (zeros, 1, "too large"),
        (skippable_frames, 1, "decode to nothing"),
        (huge_window, 1, "over 64 MiB"),
    ] {
        let arguments = [
            "install",
            &server.url("/"),
            "--version=1.0.0",
            "--sha256",
            &digest,
        ];
        capped(&board, &arguments).exits(status, words);
        assert_eq!(board.boot(), "a");
    }

    let image = Image::new("v1.32.1");
    let label = format!(
        "slotup-packed 1\nversion=1.0.0\ncompatible=\nsize=1500003\nsha256={}\n\n",
        image.sha256()
    );
    let mut file = [&b"\x5b\x2a\x4d\x18\0\0\x10\x02"[..], label.as_bytes()].concat();
    file.resize(8 + (33 << 20), 0xff);
    let url = Server::of([file, image.zstd()].concat()).url("/");
    assert!(
        capped(&board, &["install", &url])
            .ok()
            .log()
            .contains("the index is over 32 MiB")
    );
}

#[test]
fn endless_output_from_an_apiserver_or_a_hook_is_cut_off() {
    let board = Board::new();
    let server = Server::new(|request, reply| match request.path.contains("limit=") {
        true => reply.whole(200, br#"{"items": []}"#),
        false => reply.head(200, "").endlessly(&[b' '; 4096]),
    });
    let cluster = json!({"name": "c", "cluster": {"server": server.url("")}});
    let kubeconfig =
        json!({"clusters": [cluster], "contexts": [{"name": "c", "context": {"cluster": "c"}}]});
    board.write("etc/kubernetes/kubelet.conf", kubeconfig.to_string());
    board.write("proc/sys/kernel/hostname", "node-1");
    let slotup = board.command(&["run", "--watch"]);
    let mut command = std::process::Command::new(CAP[0]);
    command
        .arg(CAP[1])
        .arg(slotup.get_program())
        .args(slotup.get_args());
    let run = Running::start(command.env("SLOTUP_LOG", "debug"));
    run.until("is over 16 MiB")
        .until("a line of the watch is over 4 MiB")
        .terminate()
        .ok();

    board.hook(
        "pre-install.d/chatty",
        "head -c 300M /dev/zero | tr '\\0' x; exit 1",
    );
    let install = ["install", &board.write("image", "x"), "--version=1.0.0"];
    assert!(capped(&board, &install).exits(1, "chatty").log().len() < 2 << 20);
}

#[test]
fn a_document_just_under_4_mib_cannot_exhaust_the_memory() {
    let board = Board::new();
    let words = "a ".repeat(2_000_000);
    for catalog in [
        format!("images: [{{version: {words}}}]"),
        format!("blocked: [\"{words}\"]\nimages: []"),
    ] {
        let mut document = upgrade(&[Image::new("v1.32.1").entry("")]);
        document["spec"]["catalog"] = json!({"url": board.write("catalog.yaml", catalog)});
        board.ask(&document);
        capped(&board, &["run", "--from", &board.path("upgrade.yaml")]).exits(1, "over 1 MiB long");
    }
    let manifest = format!("{{\"layers\": [{}{{}}]}}", "{\"\":0},".repeat(590_000));
    let url = Server::of(manifest.into())
        .url("/os:v1")
        .replace("http", "oci+http");
    capped(&board, &["install", &url]).exits(1, "over 65,000 values");
}

/// Each server sends the start of an answer, and then one piece every 20 ms until slotup hangs up.
#[test]
fn a_server_that_trickles_is_given_up_and_leaves_no_connection() {
    let board = Board::new();
    board.configure(json!({"download": {"stallTimeout": "1s", "giveUpAfter": "2s"}}));
    let digest = format!("--sha256={}", "0".repeat(64));
    let trickles = [
        ("HTTP/1.1 200 X\r\nX: ", "x"),
        ("", "HTTP/1.1 102 Processing\r\n\r\n"),
        ("HTTP/1.1 200 X\r\nContent-Length: 4000000\r\n\r\n", " "),
        (
            "HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n \r\n0\r\n",
            "x",
        ),
    ];
    std::thread::scope(|scope| {
        for (start, piece) in trickles {
            let (board, digest) = (&board, &digest);
            scope.spawn(move || {
                let open = Arc::new(());
                let counted = open.clone();
                let server = Server::new(move |_, reply| {
                    let _connection = counted.clone();
                    reply.raw(start.as_bytes()).slowly(piece.as_bytes());
                });
                let (own, registry) = (
                    Board::new(),
                    server.url("/os:v1").replace("http", "oci+http"),
                );
                let config = ["--config", &board.path("etc/slotup/config.yaml")];
                own.slotup(&[&config[..], &["install", &registry]].concat())
                    .exits(75, "");
                own.slotup(
                    &[
                        &config[..],
                        &["install", &server.url("/"), "--version=1.0.0", digest],
                    ]
                    .concat(),
                )
                .exits(75, "");
                let resident = own.spawn(
                    &[&config[..], &["run", "--watch", "--from", &server.url("/")]].concat(),
                );
                let _resident = resident.until("warning");
                eventually("each connection has ended", || {
                    Arc::strong_count(&open) == 2
                });
            });
        }
    });
}

#[test]
fn a_mistyped_url_shows_no_password() {
    let board = Board::new();
    for url in [
        "http:/me:hush@host/i",
        "https:me:hush@host/i?hush",
        "me:hush@host/i",
        "oci:/me:hush@host/os:v1",
    ] {
        for arguments in [
            &["install", url][..],
            &["run", "--from", url],
            &["status", url],
        ] {
            let outcome = board.slotup(arguments);
            assert!(
                outcome.stderr.contains("host/") && !outcome.stderr.contains("hush"),
                "{}",
                outcome.stderr
            );
        }
    }
}
