//! Tests a name whose IPv6 addresses stay silent, as they do on a network whose IPv6 is broken.

use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::rig::site::isolate;
use crate::rig::{Image, Running, Server, eventually, tool};

#[test]
#[ignore = "needs root for a network of its own"]
fn silent_ipv6_addresses_do_not_delay_a_server_a_proxy_or_the_apiserver() {
    isolate();
    // Without neighbour discovery, packets for this network go to a peer that ignores them.
    let network = "ip link add near type veth peer name far
        ip link set far up
        ip link set near arp off up
        ip address add 2001:db8::1/64 dev near nodad";
    tool("sh", &["-ec", network]);
    let image = Image::new("v1.32.1");
    let (board, _cluster, server) = asked_for(&image);
    let silent = (2..10).map(|it| format!("2001:db8::{it} host.sim\n"));
    let hosts = board.write("hosts", silent.collect::<String>() + "127.0.0.1 host.sim\n");
    let with_hosts = |variable: &str, arguments: &[&str]| {
        let script = r#"mount --bind "$0" /etc/hosts && exec env no_proxy= "$@""#;
        let wrapper = ["unshare", "--mount", "sh", "-c", script, &hosts, variable];
        board.under(&wrapper, arguments)
    };

    let kubeconfig = board.text("etc/kubernetes/kubelet.conf");
    let kubeconfig = kubeconfig.replace("127.0.0.1:", "host.sim:");
    board.write("etc/kubernetes/kubelet.conf", kubeconfig);
    let dry_run = ["run", "--dry-run", "--wait", "0s"];
    with_hosts("HTTPS_PROXY=", &dry_run).exits(0, "would install");

    // With this timeout, a slotup that waited for each address in turn would outlast the test.
    board.configure(json!({"download": {"stallTimeout": "1h"}}));
    let proxy = Server::of(image.zstd());
    let _socks = Running::start(Command::new("microsocks").args(["-i", "127.0.0.1", "-p", "1081"]));
    eventually("the SOCKS proxy listens", || {
        TcpStream::connect("127.0.0.1:1081").is_ok()
    });
    let by_name = |server: &Server| server.url("/").replace("127.0.0.1", "host.sim");
    for (proxy, url) in [
        (String::new(), by_name(&server)),
        (by_name(&proxy), "http://images.test/".into()),
        ("socks5h://host.sim:1081".into(), server.url("/")),
    ] {
        let sha256 = image.sha256();
        let install = ["install", &url, "--version=1.32.1", "--sha256", &sha256];
        with_hosts(&format!("http_proxy={proxy}"), &install).ok();
    }
}
