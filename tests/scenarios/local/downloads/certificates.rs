//! Tests which TLS certificates slotup trusts. OpenSSL makes the certificates, and slotup's
//! decisions are compared with curl's.

use std::process::Command;

use serde_json::json;

use crate::rig::site::with_only;
use crate::rig::{Board, Image, Running, sweep, tool};

/// Shell functions for the recipes. `own NAME CN` makes a self-signed certificate, `bare NAME CN`
/// makes one without extensions, and `by CA NAME CN [EXTENSIONS] [DAYS]` makes one that CA has
/// signed. Each writes the files NAME and NAME.key.
const FUNCTIONS: &str = r#"cd "$0"
new() { n=$1 cn=$2; shift 2; openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $n.key -subj "/CN=$cn" "$@"; }
own() { n=$1 cn=$2; shift 2; new $n "$cn" -x509 -out $n "$@"; }
bare() { n=$1 cn=$2; shift 2; new $n "$cn" -out request; openssl x509 -req -in request -key $n.key -out $n "$@"; }
by() {
    ca=$1 n=$2 cn=$3 days=${5:-2}
    printf "${4:-}" >extensions
    new $n "$cn" | openssl x509 -req -CA $ca -CAkey $ca.key -days $days -out $n ${4:+-extfile extensions}
}
ip=subjectAltName=IP:127.0.0.1 is_ca=basicConstraints=CA:TRUE
own ca ca; cp ca chain
"#;

/// Pairs of a shell recipe that makes the certificate `server`, and whether that certificate is to
/// be trusted. The client trusts the file `ca`, and the server also sends the file `chain`.
#[rustfmt::skip]
const CASES: &[(&str, bool)] = &[
    ("by ca server x $ip", true),
    ("own server x -addext $ip; cp server ca", true),
    ("own server 127.0.0.1; cp server ca", true),
    ("openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -subj /CN=127.0.0.1 -out server; sed 's/$/\\r/' server >ca", true),
    ("bare server 127.0.0.1; cp server ca", true),
    ("by ca server x $ip; cp server ca", true),
    ("by ca chain middle $is_ca; by chain server x $ip", true),
    ("bare ca ca; cp ca chain; by ca server x $ip", true),
    ("own ca ca -set_serial 0x$(printf %048d 0 | tr 0 1); cp ca chain; by ca server x $ip", true),
    ("own server 127.0.0.1 -set_serial 0x$(printf %048d 0 | tr 0 1); cp server ca", true),
    ("own server x/CN=127.0.0.1; cp server ca", true),
    ("own server x -addext $ip -addext extendedKeyUsage=clientAuth; cp server ca", false),
    ("own ca ca -addext extendedKeyUsage=clientAuth; cp ca chain; by ca server x $ip", false),
    ("bare server 127.0.0.1 -days -1; cp server ca", false),
    ("own server 127.0.0.1 -addext $ip", false),
    ("own server other; cp server ca", false),
    ("own server 127.0.0.1 -addext subjectAltName=DNS:other; cp server ca", false),
    ("by ca server other", false),
    ("by ca server 127.0.0.1 '' -1", false),
    ("by ca server x \"$ip\\n$is_ca\" -1", false),
    ("by ca server 127.0.0.1 extendedKeyUsage=clientAuth", false),
    ("by ca server 127.0.0.1 1.2.3.4=critical,ASN1:NULL", false),
    ("by ca chain other basicConstraints=CA:FALSE; by chain server x $ip; cp chain ca", false),
    ("by ca chain other basicConstraints=CA:FALSE; by chain server 127.0.0.1; cp chain ca", false),
    ("by ca chain old $is_ca -1; by chain server x $ip; cp chain ca", false),
    ("own ca ca -addext keyUsage=digitalSignature; cp ca chain; by ca server x $ip", false),
    ("own chain ca; by chain server 127.0.0.1", false),
    ("by ca chain leaf basicConstraints=CA:FALSE; by chain server 127.0.0.1", false),
    ("own ca ca -addext nameConstraints='permitted;DNS:site.test'; cp ca chain; by ca server 127.0.0.1", false),
];

/// Runs `recipe`, and serves the board's folder over TLS with the certificate that it has made.
/// Returns the server and the image's URL.
fn serve(board: &Board, recipe: &str, protocol: &str) -> (Running, String) {
    tool(
        "sh",
        &["-ec", &format!("{FUNCTIONS}{recipe}"), &board.path("")],
    );
    let words = "s_server -WWW -accept 127.0.0.1:0 -cert server -key server.key -cert_chain chain";
    let mut command = Command::new("openssl");
    command.args(words.split(' ')).arg(protocol);
    let server = Running::start(command.current_dir(board.path(""))).until("ACCEPT");
    let printed = server.printed();
    let address = printed.split("ACCEPT ").nth(1).unwrap().lines().next();
    (server, format!("https://{}/image", address.unwrap()))
}

