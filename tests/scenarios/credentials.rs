//! Kubeconfigs as kubectl writes them, and where credentials go.

use std::fs;

use serde_json::json;

use crate::cluster::asked_for;
use crate::rig::{Image, Running, Server, tool};

#[test]
fn every_form_of_kubeconfig_works() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    cluster.join(&board, "token-node");
    let read = |name: &str| fs::read_to_string(cluster.path(name)).unwrap();
    let token = read("tokens.csv").split(',').next().unwrap().to_owned();
    let (path, server) = (
        cluster.path("test.conf"),
        format!("--server=https://127.0.0.1:{}", read("port").trim()),
    );
    let config = |arguments: &[&str]| {
        tool(
            &cluster.path("bin/kubectl"),
            &[&["--kubeconfig", &path, "config"], arguments].concat(),
        )
    };
    config(&[
        "set-cluster",
        "c",
        &server,
        "--certificate-authority",
        &cluster.path("ca.crt"),
    ]);
    let pair = [
        "--client-certificate",
        &cluster.path("node-1.crt"),
        "--client-key",
        &cluster.path("node-1.key"),
    ];
    config(&[&["set-credentials", "relative"][..], &pair].concat());
    config(&[&["set-credentials", "embedded", "--embed-certs"][..], &pair].concat());
    config(&["set-credentials", "token", "--token", &token]);
    config(&[
        "set",
        "users.file.tokenFile",
        &board.write("token", token + "\n"),
    ]);
    config(&[
        "set-credentials",
        "mismatched",
        pair[0],
        pair[1],
        pair[2],
        &cluster.path("admin.key"),
    ]);
    config(&["set-credentials", "wrong", "--token", "hush"]);

    for (user, node, status, words) in [
        ("relative", None, 0, "would install"),
        ("embedded", None, 0, "would install"),
        ("token", Some("token-node"), 0, "would install"),
        ("file", Some("token-node"), 0, "would install"),
        ("mismatched", None, 2, "not a usable pair"),
        ("wrong", Some("token-node"), 75, "401"),
    ] {
        config(&["set-context", user, "--cluster=c", "--user", user]);
        config(&["use-context", user]);
        board.configure(json!({"cluster": {"kubeconfig": path, "nodeName": node}}));
        let outcome = board
            .slotup(&["run", "--dry-run", "--wait", "0s"])
            .exits(status, words);
        assert!(!outcome.log().contains("hush"));
    }

    // A token that is replaced while slotup waits is picked up.
    let run = board.spawn(&["run", "--dry-run"]).until("401");
    config(&["use-context", "token"]);
    run.finish().exits(0, "would install");
}

#[test]
fn a_late_kubeconfig_is_waited_for_and_its_credentials_go_nowhere_else() {
    let (board, cluster, images) = asked_for(&Image::new("v1.32.1"));
    cluster.join(&board, "token-node");
    let token = fs::read_to_string(cluster.path("tokens.csv")).unwrap();
    let token = token.split(',').next().unwrap();
    let kubeconfig = String::from_utf8(board.read("etc/kubernetes/kubelet.conf")).unwrap();
    let path = board.path("late.conf");
    board.configure(json!({"cluster": {"kubeconfig": path}}));

    let proxy = Server::of(Vec::new());
    let mut command = board.command(&["run"]);
    command
        .env("HTTPS_PROXY", proxy.url(""))
        .env("SLOTUP_LOG", "trace");
    let run = Running::start(&mut command).until("no kubeconfig");
    fs::rename(
        board.write("new.conf", format!("{kubeconfig}    token: {token}\n")),
        path,
    )
    .unwrap();
    assert!(!run.finish().exits(0, "rebooting").log().contains(token));
    assert!(proxy.requests().is_empty());
    assert!(!images.requests()[0].headers.contains("authorization"));
}
