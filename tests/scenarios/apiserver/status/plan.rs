//! Tests `slotup plan`, which runs on a workstation that has an admin's kubeconfig.

use std::io::Write;
use std::process::Command;

use serde_json::{Value, json};

use crate::apiserver::kubeadm::cluster_config::made_by_kubeadm;
use crate::rig::{
    Fleet, Image, LOCKS, Outcome, PROGRESS, Running, Server, UPGRADES, pods, upgrade,
};

/// Runs one pass on each node while there is no OSUpgrade, so that `plan` can learn from the Nodes
/// what they run.
pub fn introduce(fleet: &Fleet) {
    for member in &fleet.members {
        member
            .board
            .slotup(&["run"])
            .exits(0, "no OSUpgrade selects");
    }
}

pub fn run_plan(fleet: &Fleet, text: &str, more: &[&str]) -> Outcome {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    let mut command = Command::new(crate::rig::binary());
    command.env(
        "KUBECONFIG",
        format!("/absent:{}", fleet.cluster.path("admin.conf")),
    );
    Running::start(command.arg("plan").arg(file.path()).args(more)).finish()
}

/// Runs `plan --json`. Returns the nodes as `TURNS NAME VERSION>PATH OUTCOME`, and the obstacles as
/// `REASON NODES: MESSAGE`.
pub fn plan(fleet: &Fleet, document: &Value) -> (Vec<String>, Vec<String>) {
    let outcome = run_plan(fleet, &document.to_string(), &["--json"]);
    let plan: Value = serde_json::from_slice(&outcome.stdout).expect(&outcome.stderr);
    let each = |key: &str, line: fn(&Value) -> String| {
        let all = plan[key].as_array().unwrap().iter();
        all.map(|one| line(one).replace(['"', '[', ']'], ""))
            .collect::<Vec<_>>()
    };
    let obstacles = each("obstacles", |one| {
        format!("{} {}: {}", one["reason"], one["nodes"], one["message"])
    });
    assert_eq!(outcome.status, Some(i32::from(!obstacles.is_empty())));
    assert_eq!(plan["couldFinish"], obstacles.is_empty());
    let line = |one: &Value| {
        format!(
            "{} {} {}>{} {}",
            one["turns"], one["name"], one["version"], one["path"], one["outcome"]
        )
    };
    (each("nodes", line), obstacles)
}

/// Checks that the plan has an obstacle that begins with `start` and contains `words`.
#[track_caller]
fn stops(fleet: &Fleet, document: &Value, start: &str, words: &str) {
    let (_, obstacles) = plan(fleet, document);
    assert!(
        obstacles
            .iter()
            .any(|one| one.starts_with(start) && one.contains(words)),
        "{obstacles:#?}"
    );
}

