//! Tests how a node is drained, and that it releases its cordon and its lock if the drain fails or
//! is cancelled.

use serde_json::{Value, json};

use crate::rig::{Fleet, Image, LOCKS, Running, UPGRADES, pods};

const STAGED: &str = "running a, next a; a good, b staged";

fn pod_names(fleet: &Fleet) -> Vec<Value> {
    let pods = fleet.cluster.api.list("/api/v1/pods").unwrap().into_iter();
    pods.map(|pod| pod["metadata"]["name"].clone()).collect()
}

#[test]
fn a_drain_skips_and_refuses_what_kubectl_drain_does() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let mut set = pods::workload(0, 0)["items"][0].take();
    set["kind"] = "DaemonSet".into();
    let sets = "/apis/apps/v1/namespaces/default/daemonsets";
    let uid = cluster.api.send("POST", sets, &set).unwrap()["metadata"]["uid"].take();
    let [mut agent, mut mirror, mut scratch] =
        ["agent", "mirror", "scratch"].map(|name| pods::pod(name, "node-1"));
    agent["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "web", "uid": uid, "controller": true}
    ]);
    mirror["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "hash"});
    scratch["spec"]["volumes"] = json!([{"name": "tmp", "emptyDir": {}}]);
    let items = [agent, mirror, pods::pod("other", "node-2"), scratch];
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));

    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    let keep_data = json!({"force": true, "deleteEmptyDirData": false});
    for (drain, words) in [(json!({}), "no controller"), (keep_data, "emptyDir data")] {
        cluster.edit_spec(json!({"drain": drain}));
        let words = format!("pod default/scratch has {words}");
        board.slotup(&["run"]).exits(75, &words);
        board.untouched_by(|| board.slotup(&["run", "--dry-run"]).exits(75, &words));
        assert_eq!(
            (
                cluster.cordons_and_locks().as_str(),
                pod_names(&fleet).len()
            ),
            ("", 4)
        );
    }
    cluster.edit_spec(json!({"drain": {"deleteEmptyDirData": true}}));
    board.slotup(&["run"]).exits(0, "rebooting");
    assert_eq!(pod_names(&fleet), ["agent", "mirror", "other"]);
    assert_eq!(
        cluster.cordons_and_locks(),
        "node-1 cordoned, node-1 reboot-0"
    );
}

/// Returns a fleet of two nodes that are asked to update. Each has a pod whose disruption budget
/// never allows its eviction.
fn blocked_fleet() -> Fleet {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    for replicas in [1, 2] {
        fleet.run_pods(replicas, replicas);
    }
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    fleet
}

/// Starts slotup on the first node, and waits until an eviction has been refused.
fn start_draining(fleet: &Fleet, arguments: &[&str]) -> Running {
    let run = fleet.members[0]
        .board
        .spawn(arguments)
        .until("cannot evict");
    assert_eq!(
        fleet.cluster.cordons_and_locks(),
        "node-1 cordoned, node-1 reboot-0"
    );
    run
}

#[test]
fn a_budget_that_never_allows_the_eviction_is_named_and_repeats_fold_into_one_event() {
    let fleet = blocked_fleet();
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    cluster.edit_spec(json!({"drain": {"timeout": "1s"}}));
    for _ in 0..3 {
        board.slotup(&["run"]).exits(75, "disruption budget web");
        assert_eq!(
            (
                cluster.cordons_and_locks().as_str(),
                board.slot_states().as_str()
            ),
            ("", STAGED)
        );
    }
    let message = fleet.until_phase("node-1", "Pending/DrainBlocked");
    assert!(message.contains("pod default/web-"), "{message}");
    let events = cluster
        .api
        .list("/api/v1/events?fieldSelector=reason=DrainBlocked,involvedObject.kind=Node");
    let [event] = &events.unwrap()[..] else {
        panic!("there is not exactly one Event")
    };
    assert_eq!(
        (&event["count"], &event["type"]),
        (&json!(3), &json!("Warning"))
    );

    // The only node of a cluster is not drained, since its pods have nowhere to go.
    cluster.kubectl(&["delete", "node", "node-2"]).ok();
    board.slotup(&["run"]).exits(0, "rebooting");
    assert_eq!(cluster.cordons_and_locks(), "node-1 reboot-0");
}

