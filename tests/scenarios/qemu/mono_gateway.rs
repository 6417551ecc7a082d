//! Tests the Mono Gateway's scripts on the QEMU board. The environment of that board's U-Boot
//! stands in for the gateway firmware's, which an update must never write.

use super::appliance::{Appliance, image};
use super::bootloader::generate;
use super::media::WITH_NOR;
use crate::rig::bootloader::parse;
use crate::rig::{sweep, tool};

const GATEWAY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/mono-gateway");
/// The offsets of the two copies of the A/B state, which a gateway keeps apart from the firmware's
/// environment.
pub const STATE: [usize; 2] = [0x500000, 0x580000];
pub const STATE_SIZE: usize = 0x2000;

fn state_config(device: &str) -> String {
    STATE
        .map(|offset| format!("{device} {offset:#x} 0x2000\n"))
        .concat()
}

/// Returns the variables that turn the QEMU board's boot script into a gateway's, with addresses
/// that suit QEMU.
pub fn gateway_script() -> String {
    let board = include_str!("../../../board/mono-gateway/board.env").lines();
    let board = board.filter(|line| {
        ["ab_watchdog=", "ab_init=", "ab_start="]
            .iter()
            .any(|name| line.starts_with(name))
    });
    format!(
        "{}{}\nab_state_1=2800\nab_state_2=2c00\nab_mem=5000\nab_args={WITH_NOR}\nfdt_addr_r=0x40000000\n",
        include_str!("../../../board/mono-gateway/state.env"),
        board.collect::<Vec<_>>().join("\n")
    )
}

/// Returns shell code that turns an image into a gateway's.
fn as_gateway() -> String {
    format!(
        "cat >>etc/slotup/uboot.env <<'END'\n{}END
        cp {GATEWAY}/provision usr/sbin
        printf '{}' >etc/fw_env.config\n",
        gateway_script(),
        state_config("/dev/mmcblk0")
    )
}

/// Returns shell code that turns an image into a gateway's, and adds `watchdog-init` for this
/// `driver`.
fn with_watchdog_init(driver: &str) -> String {
    format!(
        "{}install {GATEWAY}/watchdog-init usr/sbin; sed -i 's/imx2_wdt/{driver}/' usr/sbin/watchdog-init\n",
        as_gateway()
    )
}

#[test]
#[ignore = "needs the QEMU board"]
fn updates_and_fallbacks_leave_the_firmwares_environments_alone() {
    let mut appliance = Appliance::new(&as_gateway());
    appliance.plug_in(&image("v1.34.1", &with_watchdog_init("i6300esb")));
    let mut serial = appliance.power_on();
    serial.expect("no valid A/B state");
    serial.log_in();
    serial.sh(
        "cd /tmp; echo 'env: {config: /tmp/f}' >c; printf 'bootcmd=vendor\\nethaddr=1\\n' >text",
    );
    let each = |command: &str| {
        format!(
            "for p in '/dev/mmcblk0 0x300000' '/dev/mtd1 0'; do echo $p 0x2000 0x40000 >f; {command}; done"
        )
    };
    serial.sh(&each("slotup --config c env init text"));
    serial.sh("provision /etc/slotup/uboot.env");
    let stored = serial.sh(&each("fw_printenv -c f ethaddr bootcmd | cut -c-21"));
    assert_eq!(stored, ["ethaddr=1\nbootcmd=run ab_import"; 2].join("\n"));

    let firmware = || appliance.disk(0x300000, 0x114000);
    let before = firmware();
    serial.send("mount -o ro /dev/vda /mnt; slotup install /mnt/appliance.img.zst --version v1.34.1 --reboot\n");
    serial.log_in();
    assert!(
        serial
            .settled()
            .ends_with("slot b  v1.34.1, good, running, boots next")
    );

    assert!(serial.sh("cat /proc/cmdline").contains("watchdog-init"));
    let report = serial.sh("slotup doctor");
    assert!(!report.contains("warn fallback"), "{report}");

    serial.send("head -c 5000 /dev/urandom >/tmp/junk; slotup install /tmp/junk --version v1.34.2 --reboot\n");
    serial.expect("falling back to slot b");
    serial.log_in();
    assert_eq!(
        serial.transcript().matches("slot a does not boot").count(),
        3
    );
    assert_eq!(
        serial.settled(),
        "slot a  v1.34.2, bad\nslot b  v1.34.1, good, running, boots next"
    );
    assert!(firmware() == before);
}

/// Like the gateway's U-Boot, this one has no `wdt` command, so Linux has to start the watchdog.
#[test]
#[ignore = "needs the QEMU board"]
fn an_init_that_hangs_is_reset_by_the_watchdog_that_linux_has_started() {
    let hang = r"rm sbin/init; printf '#!/bin/sh\necho init hangs\nsleep 9999\n' >sbin/init; chmod +x sbin/init";
    let appliance = Appliance::new(&(with_watchdog_init("i6300esb heartbeat=3") + hang));
    let store = |text| appliance.store(STATE, STATE_SIZE, &parse(text));
    store("slot=a\nupgrade_available=1\nbootcount=0");
    let mut serial = appliance.power_on();
    serial.expect("Unknown command 'wdt'");
    serial.expect("init hangs");
    serial.expect("DRAM:");
    drop(serial);

    // Outside a trial the script does not use `watchdog-init`, since a reset would only repeat the
    // same boot.
    store("slot=a\nupgrade_available=0");
    let command = "run ab_import; setenv bootargs x; run ab_fetch ab_init; printenv bootargs";
    assert!(
        appliance
            .at_the_prompt()
            .u_boot(command)
            .ends_with("bootargs=x")
    );
}

