//! A simulated board, whose slots and environment are files in a temporary folder. `mkenvimage`
//! makes the environment. An imitation of U-Boot reads and writes it with `fw_printenv` and
//! `fw_setenv`.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::bootloader::{self, Faults};
use super::{Image, Outcome, Running, state_partition, tool, upgrade};

pub const SLOT_SIZE: usize = 4 << 20;
pub const ENV_SIZE: usize = 0x4000;

/// The arguments for one pass of `run` that waits for nothing.
pub const RUN_WITHOUT_WAITING: [&str; 3] = ["run", "--wait", "0s"];

/// The shortest `altbootcmd` that falls back to the other slot, as a line for an environment.
pub const ALTBOOTCMD: &str =
    "altbootcmd=if test $slot = a; then setenv slot b; else setenv slot a; fi; boot\n";

/// Returns the path of the binary under test. That is the one that cargo has built, unless the
/// variable `SLOTUP` names another.
pub fn binary() -> &'static str {
    static PATH: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("SLOTUP").ok());
    PATH.as_deref().unwrap_or(env!("CARGO_BIN_EXE_slotup"))
}

/// A board made of files, in a temporary folder that slotup gets as its `--root`. The methods take
/// file names relative to that folder, such as `env`, `slot-a` and `slot-b`.
pub struct Board {
    root: TempDir,
    config: Mutex<Value>,
    /// Whether the running image holds the released binary in place of the binary under test.
    runs_released: AtomicBool,
}

/// Returns the path of the released slotup, which `tests/released/build` builds from git history.
pub fn released_binary() -> &'static str {
    const BUILD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/build");
    static PATH: LazyLock<String> = LazyLock::new(|| tool(BUILD, &[]));
    &PATH
}

impl Board {
    /// Returns a board that runs the factory image, v1.32.0, from slot a. Slot b is filled with
    /// 0xEE. The board has one health hook, which fails only on an [`Image::unhealthy`].
    pub fn new() -> Self {
        // The board is not put in /tmp, which may be a tmpfs and so lack O_DIRECT.
        Self::beneath(env!("CARGO_TARGET_TMPDIR"))
    }

    /// Returns a board as [`Self::new`] does, but with its files beneath `folder`.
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
            &format!("bootcmd=run boot_$slot\n{ALTBOOTCMD}slot=a\n"),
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

    /// Replaces the factory image with one that holds the released binary, so that the board runs
    /// that binary.
    pub fn as_released(&self) -> &Self {
        let image = Image::sized("v1.32.0", SLOT_SIZE).released();
        self.write("slot-a", image.bytes);
        self.runs_released.store(true, Relaxed);
        self
    }

    /// Makes the board one that boots with `boot.scr`: its file `env` becomes a state partition,
    /// whose flag is about to wrap from 255 to 0, and it has no `fw_env.config`.
    pub fn with_boot_scr(self) -> Self {
        let state = bootloader::parse("slot=a\nupgrade_available=0\nbootcount=0\nbootlimit=3");
        self.write("env", state_partition::encode(&state, [253, 252]));
        std::os::unix::fs::symlink("env", self.path("ab-state")).unwrap();
        fs::remove_file(self.path("etc/fw_env.config")).unwrap();
        self
    }

