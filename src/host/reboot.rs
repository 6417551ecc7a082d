//! Reboots the board. slotup first asks for an orderly shutdown, and uses force if that fails.

use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};
use nix::sys::reboot::RebootMode;

use super::{Host, process};
use crate::config::Config;
use crate::text::Span;
use crate::wait::{self, Deadline};

const DEFAULT_TIMEOUT: Span = Span::seconds(5 * 60);

/// Runs `rebootCommand`, and reboots by force if it fails or if the board is still up after
/// `rebootTimeout`. On a real board this returns `Ok` only when the shutdown signals slotup. Under
/// `--root` it runs only a configured command, and never uses force.
pub fn reboot(host: &Host, config: &Config) -> Result<()> {
    let timeout = config.reboot_timeout.unwrap_or(DEFAULT_TIMEOUT).0;
    let deadline = Deadline::after(timeout);
    let asked = match (&config.reboot_command, host.is_simulated()) {
        (Some(words), _) => run_reboot_command(words, timeout),
        (None, false) => run_reboot_command(&["reboot".into()], timeout),
        (None, true) => {
            info!("not rebooting: under --root only a configured rebootCommand runs");
            Ok(())
        }
    };
    if host.is_simulated() {
        return asked;
    }
    match asked.and_then(|()| wait::sleep(deadline.left())) {
        _ if wait::is_cancelled() => return Ok(()),
        Ok(()) => warn!("still running after rebootCommand; rebooting by force"),
        Err(error) => warn!("{error:#}; rebooting by force"),
    }
    reboot_by_force()
}

fn run_reboot_command(words: &[String], limit: Duration) -> Result<()> {
    let (program, arguments) = words.split_first().context("rebootCommand is empty")?;
    let mut command = Command::new(program);
    command.args(arguments);
    process::run("rebootCommand", command, limit, process::last_line)
}

fn reboot_by_force() -> Result<()> {
    // The sync runs on another thread, because a dead network mount can block it for ever.
    let (done, synced) = mpsc::channel();
    thread::spawn(move || {
        rustix::fs::sync();
        done.send(())
    });
    let _ = synced.recv_timeout(Duration::from_secs(30));
    let Err(error) = nix::sys::reboot::reboot(RebootMode::RB_AUTOBOOT);
    Err(error).context("cannot reboot")
}
