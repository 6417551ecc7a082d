//! Builds the images and the disks of the QEMU board, and joins the board to a cluster.

use std::fs;
use std::time::Duration;

use serde_json::json;

use super::serial::{BOARD, Serial};
use crate::rig::{Board, Cluster, Image, Server, eventually, tool, upgrade};

/// The offsets of the environment's two copies on the disk.
pub const COPIES: [usize; 2] = [0x400000, 0x410000];

/// Shell code that prepares an image for the tests. It shortens the waits, and adds a fake kubelet
/// that prints the boot's ID on the console.
const FOR_TESTS: &str = r#"
mkdir -p etc/default etc/slotup/hooks/health.d
echo INTERVAL=1 >etc/default/slotup
echo 'health: {minUptime: 0s}' >etc/slotup/config.yaml
echo 'hosts: files myhostname dns' >etc/nsswitch.conf
printf '#!/bin/sh\n[ $1 = stop ] || echo "boot ID $(cat /proc/sys/kernel/random/boot_id)."\n' >etc/init.d/S80kubelet
chmod +x etc/init.d/S80kubelet
"#;

/// Builds an image for a slot. The shell `command` runs in the image's root folder, to change it.
pub fn image(version: &str, command: &str) -> Image {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    tool(
        &format!("{BOARD}/make-image"),
        &[path, version, &format!("{FOR_TESTS}{command}")],
    );
    Image {
        version: version.into(),
        bytes: fs::read(path).unwrap(),
    }
}

/// The disks of a QEMU board, which outlast its power cuts.
pub struct Appliance {
    /// The folder on the host that holds the disk. Commands that run on this `Board` work on the
    /// disk's environment.
    pub files: Board,
    /// The arguments for QEMU that attach the second disk, if there is one.
    second_disk: Vec<String>,
}

impl Appliance {
    /// Returns a board whose factory image is v1.34.0, changed by the shell `command`.
    pub fn new(command: &str) -> Self {
        Self::with_factory_image(Board::new(), image("v1.34.0", command))
    }

    pub fn with_factory_image(files: Board, factory: Image) -> Self {
        files.write("rootfs.ext4", factory.bytes);
        tool(&format!("{BOARD}/make-disk"), &[&files.path("")]);
        let config = include_str!("../../../board/qemu-aarch64/overlay/etc/fw_env.config");
        files.write(
            "etc/fw_env.config",
            config.replace("/dev/mmcblk0", &files.path("disk.img")),
        );
        Self {
            files,
            second_disk: Vec::new(),
        }
    }

    /// Attaches a second disk as `/dev/vda`. It holds a system without slotup's configuration, and
    /// the `payload` as `/appliance.img.zst`.
    pub fn plug_in(&mut self, payload: &Image) {
        let payload = self.files.write("payload", payload.zstd());
        let system = image(
            "v0.0.1",
            &format!("rm -r etc/fw_env.config etc/slotup; cp {payload} appliance.img.zst"),
        );
        let drive = format!(
            "if=none,id=second,format=raw,readonly=on,file={}",
            self.files.write("second.img", system.bytes)
        );
        self.second_disk = [
            "-drive",
            &drive,
            "-device",
            "virtio-blk-device,drive=second",
        ]
        .map(String::from)
        .into();
    }

    pub fn power_on(&self) -> Serial {
        Serial::power_on(&self.files.path(""), &self.second_disk)
    }

    pub fn disk(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let disk = fs::File::open(self.files.path("disk.img")).unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&disk, &mut bytes, offset as u64).unwrap();
        bytes
    }

    pub fn slot_holds(&self, slot: &str, image: &Image) -> bool {
        self.disk(
            if slot == "a" { 8 << 20 } else { 104 << 20 },
            image.bytes.len(),
        ) == image.bytes
    }
}

/// An appliance that has joined a cluster as `node-1`.
pub struct Member {
    pub appliance: Appliance,
    pub cluster: Cluster,
}

/// Replaces the host's loopback address with the name that the guest has for it. A name is used so
/// that the static binary has to resolve one.
fn from_guest(text: &str) -> String {
    text.replace("127.0.0.1", "host.sim")
}

impl Member {
    pub fn new() -> Self {
        let files = Board::new();
        let cluster = Cluster::with(&files);
        let kubeconfig = String::from_utf8(files.read("etc/kubernetes/kubelet.conf")).unwrap();
        files.write(
            "data/kubernetes/kubelet.conf",
            from_guest(&kubeconfig).replace(&cluster.path(""), ""),
        );
        files.write(
            "data/kubernetes/node-1.pem",
            fs::read(cluster.path("node-1.pem")).unwrap(),
        );
        let appliance = Appliance::with_factory_image(files, image("v1.34.0", ""));
        // Nobody presses a key, and U-Boot keeps the CPU busy while it waits for one.
        appliance.files.fw_setenv("bootdelay", "0");
        Self { appliance, cluster }
    }

    pub fn ask_for(&self, image: &Image, server: &Server) {
        self.cluster
            .apply(&upgrade(&[image.entry(&from_guest(&server.url("/image")))]));
    }

    /// Reports the Node as Ready after each boot, as a kubelet would, until the progress object
    /// shows `phase` and the running `version`.
    #[track_caller]
    pub fn live_until(&self, serial: &Serial, phase: &str, version: &str) {
        let mut reported = String::new();
        eventually(phase, || {
            std::thread::sleep(Duration::from_secs(1));
            let transcript = serial.transcript();
            let boot = transcript
                .rsplit_once("boot ID ")
                .and_then(|(_, rest)| rest.split_once('.'));
            if let Some((boot, _)) = boot.filter(|(boot, _)| *boot != reported) {
                self.cluster.report_ready("node-1", boot);
                reported = boot.into();
            }
            let status = self.cluster.status();
            status["phase"] == phase && status["currentVersion"] == json!(version)
        });
    }
}
