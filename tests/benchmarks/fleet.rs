//! Measures how many requests a fleet of SIZE boards sends to its apiserver, during an update and
//! when idle. Run it with `cargo bench --bench fleet [-- [--haproxy] SIZE...]`. With `--haproxy`,
//! the boards reach the apiserver through an HAProxy that has kubeadm's recommended timeouts.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

use std::collections::BTreeMap;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rig::{Cluster, Fleet, Image, LoadBalancer, Outcome};
use serde_json::json;

/// How long the idle fleet is measured. This has to cover the renewal of watches, which happens
/// every six to seven minutes.
const IDLE_MINUTES: u64 = 10;
const MAX_UNAVAILABLE: usize = 5;

fn main() {
    let mut sizes: Vec<usize> = std::env::args().flat_map(|word| word.parse()).collect();
    if sizes.is_empty() {
        sizes = vec![10, 100];
    }
    sizes.into_iter().for_each(measure);
}

fn measure(size: usize) {
    let names: Vec<_> = (0..size).map(|number| format!("node-{number}")).collect();
    let fleet = Fleet::in_cluster(Cluster::audited(), &names);
    let (cluster, image) = (&fleet.cluster, [Image::new("v1.32.1")]);
    let has_haproxy = std::env::args().any(|word| word == "--haproxy");
    let balancer = has_haproxy.then(|| LoadBalancer::start(cluster, LoadBalancer::KUBEADM_TIMEOUT));
    if let Some(balancer) = &balancer {
        fleet
            .members
            .iter()
            .for_each(|it| balancer.serve(&it.board));
    }
    fleet.run_pods(10, 8);
    let cordons = fleet.watch_cordons();
    fleet.switch_on();
    sleep(Duration::from_secs(10));

    let (before, start) = (cluster.requests().len(), Instant::now());
    let spec = json!({"maxUnavailable": MAX_UNAVAILABLE, "soak": {"canary": "1s"}});
    fleet.ask_for(&image, spec);
    let wait = [
        "wait",
        "osupgrade/december",
        "--for=condition=Ready",
        "--timeout=30m",
    ];
    // The rig's own way to run kubectl would give up sooner than that.
    let waited = Command::new(cluster.path("kubectl")).args(wait).output();
    Outcome::from(waited.unwrap()).ok();
    let seconds = start.elapsed().as_secs();
    fleet.completes(&image[0]);
    sleep(Duration::from_secs(10));
    let update = cluster.requests().split_off(before);
    let per_node = |count: usize| count as f64 / size as f64;
    println!(
        "{size} boards, at most {} cordoned: done in {seconds} s",
        cordons.most()
    );
    println!(
        "  requests per node and update: {:.1}",
        per_node(update.len())
    );
    let mut kinds = BTreeMap::new();
    for request in &update {
        *kinds.entry(request).or_insert(0) += 1;
    }
    for (kind, count) in kinds {
        println!("    {:5.1} {kind}", per_node(count));
    }

    sleep(Duration::from_secs(60 * IDLE_MINUTES));
    let idle = per_node(cluster.requests().len() - before - update.len());
    println!(
        "  requests per idle node and minute: {:.2}",
        idle / IDLE_MINUTES as f64
    );
    let memory = fleet
        .members
        .iter()
        .map(|member| rig::usage(member.pid(), "VmRSS"));
    println!(
        "  most resident memory when idle: {:.1} MiB",
        memory.max().unwrap() as f64 / 1024.0
    );
}
