//! Cuts the power of a board with Debian's unmodified U-Boot and kernel, in its first boot and
//! during updates of two parts. Run it with `cargo bench --bench power_cuts -- [COUNT] [SEED]`.

#[allow(dead_code, unused_imports)]
#[path = "../scenarios/rig/mod.rs"]
mod rig;

#[allow(dead_code)]
#[path = "../scenarios/qemu/serial.rs"]
mod serial;

#[allow(dead_code)]
#[path = "../scenarios/qemu/stock"]
mod stock {
    pub mod disk;
    pub mod system;
}

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rig::bootloader::{Faults, Variables};
use rig::{eventually, state_partition, stored};
use stock::disk::FactoryDisk;
use stock::system::Vendor;

const VERSIONS: [&str; 3] = ["v1.0.0", "v1.0.1", "v1.0.2"];

/// The line that slotup-data prints before its first write to the table.
const GROWING: &str = "slotup-data: growing";

/// The random moments of the cuts, and what the cuts have hit.
struct Cuts {
    random: fastrand::Rng,
    hits: BTreeMap<String, u32>,
}

fn main() {
    let numbers: Vec<u64> = std::env::args().flat_map(|word| word.parse()).collect();
    let (count, seed) = (
        *numbers.first().unwrap_or(&200),
        *numbers.get(1).unwrap_or(&1),
    );
    let vendor = Vendor::new();
    let bases = [&[][..], &VERSIONS[..1], &VERSIONS[1..2]];
    let entries = [0, 1, 2].map(|number| {
        // Each image has a few megabytes of its own in both parts.
        let noise = "head -c 2M /dev/urandom >boot/noise; head -c 2M /dev/urandom >root/noise";
        vendor.publish(VERSIONS[number], bases[number], noise)
    });
    vendor.ask_for(&entries[0], 0);
    let mut cuts = Cuts {
        random: fastrand::Rng::with_seed(seed),
        hits: BTreeMap::new(),
    };
    let disk = cut_first_boots(&vendor, count / 5, &mut cuts);
    let updates = cut_updates(&vendor, &entries, &disk, count - count / 5, &mut cuts);
    println!("{count} power cuts from seed {seed}, and {updates} updates");
    println!("the slot that boots was whole after each: {:#?}", cuts.hits);
}

fn state(disk: &FactoryDisk) -> Variables {
    let copies = state_partition::copies(&disk.state_partition());
    stored::live(&copies).expect("no valid state").2
}

/// Cuts the power `count` times while new boards prepare their data. Each board is cut at most
/// twice, and then has to come up with its data mounted. Returns the last board, with a file in its
/// data.
fn cut_first_boots(vendor: &Vendor, mut count: u64, cuts: &mut Cuts) -> FactoryDisk {
    let mut span = Duration::ZERO;
    loop {
        let disk = vendor.new_board(VERSIONS[0]);
        // The first board is not cut, and shows how long the work takes.
        for _ in 0..count.min(2 * u64::from(!span.is_zero())) {
            let mut serial = disk.power_on("virtio", &[]);
            serial.skip_countdown();
            let has_begun =
                |text: String| text.contains(GROWING) || text.contains("built-in shell");
            eventually("the first boot begins", || has_begun(serial.transcript()));
            sleep(span.mul_f64(cuts.random.f64()));
            drop(serial);
            let is_unfinished = state(&disk).contains_key("slotup_data");
            let hit =
                ["just after the first boot", "in the first boot"][usize::from(is_unfinished)];
            *cuts.hits.entry(hit.into()).or_default() += 1;
            count -= 1;
        }
        let mut serial = disk.power_on("virtio", &[]);
        serial.skip_countdown();
        if span.is_zero() {
            serial.expect(GROWING);
            let start = Instant::now();
            eventually("it ends", || !state(&disk).contains_key("slotup_data"));
            span = start.elapsed();
        }
        serial.log_in();
        serial.sh(
            "[ $(df -m /data | awk 'END { print $2 }') -gt 500 ] && echo kept >/data/note && sync",
        );
        assert_eq!(
            serial.sh("sfdisk --verify /dev/vda 2>&1 | grep -ci 'corrupt\\|no errors'"),
            "1"
        );
        if count == 0 {
            return disk;
        }
    }
}

/// Keeps the board updating, and cuts its power `count` times. After each cut, the slot that boots
/// has to hold the image that its record names. Returns the number of completed updates.
fn cut_updates(
    vendor: &Vendor,
    entries: &[serde_json::Value; 3],
    disk: &FactoryDisk,
    count: u64,
    cuts: &mut Cuts,
) -> u32 {
    let is_done = |number: usize| {
        let state = state(disk);
        let record = &state[&format!("slotup_{}", state["slot"])];
        record.starts_with(&format!("v1 good ver={} ", VERSIONS[number]))
    };
    // The power is cut within the time that an install takes, counted from the start of slotup.
    vendor.ask_for(&entries[1], 0);
    let mut serial = disk.power_on("virtio", &[]);
    serial.expect("Starting slotup");
    let start = Instant::now();
    serial.expect("DRAM:");
    let span = start.elapsed();
    drop(serial);

    let (mut wanted, mut completed) = (1, 0);
    for cut in 1..=count {
        if is_done(wanted) {
            (wanted, completed) = ((wanted + 1) % 3, completed + 1);
        }
        vendor.ask_for(&entries[wanted], cut);
        let mut serial = disk.power_on("virtio", &[]);
        serial.skip_countdown();
        let is_in_u_boot = cuts.random.u8(..5) == 0;
        let (sign, span) = match is_in_u_boot {
            true => ("Executing script", Duration::from_millis(300)),
            false => ("Starting slotup", span),
        };
        serial.expect(sign);
        sleep(span.mul_f64(cuts.random.f64()));
        drop(serial);

        let boot = state_partition::boot(&disk.state_partition(), Faults::default());
        let (slot, state) = (boot.started.unwrap().0, state(disk));
        let record = |slot| {
            state
                .get(&format!("slotup_{slot}"))
                .map_or("", String::as_str)
        };
        let (chosen, other) = (record(slot), record(if slot == "a" { "b" } else { "a" }));
        let version = VERSIONS
            .iter()
            .find(|it| chosen.contains(&format!("ver={it} ")));
        assert!(
            vendor.is_in_slot(version.unwrap(), disk, slot),
            "cut {cut}: {chosen}"
        );
        let [chosen, other] = [chosen, other].map(|it| it.split(' ').nth(1).unwrap_or("unknown"));
        let hit = match is_in_u_boot {
            true => "in U-Boot".into(),
            false => format!("{chosen} beside {other}"),
        };
        println!("cut {cut}: {hit}");
        *cuts.hits.entry(hit).or_default() += 1;
    }

    vendor.ask_for(&entries[wanted], count + 1);
    let mut serial = disk.power_on("virtio", &[]);
    eventually("the last update finishes", || is_done(wanted));
    drop(serial);
    serial = disk.power_on("virtio", &[]);
    serial.log_in();
    assert_eq!(serial.sh("cat /data/note"), "kept");
    completed + 1
}
