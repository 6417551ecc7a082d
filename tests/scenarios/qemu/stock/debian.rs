//! Tests a board's whole life on Debian's unmodified U-Boot and kernel, with an initramfs.

use super::super::runbook::{blocks_of, type_in};
use super::disk::DEBIAN_BOARD;
use super::system::Vendor;
use crate::rig::{state_partition, tool};

const ON_B: &str = "slot b  v1.0.1, good, running, boots next";

#[test]
#[ignore = "needs Debian's U-Boot and kernel"]
fn a_new_disk_grows_its_data_takes_a_signed_delta_of_two_parts_and_falls_back_from_a_panic() {
    let vendor = Vendor::new();
    vendor.ask_for(&vendor.publish("v1.0.0", &[], ""), 0);
    let next = vendor.publish("v1.0.1", &["v1.0.0"], "sed -i 's/$/ second/' boot/boot.env");
    // The kernel of this image has no driver for its root, since its initramfs is cut short.
    let panics = vendor.publish("v1.0.2", &[], "truncate -s 100K boot/initrd.img");
    let disk = vendor.new_board("v1.0.0");

    let mut serial = disk.power_on("virtio", &[]);
    serial.log_in();
    let megabytes = serial.sh("echo kept >/data/note; df -m /data | awk 'END { print $2 }'");
    assert!(megabytes.parse::<u32>().unwrap() > 500, "{megabytes}");
    assert_eq!(serial.sh("slotup verify a 2>/dev/null"), "slot a: intact");
    let report = serial.sh("slotup doctor");
    assert!(
        report.contains("ok   bootloader") && report.contains("ok   watchdog"),
        "{report}"
    );

    vendor.ask_for(&next, 0);
    serial.send("/etc/init.d/S90slotup restart; logread -f\n");
    serial.expect("using the delta from v1.0.0");
    serial.log_in();
    assert!(serial.settled().ends_with(ON_B));
    assert!(vendor.is_in_slot("v1.0.1", &disk, "b"));
    assert_eq!(
        serial.sh("grep -q second /proc/cmdline && cat /data/note"),
        "kept"
    );

    vendor.ask_for(&panics, 0);
    serial.send("/etc/init.d/S90slotup restart\n");
    serial.expect("falling back to slot b");
    assert_eq!(
        serial
            .transcript()
            .matches("Kernel panic - not syncing")
            .count(),
        3
    );
    serial.log_in();
    serial.sh("until slotup status | grep -q bad; do sleep 1; done");
    assert_eq!(serial.settled(), format!("slot a  v1.0.2, bad\n{ON_B}"));
}

#[test]
#[ignore = "needs Debian's U-Boot and kernel"]
fn a_person_rescues_the_board_from_its_serial_console() {
    let vendor = Vendor::new();
    vendor.publish("v1.0.0", &[], "echo damaged >boot/Image");
    vendor.publish("v1.0.1", &[], "");
    let (packed, stick) = (vendor.files.path("v1.0.1.zst"), vendor.files.path("stick"));
    let make_stick = format!(
        "cp -r boot root/; cp {packed} root/appliance.img.zst
        mke2fs -q -t ext4 -b 4096 -d root {stick} 96M; rm -r root/* boot/*"
    );
    tool(
        &format!("{DEBIAN_BOARD}/make-parts"),
        &[&vendor.files.path(""), "v0.0.1", &make_stick],
    );
    let drive = format!("if=none,id=stick,format=raw,readonly=on,file={stick}");
    let usb = [
        "-drive",
        &drive,
        "-device",
        "usb-ehci",
        "-device",
        "usb-storage,drive=stick",
    ];

    let disk = vendor.new_board("v1.0.0");
    let mut serial = disk.power_on("virtio", &usb);
    serial.expect("slot a does not boot");
    type_in(&mut serial, blocks_of("Install from a rescue system")[0]);
    assert!(serial.settled().ends_with(ON_B));
    drop(serial);

    // With both copies of the state lost, the script tries slot a, and boots slot b as that fails.
    disk.write("ab-state", &[0x55; state_partition::SIZE]);
    let mut serial = disk.power_on("virtio", &[]);
    serial.expect("there is no valid A/B state");
    serial.log_in();
    serial.sh("[ -d /data/lost+found ] && ! slotup doctor");
    type_in(&mut serial, blocks_of("Rebuild the A/B state")[0]);
    assert_eq!(serial.settled(), format!("slot a  unknown\n{ON_B}"));
}

#[test]
#[ignore = "needs Debian's U-Boot and kernel"]
fn without_an_initramfs_a_missing_root_ends_in_a_reset() {
    let vendor = Vendor::new();
    vendor.publish("v1.0.0", &[], "rm boot/initrd.img");
    let disk = vendor.new_board("v1.0.0");
    let mut serial = disk.power_on("virtio", &[]);
    serial.expect("Unable to mount root fs");
    serial.expect("DRAM:");
}
