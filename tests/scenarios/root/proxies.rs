//! Tests that slotup chooses and uses proxies as curl and kubectl do, with a real Squid.

use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::{io, thread};

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::local::downloads::faulty_servers::https_server;
use crate::rig::site::{Proxies, isolate, with_only};
use crate::rig::{Board, Image, Running, Server, tool};

/// Each case has the environment variables, the URL, and the last byte of the address that the
/// server sees the request come from. That byte is 1 for a direct request, and otherwise identifies
/// one of the [`Proxies`]. A 0 means that the download fails.
#[rustfmt::skip]
const DOWNLOADS: &[(&str, &str, u8)] = &[
    ("", "http://127.0.0.1", 1),
    ("http_proxy=http://127.0.0.1:3128", "http://images.test", 2),
    ("http_proxy=127.0.0.1:3128/", "http://127.0.0.1", 2),
    ("http_proxy=127.0.0.1", "http://images.test", 2),
    ("HTTP_PROXY=127.0.0.1:3128", "http://127.0.0.1", 1),
    ("https_proxy=127.0.0.1:3128", "http://127.0.0.1", 1),
    ("http_proxy=127.0.0.1:3128", "https://127.0.0.1", 1),
    ("http_proxy=127.0.0.1:3128;https_proxy=127.0.0.1:3129", "http://images.test", 2),
    ("http_proxy=127.0.0.1:3128;https_proxy=127.0.0.1:3129", "https://images.test", 3),
    ("HTTPS_PROXY=127.0.0.1:3128;https_proxy=127.0.0.1:3129", "https://images.test", 3),
    ("HTTPS_PROXY=127.0.0.1:3128;https_proxy=;ALL_PROXY=127.0.0.1:3129", "https://images.test", 2),
    ("ALL_PROXY=127.0.0.1:3128;all_proxy=127.0.0.1:3129", "http://images.test", 3),
    ("http_proxy=me:p%40ss%2F%3Ax@127.0.0.1:3130", "http://images.test", 4),
    ("https_proxy=http://me:p%40ss%2F:x@127.0.0.1:3130", "https://images.test", 4),
    ("http_proxy=SITE\\me:a^b@127.0.0.1:3128", "http://images.test", 2),
    ("http_proxy=me:hush@127.0.0.1:3130", "http://images.test", 0),
    ("https_proxy=me:hush@127.0.0.1:3130", "https://images.test", 0),
    ("all_proxy=https://127.0.0.1:3131;CURL_CA_BUNDLE=CERT", "http://images.test", 5),
    ("all_proxy=https://127.0.0.1:3131;CURL_CA_BUNDLE=CERT", "https://images.test", 5),
    ("all_proxy=https://127.0.0.1:3131", "http://images.test", 0),
    ("all_proxy=socks5://127.0.0.1:1081", "http://127.0.0.1", 6),
    ("https_proxy=socks5h://127.0.0.1:1081", "https://127.0.0.1", 6),
    ("http_proxy=gopher://me:hush@127.0.0.1:3128", "http://127.0.0.1", 0),
    ("http_proxy=127.0.0.1:port", "http://127.0.0.1", 0),
    ("http_proxy=127.0.0.1:9", "http://127.0.0.1", 0),
    ("http_proxy=127.0.0.1:3128;no_proxy=*", "http://127.0.0.1", 1),
    ("http_proxy=127.0.0.1:3128;no_proxy=x,*", "http://127.0.0.1", 2),
    ("http_proxy=127.0.0.1:3128;NO_PROXY=x, 127.0.0.0/8", "http://127.0.0.1", 1),
    ("http_proxy=127.0.0.1:3128;no_proxy=10.0.0.0/8;NO_PROXY=*", "http://127.0.0.1", 2),
    ("http_proxy=127.0.0.1:3128;no_proxy=0.0.1,localhost", "http://127.0.0.1", 2),
    ("http_proxy=127.0.0.1:3128;no_proxy=x 127.0.0.1", "http://127.0.0.1", 1),
    ("http_proxy=127.0.0.1:3128;no_proxy=Images.Test.", "http://a.images.test", 0),
    ("http_proxy=127.0.0.1:3128;no_proxy=.images.test", "http://images.test", 0),
    ("http_proxy=127.0.0.1:3128;no_proxy=ages.test,*.test", "http://images.test", 2),
];

#[test]
#[ignore = "needs root for a network of its own"]
fn a_download_uses_the_same_proxy_as_curl() {
    isolate();
    let (board, image) = (Board::new(), Image::new("v1.32.1"));
    let (secure, pem) = https_server(2000, image.zstd());
    let (file, target) = (image.zstd(), secure.url("/"));
    let plain = Server::new(move |request, reply| match request.path.as_str() {
        "/moved" => _ = reply.head(302, &format!("Location: {target}\r\n")),
        _ => reply.range(&file, request),
    });
    let (ca, proxies) = (board.write("ca.pem", pem), Proxies::start(secure.port()));
    board.configure(json!({"download": {"caFile": ca, "giveUpAfter": "0s"}}));

    let ways = |variables: &str, url: &str, server: &Server| {
        let mut curl = Command::new("curl");
        curl.args(["-qfsSL", "--cacert", &ca, "-o", "/dev/null", url]);
        if variables.contains("CERT") {
            curl.args(["--proxy-cacert", &proxies.certificate()]);
        }
        let sha256 = image.sha256();
        let slotup = board.command(&["install", url, "--version=1.32.1", "--sha256", &sha256]);
        [curl, slotup].map(|mut command| {
            let variables = variables.replace("CERT", &proxies.certificate());
            let outcome = Running::start(with_only(&mut command, &variables)).finish();
            let is_curl = command.get_program() == "curl";
            assert!(is_curl || !outcome.stderr.contains("hush"));
            eprint!("{}", outcome.stderr);
            match outcome.status.unwrap() {
                0 => server.requests().last().unwrap().peer.octets()[3],
                _ => 0,
            }
        })
    };
    for &(variables, origin, way) in DOWNLOADS {
        let server = [&plain, &secure][usize::from(origin.starts_with("https"))];
        let url = format!("{origin}:{}/image?x=1", server.port());
        assert_eq!(ways(variables, &url, server), [way; 2], "{variables} {url}");
    }
    let both = "http_proxy=127.0.0.1:3128;https_proxy=127.0.0.1:3129";
    assert_eq!(ways(both, &plain.url("/moved"), &secure), [3; 2]);
    let all = [plain.requests(), secure.requests()].concat();
    assert!(all.iter().all(|it| !it.headers.contains("authorization")));
}

