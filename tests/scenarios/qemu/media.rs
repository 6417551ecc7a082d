//! Tests environments on the kernel's real MTD and MMC layers, and compares slotup with U-Boot's
//! own `fw_printenv` and `fw_setenv`.

use super::appliance::Appliance;
use super::serial::Serial;

/// Kernel arguments that make the machine's second flash chip /dev/mtd1, with the label
/// `uboot-env`.
pub const WITH_NOR: &str = "console=ttyAMA0 quiet mtdparts=0.flash:64M(firmware)ro,1M(uboot-env)";

/// Writes the lines of fw_env.config that the shell functions `ours` and `theirs` use.
fn place(serial: &mut Serial, ours: &str, theirs: &str) {
    serial.sh(&format!(
        "printf '{ours}' >ours.config; printf '{theirs}' >theirs.config"
    ));
}

/// Boots a board without slotup's service, and defines two shell functions on it: `ours` runs
/// slotup, and `theirs` runs `fw_printenv` or `fw_setenv`.
fn boot() -> (Appliance, Serial) {
    let appliance = Appliance::new("rm etc/init.d/S90slotup etc/init.d/S02data");
    appliance.files.fw_setenv("ab_args", WITH_NOR);
    let mut serial = appliance.power_on();
    serial.log_in();
    serial.sh("cd /tmp; echo 'env: {config: /tmp/ours.config}' >c; echo bootcmd=x >text");
    serial.sh("ours() { slotup --config c \"$@\"; }; theirs() { t=fw_$1env; shift; $t -c theirs.config \"$@\"; }");
    (appliance, serial)
}

#[test]
#[ignore = "needs the QEMU board"]
fn nor_flash_has_boolean_flags_and_keeps_the_rest_of_its_erase_blocks() {
    let (_appliance, mut serial) = boot();
    let serial = &mut serial;
    serial.sh("flags() { for at in 4 262148; do od -An -tu1 -j$at -N1 /dev/mtd1; done | xargs; }");
    serial.sh("poke() { printf \"$2\" | dd of=/dev/mtd1 bs=4 seek=$(($1 / 4)) conv=notrunc 2>/dev/null; }");
    serial.sh("peek() { dd if=/dev/mtd1 bs=1 skip=$1 count=8 2>/dev/null; }");

    // slotup is given the chip by its label, and the second copy's offset from the chip's end: 1
    // MiB - 0xc0000 is 0x40000.
    let pair = "/dev/mtd1 0 0x4000 0x40000\\n/dev/mtd1 0x40000 0x4000 0x40000\\n";
    place(
        serial,
        "mtd:uboot-env 0 0x4000\\nmtd:uboot-env -0xc0000 0x4000\\n",
        pair,
    );
    serial.sh("poke 20000 next-one; ours env init text");
    for (turn, (writer, flags)) in [
        ("ours", "0 1"),
        ("ours", "1 0"),
        ("theirs", "0 1"),
        ("ours", "1 0"),
        ("theirs", "0 1"),
    ]
    .into_iter()
    .enumerate()
    {
        serial.sh(&match writer {
            "ours" => format!("ours env set turn={turn}"),
            _ => format!("theirs set turn {turn}"),
        });
        let seen =
            serial.sh("echo $(ours env get turn) $(theirs print -n turn) $(flags) $(peek 20000)");
        assert_eq!(seen, format!("{turn} {turn} {flags} next-one"));
    }
    // QEMU's flash takes any word without an erase, and pads a single byte with
    // ones. So each flag goes in with the first three letters of `bootcmd`.
    let mut winners = std::collections::BTreeSet::new();
    for (first, second) in [0, 1, 2, 255]
        .into_iter()
        .flat_map(|a| [0, 1, 2, 255].map(|b| (a, b)))
    {
        serial.sh(&format!(
            "poke 4 '\\{first:o}boo'; poke 262148 '\\{second:o}boo'"
        ));
        assert_eq!(serial.sh("flags"), format!("{first} {second}"));
        let ours = serial.sh("ours env get turn");
        assert_eq!(
            ours,
            serial.sh("theirs print -n turn"),
            "flags {first} {second}"
        );
        winners.insert(ours);
    }
    assert_eq!(winners.len(), 2);

    // fw_printenv reads these layouts only if the lines claim smaller erase blocks than the chip
    // has. slotup asks the chip for the true size.
    let shared = "/dev/mtd1 0x80000 0x4000 0x2000\\n/dev/mtd1 0x84000 0x4000 0x2000\\n";
    let single = "/dev/mtd1 0xc2000 0x2000 0x2000\\n";
    for (config, weakness) in [(shared, "share an erase block"), (single, "has one copy")] {
        place(serial, config, config);
        serial.sh("ours env init text && ours env set turn=1 && ours env set turn=2");
        assert_eq!(serial.sh("theirs print -n turn"), "2");
        assert!(
            serial
                .sh("ours doctor | tr -s '\\n ' ' '")
                .contains(weakness)
        );
    }

    for (device, words) in [
        ("/dev/mtd2", "NAND"),
        ("mtd:firmware", "read-only"),
        ("mtd:absent", "label"),
    ] {
        place(serial, &format!("{device} 0x300000 0x4000"), "");
        assert!(
            serial.sh("! ours env init text").contains(words),
            "{device}"
        );
    }
}

#[test]
#[ignore = "needs the QEMU board"]
fn force_ro_is_cleared_for_a_write_and_restored_even_after_an_error() {
    let (appliance, mut serial) = boot();
    serial.sh("switch=/sys/block/mmcblk0/force_ro; echo 1 >$switch; ! fw_setenv turn theirs");
    assert_eq!(serial.sh("slotup env set turn=ours && cat $switch"), "1");
    assert_eq!(appliance.files.fw_printenv("turn"), "ours");

    serial.sh("blockdev --setro /dev/mmcblk0; ! slotup env set turn=again");
    assert_eq!(serial.sh("blockdev --setrw /dev/mmcblk0; cat $switch"), "1");
}
