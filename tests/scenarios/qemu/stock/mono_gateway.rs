//! Tests the Mono Gateway's recipe, on a disk whose first 32 MiB stand in for the firmware's.

use std::process::Command;

use super::super::appliance::Appliance;
use super::disk::FactoryDisk;
use super::small::{SHOW_ARGUMENTS, ext4, kernel, pack};
use crate::rig::{Board, Running, binary, tool};

const GATEWAY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/mono-gateway");

#[test]
#[ignore = "needs Debian's U-Boot"]
fn provision_spares_the_firmware_and_its_bootcmd_runs_the_common_script() {
    let files = Board::new();
    let source = files.write("board.dts", "/dts-v1/; / { chosen { }; };");
    tool("dtc", &["-q", "-o", &files.path("board.dtb"), &source]);
    tool("gzip", &[&files.write("Image", kernel("a", "virtio"))]);
    let boot_env =
        include_str!("../../../../board/mono-gateway/boot.env").to_owned() + SHOW_ARGUMENTS;
    let contents: [(&str, &[u8]); 3] = [
        ("boot/Image.gz", &files.read("Image.gz")),
        ("boot/mono-gateway-dk.dtb", &files.read("board.dtb")),
        ("boot/boot.env", boot_env.as_bytes()),
    ];
    pack(&files, &ext4(&files, "a", &contents), &[]);
    let reserved = files.write("reserved", vec![0; (32 << 20) - 4096]) + "@4K";
    let disk = FactoryDisk::new(files, "packed", &["--firmware", &reserved]);

    // The eMMC holds the firmware and its environment, and the NOR flash a second environment.
    let files = &disk.files;
    files.make_environment("bootcmd=run emmc || run recovery\nethaddr=1\n", 0x2000, 1);
    files.write("nor", files.read("env"));
    let mut emmc = vec![0xee; 32 << 20];
    emmc[0x300000..][..0x2000].copy_from_slice(&files.read("env"));
    tool("mv", &[&files.path("disk.img"), &files.path("factory.img")]);
    files.write("disk.img", &emmc);
    disk.put_on_medium(256 << 20);
    files.program(
        "bin/slotup",
        &format!("exec {} --root {} \"$@\"", binary(), files.path("")),
    );
    let provision = |arguments: &str| {
        let command = format!(
            "cd \"$0\"; PATH=$PWD/bin:$PATH EMMC=$PWD/disk.img NOR=$PWD/nor \
             {GATEWAY}/provision {arguments}"
        );
        Running::start(Command::new("sh").args(["-c", &command, &files.path("")])).finish()
    };
    provision("").exits(1, "does not hold a disk");
    let usual = [
        "disk",
        &files.path("packed"),
        "--output",
        &files.path("usual.img"),
    ];
    files.slotup(&usual).ok();
    provision("usual.img").exits(1, "no room for the firmware");
    files.write("short.img", &files.read("factory.img")[..50 << 20]);
    provision("short.img").exits(1, "cut short");
    files.write("page", "404 Not Found");
    provision("page").exits(1, "does not hold a disk");
    let wrapper = files.read("bin/slotup");
    files.write("bin/slotup", "#!/bin/sh\nexit 126");
    provision("factory.img").exits(1, "cannot run slotup");
    files.write("bin/slotup", wrapper);
    files.write("nor", [0xff; 0x2000]);
    provision("factory.img").exits(1, "run `saveenv`");
    assert!(files.read("disk.img").starts_with(&emmc));
    files.write("nor", files.read("env"));
    provision("factory.img").ok();

    // After a firmware update, a blank environment does not keep bootcmd from the other one.
    files.write("nor", files.read("env"));
    files.overwrite("disk.img", 0x300000, &[0; 0x2000]);
    provision("").exits(1, "run `saveenv`");
    assert!(files.text("nor").contains("boot.scr"));
    files.overwrite("disk.img", 0x300000, &files.read("env"));
    provision("").ok();

    let after = files.read("disk.img");
    assert!(
        after[4096..0x300000] == emmc[4096..0x300000]
            && after[0x302000..32 << 20] == emmc[0x302000..]
    );
    assert!(files.read("nor") == after[0x300000..][..0x2000]);
    files.write("env", files.read("nor"));
    assert_eq!(files.fw_printenv("ethaddr"), "1");

    // QEMU's U-Boot has no `mmc`.
    let boot = files.fw_printenv("bootcmd").replace("mmc", "virtio") + "\n";
    let mut serial = disk.power_on("virtio", &[]);
    serial.stop_autoboot();
    serial.send(&boot);
    let (_, arguments) = serial.next_kernel();
    assert!(
        arguments.contains("slotup.read=1 slotup.boots=1 "),
        "{arguments}"
    );
    assert!(
        arguments.ends_with("init=/usr/sbin/watchdog-init"),
        "{arguments}"
    );
    assert!(serial.transcript().contains("Device Tree blob at 40200000"));
}

/// Like the gateway's U-Boot, this one does not start the watchdog, so Linux has to.
#[test]
#[ignore = "needs the QEMU board"]
fn an_init_that_hangs_is_reset_by_the_watchdog_that_linux_has_started() {
    let appliance = Appliance::new(&format!(
        r"install {GATEWAY}/watchdog-init usr/sbin
        sed -i 's/imx2_wdt/i6300esb heartbeat=3/' usr/sbin/watchdog-init
        rm sbin/init; printf '#!/bin/sh\necho init hangs\nsleep 9999\n' >sbin/init; chmod +x sbin/init"
    ));
    appliance.files.fw_setenv("ab_watchdog", "true");
    let arguments = "console=ttyAMA0 quiet init=/usr/sbin/watchdog-init";
    appliance.files.fw_setenv("ab_args", arguments);
    let mut serial = appliance.power_on();
    serial.expect("init hangs");
    serial.expect("DRAM:");
}
