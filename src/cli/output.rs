//! Prints results to standard output, and the log and the progress bar to standard error. On a
//! terminal, lines are folded at 80 columns.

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
static IS_BAR_SHOWN: AtomicBool = AtomicBool::new(false);

/// Sets up the log, at the level in `SLOTUP_LOG` or else at `info`. The libraries' logs are never
/// shown, because they would hold tokens and whole URLs.
pub fn init_log() {
    let level = std::env::var("SLOTUP_LOG")
        .ok()
        .and_then(|level| level.parse().ok());
    env_logger::Builder::new()
        .filter_module("slotup", level.unwrap_or(LevelFilter::Info))
        .target(env_logger::Target::Pipe(Box::new(backlog::LogWriter)))
        .format(|to, record| {
            let prefix = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                _ => "",
            };
            let line = format!("slotup: {prefix}{}", record.args());
            erase_bar();
            writeln!(to, "{}", for_display(&line, io::stderr().is_terminal()))
        })
        .init();
}

/// Prints what a command has done. The work is finished by then, so it is no error if a signal
/// arrives while standard output is blocked.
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

/// Writes `bytes` to standard output unchanged. This waits for as long as the reader takes, but
/// fails shortly after a signal. It is no error if the reader closes the pipe early, as `head`
/// does.
pub fn raw(bytes: &[u8]) -> Result<()> {
    erase_bar();
    backlog::drain();
    let (bytes, (sender, outcome)) = (bytes.to_vec(), mpsc::channel());
    thread::Builder::new().spawn(move || sender.send(io::stdout().write_all(&bytes)))?;
    loop {
        match outcome.recv_timeout(backlog::GRACE_AFTER_SIGNAL) {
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

/// Draws the progress bar over the previous one, unless other output is still being written. It
/// uses only a carriage return, which even the simplest terminal understands.
pub fn draw_bar(line: &str) {
    if backlog::is_empty() {
        IS_BAR_SHOWN.store(true, Relaxed);
        backlog::push(format!("\r{line:<0$.0$}", COLUMNS - 1).into());
    }
}

fn erase_bar() {
    if IS_BAR_SHOWN.swap(false, Relaxed) {
        backlog::push(format!("\r{:1$}\r", "", COLUMNS - 1).into());
    }
}

fn for_display(line: &str, is_terminal: bool) -> String {
    let line = text::loggable(line);
    if is_terminal {
        let indent = line.len() - line.trim_start_matches(' ').len();
        text::wrap(&line, "", &" ".repeat(indent.max(2)))
    } else {
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folded_line_keeps_its_indent() {
        for (first, next) in [("", "  "), ("        ", "        ")] {
            let line = format!("{first}{}", "word ".repeat(20).trim_end());
            let folded = for_display(&line, true);
            assert!(folded.starts_with(&format!("{first}word")), "{folded}");
            assert!(folded.contains(&format!("\n{next}word")), "{folded}");
        }
    }
}
