//! Tests `oci://` URLs against the real docker-registry and oras.

mod artifacts;
mod refusals;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::local::images::deltas::{DELTA, Release};
use crate::local::images::packed::pack;
use crate::rig::registry::{Access, LOGIN, REFRESH_TOKEN, Registry};
use crate::rig::{Board, Cluster, Image, Outcome, Server, upgrade};

const LOGINS: &str = "etc/slotup/auth.json";

fn trust(board: &Board, registry: &Registry) {
    board.configure(json!({"download": {"caFile": registry.certificate()}}));
}

fn by_catalog(entry: &Value, url: &str) -> Value {
    let mut document = upgrade(std::slice::from_ref(entry));
    document["spec"]["catalog"] = json!({"url": url});
    document
}

/// Pushes a packed image to the registry under `name`. Returns a board that trusts the registry's
/// certificate, and the image.
fn pushed(registry: &Registry, name: &str) -> (Board, Image) {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 300_000));
    pack(&board, &image, &[]);
    registry.push(name, &board.path(""), &["packed.zst"]);
    trust(&board, registry);
    (board, image)
}

/// Runs `slotup install`, and checks that its log shows no password.
fn install(board: &Board, url: &str) -> Outcome {
    let outcome = board.slotup(&["install", url]);
    assert!(!outcome.stderr.contains("p@ss") && !outcome.stderr.contains("hush"));
    outcome
}

#[test]
fn a_catalog_an_image_and_its_delta_come_from_a_registry_with_each_kind_of_access() {
    for access in [
        Access::Open,
        Access::Basic,
        Access::Token("127.0.0.1"),
        Access::TokenAndRedirect,
    ] {
        let registry = Registry::start(access);
        let release = Release::rebuilt(&["--url", &registry.url("site/os:v1.32.1")]);
        let (board, folder) = (&release.board, release.board.path(""));
        registry.push("site/os:v1.32.1", &folder, &[DELTA, "packed.zst"]);
        board.write(
            "catalog.yaml",
            json!({"images": [release.entry]}).to_string(),
        );
        registry.push("site/os:catalog", &folder, &["catalog.yaml"]);
        trust(board, &registry);
        board.ask(&by_catalog(
            &release.entry,
            &registry.url("site/os:catalog"),
        ));
        if !matches!(access, Access::Open) {
            board.untouched_by(|| board.run().exits(1, "download.auth has no entry for"));
            registry.log_in(&board.path(LOGINS));
        }

        board.overwrite("slot-a", 1 << 16, b"damage");
        let log = release.installs();
        assert!(
            log.contains("using the delta") && log.contains("does not come out right"),
            "{log}"
        );
        let fetched = registry.bytes_sent() + registry.storage.bytes_sent();
        assert!((release.delta.len()..release.packed.len() / 10).contains(&fetched));
        let redirected = registry.storage.requests();
        let ours: Vec<_> = redirected
            .iter()
            .filter(|it| it.headers.contains("slotup/"))
            .collect();
        assert_eq!(ours.is_empty(), !matches!(access, Access::TokenAndRedirect));
        assert!(ours.iter().all(|it| !it.headers.contains("authorization")));
    }
}

#[test]
fn a_cluster_takes_a_catalog_in_a_registry() {
    let registry = Registry::start(Access::Open);
    let (board, image) = pushed(&registry, "os:v1");
    let cluster = Cluster::with(&board);
    let entry = image.entry(&registry.url("os:v1"));
    board.write("catalog.yaml", json!({"images": [entry]}).to_string());
    let digest = registry.push("os:catalog", &board.path(""), &["catalog.yaml"]);
    cluster.apply(&by_catalog(&entry, &registry.url(&format!("os@{digest}"))));
    board.slotup(&["run"]).exits(0, "rebooting");
    assert!(board.holds("b", &image));
}