#[test]
#[ignore = "needs the QEMU board"]
fn with_no_valid_state_a_rescued_boot_is_no_trial_and_so_stays_up() {
    let appliance = Appliance::new(&(as_gateway() + "rm boot/Image"));
    let other = image("v1.34.1", &as_gateway());
    appliance
        .files
        .overwrite("disk.img", 104 << 20, &other.bytes);
    let mut serial = appliance.power_on();
    serial.log_in();
    assert!(
        serial
            .sh("cat /proc/cmdline")
            .contains("slotup.slot=b slotup.trial=0")
    );
}

#[test]
#[ignore = "needs the QEMU board"]
fn the_script_chooses_and_writes_the_copies_as_slotup_does() {
    let appliance = Appliance::new(&as_gateway());
    let files = &appliance.files;
    files.write("etc/fw_env.config", state_config(&files.path("disk.img")));
    let mut serial = appliance.power_on();
    serial.stop_autoboot();
    for seed in sweep::sample(0..100, 20) {
        let mut random = fastrand::Rng::with_seed(seed);
        let copies = [0, 1].map(|name| generate(&mut random, name, STATE_SIZE, &["x=1"]));
        STATE
            .iter()
            .zip(&copies)
            .for_each(|(offset, copy)| files.overwrite("disk.img", *offset, copy));
        let theirs = serial.u_boot("setenv copy none; run ab_import; echo :${copy}:");
        let ours = String::from_utf8(files.slotup(&["env", "get", "copy"]).stdout).unwrap();
        let Ok(live) = ours.trim().parse::<usize>() else {
            assert!(theirs.contains(":none:"), "seed {seed}: {theirs}");
            continue;
        };
        assert!(
            theirs.contains(&format!(":{live}:")),
            "seed {seed}: {theirs}"
        );
        for count in 1..3 {
            serial.u_boot(&format!("setenv bootcount {count}; run ab_save"));
            files
                .slotup(&["env", "get", "bootcount"])
                .exits(0, &count.to_string());
            assert_eq!(
                appliance.disk(STATE[live], STATE_SIZE) == copies[live],
                count == 1,
                "seed {seed}"
            );
        }
    }
}

#[test]
#[ignore = "needs the QEMU board"]
fn the_script_saves_every_variable_that_slotup_keeps() {
    let appliance = Appliance::new(&as_gateway());
    let files = &appliance.files;
    files.write("etc/fw_env.config", state_config(&files.path("disk.img")));
    let kept = "slotup_a=v1 good\nslotup_b=v1 bad\nslotup_failure=0 no \"cni\"\nslotup_hold=1\n";
    appliance.store(STATE, STATE_SIZE, &parse(kept));
    appliance
        .at_the_prompt()
        .u_boot("run ab_import; setenv bootcount 7; run ab_save");
    let saved = files.slotup(&["env", "list"]).ok().text();
    assert!(saved.contains("bootcount=7"), "{saved}");
    assert!(saved.contains(kept.trim_end()), "{saved}");
}

#[test]
#[ignore = "runs with the QEMU board"]
fn the_layout_spares_the_firmware_and_the_files_agree_on_it() {
    let disk = tempfile::NamedTempFile::new().unwrap();
    let path = disk.path().to_str().unwrap();
    std::fs::write(path, vec![0xee; 32 << 20]).unwrap();
    disk.as_file().set_len(29 << 30).unwrap();
    tool(
        "sh",
        &[
            "-c",
            "sfdisk --quiet --wipe never \"$0\" <\"$1/layout.sfdisk\"",
            path,
            GATEWAY,
        ],
    );
    tool(
        "sh",
        &[
            "-c",
            "! head -c 32M \"$0\" | tail -c +4097 | tr -d '\\356' | grep -aq ^",
            path,
        ],
    );

    let table = tool("partx", &["-gro", "NR,START,END,NAME", path]);
    assert!(
        table.starts_with("1 65536 67583 ab-state\n2 67584 8456191 rootfs.a\n3 "),
        "{table}"
    );
    let read = |name: &str| std::fs::read_to_string(format!("{GATEWAY}/{name}")).unwrap();
    for line in read("board.env")
        .lines()
        .filter(|line| line.starts_with("ab_state_"))
    {
        let sector = usize::from_str_radix(line.split_once('=').unwrap().1, 16).unwrap();
        assert!((65536..67584 - 16).contains(&sector));
        assert!(read("fw_env.config").contains(&format!("{:#x}  0x2000\n", sector * 512)));
    }
}
