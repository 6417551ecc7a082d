//! Tests where `boot.scr` finds a slot's kernel, initramfs and device tree, and how board.env and
//! boot.env change that.

use super::super::runbook::blocks_of;
use super::disk::{FactoryDisk, u_boot};
use super::small::{ARMED, SHOW_ARGUMENTS, ext4, kernel, pack, small_disk};
use crate::rig::{Board, tool};

#[test]
#[ignore = "needs Debian's U-Boot"]
fn each_slot_brings_its_own_kernel_initramfs_device_tree_and_arguments() {
    let files = Board::new();
    let source = files.write(
        "board.dts",
        "/dts-v1/; / { model = \"of slot a\"; chosen { }; };",
    );
    tool("dtc", &["-q", "-o", &files.path("board.dtb"), &source]);
    // This boot.env was saved on Windows.
    let boot_env = "\u{feff}ab_args=console=ttyS0 cgroup_enable=memory\r\nfdtfile=vendor/x.dtb\r\n";
    let contents: [(&str, &[u8]); 4] = [
        ("Image", &kernel("a", "virtio")),
        ("initrd.img", &[1; 0x345]),
        ("dtbs/vendor/x.dtb", &files.read("board.dtb")),
        ("boot.env", boot_env.as_bytes()),
    ];
    let part = format!("--part=boot={}", ext4(&files, "boot-a", &contents));
    pack(&files, &files.write("root", [0x55; 5000]), &[&part]);
    let show = "ab_start=fdt addr ${ab_fdt}; fdt print / model; \
                echo \"<${bootargs} initrd ${ab_initrd}>\"; run ab_booti\nab_args=board\n";
    files.write("files/board.env", show);
    let folder = format!("--files={}", files.path("files"));
    let disk = FactoryDisk::new(files, "packed", &[&folder]);
    // Slot b has its kernel in the folder /boot of a FAT file system, and nothing else.
    let fat = disk.files.path("fat");
    tool("mkfs.vfat", &["-C", &fat, "2048"]);
    disk.files.write("tree/boot/Image", kernel("b", "virtio"));
    tool(
        "mcopy",
        &["-s", "-i", &fat, &disk.files.path("tree/boot"), "::"],
    );
    disk.write("boot.b", &disk.files.read("fat"));

    let mut serial = disk.power_on("virtio", &[]);
    let (name, arguments) = serial.boot_at_once();
    assert!(serial.transcript().contains("model = \"of slot a\""));
    let end = " console=ttyS0 cgroup_enable=memory initrd 0x44000000:345";
    assert!(name == "a" && arguments.ends_with(end), "{arguments}");
    assert!(!arguments.contains("rootwait"), "{arguments}");
    drop(serial);

    disk.store(ARMED);
    let mut serial = disk.power_on("virtio", &[]);
    let (name, arguments) = serial.boot_at_once();
    assert!(serial.transcript().contains("model = \"linux,dummy-virt\""));
    assert!(
        name == "b" && arguments.ends_with(" board initrd -"),
        "{arguments}"
    );
    let uuid = tool(
        "sfdisk",
        &["--part-uuid", &disk.files.path("disk.img"), "4"],
    );
    let root = format!(
        "root=PARTUUID={} rootwait=30 rootdelay=3 ",
        uuid.to_lowercase()
    );
    assert!(arguments.starts_with(&root), "{arguments}");
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn a_compressed_kernel_boots_beside_an_initramfs_and_an_empty_boot_env() {
    let mut disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
    tool("gzip", &[&disk.files.write("c", kernel("c", "virtio"))]);
    let contents: [(&str, &[u8]); 3] = [
        ("boot/Image", &disk.files.read("c.gz")),
        ("boot/initrd.img", &[1; 0x345]),
        ("boot/boot.env", b""),
    ];
    ext4(&disk.files, "c", &contents);
    disk.write("rootfs.b", &disk.files.read("c"));
    for build in ["qemu_arm64", "qemu_arm64-13"] {
        disk.store(ARMED);
        disk.u_boot = Some(u_boot(build));
        assert_eq!(disk.power_on("virtio", &[]).boot_at_once().0, "c");
    }
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn u_boot_cannot_load_a_kernel_from_an_ext4_with_inline_data() {
    let disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
    let (tree, image) = (disk.files.path("b.tree"), disk.files.path("inline"));
    let options = ["-q", "-t", "ext4", "-O", "inline_data", "-d"];
    tool("mke2fs", &[&options[..], &[&tree, &image, "3M"]].concat());
    disk.write("rootfs.b", &disk.files.read("inline"));
    disk.store(ARMED);
    let mut serial = disk.power_on("virtio", &[]);
    serial.skip_countdown();
    serial.expect("slot b does not boot");
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn a_slot_whose_own_commands_fail_is_reset_until_the_board_falls_back() {
    let disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
    let broken = b"ab_load=no_such_command\nslot=c\nupgrade_available=0\nab_save=true\n";
    ext4(&disk.files, "c", &[("boot/boot.env", broken)]);
    disk.write("rootfs.b", &disk.files.read("c"));
    disk.store(ARMED);
    let mut serial = disk.power_on("virtio", &[]);
    assert_eq!(serial.next_kernel().0, "a");
    assert_eq!(serial.transcript().matches("does not boot").count(), 3);
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn the_script_also_runs_from_a_fit_image_as_the_docs_make_it() {
    let files = Board::new();
    let manual = include_str!("../../../../docs/integrating.md");
    let command = manual
        .lines()
        .find(|line| line.starts_with("mkimage -f auto -A arm64 -T script"))
        .unwrap();
    let command = command.replace(
        "/usr/share/slotup",
        concat!(env!("CARGO_MANIFEST_DIR"), "/board/common"),
    );
    files.write("files/board.env", SHOW_ARGUMENTS);
    tool(
        "sh",
        &["-c", &format!("cd \"$0\" && {command}"), &files.path("")],
    );
    pack(
        &files,
        &ext4(&files, "a", &[("boot/Image", &kernel("a", "virtio"))]),
        &[],
    );
    let folder = format!("--files={}", files.path("files"));
    let mut disk = FactoryDisk::new(files, "packed", &[&folder]);
    // With no boot.scr to go on to, only the FIT can start the kernel.
    let fat = format!("{}@@16M", disk.files.path("disk.img"));
    tool("mdel", &["-i", &fat, "::boot.scr"]);
    disk.u_boot = Some(u_boot("qemu_arm64-13"));
    let mut serial = disk.power_on("virtio", &[]);
    assert!(
        serial
            .boot_at_once()
            .1
            .contains("slotup.read=1 slotup.boots=1 ")
    );
}

#[test]
#[ignore = "needs Debian's U-Boot"]
fn a_person_chooses_a_slot_at_the_prompt_unless_it_is_half_written() {
    let disk = small_disk("virtio", SHOW_ARGUMENTS, &[]);
    let commands = blocks_of("Choose the slot in U-Boot")[0].replace("=> ", "") + "\n";
    for (state, expected) in [
        (ARMED, "aa"),
        ("slot=b\nslotup_a=v1 writing\nslotup_b=v1 good", "bb"),
    ] {
        disk.store(state);
        let mut serial = disk.power_on("virtio", &[]);
        serial.stop_autoboot();
        serial.send(&commands);
        // The choice also holds after the next reset.
        assert_eq!(serial.next_kernel().0 + &serial.boot_at_once().0, expected);
    }
}
