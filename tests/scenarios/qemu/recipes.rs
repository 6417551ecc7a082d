//! Tests the recipes of docs/integrating.md, by running the commands from that page.

use std::fs;

use super::appliance::{Appliance, image};
use super::serial::Serial;
use crate::rig::{Board, Image, Server, binary, tool};

/// Returns the first two code blocks of a section: its shell commands, and its boot variables.
fn recipe(heading: &str) -> [&'static str; 2] {
    let manual = include_str!("../../../docs/integrating.md");
    let (_, section) = manual.split_once(&format!("\n## {heading}\n")).unwrap();
    let blocks: Vec<_> = section.split("```").collect();
    [1, 3].map(|index| blocks[index].split_once('\n').unwrap().1)
}

/// Builds an image that has its kernel only in a FIT image, and that has a dm-verity hash tree.
fn fit_on_verity(version: &str) -> Image {
    let (files, [fit, verity]) = (Board::new(), ["A FIT image", "Another root"].map(recipe));
    let (dtb, variables) = (files.path("board.dtb"), [fit[1], verity[1]].concat());
    // QEMU makes a different device tree if the machine has firmware, so the dump needs some too.
    let bios = files.write("bios", [0; 4096]);
    let dump =
        format!("-M virt,dumpdtb={dtb} -cpu cortex-a72 -m 512 -nographic -nic none -bios {bios}");
    tool("qemu-system-aarch64", &dump.split(' ').collect::<Vec<_>>());
    let variables = files.write("variables", variables);
    let command = format!(
        "cp {dtb} boot; (cd boot; {}rm Image board.dtb); cat {variables} >>etc/slotup/uboot.env",
        fit[0]
    );
    // The recipe is for a file of exactly this size.
    let mut root = image(version, &command).bytes;
    root.resize(32 << 20, 0);
    let path = files.write("rootfs.ext4", root);
    tool(
        "sh",
        &["-ec", &format!("cd \"$0\"\n{}", verity[0]), &files.path("")],
    );
    Image {
        version: version.into(),
        bytes: fs::read(path).unwrap(),
    }
}

#[test]
#[ignore = "needs the QEMU board"]
fn a_board_with_a_fit_image_and_dm_verity_updates() {
    let appliance = Appliance::with_factory_image(Board::new(), fit_on_verity("v1.34.0"));
    let next = fit_on_verity("v1.34.1");
    let server = Server::of(next.zstd());
    let mut serial = appliance.power_on();
    serial.log_in();
    serial.send(&format!(
        "slotup install http://host.sim:{} --version v1.34.1 --sha256 {} --reboot\n",
        server.port(),
        next.sha256()
    ));
    serial.log_in();
    let slots = serial.settled();
    assert!(slots.ends_with("slot b  v1.34.1, good, running, boots next"));
    assert_eq!(serial.sh("ls /sys/block/dm-0/slaves | cat"), "mmcblk0p2");
    serial.sh("grep \"$(cat /sys/block/dm-0/dev) / / \" /proc/1/mountinfo && slotup verify b");
    assert_eq!(serial.transcript().matches("kernel from FIT").count(), 2);
}

/// This board's kernel has dm-verity built in, and Debian's has not. Its U-Boot has a redundant
/// environment, so this also shows that `boot.scr` can import the state in such a build.
#[test]
#[ignore = "needs the QEMU board"]
fn a_disk_with_a_hash_tree_as_a_part_boots_and_finds_its_slot() {
    let files = Board::new();
    files.write("rootfs.img", image("v1.0.0", "rm etc/init.d/S02data").bytes);
    files.write("boot/boot.env", "ab_args=console=ttyAMA0 quiet\n");
    let manual = include_str!("../../../docs/integrating.md");
    let (_, section) = manual.split_once("\n## A hash tree as a part\n").unwrap();
    let commands = section
        .split("```")
        .nth(1)
        .unwrap()
        .trim_start_matches("sh");
    let commands = format!(
        "cd \"$0\"; slotup() {{ {} \"$@\"; }}; debugfs -R 'dump /boot/Image boot/Image' rootfs.img
        {}
        slotup disk packed --output disk.img; truncate -s 1G disk.img",
        binary(),
        commands.replace("--output packed", "--output packed --level 1")
    );
    tool("sh", &["-ec", &commands, &files.path("")]);
    let mut serial = Serial::power_on(&files.path(""), &[]);
    serial.stop_autoboot();
    serial.send(
        "setenv devtype mmc; setenv devnum 0; setenv distro_bootpart 1; \
         load mmc 0:1 40200000 boot.scr; source 40200000\n",
    );
    serial.log_in();
    assert_eq!(
        serial.sh("ls /sys/block/dm-0/slaves | xargs"),
        "mmcblk0p3 mmcblk0p7"
    );
    assert_eq!(serial.sh("slotup verify a 2>/dev/null"), "slot a: intact");
    assert!(serial.sh("slotup doctor; true").contains("ok   bootloader"));
}