#[test]
fn the_plan_shows_each_nodes_path_and_turn_and_changes_nothing() {
    let fleet = made_by_kubeadm(&["a", "b", "c", "cp-1", "cp-2", "e"], "v1.32.0");
    let (cluster, ahead) = (&fleet.cluster, fleet.member("e"));
    ahead.board.settle_on(&Image::new("v1.35.0"));
    ahead.report(&cluster.api, "True");
    fleet
        .member("a")
        .board
        .configure(json!({"compatible": "gateway"}));
    introduce(&fleet);
    fleet.run_pods(3, 2);
    let document = Fleet::upgrade_to(
        &["v1.33.4", "v1.34.3"].map(Image::new),
        json!({"maxUnavailable": 3, "soak": {"canary": "1h"}}),
    );

    let objects = || {
        [
            "/api/v1/nodes",
            "/api/v1/pods",
            "/api/v1/events",
            LOCKS,
            PROGRESS,
            UPGRADES,
        ]
        .map(|path| cluster.api.list(path))
    };
    let before = objects();
    let (nodes, obstacles) = plan(&fleet, &document);
    let path = "v1.32.0>v1.33.4,v1.34.3 updated";
    let expected =
        ["1,4 cp-1", "2,5 cp-2", "3,6 a", "3,6 b", "3,6 c"].map(|start| format!("{start} {path}"));
    assert_eq!((&nodes[..5], &obstacles[..]), (&expected[..], &[][..]));
    assert_eq!(nodes[5], " e v1.35.0> skipped");
    let text = run_plan(&fleet, &document.to_string(), &[])
        .exits(0, "could finish")
        .text();
    assert!(
        text.contains("3,6   a     gateway  v1.32.0  v1.33.4 > v1.34.3  updated"),
        "{text}"
    );
    assert!(text.contains("the first soaks for 1h"), "{text}");
    assert!(objects() == before);

    let mut workers = document.clone();
    workers["spec"]["nodeSelector"] = json!({"matchExpressions": [{"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}]});
    stops(&fleet, &workers, "VersionSkew a,b,c:", "cp-1");
    let leap = Fleet::upgrade_to(&[Image::new("v1.34.3")], json!({}));
    stops(
        &fleet,
        &leap,
        "NoUpgradePath a,b,c,cp-1,cp-2:",
        "Kubernetes 1.33",
    );
}

#[test]
fn the_plan_names_what_would_stop_the_rollout() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, api, image) = (&fleet.cluster, &fleet.cluster.api, [Image::new("v1.32.1")]);
    let document = Fleet::upgrade_to(&image, json!({}));
    stops(
        &fleet,
        &document,
        "UnknownVersion node-1,node-2:",
        "slotup run",
    );
    introduce(&fleet);

    for (spec, start, words) in [
        (
            json!({"version": "v1.32.9"}),
            "NotInCatalog node-1,node-2:",
            "v1.32.9",
        ),
        (
            json!({"window": {"start": "02:00", "duration": "0s"}}),
            "OutsideWindow :",
            "zero",
        ),
        (json!({"paused": true}), "Paused :", "paused"),
        (
            json!({"nodeSelector": {"matchLabels": {"rnig": "a"}}}),
            "NotSelected :",
            "no node",
        ),
        (
            json!({"catalog": {"inline": "imgaes: []"}}),
            "InvalidCatalog :",
            "images",
        ),
        (
            json!({"window": {"start": "02:00", "duration": "1h", "timeZone": "Europe/Berln"}}),
            "OutsideWindow :",
            "Berln",
        ),
    ] {
        stops(&fleet, &Fleet::upgrade_to(&image, spec), start, words);
    }
    let (absent, portal) = (
        Server::new(|_, reply| reply.whole(404, b"")),
        Server::of(b"<!DOCTYPE html><html>".to_vec()),
    );
    for (server, words) in [(&absent, "404"), (&portal, "web page")] {
        let document = upgrade(&[image[0].entry(&server.url("/image?token=secret"))]);
        stops(&fleet, &document, "SourceUnavailable :", words);
        assert!(!plan(&fleet, &document).1.concat().contains("secret"));
    }

    fleet.members[1].report(api, "Unknown");
    stops(&fleet, &document, "NodesNotReady node-2:", "NotReady");
    stops(
        &fleet,
        &document,
        "NodesNotReady node-1:",
        "waiting for node-2",
    );
    let current = Fleet::upgrade_to(&[Image::new("v1.32.0")], json!({}));
    stops(&fleet, &current, "NodesNotReady node-2:", "NotReady");
    fleet.members[1].report(api, "True");
    let among_others = format!(
        "kind: Namespace\n---\n{}",
        json!({"kind": "List", "items": [current]})
    );
    run_plan(&fleet, &among_others, &[]).exits(0, "would update no node");
    run_plan(&fleet, &format!("{document}\n---\n{current}"), &[]).exits(1, "2 OSUpgrades");
    let mut entry = image[0].entry(&Server::of(image[0].zstd()).url("/"));
    entry["size"] = 1000.into();
    stops(&fleet, &upgrade(&[entry]), "SizeMismatch :", "1000");

    fleet.run_pods(2, 2);
    stops(
        &fleet,
        &document,
        "DrainBlocked",
        "the disruption budget web allows no eviction",
    );
    assert!(
        plan(
            &fleet,
            &Fleet::upgrade_to(&image, json!({"drain": {"enabled": false}}))
        )
        .1
        .is_empty()
    );
    cluster.admin("delete pdb web");
    cluster.apply(&pods::pod("stray", "node-2"));
    stops(
        &fleet,
        &document,
        "DrainBlocked node-2:",
        "default/stray has no controller",
    );
    cluster.admin("delete pod stray --force");

    fleet.members[0].board.slotup(&["hold", "on"]).ok();
    introduce(&fleet);
    stops(&fleet, &document, "Held node-1:", "hold off");
    run_plan(&fleet, "kind: Pod", &[]).exits(1, "not an OSUpgrade");
    run_plan(&fleet, &document.to_string(), &["--kubeconfig", "/absent"]).exits(1, "--kubeconfig");
    cluster.script("stop-apiserver", &[]);
    run_plan(&fleet, &document.to_string(), &[]).exits(1, "apiserver");
}

#[test]
fn the_plan_shows_a_halt_and_that_a_retry_ends_it() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, first, second) = (&fleet.cluster, &fleet.members[0], &fleet.members[1]);
    fleet.ask_for(&[Image::new("v1.32.0")], json!({}));
    second.board.slotup(&["run"]).exits(0, "up to date");
    let mut document = Fleet::upgrade_to(&[Image::unhealthy("v1.32.1")], json!({}));
    cluster.apply(&document);
    first.board.configure(json!({"health": {"timeout": "0s"}}));
    for (status, words) in [(0, "rebooting"), (1, "failed its trial"), (1, "is bad")] {
        first.board.slotup(&["run"]).exits(status, words);
        first.boot(&cluster.api);
    }
    let names_no_slot = "v1.32.1 is bad: the health hook 10-rig";
    stops(&fleet, &document, "RolledBack node-1:", names_no_slot);
    stops(&fleet, &document, "RolloutHalted node-2:", "node-1");

    document["spec"]["retryNonce"] = "again".into();
    let expected = [
        "1 node-1 v1.32.0>v1.32.1 updated",
        "2 node-2 v1.32.0>v1.32.1 updated",
    ];
    assert_eq!(
        plan(&fleet, &document),
        (expected.map(String::from).into(), vec![])
    );
}

