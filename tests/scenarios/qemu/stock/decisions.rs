//! Tests that `boot.scr` on the real U-Boot decides and writes as its imitation does.

use std::collections::HashSet;

use super::super::bootloader::generate;
use super::super::serial::Serial;
use super::super::stored_script::{RARE_RECORDS, RECORDS};
use super::disk::FactoryDisk;
use super::small::small_disk;
use crate::local::crash::life::{Kind, LIVES, record};
use crate::local::crash::medium::every_crash;
use crate::rig::boot_scr::Counter;
use crate::rig::bootloader::{Faults, parse};
use crate::rig::state_partition::{self, COPIES, COPY_SIZE};
use crate::rig::{stored, sweep, tool};

/// With this board.env, the script fails to load the slots in `broken`, and only prints the command
/// line of a kernel that it would start. It then takes no further step.
const RIGGED: &str = "ab_load=test ${slot} != ${broken} && test ${broken} != ab\n\
                      ab_start=echo \"<${bootargs}>\"; setenv ab_whole no\n";

/// A board at U-Boot's prompt, which runs the script again and again without a reset. It has the
/// same disk twice, and cannot write the second.
struct Bench {
    disk: FactoryDisk,
    serial: Serial,
}

impl Bench {
    fn new() -> Self {
        let disk = small_disk("virtio", RIGGED, &[]);
        let source = include_str!("../../../../board/common/boot.cmd");
        let text = source.strip_suffix("sleep 1\nreset\n").unwrap();
        let (text, script) = (disk.files.write("text", text), disk.files.path("script"));
        tool(
            "mkimage",
            &[
                "-A", "arm64", "-T", "script", "-C", "none", "-d", &text, &script,
            ],
        );
        let path = disk.files.path("disk.img");
        let drive = format!("if=none,id=same,format=raw,readonly=on,file.locking=off,file={path}");
        let loader = format!("loader,file={script},addr=0x50000000,force-raw=on");
        let devices = [
            "-device",
            "virtio-blk-device,drive=same",
            "-device",
            &loader,
        ];
        let mut serial = disk.power_on("virtio", &[&["-drive", &drive][..], &devices].concat());
        serial.stop_autoboot();
        serial.u_boot("virtio scan; setenv devtype virtio; setenv distro_bootpart 1");
        Self { disk, serial }
    }

    /// Runs the script on this state `partition`, and returns what it has printed.
    fn run(&mut self, partition: &[u8], faults: Faults) -> String {
        self.disk.write("ab-state", partition);
        // QEMU's last disk is U-Boot's first. A write, to a free block, empties U-Boot's cache.
        let number = u8::from(!faults.read_only);
        let broken = Some(faults.unloadable).filter(|it| !it.is_empty());
        self.serial.u_boot(&format!(
            "setenv devnum {number}; setenv broken {}; virtio dev {number}; \
             virtio write 50000000 7000 1; source 50000000",
            broken.unwrap_or("none")
        ))
    }

    /// Checks that the script starts the same slot, and leaves the same bytes, as its imitation.
    fn assert_matches_imitation(&mut self, partition: &[u8], faults: Faults) {
        let (expected, output) = (
            state_partition::boot(partition, faults),
            self.run(partition, faults),
        );
        let state = stored::live(&state_partition::copies(partition));
        let counter = state_partition::counter(partition);
        let case = format!("{state:?} {counter:?} {faults:?}\n{output}");
        let started = output.lines().filter_map(|line| {
            Some(line[line.find("slotup.slot=")?..line.find(" slotup.script=")?].to_owned())
        });
        let words =
            |(slot, is_trial)| format!("slotup.slot={slot} slotup.trial={}", u8::from(is_trial));
        assert_eq!(
            Vec::from_iter(started),
            Vec::from_iter(expected.started.map(words)),
            "{case}"
        );

        let mut after = partition.to_vec();
        if let Some(&counter) = expected.saves.last() {
            after[..512].copy_from_slice(&state_partition::encode_counter(partition, counter));
        }
        let found = self.disk.state_partition();
        assert!(
            found == after,
            "{:x?} is not {:x?}: {case}",
            &found[..12],
            &after[..12]
        );
    }
}