    /// Gives the slots the partitions `boot.a` and `boot.b`, as files of `size` bytes of 0xEE.
    pub fn with_boot_partitions(self, size: usize) -> Self {
        self.write("boot.a", vec![0xee; size]);
        self.write("boot.b", vec![0xee; size]);
        self
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root.path().display())
    }

    /// Returns the bytes of a file. A file that cannot be read counts as empty.
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_default()
    }

    /// Returns the text of a file. A file that cannot be read counts as empty.
    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.read(name)).into()
    }

    /// Writes a file, creates the folders that it needs, and returns its full path.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.rsplit_once('/').unwrap().0).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Replaces the bytes at `offset` in an existing file, and keeps the rest.
    pub fn overwrite(&self, name: &str, offset: usize, bytes: &[u8]) {
        let file = File::options().write(true).open(self.path(name)).unwrap();
        file.write_all_at(bytes, offset as u64).unwrap();
    }

    /// Replaces these top-level keys of slotup's configuration, and keeps the others.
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

    /// Sets `health.timeout` to zero, so that an unhealthy image fails its trial without a wait.
    pub fn without_health_timeout(self) -> Self {
        self.configure(json!({"health": {"timeout": "0s"}}));
        self
    }

    /// Installs the shell code `script` as a hook. `name` is a path such as `health.d/20-net`.
    pub fn hook(&self, name: &str, script: &str) {
        self.program(&format!("etc/slotup/hooks/{name}"), script);
    }

    /// Installs the shell code `script` as the executable file `name`.
    pub fn program(&self, name: &str, script: &str) {
        // Another process has to write the executable. If this process had it open for writing
        // while a second test forked, the child would hold it open too, and it could not be
        // executed.
        let source = self.write("script", format!("#!/bin/sh\n{script}\n"));
        tool("install", &["-D", &source, &self.path(name)]);
    }

    /// Replaces the environment with one that holds `variables`, in one or two `copies` of `size`
    /// bytes each, and writes the `fw_env.config` for it.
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

    /// Returns the value of a variable, as U-Boot's own tool reads it.
    pub fn fw_printenv(&self, name: &str) -> String {
        tool(
            "fw_printenv",
            &["-c", &self.path("etc/fw_env.config"), "-n", name],
        )
    }

    /// Sets a variable with U-Boot's own tool. An empty `value` deletes the variable.
    pub fn fw_setenv(&self, name: &str, value: &str) {
        let config = self.path("etc/fw_env.config");
        let arguments = ["-c", &config, name, value];
        tool(
            "fw_setenv",
            &arguments[..if value.is_empty() { 3 } else { 4 }],
        );
    }

    /// Boots the board as U-Boot and the boot script would, and returns the slot that has booted.
    pub fn boot(&self) -> String {
        self.boot_with(Faults::default()).unwrap()
    }

    /// Boots the board while the bootloader meets these `faults`. Returns the slot that has booted,
    /// or `None` if the board resets before a kernel starts.
    pub fn boot_with(&self, faults: Faults) -> Option<String> {
        if fs::exists(self.path("ab-state")).unwrap() {
            return self.run_boot_scr(faults);
        }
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

    fn run_boot_scr(&self, faults: Faults) -> Option<String> {
        let partition = self.read("env");
        let boot = state_partition::boot(&partition, faults);
        let saved = boot.saves.last().copied();
        if let Some(counter) = saved {
            self.overwrite(
                "env",
                0,
                &state_partition::encode_counter(&partition, counter),
            );
        }
        let ((slot, is_trial), boots) = (boot.started?, saved.map_or(0, |it| it.boots));
        self.load_image(slot);
        self.start_with(&format!(
            "panic=3 slotup.slot={slot} slotup.trial={} slotup.script=3 slotup.read=1 \
             slotup.boots={boots} slotup.watchdog=0",
            u8::from(is_trial)
        ));
        Some(slot.into())
    }

    /// Starts a new boot of `slot` without the bootloader, whatever the environment says.
    pub fn start_kernel(&self, slot: &str) {
        self.load_image(slot);
        self.start_with(&format!("console=ttyS0 slotup.slot={slot}"));
    }

    /// Takes the board's os-release, and the choice of its slotup binary, from the image in `slot`.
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

    /// Starts a new boot with this kernel command line. The board gets a new boot ID, and loses
    /// what was in its `/run`.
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

    /// Returns how often slotup has run `rebootCommand`. That command does not boot the board; a
    /// scenario does so with [`Self::boot`].
    pub fn reboots(&self) -> usize {
        self.read("reboots").len()
    }

    /// Returns a command that runs the slotup of the running image, with this board as its
    /// `--root`.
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

    /// Runs slotup to its end under a `wrapper` command, such as `strace` with its options.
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

    /// Starts slotup, and does not wait for it.
    pub fn spawn(&self, arguments: &[&str]) -> Running {
        Running::start(&mut self.command(arguments))
    }

    /// Runs slotup to its end.
    pub fn slotup(&self, arguments: &[&str]) -> Outcome {
        self.spawn(arguments).finish()
    }

    /// Writes `image` to a file, and runs `slotup install` on that file.
    pub fn install(&self, image: &Image) -> Outcome {
        self.install_with(image, &[])
    }

    /// Writes `image` to a file, and runs `slotup install` on that file with `more` arguments.
    pub fn install_with(&self, image: &Image, more: &[&str]) -> Outcome {
        let file = self.write("image", &image.bytes);
        self.slotup(&[&["install", &file, "--version", &image.version], more].concat())
    }

    /// Installs, boots and confirms `image`.
    pub fn settle_on(&self, image: &Image) {
        self.install(image).ok();
        self.boot();
        self.slotup(&["confirm"]).ok();
    }

    /// Puts `image` on the board, with an OSUpgrade that asks for it, and returns that OSUpgrade.
    /// [`Self::run`] then reads it.
    pub fn ask_for(&self, image: &Image) -> Value {
        self.write("image.zst", image.zstd());
        let document = upgrade(&[image.entry("image.zst")]);
        self.ask(&document);
        document
    }

    /// Writes `document` to `upgrade.yaml`, from which [`Self::run`] reads its OSUpgrade.
    pub fn ask(&self, document: &Value) {
        self.write("upgrade.yaml", serde_norway::to_string(document).unwrap());
    }

    /// Starts `slotup run --from upgrade.yaml` with `more` arguments, and does not wait for it.
    pub fn spawn_run(&self, more: &[&str]) -> Running {
        self.spawn(&[&["run", "--from", &self.path("upgrade.yaml")], more].concat())
    }

    /// Runs `slotup run --from upgrade.yaml` to its end.
    pub fn run(&self) -> Outcome {
        self.spawn_run(&[]).finish()
    }

    /// Returns what `slotup status --json` prints.
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.slotup(&["status", "--json"]).ok().text()).unwrap()
    }

    /// Returns the state of the slots in one line, such as `running a, next b; a good, b trial`.
    pub fn slot_states(&self) -> String {
        let status = self.status();
        let word = |path| status.pointer(path).unwrap().as_str().unwrap_or("none");
        let [running, next, a, b] =
            ["/running", "/next", "/slots/a/state", "/slots/b/state"].map(word);
        format!("running {running}, next {next}; a {a}, b {b}")
    }

    /// Returns whether `slot` begins with the bytes of `image`.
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
