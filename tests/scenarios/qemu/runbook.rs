//! Tests docs/recovery.md, by typing the commands from that page on the serial line.

use super::appliance::{Appliance, image};
use super::serial::Serial;

const ON_A: &str = "slot a  v1.34.0, good, running, boots next";

/// Types the commands of the section with this `heading`, in its last block of them. That is the
/// one for a board with the stored script.
fn follow(serial: &mut Serial, heading: &str) {
    type_in(serial, blocks_of(heading).last().unwrap());
}

/// Returns the blocks of commands in the section with this `heading`.
pub fn blocks_of(heading: &str) -> Vec<&'static str> {
    let runbook = include_str!("../../../docs/recovery.md");
    let (_, section) = runbook.split_once(&format!("\n## {heading}\n")).unwrap();
    let section = section.split("\n## ").next().unwrap();
    section
        .split("```")
        .skip(1)
        .step_by(2)
        .map(str::trim)
        .collect()
}

/// Types these `commands`. If they begin at U-Boot's prompt, it first interrupts the next boot.
pub fn type_in(serial: &mut Serial, commands: &str) {
    if commands.starts_with("=> ") {
        serial.stop_autoboot();
    }
    for line in commands.lines() {
        let (prompt, command) = line.split_once(' ').unwrap();
        if command.starts_with("boot") || command.contains("reboot") {
            serial.send(&format!("{command}\n"));
            serial.log_in();
        } else if prompt == "=>" {
            serial.u_boot(command);
        } else {
            serial.sh(command);
        }
    }
}

fn with_second_disk(command: &str) -> Appliance {
    let mut appliance = Appliance::new(command);
    appliance.plug_in(&image("v1.34.1", ""));
    appliance
}

#[test]
#[ignore = "needs the QEMU board"]
fn a_person_installs_from_a_second_disk_and_rolls_back() {
    // The factory image's reboot command does nothing, so slotup has to reboot by force.
    let appliance = with_second_disk(
        "echo '{rebootCommand: [echo], rebootTimeout: 1s}' >etc/slotup/config.yaml",
    );
    let mut serial = appliance.power_on();
    serial.log_in();
    follow(&mut serial, "Install from a second disk");
    assert!(serial.transcript().contains("rebooting by force"));
    assert!(
        serial
            .settled()
            .ends_with("slot b  v1.34.1, good, running, boots next")
    );

    follow(&mut serial, "Roll back by hand");
    assert_eq!(serial.settled(), format!("{ON_A}\nslot b  v1.34.1, bad"));
    // The factory image has the default `health.minUptime`, so its trial has taken a minute.
    serial.sh("[ $(cut -d. -f1 /proc/uptime) -ge 60 ]");
}

#[test]
#[ignore = "needs the QEMU board"]
fn a_person_leaves_a_trial_from_the_u_boot_prompt() {
    let appliance = Appliance::new("");
    for (name, value) in [
        ("slot", "b"),
        ("upgrade_available", "1"),
        ("slotup_b", "v1 trial ver=v1.34.1"),
    ] {
        appliance.files.fw_setenv(name, value);
    }
    let mut serial = appliance.power_on();
    follow(&mut serial, "Choose the slot in U-Boot");
    assert_eq!(serial.settled(), format!("{ON_A}\nslot b  v1.34.1, bad"));
}

#[test]
#[ignore = "needs the QEMU board"]
fn a_person_revives_a_board_with_two_dead_slots_from_a_rescue_system() {
    let appliance = with_second_disk("rm boot/Image");
    let mut serial = appliance.power_on();
    serial.expect("slot a does not boot");
    follow(&mut serial, "Install from a rescue system");
    assert_eq!(
        serial.settled(),
        "slot a  v1.34.1, good, running, boots next\nslot b  unknown"
    );
}

#[test]
#[ignore = "needs the QEMU board"]
fn a_person_rebuilds_an_environment_with_both_copies_destroyed() {
    let appliance = Appliance::new("");
    appliance
        .files
        .overwrite("disk.img", 0x400000, &[0x55; 0x14000]);
    let mut serial = appliance.power_on();
    follow(&mut serial, "Rebuild the environment");
    assert!(
        serial
            .transcript()
            .contains("bad CRC, using default environment")
    );

    drop(serial);
    let mut serial = appliance.power_on();
    serial.log_in();
    assert!(serial.settled().starts_with(ON_A));
    assert!(!serial.sh("slotup doctor").contains("not valid"));
}
