//! Tests `download.auth` with web servers: which servers get the credentials, and what happens if
//! the file of logins is broken.

use serde_json::json;

use crate::rig::site::with_only;
use crate::rig::{Board, Image, Running, Server, upgrade};

const LOGINS: &str = "etc/slotup/auth.json";

/// Starts a server that requires the user `me` with the password `hush`. For each path, `answer`
/// returns either `Ok` with the file or `Err` with a URL to redirect to.
fn guarded(answer: impl Fn(&str) -> Result<Vec<u8>, String> + Send + Sync + 'static) -> Server {
    Server::new(move |request, reply| match answer(&request.path) {
        _ if !request
            .headers
            .contains("authorization: basic bwu6ahvzaa==\n") =>
        {
            reply.whole(401, b"")
        }
        Ok(file) => reply.range(&file, request),
        Err(target) => _ = reply.head(302, &format!("Location: {target}\r\n")),
    })
}

/// Returns the text of a file of logins that has one entry, for `server`.
fn logins_for(server: &Server) -> String {
    let host = format!("127.0.0.1:{}", server.port());
    format!("{:#}", json!({"auths": {host: {"auth": "bWU6aHVzaA=="}}}))
}

#[test]
fn a_server_gets_its_login_for_catalogs_and_images_and_a_redirect_does_not_pass_it_on() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let mirror = Server::of(image.zstd());
    let target = mirror.url("/");
    let images = guarded(move |_| Err(target.clone()));
    let entry = image.entry(&images.url("/"));
    let catalog = json!({"images": [entry]}).to_string();
    let catalogs = guarded(move |_| Ok(catalog.clone().into()));
    let mut document = upgrade(&[entry]);
    document["spec"]["catalog"] = json!({"url": catalogs.url("/")});
    board.ask(&document);

    let elsewhere = board.write("elsewhere.json", logins_for(&catalogs));
    board.configure(json!({"download": {"auth": elsewhere}}));
    let lack = format!("no entry for {}", images.url(""));
    board.untouched_by(|| board.run().exits(1, &lack));
    assert!(!images.requests()[0].headers.contains("authorization"));

    // This file has both logins, and is saved as on Windows, with a byte order mark and CRLF.
    let both = logins_for(&catalogs).replace("\n  }\n}", ",")
        + logins_for(&images).split_once("\"auths\": {").unwrap().1;
    board.write(
        "elsewhere.json",
        format!("\u{feff}{}", both.replace('\n', "\r\n")),
    );
    board.run().exits(0, "rebooting");
    assert!(board.holds("b", &image));
    assert!(
        mirror
            .requests()
            .iter()
            .all(|it| !it.headers.contains("authorization"))
    );
}

#[test]
fn a_file_that_cannot_be_read_is_named_by_doctor_and_by_a_refusal_and_stops_nothing_else() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (file, sha256) = (image.zstd(), image.sha256());
    let (open, closed) = (Server::of(file.clone()), guarded(move |_| Ok(file.clone())));
    let install = |server: &Server| {
        board.slotup(&[
            "install",
            &server.url("/"),
            "--version=1.32.1",
            "--sha256",
            &sha256,
        ])
    };
    let doctor = || String::from_utf8(board.slotup(&["doctor"]).stdout).unwrap();
    assert!(!doctor().contains("logins"));
    board.write(LOGINS, logins_for(&closed));
    install(&closed).ok();
    assert!(doctor().contains("logins in download.auth: 1"));

    board.write(LOGINS, "{\"auths\": hush");
    let log = install(&closed)
        .exits(1, "auth.json: it is not JSON")
        .log()
        .to_owned();
    assert!(doctor().contains("JSON") && !(log + &doctor()).contains("hush"));
    install(&open).ok();
    board.configure(json!({"download": {"auth": board.path("absent")}}));
    install(&closed).exits(1, "No such file");
}

#[test]
fn no_login_for_loopback_goes_to_a_proxy_and_pack_reads_the_same_file() {
    let (board, file) = (Board::new(), Image::new("v1.32.1").zstd());
    let server = guarded(move |_| Ok(file.clone()));
    let proxy = Server::new(|_, reply| reply.whole(401, b""));
    board.write(LOGINS, logins_for(&server));
    let (url, output) = (server.url("/"), board.path("packed"));
    let pack = [
        "pack",
        &url,
        "--version=1.32.1",
        "--level=1",
        "--output",
        &output,
    ];
    board.slotup(&pack).ok();

    let mut proxied = board.command(&pack);
    let variables = format!("http_proxy={}", proxy.url(""));
    let outcome = Running::start(with_only(&mut proxied, &variables)).finish();
    outcome.exits(1, "401");
    assert!(!proxy.requests()[0].headers.contains("authorization"));

    let local = ["pack", &board.path("slot-a"), "--config=/absent"];
    let outcome = board.slotup(&[&local, &pack[2..]].concat()).ok();
    assert!(outcome.log().contains("going on without it"));
}
