//! Tests the stored script on the real U-Boot. The script has to behave like the imitation that the
//! other tests boot with, and has to keep the fallback working.

use super::appliance::{Appliance, COPIES, image};
use super::serial::{BOARD, Serial};
use crate::rig::bootloader::{self, Faults, Variables};
use crate::rig::stored::{encode, live};
use crate::rig::{ENV_SIZE, sweep};

const SCRIPT: &str = include_str!("../../../board/qemu-aarch64/u-boot.env");

/// The slot records that are tried in every combination for the two slots.
pub const RECORDS: [&str; 7] = [
    "",
    "v1 writing ver=v1.34.1",
    "v1 staged ver=v1.34.1",
    "v1 trial ver=v1.34.1 by=cluster",
    "v1 good ver=v1.34.1",
    "v1 bad ver=v1.34.1 why=fell-back",
    "v1 bad ver=v1.34.1 why=checksum",
];

/// Slot records that are tried only beside a good slot: once in the chosen slot, and once in the
/// other.
pub const RARE_RECORDS: [&str; 5] = [
    "v1 bad why=corrupt",
    "v1 bad why=size",
    "v1 bad why=too-large",
    "v1 bad why=hook:good",
    "v1 good colour=red",
];

/// The values to try for `upgrade_available`, `bootcount` and `bootlimit`, and whether U-Boot
/// counts boots.
const COUNTERS: [([&str; 3], bool); 7] = [
    (["0", "0", "0"], true),
    (["1", "0", "3"], true),
    (["1", "3", "3"], true),
    (["1", "0", "3"], false),
    (["1", "02", "3"], false),
    (["1", "03", "3"], false),
    (["1", "09", "20"], false),
];

/// Returns every pair of records with all counters and all load errors. Some of these cases are
/// repeated with an environment that cannot be saved.
fn cases() -> Vec<(Variables, Faults)> {
    let common = RECORDS.iter().flat_map(|a| RECORDS.map(|b| [*a, b]));
    let rare = RARE_RECORDS
        .iter()
        .flat_map(|rare| [[*rare, RECORDS[4]], [RECORDS[4], *rare]]);
    let mut cases = Vec::new();
    for [chosen, other] in common.chain(rare) {
        for ([counting, count, limit], does_count) in COUNTERS {
            let faults = [
                (false, false, false),
                (true, false, false),
                (false, true, false),
                (true, true, false),
                (false, false, true),
                (true, false, true),
            ];
            for (chosen_fails, other_fails, read_only) in faults {
                let [slot, spare] = [["a", "b"], ["b", "a"]]
                    [fastrand::Rng::with_seed(cases.len() as u64).usize(..2)];
                let text = format!(
                    "slot={slot}\nslotup_{slot}={chosen}\nslotup_{spare}={other}\n\
                     upgrade_available={counting}\nbootcount={count}\nbootlimit={limit}"
                );
                let mut state = bootloader::parse(&text);
                state.retain(|_, value| !value.is_empty());
                let unloadable = match (chosen_fails, other_fails) {
                    (true, true) => "ab",
                    (true, false) => slot,
                    (false, true) => spare,
                    (false, false) => "",
                };
                cases.push((
                    state,
                    Faults {
                        unloadable,
                        read_only,
                        does_not_count: !does_count,
                    },
                ));
            }
        }
    }
    cases
}

