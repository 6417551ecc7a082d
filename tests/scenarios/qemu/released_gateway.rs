//! Tests that a Mono Gateway which was set up with the released `state.env` keeps working. The
//! environment of the QEMU board's U-Boot stands in for the gateway firmware's, which an update
//! must never write.

use super::appliance::{Appliance, image};
use crate::rig::bootloader::parse;

/// The offsets of the two copies of the A/B state, which a gateway keeps apart from the firmware's
/// environment.
const STATE: [usize; 2] = [0x500000, 0x580000];

/// The released boot script of a gateway, with addresses that suit QEMU.
const SCRIPT: &str = concat!(
    include_str!("../../released/0cba12c/boot.env"),
    include_str!("../../released/0cba12c/gateway-state.env"),
    "ab_state_1=2800\nab_state_2=2c00\nab_mem=5000\n"
);

/// Returns shell code that turns an image into such a gateway's.
fn as_gateway() -> String {
    let config = STATE.map(|offset| format!("/dev/mmcblk0 {offset:#x} 0x2000\n"));
    format!(
        "cat >>etc/slotup/uboot.env <<'END'\n{SCRIPT}END\nprintf '{}' >etc/fw_env.config",
        config.concat()
    )
}

#[test]
#[ignore = "needs the QEMU board"]
fn updates_and_fallbacks_work_and_leave_the_firmwares_environment_alone() {
    let mut appliance = Appliance::new(&as_gateway());
    appliance.plug_in(&image("v1.34.1", &as_gateway()));
    // These are the variables that the released `provision` has put into the A/B state.
    let mut state = parse(SCRIPT);
    let names = "slot upgrade_available bootcount bootlimit bootcmd altbootcmd";
    state.retain(|name, _| names.split(' ').any(|kept| kept == name));
    appliance.store(STATE, 0x2000, &state);
    let firmware = || appliance.disk(0x300000, 0x114000);
    let before = firmware();

    let mut serial = appliance.power_on();
    serial.log_in();
    serial.send("mount -o ro /dev/vda /mnt; slotup install /mnt/appliance.img.zst --version v1.34.1 --reboot\n");
    serial.log_in();
    let on_b = "slot b  v1.34.1, good, running, boots next";
    assert!(serial.settled().ends_with(on_b));
    let report = serial.sh("slotup doctor");
    assert!(!report.contains("warn fallback"), "{report}");

    serial.send("head -c 5000 /dev/urandom >/tmp/junk; slotup install /tmp/junk --version v1.34.2 --reboot\n");
    serial.expect("falling back to slot b");
    serial.log_in();
    let tries = serial.transcript().matches("slot a does not boot").count();
    assert_eq!(tries, 3);
    assert_eq!(serial.settled(), format!("slot a  v1.34.2, bad\n{on_b}"));
    assert!(firmware() == before);
}