#[test]
fn a_cancelled_drain_always_releases_the_cordon_and_the_lock() {
    let fleet = blocked_fleet();
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let until_released = || {
        fleet.until("all is released", |_| {
            cluster.cordons_and_locks().is_empty()
        })
    };
    start_draining(&fleet, &["run"])
        .terminate()
        .exits(75, "signal");
    assert_eq!(cluster.cordons_and_locks(), "");
    start_draining(&fleet, &["run", "--watch"]).terminate().ok();
    assert_eq!(cluster.cordons_and_locks(), "");

    let edit = |spec: Value| cluster.edit_spec(spec);
    let cancellations: [&dyn Fn(); 4] = [
        &|| edit(json!({"paused": true})),
        &|| edit(json!({"version": "v1.32.0"})),
        &|| _ = board.slotup(&["hold", "on"]).ok(),
        &|| _ = cluster.kubectl(&["delete", "osupgrade", "december"]).ok(),
    ];
    for cancel in cancellations {
        edit(json!({"paused": false, "version": "v1.32.1"}));
        let _run = start_draining(&fleet, &["run", "--watch"]);
        cancel();
        until_released();
        assert_eq!(board.slot_states(), STAGED);
        board.slotup(&["hold", "off"]).ok();
    }
}

#[test]
fn what_cannot_be_released_is_named_and_the_next_pass_releases_it() {
    let fleet = blocked_fleet();
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let run = start_draining(&fleet, &["run", "--watch"]);
    cluster.script("stop-apiserver", &[]);
    let left = "could not release the cordon and the lock reboot-0";
    run.terminate().exits(75, left);
    // A new process cannot know that anything is left to release, so it does not say so.
    let unaware = board
        .slotup(&["run", "--wait", "0s"])
        .exits(75, "apiserver");
    assert!(!unaware.log().contains("could not release"));

    cluster.script("start-apiserver", &[]);
    cluster.edit_spec(json!({"paused": true}));
    board.slotup(&["run"]).exits(0, "paused");
    assert_eq!(cluster.cordons_and_locks(), "");
}

#[test]
fn a_blocked_drain_says_so_at_once_and_evicts_the_other_pods_meanwhile() {
    let fleet = blocked_fleet();
    let cluster = &fleet.cluster;
    cluster.apply(&pods::pod("free", "node-1"));
    fleet.until("it serves", |api| {
        api.get("/api/v1/namespaces/default/pods/free")["status"]["phase"] == "Running"
    });
    let mut starting = pods::pod("starting", "node-1");
    starting["spec"]["containers"][0]["image"] = "absent".into();
    cluster.apply(&starting);
    cluster.edit_spec(json!({"drain": {"force": true}}));
    let mut guarded = pod_names(&fleet);
    guarded.retain(|name| name.as_str().unwrap().starts_with("web-"));
    let run = start_draining(&fleet, &["run"]);
    fleet.until("the status names the pod and its budget", |_| {
        let message = cluster.status()["message"].to_string();
        message.contains("pod default/web-") && message.contains("disruption budget web")
    });
    fleet.until("the others have gone", |_| pod_names(&fleet) == guarded);
    assert_eq!(cluster.phase(), "Draining");

    cluster.admin("delete pdb web");
    run.finish().exits(0, "rebooting");
}

#[test]
fn a_pause_just_after_the_lock_is_taken_is_noticed_even_with_no_watch() {
    let fleet = blocked_fleet();
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let api = cluster.api.clone();
    let _proxy = cluster.proxy(board, move |request, reply, forward| {
        if request.path.contains("watch=1") {
            return reply.head(200, "").stall();
        }
        if request.path.starts_with("/api/v1/pods") && api.list(LOCKS) != Some(Vec::new()) {
            let pause = json!({"spec": {"paused": true}});
            api.send("PATCH", &format!("{UPGRADES}/december"), &pause);
        }
        let (status, body) = forward();
        reply.whole(status, &body);
    });
    board.slotup(&["run"]).exits(0, "paused");
    assert_eq!(
        (
            cluster.cordons_and_locks().as_str(),
            board.slot_states().as_str()
        ),
        ("", STAGED)
    );
}

#[test]
fn once_a_hook_has_refused_it_is_asked_before_anything_is_evicted_again() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    board.hook("pre-reboot.d/veto", "exit 1");
    fleet.ask_for(&[Image::new("v1.32.1")], json!({"drain": {"force": true}}));
    board.slotup(&["run"]).exits(1, "hook veto failed");

    cluster.apply(&pods::pod("tenant", "node-1"));
    let cordons = fleet.watch_cordons();
    for _ in 0..2 {
        board.slotup(&["run"]).exits(1, "hook veto failed");
    }
    assert_eq!(
        (pod_names(&fleet), cordons.most()),
        (vec![json!("tenant")], 0)
    );
    board.hook("pre-reboot.d/veto", "true");
    board.slotup(&["run"]).exits(0, "rebooting");
    assert_eq!(pod_names(&fleet), [""; 0]);
}