/// Returns state partitions with every pair of records, every kind of count and every fault.
fn cases() -> Vec<(String, Option<Counter>, Faults)> {
    let common = RECORDS.iter().flat_map(|a| RECORDS.map(|b| [*a, b]));
    let rare = RARE_RECORDS.iter().map(|rare| [RECORDS[4], *rare]);
    // These are the state's flag, count and limit, and then the counter's flag and count.
    let counts = [
        ([0, 0, 0], None),
        ([1, 0, 3], None),
        ([1, 3, 3], None),
        ([1, 0, 3], Some((true, 2))),
        ([1, 0, 0], Some((true, 3))),
        ([1, 0, 20], Some((true, 10))),
        ([1, 0, 3], Some((false, 9))),
        ([0, 0, 3], Some((false, 10))),
        ([0, 0, 3], Some((false, 11))),
    ];
    let mut cases = Vec::new();
    for [chosen, other] in common.chain(rare) {
        for ([flag, count, limit], counter) in counts {
            for (unloadable, read_only) in
                [(0, false), (1, false), (2, false), (0, true), (1, true)]
            {
                let [slot, spare] = [["a", "b"], ["b", "a"]]
                    [fastrand::Rng::with_seed(cases.len() as u64).usize(..2)];
                // A counter that contradicts the state's flag is one that has switched slots.
                let has_switched = counter.is_some_and(|(is_trial, _)| is_trial != (flag == 1));
                let text = format!(
                    "slot={}\nslotup_{slot}={chosen}\nslotup_{spare}={other}\n\
                     upgrade_available={flag}\nbootcount={count}\nbootlimit={limit}",
                    if has_switched { spare } else { slot }
                );
                let counter = counter.map(|(is_trial, boots)| Counter {
                    slot,
                    is_trial,
                    boots,
                });
                let faults = Faults {
                    unloadable: ["", slot, "ab"][unloadable],
                    read_only,
                    ..Faults::default()
                };
                cases.push((text, counter, faults));
            }
        }
    }
    cases
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn boot_scr_does_as_its_imitation_for_every_pair_of_states() {
    let (mut bench, cases) = (Bench::new(), sweep::sample(cases(), 100));
    for (text, counter, faults) in &cases {
        let mut partition = state_partition::encode(&parse(text), [7, 8]);
        if let Some(counter) = counter {
            let block = state_partition::encode_counter(&partition, *counter);
            partition[..512].copy_from_slice(&block);
        }
        bench.assert_matches_imitation(&partition, *faults);
    }
    println!("{} cases", cases.len());
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn boot_scr_chooses_and_saves_as_the_crash_harness_assumes() {
    let (mut seen, mut partitions) = (HashSet::new(), Vec::new());
    for life in sweep::sample(&LIVES, 2) {
        let (_, start, operations) = record(Kind::BootScr, life);
        every_crash(&start, &operations, &mut |_, disk| {
            if seen.insert(disk.env().to_vec()) {
                partitions.push(disk.env().to_vec());
            }
        });
    }
    assert!(partitions.len() > 5);
    let mut bench = Bench::new();
    for partition in sweep::sample(partitions, 30) {
        bench.assert_matches_imitation(&partition, Faults::default());
    }
    println!("{} state partitions", seen.len());
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn boot_scr_chooses_the_copy_that_slotup_chooses_and_boots_slot_a_if_there_is_none() {
    let (mut bench, board) = (Bench::new(), crate::rig::Board::new().with_boot_scr());
    let mut winners = HashSet::new();
    for seed in sweep::sample(0..200, 60) {
        let (mut random, mut partition) = (fastrand::Rng::with_seed(seed), board.read("env"));
        for (name, offset) in COPIES.into_iter().enumerate() {
            let copy = generate(&mut random, name, COPY_SIZE, &["slot=b", "bootcmd=reset"]);
            partition[offset..][..COPY_SIZE].copy_from_slice(&copy);
        }
        board.write("env", &partition);
        let ours = String::from_utf8(board.slotup(&["env", "get", "copy"]).stdout).unwrap();
        let (ours, output) = (
            ours.trim().parse::<usize>().ok(),
            bench.run(&partition, Faults::default()),
        );
        let counter = bench.disk.read("ab-state", 5);
        match ours {
            Some(live) => assert_eq!(counter, partition[COPIES[live]..][..5], "seed {seed}"),
            None => assert!(
                output
                    .contains("slot=a slotup.trial=0 slotup.script=3 slotup.read=0 slotup.boots=0"),
                "seed {seed}: {output}"
            ),
        }
        winners.insert(ours);
    }
    assert_eq!(winners.len(), 3);
    // The script imports only its own variables.
    assert!(
        bench
            .serial
            .u_boot("printenv bootcmd")
            .contains("distro_bootcmd")
    );
}
