//! Tests the shipped service, hooks and units under a real systemd and a real OpenRC. Each runs as
//! process 1 of a namespace, in which slotup runs without `--root`.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::rig::{Board, Image, Running, eventually, tool};

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// Shell code that installs what docs/integrating.md lists, in the root folder.
/// The service `slow` starts beside slotup, and keeps the boot from finishing
/// until the file `/go` exists.
const COMMON: &str = r#"
install "$1" "$common/slotup-service" usr/sbin/
cp "$common/health.d/10-init-finished" etc/slotup/hooks/health.d/
printf '#!/bin/sh\nuntil [ -e /go ]; do sleep 0.1; done\n' >usr/sbin/slow
chmod +x usr/sbin/slow
"#;

/// Shell code that enables the services `slotup` and `slow` under systemd.
const SYSTEMD: &str = r#"
cp "$common/slotup.service" usr/lib/systemd/system/
printf '[Service]\nType=oneshot\nExecStart=/usr/sbin/slow\n[Install]\nWantedBy=multi-user.target\n' \
    >usr/lib/systemd/system/slow.service
chroot . systemctl enable slotup slow
"#;

/// Shell code that every systemd node needs. It masks units that the tests have no use for, and
/// adds the commands `reboot` and `show-log`.
const BARE_SYSTEMD: &str = r#"
chroot . systemctl mask console-getty systemd-firstboot systemd-logind
ln -s ../bin/systemctl usr/sbin/reboot
printf '#!/bin/sh\njournalctl -u slotup\n' >usr/sbin/show-log
"#;

/// Shell code that enables the services under OpenRC, and adds the commands `reboot` and
/// `show-log`.
const OPENRC: &str = r#"
install "$common/slotup.openrc" etc/init.d/slotup
printf '#!/sbin/openrc-run\ndepend() { after slotup; }\nstart() { slow; }\n' >etc/init.d/slow
chmod +x etc/init.d/slow
install "$common/slotup-guard.openrc" etc/init.d/slotup-guard
chroot . rc-update add slotup-guard sysinit
chroot . rc-update add slotup default
chroot . rc-update add slow default
printf '#!/bin/sh\n[ $# = 0 ] || exec busybox reboot -f -n\nexec openrc-shutdown --reboot now\n' >usr/sbin/reboot
printf '#!/bin/sh\ncat /var/log/slotup.log\n' >usr/sbin/show-log
"#;

/// A board whose root folder holds a real init system.
pub struct Node {
    pub board: Board,
    init: &'static str,
}

/// A node whose init system is running. Dropping it cuts the power.
pub struct Powered<'a>(Option<Running>, &'a Board);

impl Node {
    pub fn with_systemd(setup: &str) -> Self {
        Self::new("/lib/systemd/systemd", &format!("{setup}{BARE_SYSTEMD}"))
    }

    fn new(init: &'static str, setup: &str) -> Self {
        let board = Board::new();
        let tree = tool(&format!("{PROJECT}/tests/init/tree"), &[]);
        let script = format!(
            "cd \"$0\"; cp -a {tree}/. .; mkdir -p var/log
            common={PROJECT}/board/common {setup} chmod +x usr/sbin/reboot usr/sbin/show-log"
        );
        let slotup = env!("CARGO_BIN_EXE_slotup");
        tool("sh", &["-ec", &script, &board.path(""), slotup]);
        board.configure(json!({"rebootCommand": null}));
        // These hooks let the test see slotup's log during a trial, and the uptime at which an
        // image was confirmed.
        board.hook("health.d/00-log", "show-log >/log; true");
        board.hook("post-confirm.d/note", "cat /proc/uptime >/confirmed");
        Self { board, init }
    }

    pub fn power_on(&self) -> Powered<'_> {
        self.board.boot();
        self.start_init()
    }

    pub fn start_init(&self) -> Powered<'_> {
        let mut command = Command::new(format!("{PROJECT}/tests/init/boot"));
        command.args([&self.board.path(""), self.init]);
        Powered(Some(Running::start(&mut command)), &self.board)
    }
}

impl Powered<'_> {
    #[track_caller]
    pub fn reboots(mut self) {
        let running = self.0.as_mut().unwrap();
        eventually("it reboots", || running.child.try_wait().unwrap().is_some());
        self.0.take().unwrap().finish().exits(0, "rebooted");
    }
}

impl Drop for Powered<'_> {
    fn drop(&mut self) {
        if let Some(running) = self.0.take() {
            _ = running.terminate();
        }
        eprintln!("{}{}", self.1.text("console"), self.1.text("log"));
    }
}

