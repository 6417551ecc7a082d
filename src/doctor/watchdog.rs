//! Tells from the kernel whether a watchdog runs.

use super::notes::Notes;
use crate::board::Board;
use crate::boot::Evidence;
use crate::host::visible_files;
use crate::text;

const FEED: &str = "start a program that feeds it: `watchdog /dev/watchdog` with BusyBox, or \
                    RuntimeWatchdogSec=30 in /etc/systemd/system.conf; then add that to the image";

/// Checks that a watchdog runs now, and that it also covers the start of the kernel.
pub fn check(board: &Board, notes: &mut Notes) {
    let folders = visible_files(&board.host.path("/sys/class/watchdog")).unwrap_or_default();
    // Each watchdog has a name, and a state if the kernel tells it.
    let mut watchdogs = Vec::new();
    for folder in folders {
        let read = |name| Some(text::read_file(&folder.join(name)).ok()?.trim().to_owned());
        let name = read("identity").unwrap_or_else(|| folder.display().to_string());
        watchdogs.extend(read("state").map(|state| (name, state)));
    }
    match watchdogs.iter().find(|(_, state)| state == "active") {
        Some((name, _)) => notes.fine(format!("the watchdog {name} runs")),
        None if !watchdogs.is_empty() => {
            let text = "no program feeds a watchdog, so an image that hangs would not fall back";
            return notes.warn(text, FEED);
        }
        None if board.host.path("/dev/watchdog").exists() => {
            let text = "the kernel does not tell whether the watchdog runs";
            let fix = "stop the program that feeds it with `kill -STOP`, and see whether the board \
                       resets; a kernel with CONFIG_WATCHDOG_SYSFS would tell";
            return notes.warn(text, fix);
        }
        None => {
            let text = "there is no watchdog, so an image that hangs would not fall back";
            let fix = format!("load the board's driver with `modprobe`, and {FEED}");
            return notes.warn(text, &fix);
        }
    }
    if Evidence::parse(&board.host.cmdline()).has_started_watchdog == Some(false) {
        notes.warn(
            "the boot script has not started the watchdog, so a kernel that hangs early may not \
             fall back",
            "if `wdt list` at U-Boot's prompt shows a device, add the line `ab_watchdog=wdt dev \
             NAME && wdt start 60000` to board.env on the partition `boot`",
        );
    }
}