/// Each case has the environment variables, more keys for the kubeconfig's cluster, and whether the
/// apiserver at `host.sim` is reached.
#[rustfmt::skip]
const KUBECONFIGS: &[(&str, &str, bool)] = &[
    ("", "", false),
    ("", "proxy-url: 'http://127.0.0.1:3128'", true),
    ("NO_PROXY=*", "proxy-url: 'http://me:p%40ss%2F%3Ax@127.0.0.1:3130'", true),
    ("", "proxy-url: 'http://me:hush@127.0.0.1:3130'", false),
    ("", "proxy-url: 'ftp://me:hush@127.0.0.1:3128'", false),
    ("HTTPS_PROXY=127.0.0.1:3128", "proxy-url: 'http://127.0.0.1:9'", false),
    ("https_proxy=127.0.0.1:3128", "", true),
    ("HTTPS_PROXY=127.0.0.1:3128;https_proxy=127.0.0.1:9", "", true),
    ("HTTP_PROXY=127.0.0.1:3128;ALL_PROXY=127.0.0.1:3128", "", false),
    ("HTTPS_PROXY=127.0.0.1:3128;NO_PROXY=x, sim", "", false),
    ("HTTPS_PROXY=127.0.0.1:3128;no_proxy=*.sim", "", false),
    ("HTTPS_PROXY=127.0.0.1:3128;no_proxy=x,*", "", false),
    ("HTTPS_PROXY=127.0.0.1:3128;NO_PROXY=.host.sim,host.sim:1", "", true),
    ("HTTPS_PROXY=127.0.0.1:3128;NO_PROXY=host.sim:PORT", "", false),
];

#[test]
#[ignore = "needs root for a network of its own"]
fn the_apiserver_is_reached_where_kubectl_reaches_it_and_never_cut_off() {
    isolate();
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let port = std::fs::read_to_string(cluster.path("port")).unwrap();
    let port: u16 = port.trim().parse().unwrap();
    let _proxies = Proxies::start(port);
    let original = board.text("etc/kubernetes/kubelet.conf");
    let reaches = |variables: &str, host: &str, more: &str| {
        let server = format!("{host}:{port}\n    {more}");
        let text = original.replace(&format!("127.0.0.1:{port}"), &server);
        let path = board.write("etc/kubernetes/kubelet.conf", text);
        let mut kubectl = Command::new(cluster.path("bin/kubectl"));
        kubectl.args(["--kubeconfig", &path, "get", "--raw", "/version"]);
        let slotup = board.command(&["run", "--dry-run", "--wait", "0s"]);
        [kubectl, slotup].map(|mut command| {
            let variables = variables.replace("PORT", &port.to_string());
            let outcome = Running::start(with_only(&mut command, &variables)).finish();
            let is_slotup = command.get_args().any(|word| word == "--dry-run");
            assert!(!is_slotup || !outcome.stderr.contains("hush"));
            eprint!("{}", outcome.stderr);
            outcome.status.unwrap() == 0
        })
    };
    for &(variables, more, works) in KUBECONFIGS {
        let got = reaches(variables, "host.sim", more);
        assert_eq!(got, [works; 2], "{variables} {more}");
    }
    let socks = "proxy-url: 'socks5://127.0.0.1:1081'";
    assert_eq!(reaches("", "127.0.0.1", socks), [true; 2]);

    tool("ip", &["address", "add", "10.9.0.1/32", "dev", "lo"]);
    relay(TcpListener::bind(("10.9.0.1", port)).unwrap(), port);
    let (dead, name) = ("HTTPS_PROXY=127.0.0.1:9", "tls-server-name: host.sim");
    let exempt = format!("{dead};NO_PROXY=10.0.0.0/8");
    assert_eq!(reaches(dead, "127.0.0.1", ""), [true; 2]);
    assert_eq!(reaches("", "10.9.0.1", ""), [false; 2]);
    assert_eq!(reaches(&exempt, "10.9.0.1", name), [true; 2]);
    assert_eq!(reaches(dead, "10.9.0.1", name), [false, true]);

    let _silent = TcpListener::bind("127.0.0.1:8080").unwrap();
    let mut slotup = board.command(&["run", "--dry-run", "--wait", "0s"]);
    let outcome = Running::start(with_only(&mut slotup, "https_proxy=127.0.0.1:8080")).finish();
    assert_eq!(outcome.ok().log().matches("add it to no_proxy").count(), 1);
}

/// Passes each connection on to this port of 127.0.0.1.
fn relay(listener: TcpListener, port: u16) {
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
}