#[test]
fn the_plan_for_a_large_cluster_counts_every_node_and_finds_the_pod_that_blocks_a_drain() {
    // There are more Nodes than one page holds, and the last eight are NotReady.
    let fleet = Fleet::of(&[""; 0]);
    let (cluster, image) = (&fleet.cluster, [Image::new("v1.32.1")]);
    let (name, ready_count) = (|number: usize| format!("n-{number:03}"), 252);
    for number in 0..ready_count + 8 {
        let ready = ["Unknown", "True"][usize::from(number < ready_count)];
        let profile = json!({"version": "v1.32.0"}).to_string();
        let node = json!({
            "metadata": {"name": name(number), "annotations": {"monok8s.io/board": profile}},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        });
        cluster.api.send("POST", "/api/v1/nodes", &node).unwrap();
    }
    let at_most = |count: usize| Fleet::upgrade_to(&image, json!({"maxUnavailable": count}));

    // The canary goes alone. After that, the NotReady nodes leave room for three at a time.
    let (nodes, obstacles) = plan(&fleet, &at_most(11));
    let line = |at: usize| {
        format!(
            "{} {} v1.32.0>v1.32.1 updated",
            1 + at.div_ceil(3),
            name(at)
        )
    };
    assert_eq!(
        nodes[..ready_count],
        Vec::from_iter((0..ready_count).map(line))
    );
    assert_eq!((nodes.len(), obstacles.len()), (ready_count + 8, 1));

    let all_ready = Vec::from_iter((0..ready_count).map(name)).join(",");
    stops(
        &fleet,
        &at_most(8),
        &format!("NodesNotReady {all_ready}:"),
        "waiting for n-252, n-253, n-254, n-255, n-256 to be Ready",
    );
    cluster.apply(&pods::pod("stray", "n-251"));
    stops(
        &fleet,
        &at_most(11),
        "DrainBlocked n-251:",
        "default/stray has no controller",
    );
}
