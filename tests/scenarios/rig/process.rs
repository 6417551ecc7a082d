//! Runs programs, waits for conditions, and checks how a program has ended.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::Board;

/// The longest wait for any condition. It only turns a hang into a failure, and does not test
/// speed.
const TIMEOUT: Duration = Duration::from_secs(240);

/// Polls until `is_so` is true. If that takes too long, it panics with a message that names `what`.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < TIMEOUT, "never happened: {what}");
        // Polling takes CPU time from the work that it waits for, so the pauses grow.
        let pause =
            (start.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(150));
        std::thread::sleep(pause);
    }
}

/// Runs a program, asserts that it succeeds, and returns its standard output without trailing white
/// space.
#[track_caller]
pub fn tool(program: &str, arguments: &[&str]) -> String {
    Running::start(Command::new(program).args(arguments).stdin(Stdio::null()))
        .finish()
        .ok()
        .text()
}

/// Returns the path of a program from Debian 13 (trixie), which `tests/trixie` provides.
pub fn trixie(program: &str) -> String {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/trixie");
    static FOLDER: LazyLock<String> = LazyLock::new(|| tool(SCRIPT, &[]));
    format!("{}/{program}", *FOLDER)
}

/// Returns a value for `PATH` that offers only the programs of Buildroot's default BusyBox.
pub fn busybox_path(board: &Board) -> String {
    let (folder, busybox) = (board.path("applets"), tool("which", &["busybox"]));
    let lines = include_str!("../../init/applets").lines();
    let applets = lines.filter(|line| !line.starts_with('#'));
    if std::fs::create_dir(&folder).is_ok() {
        for applet in applets.flat_map(str::split_whitespace) {
            std::os::unix::fs::symlink(&busybox, format!("{folder}/{applet}")).unwrap();
        }
    }
    folder
}

/// Returns the reading and the writing end of a pipe that is full. A write blocks for as long as
/// the caller keeps the reading end open and does not read.
pub fn full_pipe() -> (OwnedFd, OwnedFd) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let size = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
    writer.write_all(&vec![b'\n'; size]).unwrap();
    (reader.into(), writer.into())
}

/// Returns a number from `/proc/PID/status`, such as that of `VmRSS`.
pub fn usage(pid: u32, key: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// A program that has been started. It is killed when this value is dropped.
pub struct Running {
    pub child: Child,
    output: [File; 2],
}

impl Running {
    /// Starts `command`, and captures its standard output and standard error.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        command
            .stdout(output[0].try_clone().unwrap())
            .stderr(output[1].try_clone().unwrap());
        Self::spawn(command, output)
    }

    /// Starts `command` without capturing its output, which goes wherever `command` sends it.
    #[track_caller]
    pub fn start_uncaptured(command: &mut Command) -> Self {
        Self::spawn(command, [(); 2].map(|()| tempfile::tempfile().unwrap()))
    }

    #[track_caller]
    fn spawn(command: &mut Command, output: [File; 2]) -> Self {
        match command.spawn() {
            Ok(child) => Self { child, output },
            Err(error) => panic!("cannot start {command:?} (tests/run installs it): {error}"),
        }
    }

    /// Returns what the program has written so far: its standard output, and then its standard
    /// error.
    pub fn printed(&self) -> String {
        let path = |file| format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        self.output
            .iter()
            .map(|file| String::from_utf8_lossy(&std::fs::read(path(file)).unwrap()).into_owned())
            .collect()
    }

    /// Waits until the program has printed `text`.
    #[track_caller]
    pub fn until(self, text: &str) -> Self {
        eventually(text, || self.printed().contains(text));
        self
    }

    /// Sends SIGTERM to the program, and waits for it to end.
    #[track_caller]
    pub fn terminate(self) -> Outcome {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        self.finish()
    }

    /// Waits for the program to end.
    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        eventually("the program ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        let [stdout, stderr] = self.output.each_mut().map(|file| {
            let mut bytes = Vec::new();
            file.rewind().unwrap();
            file.read_to_end(&mut bytes).unwrap();
            bytes
        });
        Outcome {
            status: self.child.wait().unwrap().code(),
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "a program was still running, and had said:\n{}",
                self.printed()
            );
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The exit status and the output of a program that has ended.
#[must_use]
pub struct Outcome {
    /// The exit status, or `None` if a signal has killed the program.
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: output.stdout,
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

/// An outcome whose exit status has been checked.
pub struct Checked(pub Outcome);

impl Outcome {
    /// Asserts that the exit status is 0.
    #[track_caller]
    pub fn ok(self) -> Checked {
        self.exits(0, "")
    }

    /// Asserts that the program has exited with `status` and has printed `words`. If `status` is 0,
    /// the words have to be in standard output, and otherwise in the last line of standard error.
    #[track_caller]
    pub fn exits(self, status: i32, words: &str) -> Checked {
        let stdout = String::from_utf8_lossy(&self.stdout);
        let last_word = if status == 0 {
            &stdout
        } else {
            self.stderr.lines().last().unwrap_or("")
        };
        assert!(
            self.status == Some(status) && last_word.contains(words),
            "expected {status} and {words:?}, got {:?}\n{stdout}{}",
            self.status,
            self.stderr
        );
        Checked(self)
    }
}

impl Checked {
    /// Returns the standard output, without trailing white space.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).trim_end().into()
    }

    /// Returns the standard error, to which slotup writes its log.
    pub fn log(&self) -> &str {
        &self.0.stderr
    }
}
