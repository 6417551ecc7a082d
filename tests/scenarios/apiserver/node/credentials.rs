//! Tests that slotup accepts the kubeconfigs that kubectl does, and sends their credentials only to
//! the apiserver.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::apiserver::node::update::asked_for;
use crate::rig::{Image, Running, Server, UPGRADES, tool};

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

#[test]
fn a_kubeconfig_works_where_it_works_for_kubectl() {
    let (board, cluster, _) = asked_for(&Image::new("v1.32.1"));
    let recipes = r#"cd "$0"
        issue() { openssl req -new -key $1.key -subj /O=system:nodes/CN=system:node:node-1 |
            openssl x509 -req -CA ca.crt -CAkey ca.key -out $1.crt; }
        openssl genrsa -traditional -out rsa.key 2048; issue rsa
        openssl genpkey -algorithm ed25519 -out ed.key; issue ed
        quote() { awk '{ printf "%s\\n", $0 }' "$1"; }
        printf '{"clientCertificateData": "%s", "clientKeyData": "%s"}' "$(quote ed.crt)" "$(quote ed.key)" >pair
        cat >plugin <<'END'
case $KUBERNETES_EXEC_INFO in *127.0.0.1*) ;; *) exit 1 ;; esac
printf '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": %s}' "$(cat "$FILE")"
END"#;
    tool("sh", &["-ec", recipes, &cluster.path("")]);
    let port = fs::read_to_string(cluster.path("port")).unwrap();
    let server = format!("server: 'https://127.0.0.1:{}'", port.trim());
    let usual = format!("{server}, certificate-authority: ca.crt");
    let pair = |name| format!("client-certificate: {name}.crt, client-key: {name}.key");
    let exec = |file| {
        format!(
            "exec: {{apiVersion: client.authentication.k8s.io/v1, interactiveMode: Never, command: sh, \
             args: [{}], env: [{{name: FILE, value: {}}}], provideClusterInfo: true}}",
            cluster.path("plugin"),
            cluster.path(file)
        )
    };
    let as_node = ", as: 'system:node:node-1', as-groups: ['system:nodes']";
    for (its_cluster, user, works) in [
        (usual.clone(), pair("rsa"), true),
        (usual.clone(), pair("ed"), true),
        (usual.replace("https://", ""), pair("ed"), false),
        (
            format!("{usual}, tls-server-name: host.sim"),
            pair("ed"),
            true,
        ),
        (
            format!("{usual}, tls-server-name: other"),
            pair("ed"),
            false,
        ),
        (
            format!("{usual}, tls-server-name: 'a b'"),
            pair("ed"),
            false,
        ),
        (
            format!("{usual}, proxy-url: '', tls-server-name: ''"),
            pair("ed"),
            true,
        ),
        (
            format!("{server}, certificate-authority: server.crt"),
            pair("ed"),
            true,
        ),
        (
            format!("{server}, insecure-skip-tls-verify: true"),
            pair("ed"),
            true,
        ),
        (
            format!("{usual}, insecure-skip-tls-verify: true"),
            pair("ed"),
            false,
        ),
        (server, pair("ed"), false),
        (usual.clone(), pair("admin") + as_node, true),
        (usual.clone(), pair("admin") + ", as: nobody", false),
        (usual.clone(), exec("pair"), true),
        (usual.clone(), exec("absent"), false),
    ] {
        let text = format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: x\n\
             contexts: [{{name: x, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{{its_cluster}}}}}]\nusers: [{{name: u, user: {{{user}}}}}]"
        );
        let path = cluster.path("test.conf");
        fs::write(&path, &text).unwrap();
        board.configure(json!({"cluster": {"kubeconfig": path, "nodeName": "node-1"}}));
        let mut kubectl = Command::new(cluster.path("bin/kubectl"));
        kubectl.args(["--kubeconfig", &path, "get", "--raw", UPGRADES]);
        let slotup = board.command(&["run", "--dry-run", "--wait", "0s"]);
        for mut command in [kubectl, slotup] {
            let outcome = Running::start(&mut command).finish();
            let has_worked = outcome.status.unwrap() == 0;
            assert_eq!(has_worked, works, "{command:?} {text}\n{}", outcome.stderr);
        }
    }
}