#[test]
fn the_node_is_empty_and_its_volumes_released_when_it_arms() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let (cluster, board) = (&fleet.cluster, &fleet.members[0].board);
    let use_volumes = |names: Value| {
        let status = json!({"status": {"volumesInUse": names}});
        cluster
            .api
            .send("PATCH", "/api/v1/nodes/node-1/status", &status)
            .unwrap();
    };
    // A DaemonSet's pod stays on the node. Its NFS volume is never listed in `volumesInUse`, and
    // its CSI volume always is.
    let mut agent = pods::pod("agent", "node-1");
    agent["metadata"]["ownerReferences"] = json!([
        {"apiVersion": "example.test/v1", "kind": "DaemonSet", "name": "agent", "uid": "1", "controller": true}
    ]);
    let (mut items, mut volumes) = (Vec::new(), Vec::new());
    for (name, source) in [
        ("nfs", json!({"server": "files", "path": "/"})),
        ("csi", json!({"driver": "disk", "volumeHandle": "logs"})),
    ] {
        let (size, modes) = (json!({"storage": "1Gi"}), json!(["ReadWriteMany"]));
        let claim = json!({"namespace": "default", "name": name});
        let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        items.extend([
            object(
                "PersistentVolume",
                json!({"capacity": size, "accessModes": modes, "claimRef": claim, name: source}),
            ),
            object(
                "PersistentVolumeClaim",
                json!({"resources": {"requests": size}, "accessModes": modes, "volumeName": name}),
            ),
        ]);
        volumes.push(json!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    }
    agent["spec"]["volumes"] = volumes.into();
    items.push(agent);
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    use_volumes(json!([
        "kubernetes.io/csi/disk^1",
        "kubernetes.io/csi/disk^logs"
    ]));
    let drain = json!({"force": true, "timeout": "1s"});
    fleet.ask_for(&[Image::new("v1.32.1")], json!({"drain": drain}));
    board
        .slotup(&["run"])
        .exits(75, "in use: kubernetes.io/csi/disk^1 (");

    cluster.edit_spec(json!({"drain": {"timeout": "10m"}}));
    let hook = "echo hooked; until [ -e $SLOTUP_ROOT/go ]; do sleep 0.1; done";
    board.hook("pre-reboot.d/slow", hook);
    let run = board.spawn(&["run"]).until("still in use");
    use_volumes(json!(["kubernetes.io/csi/disk^logs"]));
    let run = run.until("hooked");

    cluster.admin("uncordon node-1");
    cluster.apply(&pods::pod("latecomer", "node-1"));
    board.write("go", "");
    run.finish().exits(0, "rebooting");
    assert_eq!(pod_names(&fleet), ["agent"]);
    assert_eq!(
        cluster.cordons_and_locks(),
        "node-1 cordoned, node-1 reboot-0"
    );
}

#[test]
fn a_pod_that_its_controller_pins_to_the_node_does_not_block_the_drain() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let mut set = pods::workload(1, 0)["items"][0].take();
    let labels = json!({"app": "pinned"});
    set["spec"]["selector"]["matchLabels"] = labels.clone();
    set["spec"]["template"] =
        json!({"metadata": {"labels": labels}, "spec": pods::pod("", "node-1")["spec"]});
    fleet.cluster.apply(&set);
    fleet.until("it has a pod", |_| !pod_names(&fleet).is_empty());
    fleet.ask_for(&[Image::new("v1.32.1")], json!({}));
    let run = fleet.members[0]
        .board
        .slotup(&["run"])
        .exits(0, "rebooting");
    assert!(run.log().contains("evicted pod"));
}

#[test]
fn pinned_pods_block_the_drain_if_their_budget_never_lets_all_of_them_go() {
    let fleet = Fleet::of(&["node-1", "node-2"]);
    let text = pods::workload(2, 1)
        .to_string()
        .replace("\"web\"", "\"pinned\"");
    let text = text.replace("\"nodeName\":\"\"", "\"nodeName\":\"node-1\"");
    fleet.cluster.apply_text(&text).ok();
    fleet.until("both serve", |api| {
        let budget = api.get("/apis/policy/v1/namespaces/default/poddisruptionbudgets/pinned");
        budget["status"]["currentHealthy"] == 2
    });
    fleet.ask_for(
        &[Image::new("v1.32.1")],
        json!({"drain": {"timeout": "8s"}}),
    );
    let board = &fleet.members[0].board;
    let run = board.slotup(&["run"]).exits(75, "the drain is not done");
    assert!(run.log().contains("evicted pod") && board.slot_states() == STAGED);
}