/// Returns the script's variables, changed so that the `faults` happen, and so that U-Boot returns
/// to its prompt where it would start a kernel or reset.
fn rigged(script: &str, faults: Faults) -> Variables {
    assert!(script.contains("sleep 1; reset"));
    let parts = faults.unloadable.replace('a', " 1").replace('b', " 2");
    let loads: String = parts
        .split_whitespace()
        .map(|part| format!(" && test ${{ab_part}} != {part}"))
        .collect();
    let mut text = script.replace("sleep 1; reset", "setenv ab_boot true");
    text +=
        "bootdelay=-2\nab_watchdog=true\nab_start=echo \"<${bootargs}>\"; setenv ab_rescue true\n";
    // On a real board the boot that follows a fallback never returns, so the script would not go
    // on.
    text = text.replace(
        "run ab_tally; run ab_guard;",
        "run ab_tally; run ab_rest\nab_rest=run ab_guard;",
    );
    text = text.replace(
        "then run altbootcmd;",
        "then run altbootcmd; setenv ab_rest true;",
    );
    text += &format!("ab_load=true{loads}\n");
    if faults.read_only {
        text += "ab_save=false\n";
    }
    let mut variables = bootloader::parse(&text);
    variables.retain(|name, _| !name.starts_with('#'));
    variables
}

/// Checks on a sample of the cases that `script` starts the same slot and saves the same state as
/// the imitation.
///
/// `boot` gets the rigged script and the A/B state. It has to boot once, and return the console's
/// output and both stored copies of the state.
fn assert_matches_imitation(
    script: &str,
    mut boot: impl FnMut(Variables, &Variables, Faults) -> (String, Vec<u8>),
) {
    let cases = sweep::sample(cases(), 100);
    for (state, faults) in &cases {
        let case = format!("{state:?} {faults:?}");
        let expected = bootloader::boot(state, *faults);
        let (output, stored) = boot(rigged(script, *faults), state, *faults);
        let started: Vec<_> = output
            .lines()
            .filter_map(|line| {
                Some(&line[line.find("slotup.slot=")?..line.find(" slotup.script=")?])
            })
            .collect();
        assert_eq!(
            started,
            expected.command_line().as_slice(),
            "{case}\n{output}"
        );

        let (_, saves, mut stored) = live(&stored).unwrap();
        stored.retain(|name, _| state.contains_key(name) || name.starts_with("slotup_"));
        assert_eq!(
            &stored,
            expected.saves.last().unwrap_or(state),
            "{case}\n{output}"
        );
        assert_eq!(usize::from(saves), expected.saves.len(), "{case}\n{output}");
    }
    println!("{} cases", cases.len());
}

impl Appliance {
    /// Writes an environment with these `variables` to the disk, at the offsets of both `copies`.
    pub fn store(&self, copies: [usize; 2], size: usize, variables: &Variables) {
        for offset in copies {
            self.files
                .overwrite("disk.img", offset, &encode(variables, 0, size));
        }
    }

    pub fn at_the_prompt(&self) -> Serial {
        let mut serial = self.power_on();
        serial.stop_autoboot();
        serial
    }
}

#[test]
#[ignore = "needs the QEMU board"]
fn the_stored_script_does_as_its_imitation_for_every_pair_of_states() {
    let appliance = Appliance::new("");
    let mut serial = appliance.at_the_prompt();
    assert_matches_imitation(SCRIPT, |mut variables, state, faults| {
        variables.extend(state.clone());
        appliance.store(COPIES, ENV_SIZE, &variables);
        // U-Boot increments `bootcount` only when it starts, and a reset is slow. So the cases with
        // a fault set the counter by hand, and run the command that U-Boot would run next.
        let is_faultless = variables["ab_load"] == "true" && variables["ab_save"] == "saveenv";
        let output = serial.u_boot(match (&*state["upgrade_available"], &*state["bootcount"]) {
            ("0", _) => "env load; run bootcmd",
            _ if faults.does_not_count => "env load; run bootcmd",
            _ if is_faultless => "reset",
            (_, "0") => "env load; setenv bootcount 1; run ab_save; run bootcmd",
            _ => "env load; setenv bootcount 4; run ab_save; run altbootcmd",
        });
        let stored = COPIES.map(|offset| appliance.disk(offset, ENV_SIZE));
        (output, stored.concat())
    });
}

