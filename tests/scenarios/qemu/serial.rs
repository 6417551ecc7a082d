//! Starts QEMU, and drives the emulated board through its serial line.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::rig::{Running, eventually};

pub const BOARD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/qemu-aarch64");

/// The serial line of a running board. Dropping it cuts the board's power.
pub struct Serial {
    qemu: Running,
    /// How many bytes of the transcript `expect` has consumed.
    seen: usize,
}

impl Serial {
    pub fn power_on(directory: &str, arguments: &[String]) -> Self {
        let mut command = Command::new(format!("{BOARD}/boot"));
        Self::of(command.arg(directory).args(arguments))
    }

    /// Starts a `command` that runs QEMU with the serial line on its standard input and output.
    pub fn of(command: &mut Command) -> Self {
        let qemu = Running::start(command.stdin(Stdio::piped()));
        Self { qemu, seen: 0 }
    }

    pub fn transcript(&self) -> String {
        self.qemu.printed().replace('\r', "")
    }

    /// Waits for `text`, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        eventually(text, || self.transcript()[self.seen..].contains(text));
        let transcript = self.transcript();
        let (before, _) = transcript[self.seen..].split_once(text).unwrap();
        self.seen += before.len() + text.len();
        before.into()
    }

    pub fn send(&mut self, keys: &str) {
        self.qemu
            .child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
    }

    /// Interrupts the next countdown of U-Boot, and waits for its prompt.
    #[track_caller]
    pub fn stop_autoboot(&mut self) {
        self.expect("DRAM:");
        self.send(" ");
        self.expect("=> ");
    }

    /// Has U-Boot boot at once, in place of its next countdown.
    #[track_caller]
    pub fn skip_countdown(&mut self) {
        self.expect("Hit any key");
        self.send(" boot\n");
    }

    /// Runs a command at U-Boot's prompt, and returns its output.
    #[track_caller]
    pub fn u_boot(&mut self, command: &str) -> String {
        self.send(&format!("{command}\n"));
        let output = self.expect("\n=> ");
        output.split_once('\n').unwrap_or_default().1.into()
    }

    /// Waits for the shell of the next boot.
    #[track_caller]
    pub fn log_in(&mut self) {
        self.expect("built-in shell");
        self.expect("# ");
        self.sh("export PATH=/bin:/sbin:/usr/bin:/usr/sbin");
    }

    /// Runs a shell command that has to succeed, and returns its output.
    #[track_caller]
    pub fn sh(&mut self, command: &str) -> String {
        // Quotes split the markers, so that the terminal's echo of the command does not match them.
        self.send(&format!("echo '<'begin; {command}; echo '<'end $?'>'\n"));
        self.expect("<begin\n");
        let output = self.expect("<end ");
        assert_eq!(self.expect(">"), "0", "{command}\n{output}");
        output.trim().into()
    }

    /// Waits until the board has settled, and returns the lines of `slotup status` about its slots.
    #[track_caller]
    pub fn settled(&mut self) -> String {
        self.sh(
            "until slotup status | grep -q settled; do sleep 1; done; slotup status | grep ^slot",
        )
    }

    pub fn kernels_started(&self) -> usize {
        self.transcript().matches("Starting kernel").count()
    }
}
