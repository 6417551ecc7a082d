//! Results go to standard output; the log and the progress bar share standard
//! error. On a terminal, lines are folded at 80 columns.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result};
use log::{Level, LevelFilter};

use super::backlog;
use crate::fault::{Reason, fail};
use crate::text::{self, COLUMNS};
use crate::wait;

/// Whether the cursor stands at the end of a progress bar.
static BAR_IS_OPEN: AtomicBool = AtomicBool::new(false);

/// `SLOTUP_LOG=debug` says more. The libraries' logs are never shown, since
/// they would hold tokens and whole URLs.
pub fn init_log() {
    let level = std::env::var("SLOTUP_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    env_logger::Builder::new()
        .filter_module("slotup", level.unwrap_or(LevelFilter::Info))
        .target(env_logger::Target::Pipe(Box::new(backlog::Writer)))
        .format(|to, record| {
            let prefix = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                _ => "",
            };
            let line = format!("slotup: {prefix}{}", record.args());
            close_bar();
            writeln!(to, "{}", for_display(&line, io::stderr().is_terminal()))
        })
        .init();
}

/// Prints what a command has done. The work is finished by then, so a signal that
/// ends the wait for a reader is no error.
pub fn result(text: &str) -> Result<()> {
    let is_terminal = io::stdout().is_terminal();
    let lines = text
        .lines()
        .map(|line| for_display(line, is_terminal) + "\n");
    match raw(lines.collect::<String>().as_bytes()) {
        Err(error) if Reason::of(&error) == Reason::Interrupted => Ok(()),
        written => written,
    }
}

/// Waits for as long as the reader takes, or until shortly after a signal. A
/// reader that has seen enough, as `head` does, is no error.
pub fn raw(bytes: &[u8]) -> Result<()> {
    close_bar();
    backlog::drain();
    let (bytes, (sender, outcome)) = (bytes.to_vec(), mpsc::channel());
    thread::Builder::new().spawn(move || sender.send(io::stdout().write_all(&bytes)))?;
    loop {
        match outcome.recv_timeout(backlog::AFTER_A_SIGNAL) {
            Ok(Err(error)) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            Ok(written) => return written.context("cannot write to standard output"),
            Err(_) if !wait::is_cancelled() => {}
            Err(_) => fail!(
                Interrupted,
                "stopped by a signal while the output was blocked"
            ),
        }
    }
}

/// Uses a bare carriage return, which even the plainest terminal knows.
pub fn draw_bar(line: &str) {
    if backlog::is_empty() {
        BAR_IS_OPEN.store(true, Relaxed);
        backlog::push(format!("\r{line:<0$}", COLUMNS - 1).into());
    }
}

fn close_bar() {
    if BAR_IS_OPEN.swap(false, Relaxed) {
        backlog::push(format!("\r{:1$}\r", "", COLUMNS - 1).into());
    }
}

fn for_display(line: &str, is_terminal: bool) -> String {
    let line = text::loggable(line);
    if is_terminal {
        text::wrap(&line, "", "  ")
    } else {
        line
    }
}