#[test]
fn what_is_not_one_file_is_refused_by_name() {
    let registry = Registry::start(Access::Open);
    let (board, image) = pushed(&registry, "os:v1");
    board.write("notes/a b.txt", "text");
    let folder = board.path("");
    registry.push("os:two", &folder, &["notes/a b.txt", "packed.zst"]);
    registry.push("os:folder", &folder, &["notes"]);
    let absent = format!("os@sha256:{}", "0".repeat(64));
    board.untouched_by(|| {
        for (name, status, words) in [
            ("os:two", 1, "it holds notes/a b.txt, packed.zst; name one"),
            ("os:two#other", 1, "no such file, only notes"),
            ("os:two#a%20b.txt", 2, "is not packed"),
            ("os:folder", 1, "it holds a folder"),
            ("os:v2", 1, "404"),
            (&absent, 1, "404"),
            ("os", 2, "is not oci://HOST/REPOSITORY:TAG"),
        ] {
            install(&board, &registry.url(name)).exits(status, words);
        }
    });
    board.write("notes/packed.zst", "text");
    let digest = registry.push("os:twins", &folder, &["notes/packed.zst", "packed.zst"]);
    let pinned = install(&board, &registry.url(&format!("os@{digest}#packed.zst")));
    pinned.ok();
    let plain = format!("oci+http://{}/os:two#packed.zst", registry.host);
    install(&board, &plain).ok();
    assert!(board.holds("b", &image));
}

#[test]
fn each_kind_of_login_works_and_a_wrong_one_is_named() {
    let registry = Registry::start(Access::Token("127.0.0.1"));
    let (board, _) = pushed(&registry, "os:v1");
    registry.push("public:v1", &board.path(""), &["packed.zst"]);
    install(&board, &registry.url("public:v1")).ok();
    let (user, password) = LOGIN.split_once(':').unwrap();
    for (login, status, words) in [
        (json!({"username": user, "password": password}), 0, "armed"),
        (
            json!({"auth": "MDA6", "identitytoken": REFRESH_TOKEN}),
            0,
            "armed",
        ),
        (
            json!({"username": user, "password": "hush"}),
            1,
            "the credentials are wrong",
        ),
        (json!({}), 1, "no credential helper is run"),
    ] {
        board.write(
            LOGINS,
            json!({"auths": {&registry.host: login}}).to_string(),
        );
        install(&board, &registry.url("os:v1")).exits(status, words);
    }
    let in_url = format!("oci://me:p%40ss%3Aword@{}/os:v1", registry.host);
    install(&board, &in_url).ok();
}

#[test]
fn a_token_server_on_another_host_gets_a_login_only_if_both_are_listed_with_it() {
    let registry = Registry::start(Access::Token("localhost"));
    let (board, _) = pushed(&registry, "os:v1");
    let realm = format!("localhost:{}", registry.tokens.port());
    let login = json!({"auth": BASE64_STANDARD.encode(LOGIN)});
    let (other, before) = (
        json!({"auth": "bWU6aHVzaA=="}),
        registry.tokens.requests().len(),
    );
    for (auths, words) in [
        (
            json!({&registry.host: login}),
            format!("token server https://{realm} needs"),
        ),
        (
            json!({&realm: login}),
            format!("no entry for https://{}", registry.host),
        ),
        (
            json!({&registry.host: other, &realm: login}),
            "the same login".into(),
        ),
    ] {
        board.write(LOGINS, json!({"auths": auths}).to_string());
        install(&board, &registry.url("os:v1")).exits(1, &words);
    }
    let asked = &registry.tokens.requests()[before..];
    assert!(asked.len() == 3 && asked.iter().all(|it| !it.headers.contains("authorization")));

    let both = json!({"auths": {&registry.host: login, &realm: login}});
    board.write(LOGINS, both.to_string());
    install(&board, &registry.url("os:v1")).ok();
}

