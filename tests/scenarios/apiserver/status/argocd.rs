//! Tests the health check for Argo CD, on the statuses that slotup writes.

use serde_json::{Value, json};

use crate::rig::{Board, Cluster, Fleet, Image, UPGRADES, tool};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/argocd/health.lua");

/// Returns `value` as an expression in Lua.
fn in_lua(value: &Value) -> String {
    let table = |fields: Vec<String>| format!("{{{}}}", fields.join(","));
    let field = |(key, value): (&String, _)| format!("[{key:?}]={}", in_lua(value));
    match value {
        Value::Null => "nil".into(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::String(text) => {
            let escaped: String = text.bytes().map(|byte| format!("\\{byte}")).collect();
            format!("'{escaped}'")
        }
        Value::Array(items) => table(items.iter().map(in_lua).collect()),
        Value::Object(fields) => table(fields.iter().map(field).collect()),
    }
}

/// Runs the health check on the OSUpgrade `december`, with no global but `obj`. Returns its result
/// as `STATUS: MESSAGE`.
fn health(cluster: &Cluster) -> String {
    let object = in_lua(&cluster.api.get(&format!("{UPGRADES}/december")));
    let program = format!(
        "local health = setfenv(assert(loadfile({SCRIPT:?})), {{obj = {object}}})()
         print(health.status .. ': ' .. health.message)"
    );
    tool("lua5.1", &["-e", &program])
}

/// Checks that the health is `status`, and that its message is that of the true condition. That
/// condition has to begin with `condition`.
#[track_caller]
fn assert_health(cluster: &Cluster, status: &str, condition: &str) {
    let actual = cluster.condition();
    assert!(actual.starts_with(condition), "{actual}");
    let (_, message) = actual.split_once(": ").unwrap();
    assert_eq!(health(cluster), format!("{status}: {message}"));
}

fn without_soak() -> Value {
    json!({"soak": {"canary": "0s", "others": "0s"}})
}

#[test]
fn an_upgrade_is_healthy_only_once_every_node_has_finished_its_present_spec() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, first, second) = (&fleet.cluster, &fleet.members[0], &fleet.members[1]);
    fleet.ask_for(&[Image::new("v1.32.1")], without_soak());
    assert_eq!(health(cluster), "Progressing: no node has reported");
    cluster.edit_spec(json!({"paused": true}));
    assert_eq!(health(cluster), "Suspended: no node has reported");
    cluster.edit_spec(json!({"paused": false}));
    first.update_by_hand(&cluster.api);
    assert_health(cluster, "Progressing", "Reconciling");

    let run_all = || {
        for member in &fleet.members {
            member.board.slotup(&["run"]).ok();
        }
    };
    cluster.edit_spec(json!({"paused": true}));
    run_all();
    assert_health(cluster, "Suspended", "Reconciling/Paused");
    cluster.edit_spec(json!({"paused": false}));
    second.update_by_hand(&cluster.api);
    run_all();
    assert_health(cluster, "Healthy", "Ready");

    cluster.edit_spec(json!({"maxUnavailable": 2}));
    let outdated = "no node has reported since the spec changed; before that: 2 of 2 nodes updated";
    assert_eq!(health(cluster), format!("Progressing: {outdated}"));
    cluster.edit_spec(json!({"paused": true}));
    assert_eq!(health(cluster), format!("Suspended: {outdated}"));
    run_all();
    assert_health(cluster, "Healthy", "Ready");
}

#[test]
fn a_halted_upgrade_is_degraded_until_it_is_edited() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, failed) = (&fleet.cluster, &fleet.members[0]);
    failed.board.configure(json!({"health": {"timeout": "0s"}}));
    fleet.ask_for(&[Image::unhealthy("v1.32.1")], without_soak());
    failed.board.slotup(&["run"]).exits(0, "rebooting");
    for _ in ["the trial", "the fallback"] {
        failed.boot(&cluster.api);
        failed.board.slotup(&["run"]).exits(1, "10-rig failed");
    }
    assert_health(cluster, "Degraded", "Stalled/RolledBack: halted by node-1");

    cluster.edit_spec(json!({"paused": true}));
    _ = failed.board.slotup(&["run"]);
    assert_health(cluster, "Degraded", "Stalled");

    cluster.edit_spec(json!({"paused": false, "retryNonce": "again"}));
    let edited = health(cluster);
    assert!(
        edited.starts_with("Progressing: ") && edited.contains("before that: halted by node-1"),
        "{edited}"
    );
}

#[test]
fn the_documented_commands_add_the_script_to_argocd_cm_and_keep_its_other_keys() {
    let folder = Board::new();
    let cluster = Cluster::with(&folder);
    cluster.admin("create namespace argocd");
    cluster.admin("-n argocd create configmap argocd-cm --from-literal url=kept");
    let script = std::fs::read_to_string(SCRIPT).unwrap();
    folder.write("health.lua", &script);
    let page = include_str!("../../../../docs/osupgrade.md");
    let (_, section) = page.split_once("\n## Argo CD\n").unwrap();
    let block = section.split("```").nth(1).unwrap();
    let commands = block.trim_start_matches("sh");
    let (kubectl, here) = (cluster.path("kubectl"), folder.path(""));
    let program = format!("cd {here}; kubectl() {{ {kubectl} \"$@\"; }}{commands}");
    tool("sh", &["-ec", &program]);

    let map = cluster
        .api
        .get("/api/v1/namespaces/argocd/configmaps/argocd-cm");
    let key = "resource.customizations.health.monok8s.io_OSUpgrade";
    assert_eq!(map["data"], json!({key: script, "url": "kept"}));
}
