//! Tests which login a registry gets when it refuses a request, and what slotup then reports.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{LOGINS, install, pushed};
use crate::rig::registry::{Access, LOGIN, Registry};
use crate::rig::{Board, Cluster, Image, Server, upgrade};

#[test]
fn a_login_whose_key_is_a_url_with_a_path_serves_the_whole_registry_as_with_oras() {
    for access in [Access::Basic, Access::Token("127.0.0.1")] {
        let registry = Registry::start(access);
        let (board, _) = pushed(&registry, "os:v1");
        let list = |key: String| {
            let login = json!({"auth": BASE64_STANDARD.encode(LOGIN)});
            board.write(LOGINS, json!({"auths": {key: login}}).to_string())
        };
        let logins = list(format!("https://{}/path/", registry.host));
        registry.manifest("os:v1", &logins);
        install(&board, &registry.url("os:v1")).ok();

        list(format!("{}/team", registry.host));
        install(&board, &registry.url("os:v1")).exits(1, "that covers this path");
    }
}

#[test]
fn a_web_server_gets_its_login_only_below_the_path_of_the_key() {
    let board = Board::new();
    let server = Server::new(|_, reply| _ = reply.head(401, "WWW-Authenticate: Basic realm=x\r\n"));
    let logins = json!({server.url("/private/"): {"auth": "bWU6aHVzaA=="}});
    board.write(LOGINS, json!({"auths": logins}).to_string());
    let as_registry = format!("oci+{}", server.url("/os:v1"));
    for url in [server.url("/v2/os/manifests/v1"), as_registry] {
        install(&board, &url).exits(1, "that covers this path");
    }
    let requests = server.requests();
    assert!(
        requests
            .iter()
            .all(|it| !it.headers.contains("authorization"))
    );
}

#[test]
fn the_words_of_a_refusal_are_in_the_nodes_status() {
    let (registry, board) = (Registry::start(Access::Open), Board::new());
    let cluster = Cluster::with(&board);
    let entry = Image::new("v1.32.1").entry(&registry.url("os:absent"));
    cluster.apply(&upgrade(&[entry]));
    board.slotup(&["run"]).exits(1, "MANIFEST_UNKNOWN");
    let status = cluster.status().to_string();
    assert!(status.contains("manifest unknown"), "{status}");
}

#[test]
fn the_words_of_a_refusal_are_short_and_printable_and_hold_no_secret() {
    let words = "no\n\x1b[2J me:hush bWU6aHVzaA== t0ken https://store/x?signature=s3cret ";
    let error = json!({"code": "DENIED", "message": words.to_owned() + &"long ".repeat(1000)});
    let body = json!({"errors": [error]}).to_string();
    let refusal = body.clone();
    let tokens = Server::new(
        move |request, reply| match request.path.contains("closed") {
            true => reply.whole(403, refusal.replace("t0ken", "").as_bytes()),
            false => reply.whole(200, br#"{"token": "t0ken"}"#),
        },
    );
    let realm = tokens.url("/token");
    let challenge = format!("WWW-Authenticate: Bearer realm=\"{realm}\"\r\n");
    let registry = Server::new(move |request, reply| {
        match request.path.split('/').nth(2).unwrap() {
            _ if !request.headers.contains("bearer") => reply.head(401, &challenge),
            "busy" => reply.head(429, "Retry-After: 600\r\n").raw(body.as_bytes()),
            _ => reply.head(404, "").raw(body.as_bytes()),
        };
    });
    let board = Board::new();
    let logins = json!({registry.url(""): {"auth": "bWU6aHVzaA=="}});
    board.write(LOGINS, json!({"auths": logins}).to_string());
    for (name, status) in [("absent", 1), ("busy", 75), ("closed", 1)] {
        let url = format!("oci+{}", registry.url(&format!("/{name}:v1")));
        let outcome = install(&board, &url).exits(status, r"DENIED: no\n\u{1b}[2J");
        let log = outcome.log();
        let secrets = ["bWU6", "t0ken", "s3cret"];
        assert!(!secrets.iter().any(|it| log.contains(it)), "{log}");
        assert!(log.len() < 1000, "{log}");
    }
}
