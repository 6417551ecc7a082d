//! Tests whole rollouts, in which every node runs `run --watch` and the operator only applies an
//! OSUpgrade.

use serde_json::json;

use crate::rig::{Fleet, Image, PROGRESS, pods};

const FIVE: [&str; 5] = ["node-1", "node-2", "node-3", "node-4", "node-5"];

/// Updates five nodes, and calls `meanwhile` during the rollout. Checks that at most two nodes are
/// ever cordoned, and that four of the workload's five pods always serve.
fn rolls_safely(fleet: &Fleet, meanwhile: impl FnOnce()) {
    let image = Image::new("v1.32.1");
    fleet.run_pods(5, 4);
    let cordons = fleet.watch_cordons();
    let serving = fleet.watch("/api/v1/pods", pods::is_serving);
    fleet.switch_on();
    fleet.ask_for(std::slice::from_ref(&image), json!({"maxUnavailable": 2}));
    meanwhile();
    fleet.completes(&image);
    assert!((1..=2).contains(&cordons.most()), "{}", cordons.most());
    assert_eq!(serving.fewest(), 4);
    assert_eq!(fleet.journal("under a pod"), [""; 0]);
    assert_eq!(fleet.journal("boots").len(), 5);
}

#[test]
fn five_boards_finish_within_max_unavailable_and_the_budget() {
    let fleet = Fleet::of(&FIVE);
    rolls_safely(&fleet, || {
        let label = r"--for=jsonpath={.metadata.labels.monok8s\.io/version}=v1.32.1";
        let wait = ["wait", "node", "--all", label, "--timeout=4m"];
        fleet.cluster.kubectl(&wait).ok();
        assert_eq!(fleet.journal("boots").len(), 5);
    });

    let events = [
        "get",
        "events",
        "--field-selector=source=slotup,involvedObject.name=node-3",
    ];
    let events = fleet.cluster.kubectl(&events).ok().text();
    for reason in ["Draining", "Rebooting", "Confirming"] {
        assert!(events.contains(reason), "{events}");
    }
    fleet
        .cluster
        .kubectl(&["delete", "osupgrade", "--all"])
        .ok();
    fleet.until("the progress objects go", |api| {
        api.list(PROGRESS).unwrap().is_empty()
    });
}

#[test]
fn five_boards_finish_safely_while_slotup_is_killed_at_random_moments() {
    let fleet = Fleet::of(&FIVE);
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut killer = fastrand::Rng::with_seed(seed);
    for member in &fleet.members {
        *member.killer.lock().unwrap() = Some(killer.fork());
    }
    fleet.repeat(|api| _ = pods::finish_evictions(api));
    rolls_safely(&fleet, || {});
    let logs = fleet.members.iter().map(|member| member.log());
    assert!(logs.collect::<String>().matches("-- killed").count() > 15);
}

#[test]
fn five_boards_finish_safely_while_the_apiserver_restarts() {
    let fleet = Fleet::of(&FIVE);
    rolls_safely(&fleet, || {
        for boots in [0, 2] {
            fleet.until("a node is draining", |_| {
                fleet.journal("boots").len() >= boots
                    && fleet.cluster.cordons_and_locks().contains("cordoned")
            });
            fleet.cluster.script("stop-apiserver", &[]);
            fleet.cluster.script("start-apiserver", &[]);
        }
    });
}

#[test]
fn a_bad_image_reboots_one_node_and_a_corrected_one_completes_all() {
    let fleet = Fleet::of(&FIVE);
    for member in &fleet.members {
        member.board.configure(json!({"health": {"timeout": "0s"}}));
    }
    let cordons = fleet.watch_cordons();
    fleet.switch_on();
    fleet.ask_for(&[Image::unhealthy("v1.32.1")], json!({"maxUnavailable": 3}));
    fleet.until("one node is back", |_| fleet.journal("boots").len() > 1);
    let victim = fleet.journal("boots")[0][..6].to_owned();
    for other in FIVE.iter().filter(|&&name| name != victim) {
        let message = fleet.until_phase(other, "Pending/RolloutHalted");
        assert!(message.contains(&victim), "{message}");
    }
    let held = format!("{victim} reboot-0 failed");
    fleet.until(&held, |_| fleet.cluster.cordons_and_locks() == held);
    fleet.until_phase(&victim, "Failed/RolledBack");
    let boots = ["v1.32.1", "v1.32.0"].map(|version| format!("{victim} boots {version}"));
    assert_eq!((fleet.journal("boots"), cordons.most()), (boots.into(), 1));

    let corrected = [Image::new("v1.32.1")];
    fleet.ask_for(&corrected, json!({"maxUnavailable": 3}));
    fleet.completes(&corrected[0]);
    assert_eq!(fleet.journal("boots").len(), 2 + 5);
    assert!(cordons.most() <= 3);
}