#[test]
#[ignore = "needs the QEMU board"]
fn the_script_leaves_a_slot_that_does_not_load_but_never_for_a_half_written_one() {
    let appliance = Appliance::new("rm boot/Image");
    let files = &appliance.files;
    files.overwrite("disk.img", 104 << 20, &image("v1.34.1", "").bytes);
    for (record, counting) in [
        ("v1 writing ver=v1.34.1", "1"),
        ("v1 bad why=checksum", "0"),
    ] {
        files.fw_setenv("slotup_b", record);
        files.fw_setenv("upgrade_available", counting);
        files.fw_setenv("bootcount", "3");
        let mut serial = appliance.power_on();
        serial.expect("slot a does not boot");
        serial.expect("resetting");
        assert_eq!(
            (serial.kernels_started(), files.fw_printenv("slot").as_str()),
            (0, "a")
        );
    }
    files.fw_setenv("slotup_b", "v1 good ver=v1.34.1");
    let mut serial = appliance.power_on();
    serial.log_in();
    assert!(
        serial
            .settled()
            .ends_with("slot b  v1.34.1, good, running, boots next")
    );
}

/// The kernel of slot a fails to load for as long as `ab_part_a` is wrong.
#[test]
#[ignore = "needs the QEMU board"]
fn a_board_with_an_outdated_script_is_stranded_by_a_load_error_until_it_imports_todays() {
    let appliance = Appliance::new("");
    let files = &appliance.files;
    let panics = image("v1.34.1", "rm bin/busybox");
    files.overwrite("disk.img", 104 << 20, &panics.bytes);
    let outdated = format!("{BOARD}/../../tests/released/4840c94/boot.env");
    files.slotup(&["env", "import", &outdated]).ok();
    files.fw_setenv("slotup_a", "v1 good ver=v1.34.0");
    files.fw_setenv("slotup_b", "v1 bad ver=v1.34.1 why=fell-back");
    let fail_until_b_has_run = || {
        files.fw_setenv("ab_part_a", "9");
        appliance.power_on().expect("Kernel panic");
        files.fw_setenv("ab_part_a", "1");
    };

    fail_until_b_has_run();
    let state = ["slot", "upgrade_available"].map(|name| files.fw_printenv(name));
    assert_eq!(state, ["b", "0"]);

    files.fw_setenv("slot", "a");
    let mut serial = appliance.power_on();
    serial.log_in();
    assert!(serial.sh("slotup doctor").contains("outdated"));
    serial.sh("slotup env import /etc/slotup/uboot.env");
    assert!(!serial.sh("slotup doctor").contains("outdated"));
    drop(serial);

    fail_until_b_has_run();
    let mut serial = appliance.power_on();
    serial.expect("falling back to slot a");
    serial.log_in();
    assert_eq!(
        serial.settled(),
        "slot a  v1.34.0, good, running, boots next\nslot b  v1.34.1, bad"
    );
}

#[test]
#[ignore = "needs the QEMU board"]
fn with_both_copies_lost_the_built_in_script_boots_slot_a() {
    let appliance = Appliance::new("");
    let lost = [0x55; ENV_SIZE];
    for offset in COPIES {
        appliance.files.overwrite("disk.img", offset, &lost);
    }
    let mut serial = appliance.power_on();
    serial.expect("bad CRC, using default environment");
    serial.log_in();
    assert!(serial.sh("cat /proc/cmdline").contains("slotup.slot=a"));
}

/// U-Boot reads a file one extent at a time. Whether a kernel loads must not depend on how large
/// its extents happen to be.
#[test]
#[ignore = "needs the QEMU board"]
fn a_kernel_of_32_mib_in_one_extent_would_load() {
    let appliance = Appliance::new("");
    let read = "mmc dev 0; mmc read ${kernel_addr_r} 4000 10000";
    let output = appliance.at_the_prompt().u_boot(read);
    assert!(output.contains("65536 blocks read: OK"), "{output}");
}
