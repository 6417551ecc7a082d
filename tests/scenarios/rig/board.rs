//! A board made of files. Its environment is made by `mkenvimage`, and its
//! bootloader reads and writes it with `fw_printenv` and `fw_setenv`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::bootloader::{self, Faults};
use super::{Image, Outcome, Running, tool, upgrade};

pub const SLOT_SIZE: usize = 4 << 20;
pub const ENV_SIZE: usize = 0x4000;

/// A pass that waits for nothing.
pub const AT_ONCE: [&str; 3] = ["run", "--wait", "0s"];

/// The shortest `altbootcmd` that switches slots.
pub const WAY_BACK: &str =
    "altbootcmd=if test $slot = a; then setenv slot b; else setenv slot a; fi; boot\n";

/// The binary under test. `SLOTUP` may name another than the one that cargo has built.
pub fn binary() -> &'static str {
    static PATH: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SLOTUP").ok());
    PATH.as_deref().unwrap_or(env!("CARGO_BIN_EXE_slotup"))
}

pub struct Board {
    root: TempDir,
    config: Mutex<Value>,
    /// The image that runs holds the released binary.
    runs_released: AtomicBool,
}

pub fn released_binary() -> &'static str {
    const BUILD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/build");
    static PATH: LazyLock<String> = LazyLock::new(|| tool(BUILD, &[]));
    &PATH
}

impl Board {
    /// Runs the factory's v1.32.0 from slot a. Slot b is full of 0xEE.
    pub fn new() -> Self {
        // Not /tmp, which may be a tmpfs without O_DIRECT.
        Self::beneath(env!("CARGO_TARGET_TMPDIR"))
    }

    pub fn beneath(folder: &str) -> Self {
        let root = TempDir::new_in(folder).unwrap();
        let board = Self {
            root,
            config: Mutex::new(json!({})),
            runs_released: false.into(),
        };
        static FACTORY: LazyLock<Image> = LazyLock::new(|| Image::sized("v1.32.0", SLOT_SIZE));
        board.write("slot-a", &FACTORY.bytes);
        board.write("slot-b", vec![0xee; SLOT_SIZE]);
        board.make_environment(
            &format!("bootcmd=run boot_$slot\n{WAY_BACK}slot=a\n"),
            ENV_SIZE,
            2,
        );
        board.configure(json!({
            "slots": {"a": board.path("slot-a"), "b": board.path("slot-b")},
            "health": {"timeout": "60s"},
            "rebootCommand": ["sh", "-c", "echo >>\"$0\"", board.path("reboots")],
        }));
        board.hook(
            "health.d/10-rig",
            "! head -c 80 \"$SLOTUP_DEVICE\" | grep -aqx sick",
        );
        board.start_kernel("a");
        board
    }