/// This uses a fake registry, since the real one cannot be made to give these answers.
#[test]
fn an_expired_token_is_renewed_and_wrong_manifests_and_blobs_are_refused() {
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (file, entry) = pack(&board, &image, &[]);
    let server = Server::new(move |request, reply| {
        let host = request
            .headers
            .split_once("host: ")
            .unwrap()
            .1
            .lines()
            .next();
        let challenge = format!(
            "WWW-Authenticate: Bearer realm=\"http://{}/token\"\r\n",
            host.unwrap()
        );
        let layer = json!({"digest": entry["checksum"]});
        let container = json!({"mediaType": "application/vnd.oci.image.layer.v1.tar+gzip"});
        let plain = json!({"mediaType": "application/vnd.oci.image.layer.v1.tar"});
        let mut answer = |body: Value| reply.whole(200, body.to_string().as_bytes());
        // A token is valid only for the next request.
        let is_fresh = request
            .headers
            .contains(&format!("bearer {}\n", request.number.wrapping_sub(1)));
        match request.path.rsplit('/').next().unwrap() {
            "token?scope=repository%3Aos%3Apull" => _ = reply.head(307, "Location: /moved\r\n"),
            "moved" => answer(json!({"token": request.number.to_string()})),
            // GHCR also answers 403 to a password, and to a token that has expired.
            _ if !is_fresh && request.headers.contains("authorization") => reply.whole(403, b""),
            _ if !is_fresh => _ = reply.head(401, &challenge),
            "index" => answer(json!({"manifests": []})),
            "container" => answer(json!({"layers": [container]})),
            "plain" => answer(json!({"layers": [plain, plain]})),
            "page" => reply.whole(200, b"<html>"),
            _ if request.path.contains("/manifests/") => answer(json!({"layers": [layer]})),
            _ => reply.range(&file, request),
        }
    });
    let login = json!({format!("127.0.0.1:{}", server.port()): {"auth": "bWU6aHVzaA=="}});
    board.write(LOGINS, json!({"auths": login}).to_string());
    let url = |name: &str| format!("oci://127.0.0.1:{}/os{name}", server.port());
    for (name, words) in [
        (":index", "it is an index"),
        (":container", "a container image cannot be installed"),
        (":plain", "a container image cannot be installed"),
        (":page", "sent no manifest"),
        (
            &format!("@sha256:{}", "0".repeat(64)),
            "sent another manifest",
        ),
    ] {
        board.untouched_by(|| install(&board, &url(name)).exits(1, words));
    }
    board.ask(&by_catalog(&image.entry(""), &url(":catalog")));
    let run = board.spawn_run(&["--wait", "0s"]);
    run.finish().exits(75, "has arrived damaged");
    install(&board, &url(":v1")).ok();
    assert!(board.holds("b", &image));
    install(&board, &url(":v1").replace("//", "//me:p%40ss@")).ok();
    install(&board, &url(":v1").replace("//", "//me:12/hush@")).exits(2, "percent-encoded");
}

#[test]
fn a_registry_may_redirect_to_another_which_gets_its_own_login() {
    let registry = Registry::start(Access::Token("127.0.0.1"));
    let (board, image) = pushed(&registry, "mirrored/os:v1");
    let host = registry.host.clone();
    let front = Server::new(
        move |request, reply| match request.path.strip_prefix("/v2/os") {
            Some(rest) => {
                _ = reply.head(
                    307,
                    &format!("Location: https://{host}/v2/mirrored/os{rest}\r\n"),
                )
            }
            None => reply.whole(404, b""),
        },
    );
    let url = format!("oci+{}", front.url("/os:v1"));
    let lack = format!(
        "redirects to https://{}, and download.auth has no",
        registry.host
    );
    install(&board, &url).exits(1, &lack);
    registry.log_in(&board.path(LOGINS));
    let before = registry.tokens.requests().len();
    install(&board, &url).ok();
    assert!(board.holds("b", &image));
    // One token to read the label, and one for all ranges of the download.
    assert_eq!(registry.tokens.requests().len(), before + 2);
    assert!(
        front
            .requests()
            .iter()
            .all(|it| !it.headers.contains("authorization"))
    );
}

#[test]
fn a_token_server_cannot_spend_another_hosts_login_and_an_unfit_challenge_is_named() {
    let board = Board::new();
    let other = Server::new(|_, reply| reply.whole(200, br#"{"token": "anonymous"}"#));
    let target = format!("Location: {}\r\n", other.url("/token"));
    let tokens = Server::new(move |_, reply| _ = reply.head(307, &target));
    let realm = tokens.url("/token");
    let registry = Server::new(move |request, reply| {
        let challenge = match request.path.rsplit('/').next().unwrap() {
            "basic" => "Basic realm=x".into(),
            "relative" => r#"Bearer realm="/token""#.into(),
            "unquoted" => format!("Bearer realm={realm}"),
            _ => format!(r#"Bearer realm="{realm}""#),
        };
        reply.head(401, &format!("WWW-Authenticate: {challenge}\r\n"));
    });
    let url = |tag: &str| format!("oci+{}", registry.url(&format!("/os:{tag}")));
    let logins = json!({other.url(""): {"auth": "bWU6aHVzaA=="}});
    board.write(LOGINS, json!({"auths": logins}).to_string());
    install(&board, &url("v1")).exits(1, "401");
    let [asked] = &other.requests()[..] else {
        panic!("the redirect is followed once");
    };
    assert!(!asked.headers.contains("authorization"));

    let logins = json!({registry.url(""): {"identitytoken": "hush"}});
    board.write(LOGINS, json!({"auths": logins}).to_string());
    install(&board, &url("basic")).exits(1, "which only a token server takes");
    install(&board, &url("relative")).exits(1, "\"/token\" is not an http");
    install(&board, &url("unquoted")).exits(1, "needs quotes");
}
