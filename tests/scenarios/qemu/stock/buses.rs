//! Tests that the one `boot.scr` counts boots and falls back on every bus, and on every build of
//! U-Boot that is to be had.

use super::disk::{FactoryDisk, u_boot};
use super::small::{ARMED, SHOW_ARGUMENTS, small_disk};
use crate::rig::{state_partition, tool};

/// Checks that a trial of slot b gets three tries, that slot a then boots, and that the script has
/// written nothing but the boot counter.
fn falls_back(disk: &FactoryDisk, bus: &str, more: &[&str]) {
    let before = disk.files.path("before.img");
    tool("cp", &[&disk.files.path("disk.img"), &before]);
    let mut serial = disk.power_on(bus, more);
    for (slot, trial, boots) in [("b", 1, 1), ("b", 1, 2), ("b", 1, 3), ("a", 0, 1)] {
        let (kernel, arguments) = serial.boot_at_once();
        let expected = format!(
            "slotup.slot={slot} slotup.trial={trial} slotup.script=3 slotup.read=1 \
             slotup.boots={boots} "
        );
        assert!(
            kernel == slot && arguments.contains(&expected),
            "{arguments}"
        );
    }
    assert!(!serial.transcript().contains("Unknown command"));
    drop(serial);
    let counter = disk.start_of("ab-state").to_string();
    let compare = "cmp -n $2 $0 $1 && cmp -i $(($2 + 4096)) $0 $1";
    tool(
        "sh",
        &[
            "-c",
            compare,
            &before,
            &disk.files.path("disk.img"),
            &counter,
        ],
    );
}

fn armed_disk(bus: &str) -> FactoryDisk {
    let disk = small_disk(bus, SHOW_ARGUMENTS, &[]);
    disk.store(ARMED);
    disk
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn on_virtio() {
    falls_back(&armed_disk("virtio"), "virtio", &[]);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn on_nvme() {
    falls_back(&armed_disk("nvme"), "nvme", &[]);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn on_usb() {
    falls_back(&armed_disk("usb"), "usb", &[]);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn on_the_sd_card_of_a_raspberry_pi() {
    falls_back(&armed_disk("mmc"), "mmc", &[]);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn with_blocks_of_4_kib_under_the_bootstd_of_debian_13() {
    let mut disk = small_disk("nvme", SHOW_ARGUMENTS, &["--sector-size=4096"]);
    disk.u_boot = Some(u_boot("qemu_arm64-13"));
    // The copies lie at the same block numbers as on any disk, so eight times as far in.
    disk.store(ARMED);
    let (narrow, start) = (disk.state_partition(), disk.start_of("ab-state"));
    for offset in state_partition::COPIES {
        let copy = &narrow[offset..][..state_partition::COPY_SIZE];
        disk.files.overwrite("disk.img", start + 8 * offset, copy);
    }
    disk.write("ab-state", &vec![0; state_partition::SIZE]);
    let sizes = ["logical", "physical"].map(|it| format!("nvme.{it}_block_size=4096"));
    falls_back(&disk, "nvme", &["-global", &sizes[0], "-global", &sizes[1]]);
}

/// The three commands are renamed in a copy of U-Boot, so that the script could not call them.
/// Gives the `disk` a U-Boot in which the commands with these `names` have other names.
fn remove_commands(disk: &mut FactoryDisk, names: &[&str]) {
    let mut firmware = std::fs::read(u_boot("qemu_arm64")).unwrap();
    for name in names.iter().map(|name| format!("{name}\0")) {
        for at in 0..firmware.len() {
            if firmware[at..].starts_with(name.as_bytes()) {
                firmware[at] = b'_';
            }
        }
    }
    disk.u_boot = Some(disk.files.write("u-boot.bin", firmware));
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn a_u_boot_that_lacks_a_needed_command_boots_slot_a_and_says_that_it_has_not_read_the_state() {
    for names in [&["itest"][..], &["cp", "mw"], &["import"]] {
        let mut disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
        remove_commands(&mut disk, names);
        let mut serial = disk.power_on("virtio", &[]);
        serial.skip_countdown();
        let console = serial.expect("kernel a\n");
        assert!(console.contains("there is no valid A/B state"), "{console}");
        // Without `env import`, board.env cannot make the script show the arguments.
        let evidence = "slotup.trial=0 slotup.script=3 slotup.read=0 slotup.boots=0";
        assert!(
            console.contains(evidence) || names == ["import"],
            "{console}"
        );
    }
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn without_setexpr_crc32_and_env_export() {
    let mut disk = armed_disk("virtio");
    remove_commands(&mut disk, &["setexpr", "crc32", "export"]);
    let mut serial = disk.power_on("virtio", &[]);
    serial.stop_autoboot();
    for command in ["setexpr x 1", "crc32 0 1", "env export -t 41000000"] {
        let output = serial.u_boot(command);
        assert!(
            output.contains("Unknown") || output.contains("Usage"),
            "{output}"
        );
    }
    drop(serial);
    falls_back(&disk, "virtio", &[]);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn a_good_slot_is_left_after_ten_boots_that_never_reach_slotup() {
    let disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
    disk.store("slot=b\nslotup_a=v1 good\nslotup_b=v1 good");
    let mut serial = disk.power_on("virtio", &[]);
    let kernels: String = (0..11).map(|_| serial.boot_at_once().0).collect();
    assert_eq!(kernels, "bbbbbbbbbba");
    assert!(serial.transcript().contains("slotup.slot=a slotup.trial=1"));
}