/// Fetches `url` with curl and then with slotup, and returns whether each has succeeded. Both get
/// the environment `variables`, and curl also gets the arguments `ca`.
fn fetch(board: &Board, image: &Image, url: &str, variables: &str, ca: &[&str]) -> [bool; 2] {
    let mut curl = Command::new("curl");
    curl.args(["-qfsS", "-o", "/dev/null", url]).args(ca);
    let sha256 = image.sha256();
    let slotup = board.command(&["install", url, "--version=1.32.1", "--sha256", &sha256]);
    [curl, slotup].map(|mut command| {
        let outcome = Running::start(with_only(&mut command, variables)).finish();
        eprint!("{}", outcome.stderr);
        outcome.status.unwrap() == 0
    })
}

#[test]
fn a_server_is_trusted_where_curl_trusts_it() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 5000));
    board.write("image", &image.bytes);
    let ca = board.path("ca");
    board.configure(json!({"download": {"caFile": ca, "giveUpAfter": "0s"}}));
    for (number, &(recipe, is_trusted)) in CASES.iter().enumerate() {
        let protocols = ["-tls1_2", "-tls1_3"].into_iter().cycle().skip(number % 2);
        for protocol in protocols.take(sweep::size(2).min(2)) {
            let (_server, url) = serve(&board, recipe, protocol);
            let got = fetch(&board, &image, &url, "", &["--cacert", &ca]);
            assert_eq!(got, [is_trusted; 2], "{recipe} {protocol}");
        }
    }
}

#[test]
fn a_ca_signed_certificate_that_only_curl_accepts_is_refused_with_the_fix() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 5000));
    board.write("image", &image.bytes);
    let ca = board.path("ca");
    board.configure(json!({"download": {"caFile": ca, "giveUpAfter": "0s"}}));
    for (recipe, cause) in [
        ("by ca server 127.0.0.1", "has no subjectAltName"),
        (
            "by ca server 127.0.0.1 keyUsage=digitalSignature",
            "has no subjectAltName",
        ),
        ("by ca server x \"$ip\\n$is_ca\"", "calls itself a CA"),
    ] {
        let (_server, url) = serve(&board, recipe, "-tls1_3");
        let install = [
            "install",
            &url,
            "--version=1.32.1",
            "--sha256",
            &image.sha256(),
        ];
        let refused = board.slotup(&install).exits(75, cause);
        assert!(refused.log().contains("list the certificate itself"));
        board.write("ca", board.read("server"));
        board.slotup(&install).ok();
    }
}

#[test]
fn without_a_ca_file_the_systems_certificates_are_trusted() {
    let (board, image) = (Board::new(), Image::sized("v1.32.1", 5000));
    board.write("image", &image.bytes);
    board.configure(json!({"download": {"giveUpAfter": "0s"}}));
    let recipe = "by ca server x $ip; mkdir all; cp ca all/ca.pem; openssl rehash all";
    let (_server, url) = serve(&board, recipe, "-tls1_3");
    for (variable, path, is_trusted) in [
        ("UNRELATED", "ca", false),
        ("CURL_CA_BUNDLE", "ca", true),
        ("SSL_CERT_FILE", "ca", true),
        ("SSL_CERT_DIR", "all", true),
        ("SSL_CERT_FILE", "absent", false),
    ] {
        let variables = format!("{variable}={}", board.path(path));
        let got = fetch(&board, &image, &url, &variables, &[]);
        assert_eq!(got, [is_trusted; 2], "{variables}");
    }
    let as_notepad_saves = format!("\u{feff}{}", board.text("ca").replace('\n', "\r\n"));
    let variables = format!("SSL_CERT_FILE={}", board.write("saved", as_notepad_saves));
    assert!(fetch(&board, &image, &url, &variables, &[])[1]);
}

#[test]
fn an_unusable_ca_file_is_refused_with_the_cause() {
    let (board, sha256) = (Board::new(), "0".repeat(64));
    let torn = "-----BEGIN CERTIFICATE-----\n!\n";
    for (path, words) in [
        ("/dev/zero".into(), "over 4 MiB"),
        (board.path(""), "directory"),
        (board.write("empty", ""), "no PEM certificate"),
        (board.write("torn", torn), "not valid PEM"),
    ] {
        board.configure(json!({"download": {"caFile": path}}));
        let url = "https://127.0.0.1:9/";
        let install = ["install", url, "--version=1.0.0", "--sha256", &sha256];
        board.slotup(&install).exits(2, words);
    }
}
