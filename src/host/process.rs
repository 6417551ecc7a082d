//! Running another program with a time limit, its output going to the log.

use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::text;
use crate::wait::{self, Deadline, KeepGoing};

const MAX_LINES: usize = 1000;
const MAX_LINE_LENGTH: u64 = 1000;

/// Returns the lines that were logged. Fails unless the program exits with 0
/// in time; the error then ends with its last line of output. `keep_going` is
/// asked every few milliseconds.
pub fn run(
    name: &str,
    mut command: Command,
    limit: Duration,
    keep_going: KeepGoing,
) -> Result<Vec<String>> {
    let (output, input) = io::pipe()?;
    command
        .stdin(Stdio::null())
        .stdout(input.try_clone()?)
        .stderr(input);
    let child = command.process_group(0).spawn();
    let mut child = child.with_context(|| format!("cannot start {name}"))?;
    drop(command);

    let lines = Arc::new(Mutex::new(Vec::new()));
    let (open, closed) = mpsc::channel::<()>();
    let (label, kept) = (name.to_owned(), lines.clone());
    thread::spawn(move || {
        log_lines(&label, output, &kept);
        drop(open);
    });

    let status = wait_for(&mut child, Deadline::after(limit), keep_going);
    if !matches!(status, Ok(Some(_))) {
        let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
        // One that is stuck in the kernel must not hold up a rollback.
        thread::spawn(move || child.wait());
    }
    // A daemon that it started may keep the pipe open for ever.
    let _ = closed.recv_timeout(Duration::from_millis(200));
    let lines = std::mem::take(&mut *lines.lock().unwrap_or_else(PoisonError::into_inner));
    let last_line = lines
        .last()
        .map_or(String::new(), |line: &String| text::excerpt(line, 200));
    match status? {
        Some(status) if status.success() => Ok(lines),
        Some(status) if last_line.is_empty() => bail!("{name} failed ({status})"),
        Some(status) => bail!("{name} failed ({status}): {last_line}"),
        None => bail!("{name} did not finish within {:.1}s", limit.as_secs_f32()),
    }
}

fn wait_for(
    child: &mut Child,
    deadline: Deadline,
    keep_going: KeepGoing,
) -> Result<Option<ExitStatus>> {
    loop {
        let status = child.try_wait()?;
        if status.is_some() || deadline.has_passed() {
            return Ok(status);
        }
        keep_going()?;
        wait::sleep(Duration::from_millis(10))?;
    }
}

fn log_lines(name: &str, output: PipeReader, kept: &Mutex<Vec<String>>) {
    let mut output = BufReader::new(output);
    for count in 0.. {
        let mut line = Vec::new();
        let read = (&mut output)
            .take(MAX_LINE_LENGTH)
            .read_until(b'\n', &mut line);
        if !matches!(read, Ok(1..)) {
            return;
        }
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        match count {
            ..MAX_LINES => log::info!("{name}: {line}"),
            MAX_LINES => log::info!("{name}: further output is not logged"),
            _ => {}
        }
        if !line.is_empty() {
            let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
            kept.truncate(MAX_LINES);
            kept.push(line.into());
        }
    }
}