/// Takes the node through three updates: to a good image, to one that fails its gates, and to one
/// whose slotup cannot start. `unfinished` is what slotup logs while the boot has not finished.
fn confirms_a_good_image_and_leaves_bad_ones(node: Node, unfinished: &str) {
    let board = &node.board;
    board.configure(json!({"health": {"timeout": "4m", "minUptime": "15s"}}));
    board.install(&Image::new("v1.32.1")).ok();
    let powered = node.power_on();
    eventually(unfinished, || board.text("log").contains(unfinished));
    board.write("go", "");
    eventually("it confirms", || !board.text("confirmed").is_empty());
    let uptime = board.text("confirmed");
    let seconds: u32 = uptime.split('.').next().unwrap().parse().unwrap();
    assert!(seconds >= 15, "{uptime}");
    assert_eq!(board.slot_states(), "running b, next b; a good, b good");
    drop(powered);

    // If the image fails its gates, slotup itself reboots the board.
    board.configure(json!({"health": {"timeout": "0s"}}));
    board.hook("health.d/01-sick", "echo it is sick; exit 1");
    board.install(&Image::new("v1.32.2")).ok();
    node.power_on().reboots();
    assert_eq!(board.slot_states(), "running a, next b; a bad, b good");

    // If slotup cannot start, its service reboots the board until U-Boot falls back.
    assert_eq!(board.boot(), "b");
    board.fw_setenv("bootlimit", "1");
    board.install(&Image::new("v1.32.3")).ok();
    board.write("usr/sbin/slotup", "\x7fELF, cut short");
    node.power_on().reboots();
    assert_eq!(board.slot_states(), "running a, next a; a trial, b good");
    assert_eq!(board.boot(), "b");
    assert!(!board.text("console").contains("failed to stop"));
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_systemd_a_good_image_is_confirmed_and_bad_ones_are_left() {
    let node = Node::with_systemd(&format!("{COMMON}{SYSTEMD}"));
    confirms_a_good_image_and_leaves_bad_ones(node, "systemd is in the state: starting");
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_openrc_a_good_image_is_confirmed_and_bad_ones_are_left() {
    let node = Node::new("/sbin/openrc-init", &format!("{COMMON}{OPENRC}"));
    confirms_a_good_image_and_leaves_bad_ones(node, "OpenRC is still starting services");
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_openrc_the_guard_ends_a_trial_that_hangs_before_the_service() {
    let setup = format!(
        "{COMMON}{OPENRC} chroot . rc-update del slow default; chroot . rc-update add slow boot\n"
    );
    let node = Node::new("/sbin/openrc-init", &setup);
    let board = &node.board;
    board.write("etc/default/slotup", "TRIAL_LIMIT=3 REBOOT_WAIT=2\n");
    board.install(&Image::new("v1.32.1")).ok();
    node.power_on().reboots();
    assert!(!board.text("console").contains("Starting slotup"));
    assert_eq!(board.slot_states(), "running b, next b; a good, b trial");
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_systemd_the_manuals_commands_keep_a_nodes_folders_in_data() {
    let manual = include_str!("../../../docs/integrating.md");
    let (_, section) = manual.split_once("\n## A Kubernetes node\n").unwrap();
    let commands = section.split("```").nth(1).unwrap().strip_prefix("sh\n");
    let folders = "etc/kubernetes var/lib/kubelet var/lib/etcd var/lib/containerd";
    let node = Node::with_systemd(&format!(
        r#"
printf '%s\n' '[Service]' Type=oneshot 'ExecStart=sh -c "for it in {folders}; do touch /$$it/kept; done"' \
    ExecStart=/usr/sbin/reboot '[Install]' WantedBy=multi-user.target >usr/lib/systemd/system/kubelet.service
chroot . systemctl enable kubelet
mkdir -p data
ln -s . rootfs
"#
    ));
    let script = format!("cd \"$0\"\n{}", commands.unwrap());
    tool("bash", &["-ec", &script, &node.board.path("")]);
    node.power_on().reboots();
    for folder in folders.split(' ') {
        let has = |top| Path::new(&node.board.path(&format!("{top}{folder}/kept"))).exists();
        assert!(has("data/") && !has(""), "{folder}");
    }
}

/// Shell code that replaces `slotup run` with a script that asks for a reboot and then takes three
/// seconds to stop, as slotup would while kubeadm runs.
const SLOW_TO_STOP: &str = r#"
printf '#!/bin/sh\n' >usr/sbin/busy
cat >>usr/sbin/busy <<'END'
[ "$1" = run ] || exec slotup "$@"
trap 'sleep 3; echo slotup >>/stopped; exit' TERM
until [ -e /run/kubelet ] && [ -e /run/net ]; do sleep 0.1; done
sleep 2
reboot &
while true; do sleep 0.1; done
END
chmod +x usr/sbin/busy
mkdir -p etc/default
echo SLOTUP=busy >etc/default/slotup
"#;

fn stops_before_the_kubelet_and_the_network(node: Node) {
    node.board.write("go", "");
    node.power_on().reboots();
    let stopped = node.board.text("stopped");
    assert!(
        stopped.starts_with("slotup\n") && stopped.lines().count() == 3,
        "{stopped}"
    );
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_systemd_a_reboot_stops_slotup_first() {
    let units = r#"
for name in kubelet net; do
    printf '%s\n' '[Service]' Type=oneshot RemainAfterExit=yes "ExecStart=touch /run/$name" \
        "ExecStop=sh -c 'echo $name >>/stopped'" '[Install]' WantedBy=multi-user.target >usr/lib/systemd/system/$name.service
done
printf '%s\n' '[Unit]' Wants=network.target Before=network.target >>usr/lib/systemd/system/net.service
chroot . systemctl enable kubelet net
"#;
    let node = Node::with_systemd(&format!("{COMMON}{SYSTEMD}{SLOW_TO_STOP}{units}"));
    stops_before_the_kubelet_and_the_network(node);
}

#[test]
#[ignore = "needs root for namespaces"]
fn under_openrc_a_reboot_stops_slotup_first() {
    let services = r#"
for name in kubelet net; do
    printf '%s\n' '#!/sbin/openrc-run' "depend() { provide $name; }" "start() { touch /run/$name; }" \
        "stop() { echo $name >>/stopped; }" >etc/init.d/z-$name
    chmod +x etc/init.d/z-$name
    chroot . rc-update add z-$name default
done
"#;
    let node = Node::new(
        "/sbin/openrc-init",
        &format!("{COMMON}{OPENRC}{SLOW_TO_STOP}{services}"),
    );
    stops_before_the_kubelet_and_the_network(node);
}
