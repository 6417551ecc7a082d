//! The Debian package, installed by dpkg in a root that has only systemd and BusyBox.
//! `tests/run release` makes it, and asks for these by name.

use crate::rig::{Image, eventually};
use crate::root::init_systems::Node;

/// `/once` is a script that runs at the end of the next boot.
const SETUP: &str = r#"
mkdir -p var/lib/dpkg
dpkg --root=. --log=/dev/null --install "$SLOTUP_DIST"/slotup_*_"$(dpkg --print-architecture)".deb
printf '[Service]\nType=idle\nExecStart=/bin/sh -c "mv /once /tmp && sh /tmp/once"\n[Install]\nWantedBy=multi-user.target\n' \
    >usr/lib/systemd/system/once.service
chroot . systemctl enable once
"#;

fn installed() -> Node {
    Node::with_systemd(SETUP)
}

#[test]
#[ignore = "needs the release, and root for namespaces"]
fn it_updates_a_board_once_its_service_is_enabled() {
    let (node, image) = (installed(), Image::new("v1.32.1"));
    let board = &node.board;
    board.configure(serde_json::json!({"health": {"minUptime": "0s"}}));
    // This is not its first boot.
    board.write("etc/machine-id", format!("{:032x}\n", 1));
    board.write("image.zst", image.zstd());
    let script = "systemctl is-active slotup >/before; systemctl enable slotup
        slotup install /image.zst --version 1.32.1 --reboot";
    board.write("once", script);
    node.power_on().reboots();
    assert_eq!(board.text("before"), "inactive\n");

    let _powered = node.power_on();
    eventually("it confirms", || !board.text("confirmed").is_empty());
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    assert!(board.holds("b", &image));
}

/// systemd enables every unit at a machine's first boot.
#[test]
#[ignore = "needs the release, and root for namespaces"]
fn on_a_machine_without_slots_even_an_enabled_service_does_not_start() {
    let node = installed();
    let board = &node.board;
    let script = "systemctl stop slotup; umount /etc/fw_env.config /etc/slotup/config.yaml
        rm /etc/fw_env.config /etc/slotup/config.yaml
        systemctl enable --now slotup
        systemctl show slotup -p ActiveState -p ConditionResult >/state; mv /state /done";
    board.write("once", script);
    board.start_with("console=ttyS0");
    let _powered = node.start_init();
    eventually("it has tried", || !board.text("done").is_empty());
    assert_eq!(
        board.text("done"),
        "ActiveState=inactive\nConditionResult=no\n"
    );
}
