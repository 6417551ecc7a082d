//! A disk that `slotup disk` has made, and the emulated board that boots it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::LazyLock;

use super::super::serial::Serial;
use crate::rig::bootloader::parse;
use crate::rig::{Board, state_partition, tool};

pub const DEBIAN_BOARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/debian-qemu");

/// Returns the path of the build of Debian's U-Boot that has this `name`.
pub fn u_boot(name: &str) -> String {
    static PARTS: LazyLock<String> = LazyLock::new(|| tool(&format!("{DEBIAN_BOARD}/parts"), &[]));
    format!("{}/u-boot/{name}", *PARTS)
}

/// The file `disk.img` in a temporary folder.
pub struct FactoryDisk {
    /// The folder that holds the disk, and whatever it was made from.
    pub files: Board,
    /// The table of partitions that `slotup disk` has printed.
    table: String,
    /// The path of the U-Boot that boots the disk, unless that is the usual one for the bus.
    pub u_boot: Option<String>,
}

impl FactoryDisk {
    /// Runs `slotup disk` on the packed image `packed` in `files`, with `more` arguments.
    pub fn new(files: Board, packed: &str, more: &[&str]) -> Self {
        let (packed, disk) = (files.path(packed), files.path("disk.img"));
        let arguments = [&["disk", &packed, "--output", &disk], more].concat();
        let table = files.slotup(&arguments).ok().text();
        Self {
            files,
            table,
            u_boot: None,
        }
    }

    /// Makes the disk as long as a medium of `size` bytes to which it was copied.
    pub fn put_on_medium(&self, size: u64) {
        let file = File::options()
            .write(true)
            .open(self.files.path("disk.img"));
        file.unwrap().set_len(size).unwrap();
    }

    /// Returns the offset of the partition with this `label`.
    pub fn start_of(&self, label: &str) -> usize {
        let words: Vec<_> = self.table.split_whitespace().collect();
        match words[words.iter().position(|word| *word == label).unwrap()..] {
            [_, start, "MiB", ..] => (start.parse::<f64>().unwrap() as usize) << 20,
            _ => panic!("{label} does not start within the first GiB"),
        }
    }

    /// Returns the first `length` bytes of the partition with this `label`.
    pub fn read(&self, label: &str, length: usize) -> Vec<u8> {
        let (disk, mut bytes) = (File::open(self.files.path("disk.img")), vec![0; length]);
        let start = self.start_of(label) as u64;
        disk.unwrap().read_exact_at(&mut bytes, start).unwrap();
        bytes
    }

    /// Overwrites the start of the partition with this `label`.
    pub fn write(&self, label: &str, bytes: &[u8]) {
        self.files
            .overwrite("disk.img", self.start_of(label), bytes);
    }

    pub fn state_partition(&self) -> Vec<u8> {
        self.read("ab-state", state_partition::SIZE)
    }

    /// Replaces the A/B state with the `NAME=VALUE` lines of `text`, and clears the boot counter.
    pub fn store(&self, text: &str) {
        self.write("ab-state", &state_partition::encode(&parse(text), [1, 1]));
    }

    /// Powers the board on, with the disk on this `bus` and with `more` arguments for QEMU.
    pub fn power_on(&self, bus: &str, more: &[&str]) -> Serial {
        let mut command = Command::new(format!("{DEBIAN_BOARD}/boot"));
        command.envs(self.u_boot.iter().map(|path| ("U_BOOT", path)));
        Serial::of(command.arg(self.files.path("disk.img")).arg(bus).args(more))
    }
}
