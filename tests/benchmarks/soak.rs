//! Two long-running tests: one cuts the power during updates, and one looks for leaks over many
//! updates. Run them with `cargo bench --bench soak -- power-cuts|updates [COUNT] [SEED]`.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

#[allow(dead_code)]
#[path = "../scenarios/qemu/appliance.rs"]
mod appliance;
#[allow(dead_code)]
#[path = "../scenarios/qemu/serial.rs"]
mod serial;

use std::thread::sleep;
use std::time::{Duration, Instant};

use appliance::Appliance;
use rig::{Board, Cluster, Image, Server, eventually, upgrade};
use serde_json::json;

fn main() {
    let numbers: Vec<u64> = std::env::args().flat_map(|word| word.parse()).collect();
    let is_asked = |name| std::env::args().any(|word| word == name);
    let (count, seed) = (numbers.first().copied(), numbers.get(1).copied());
    if !is_asked("updates") {
        power_cuts(count.unwrap_or(200), seed.unwrap_or(1));
    }
    if !is_asked("power-cuts") {
        updates(count.unwrap_or(1000));
    }
}

/// Keeps the QEMU board updating, and cuts its power `count` times at random moments. After each
/// cut, the chosen slot has to hold the image that its record names.
fn power_cuts(count: u64, seed: u64) {
    let asked = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
    let document = asked.clone();
    let server = Server::new(move |_, reply| reply.whole(200, document.lock().unwrap().as_bytes()));
    let for_guest = |server: &Server| server.url("/").replace("127.0.0.1", "host.sim");
    let follow = format!(
        "sed -i 's|run --watch$|& --from {}|' usr/sbin/slotup-service",
        for_guest(&server)
    );
    let board = Appliance::new(&follow);
    let factory = Image {
        version: "v1.34.0".into(),
        bytes: board.files.read("rootfs.ext4"),
    };
    let images = [
        factory,
        appliance::image("v1.34.1", &follow),
        appliance::image("v1.34.2", &follow),
    ];
    let urls = images
        .each_ref()
        .map(|image| for_guest(&Server::of(image.zstd())));
    let ask = |number: usize, nonce: u64| {
        let mut document = upgrade(&[images[number].entry(&urls[number])]);
        (
            document["spec"]["allowDowngrade"],
            document["spec"]["retryNonce"],
        ) = (true.into(), nonce.to_string().into());
        *asked.lock().unwrap() = document.to_string();
    };
    let record = |slot: &str| board.files.fw_printenv(&format!("slotup_{slot}"));
    let is_done = |number: usize| {
        record(&board.files.fw_printenv("slot"))
            .starts_with(&format!("v1 good ver={} ", images[number].version))
    };
    let finish = |number| {
        let (_serial, start) = (board.power_on(), Instant::now());
        eventually("the update finishes", || {
            sleep(Duration::from_millis(200));
            is_done(number)
        });
        start.elapsed()
    };

    ask(1, 0);
    // The power is cut within `span` of power-on. That is long enough for an install, and the trial
    // then runs in the next boot.
    let (span, mut wanted, mut completed) = (finish(1).mul_f64(0.7), 1, 0);
    let (mut random, mut moments) = (
        fastrand::Rng::with_seed(seed),
        std::collections::BTreeMap::new(),
    );
    for cut in 1..=count {
        if is_done(wanted) {
            (wanted, completed) = ((wanted + 1) % 3, completed + 1);
        }
        ask(wanted, cut);
        let serial = board.power_on();
        sleep(span.mul_f64(random.f64()));
        drop(serial);

        let slot = board.files.fw_printenv("slot");
        let (chosen, other) = (record(&slot), record(if slot == "a" { "b" } else { "a" }));
        let image = images
            .iter()
            .find(|image| chosen.contains(&format!("ver={} ", image.version)));
        assert!(
            board.slot_holds(&slot, image.unwrap()),
            "cut {cut}: {chosen}"
        );
        let state = |record: &str| record.split(' ').nth(1).unwrap_or("").to_owned();
        *moments
            .entry(format!("{} beside {}", state(&chosen), state(&other)))
            .or_insert(0) += 1;
    }
    ask(wanted, count + 1);
    finish(wanted);
    println!("{count} power cuts within {span:.1?} of power-on, and {completed} updates");
    println!("the chosen slot was whole after each: {moments:#?}");
}

/// Runs `count` updates, and checks that slotup leaks neither memory nor file descriptors. One
/// slotup process does all the updates, because a simulated reboot does not end it.
fn updates(count: u64) {
    let board = Board::new();
    let cluster = Cluster::with(&board);
    let images = ["v1.32.1", "v1.32.2", "v1.32.3"].map(Image::new);
    let entries = images
        .each_ref()
        .map(|image| image.entry(&Server::of(image.zstd()).url("/")));
    let mut document = upgrade(&entries);
    (
        document["spec"]["paused"],
        document["spec"]["allowDowngrade"],
    ) = (true.into(), true.into());
    cluster.apply(&document);
    let run = board.spawn(&["run", "--watch"]);
    let mut samples = Vec::new();
    for (number, image) in (1..=count).zip(images.iter().cycle()) {
        let spec = json!({"spec": {"version": image.version, "paused": false}});
        cluster
            .api
            .send("PATCH", &format!("{}/december", rig::UPGRADES), &spec)
            .unwrap();
        eventually("it reboots", || board.reboots() as u64 == number);
        sleep(Duration::from_millis(50));
        board.boot();
        let status = json!({"status": {"nodeInfo": {"bootID": board.boot_id()}}});
        cluster
            .api
            .send("PATCH", "/api/v1/nodes/node-1/status", &status)
            .unwrap();
        eventually("it completes", || {
            sleep(Duration::from_millis(50));
            let status = cluster.status();
            status["phase"] == "Completed" && status["currentVersion"] == image.version
        });
        if number % (count / 10).max(1) == 0 {
            sleep(Duration::from_secs(2));
            let files = std::fs::read_dir(format!("/proc/{}/fd", run.child.id()))
                .unwrap()
                .count();
            let [memory, threads] = ["VmRSS", "Threads"].map(|key| rig::usage(run.child.id(), key));
            println!(
                "after {number} updates: {memory} KiB, {files} file descriptors, {threads} threads"
            );
            samples.push((memory, files));
        }
    }
    let (early, last) = (samples[samples.len() / 3], samples[samples.len() - 1]);
    assert!(last.0 < early.0 + 1024 && last.1 <= early.1 + 2, "it grows");
}