    /// Makes the factory's image one with the released binary.
    pub fn as_released(&self) -> &Self {
        let image = Image::sized("v1.32.0", SLOT_SIZE).released();
        self.write("slot-a", image.bytes);
        self.runs_released.store(true, Relaxed);
        self
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root.path().display())
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_default()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.read(name)).into()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    pub fn overwrite(&self, name: &str, offset: usize, bytes: &[u8]) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.write_all_at(bytes, offset as u64).unwrap();
    }

    /// Replaces these top-level keys of the configuration.
    pub fn configure(&self, keys: Value) {
        let mut config = self.config.lock().unwrap();
        config
            .as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        self.write(
            "etc/slotup/config.yaml",
            serde_norway::to_string(&*config).unwrap(),
        );
    }

    /// Lets a failing trial end without a wait.
    pub fn impatient(self) -> Self {
        self.configure(json!({"health": {"timeout": "0s"}}));
        self
    }

    pub fn hook(&self, name: &str, script: &str) {
        self.program(&format!("etc/slotup/hooks/{name}"), script);
    }

    pub fn program(&self, name: &str, script: &str) {
        // Written by another process: a file that this one holds open while a
        // second test forks cannot be executed.
        let source = self.write("script", format!("#!/bin/sh\n{script}\n"));
        tool("install", &["-D", &source, &self.path(name)]);
    }

    pub fn make_environment(&self, variables: &str, size: usize, copies: usize) {
        let (text, env, length) = (
            self.write("env.txt", variables),
            self.path("env"),
            size.to_string(),
        );
        let arguments = ["-r", "-s", &length, "-o", &env, &text];
        tool("mkenvimage", &arguments[2 - copies..]);
        self.write("env", self.read("env").repeat(copies));
        let line = |copy| format!("{env} {:#x} {size:#x}\n", copy * size);
        self.write(
            "etc/fw_env.config",
            (0..copies).map(line).collect::<String>(),
        );
    }

    pub fn fw_printenv(&self, name: &str) -> String {
        tool(
            "fw_printenv",
            &["-c", &self.path("etc/fw_env.config"), "-n", name],
        )
    }

    pub fn fw_setenv(&self, name: &str, value: &str) {
        let config = self.path("etc/fw_env.config");
        let arguments = ["-c", &config, name, value];
        tool(
            "fw_setenv",
            &arguments[..if value.is_empty() { 3 } else { 4 }],
        );
    }

    /// Boots as U-Boot and the boot script do; returns the slot.
    pub fn boot(&self) -> String {
        self.boot_with(Faults::default()).unwrap()
    }

    /// `None` if the board resets before a kernel starts.
    pub fn boot_with(&self, faults: Faults) -> Option<String> {
        let listing = tool("fw_printenv", &["-c", &self.path("etc/fw_env.config")]);
        let stored = bootloader::parse(&listing);
        let boot = bootloader::boot(&stored, faults);
        for (name, value) in boot.changes(&stored) {
            self.fw_setenv(name, value);
        }
        self.load_image(boot.slot?);
        self.start_with(&format!("console=ttyS0 {}", boot.command_line()?));
        boot.slot.map(String::from)
    }

    /// A new boot of this slot, whatever the environment says.
    pub fn start_kernel(&self, slot: &str) {
        self.load_image(slot);
        self.start_with(&format!("console=ttyS0 slotup.slot={slot}"));
    }

    fn load_image(&self, slot: &str) {
        let mut start = [0; 128];
        File::open(self.path(&format!("slot-{slot}")))
            .unwrap()
            .read_exact(&mut start)
            .unwrap();
        self.write(
            "etc/os-release",
            start.split(|&byte| byte == b'\n').next().unwrap(),
        );
        self.runs_released
            .store(Image::is_released(&start), Relaxed);
    }

    pub fn start_with(&self, cmdline: &str) {
        self.write("proc/cmdline", format!("{cmdline}\n"));
        self.write(
            "proc/sys/kernel/random/boot_id",
            fs::read("/proc/sys/kernel/random/uuid").unwrap(),
        );
        let _ = fs::remove_dir_all(self.path("run"));
    }

    pub fn boot_id(&self) -> String {
        String::from_utf8(self.read("proc/sys/kernel/random/boot_id"))
            .unwrap()
            .trim()
            .into()
    }

    /// How often `rebootCommand` has run.
    pub fn reboots(&self) -> usize {
        self.read("reboots").len()
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(match self.runs_released.load(Relaxed) {
            true => released_binary(),
            false => binary(),
        });
        command
            .arg("--root")
            .arg(self.root.path())
            .args(arguments)
            .stdin(Stdio::null());
        command
    }

    /// Runs slotup as the last arguments of another program.
    pub fn under(&self, wrapper: &[&str], arguments: &[&str]) -> Outcome {
        let slotup = self.command(arguments);
        let mut command = Command::new(wrapper[0]);
        command
            .args(&wrapper[1..])
            .arg(slotup.get_program())
            .args(slotup.get_args());
        Running::start(&mut command).finish()
    }

    /// Runs slotup so that each thread's second read of the file `name` fails.
    pub fn with_a_read_error(&self, name: &str, arguments: &[&str]) -> Outcome {
        let (file, fault) = (self.path(name), "inject=pread64:error=EIO:when=2");
        let strace = ["strace", "-f", "-o/dev/null", "-P", &file, "-e", fault];
        self.under(&strace, arguments)
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        Running::start(&mut self.command(arguments))
    }

    pub fn slotup(&self, arguments: &[&str]) -> Outcome {
        self.spawn(arguments).finish()
    }

    pub fn install(&self, image: &Image) -> Outcome {
        self.install_with(image, &[])
    }

    pub fn install_with(&self, image: &Image, more: &[&str]) -> Outcome {
        let file = self.write("image", &image.bytes);
        self.slotup(&[&["install", &file, "--version", &image.version], more].concat())
    }

    /// Installs, boots and confirms.
    pub fn settle_on(&self, image: &Image) {
        self.install(image).ok();
        self.boot();
        self.slotup(&["confirm"]).ok();
    }

    /// An OSUpgrade for an image beside it, which [`Self::run`] then reads.
    pub fn ask_for(&self, image: &Image) -> Value {
        self.write("image.zst", image.zstd());
        let document = upgrade(&[image.entry("image.zst")]);
        self.ask(&document);
        document
    }

    pub fn ask(&self, document: &Value) {
        self.write("upgrade.yaml", serde_norway::to_string(document).unwrap());
    }

    pub fn spawn_run(&self, more: &[&str]) -> Running {
        self.spawn(&[&["run", "--from", &self.path("upgrade.yaml")], more].concat())
    }

    pub fn run(&self) -> Outcome {
        self.spawn_run(&[]).finish()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.slotup(&["status", "--json"]).ok().text()).unwrap()
    }

    /// Such as `running a, next b; a good, b trial`.
    pub fn summary(&self) -> String {
        let status = self.status();
        let word = |path| status.pointer(path).unwrap().as_str().unwrap_or("none");
        let [running, next, a, b] =
            ["/running", "/next", "/slots/a/state", "/slots/b/state"].map(word);
        format!("running {running}, next {next}; a {a}, b {b}")
    }

    pub fn holds(&self, slot: &str, image: &Image) -> bool {
        self.read(&format!("slot-{slot}")).starts_with(&image.bytes)
    }

    /// Checks that `action` leaves the slots and the environment as they are,
    /// and asks for no reboot.
    #[track_caller]
    pub fn untouched_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let names = ["env", "slot-a", "slot-b", "reboots"];
        let before = names.map(|name| self.read(name));
        let outcome = action();
        for (name, bytes) in names.iter().zip(before) {
            assert!(self.read(name) == bytes, "{name} has changed");
        }
        outcome
    }
}
