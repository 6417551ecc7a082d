//! Disks whose kernels only print their name and reset the board, so that a boot takes seconds.

use super::super::serial::Serial;
use super::disk::FactoryDisk;
use crate::rig::{Board, tool};

/// A line for board.env or boot.env that prints the kernel's command line before the kernel starts.
pub const SHOW_ARGUMENTS: &str = "ab_start=echo \"<${bootargs}>\"; run ab_booti\n";

/// The A/B state of a board that has just armed slot b.
pub const ARMED: &str = "slot=b\nupgrade_available=1\nbootcount=0\nbootlimit=3\n\
                         slotup_a=v1 good ver=v1.0.0\nslotup_b=v1 trial ver=v1.0.1";

/// Returns an arm64 kernel that prints `kernel NAME`, and then resets the board. `bus` tells which
/// board that is.
pub fn kernel(name: &str, bus: &str) -> Vec<u8> {
    // These return the instructions that store a number in a register, and a register in memory.
    let set = |register: u32, number: u32| {
        let (low, high) = ((number & 0xffff) << 5, (number >> 16) << 5);
        [0x5280_0000 | low | register, 0x72a0_0000 | high | register]
    };
    let store = |address, number| [&set(1, address)[..], &set(2, number), &[0xb900_0022]].concat();
    let (uart, reset) = match bus {
        // The Raspberry Pi resets through its watchdog, and the other board by a call to PSCI.
        "mmc" => (0x3f21_5040, store(0x3f10_001c, 0x5a00_0020)),
        _ => (
            0x0900_0000,
            [&set(0, 0x8400_0009)[..], &[0xd400_0002]].concat(),
        ),
    };
    // The header jumps over itself, and gives the kernel's size, its flags and the magic number.
    let mut words = vec![
        0x1400_0010,
        0,
        0,
        0,
        0x1000,
        0,
        0xa,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        0x644d_5241,
        0,
    ];
    for byte in format!("kernel {name}\n").bytes() {
        words.extend(store(uart, byte.into()));
    }
    words.extend(reset);
    words.push(0x1400_0000);
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Makes the ext4 file system `name` in `files`, which holds these `contents`, and returns its
/// path.
pub fn ext4(files: &Board, name: &str, contents: &[(&str, &[u8])]) -> String {
    files.write(&format!("{name}.tree/empty"), "");
    for (path, bytes) in contents {
        files.write(&format!("{name}.tree/{path}"), bytes);
    }
    let (tree, image) = (files.path(&format!("{name}.tree")), files.path(name));
    let options = ["-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal", "-d"];
    tool("mke2fs", &[&options[..], &[&tree, &image, "3M"]].concat());
    image
}

/// Packs `root` as the image `packed` in `files`, with `more` arguments.
pub fn pack(files: &Board, root: &str, more: &[&str]) {
    let output = format!("--output={}", files.path("packed"));
    let arguments = ["pack", root, "--version=v1.0.0", "--level=1", &output];
    files.slotup(&[&arguments, more].concat()).ok();
}

/// Returns a disk whose slots hold the kernels `a` and `b` for this `bus`. Its FAT partition has
/// this `board_env`, and `slotup disk` gets `more` arguments.
pub fn small_disk(bus: &str, board_env: &str, more: &[&str]) -> FactoryDisk {
    let files = Board::new();
    let [a, _] = ["a", "b"].map(|name| ext4(&files, name, &[("boot/Image", &kernel(name, bus))]));
    pack(&files, &a, &[]);
    files.write("files/board.env", board_env);
    let folder = format!("--files={}", files.path("files"));
    let disk = FactoryDisk::new(
        files,
        "packed",
        &[&[&folder, "--slot-size=4M"], more].concat(),
    );
    disk.write("rootfs.b", &disk.files.read("b"));
    disk.put_on_medium(256 << 20);
    disk
}

impl Serial {
    /// Lets the board boot until a kernel starts, and returns the kernel's name and command line.
    #[track_caller]
    pub fn next_kernel(&mut self) -> (String, String) {
        self.expect("\n<");
        let arguments = self.expect(">\n");
        self.expect("Starting kernel");
        self.expect("kernel ");
        (self.expect("\n"), arguments)
    }

    /// Skips the countdown, and otherwise does what [`Self::next_kernel`] does.
    #[track_caller]
    pub fn boot_at_once(&mut self) -> (String, String) {
        self.skip_countdown();
        self.next_kernel()
    }
}
