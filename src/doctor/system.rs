//! The slots, the board's state, its reboot command and its clock.

use std::os::unix::fs::MetadataExt;

use bytesize::ByteSize;

use super::notes::Notes;
use crate::board::Board;
use crate::boot::Situation;
use crate::host::{clock, program};
use crate::install::Keys;
use crate::net;
use crate::slot::{Device, Slot};

pub fn slots(board: &Board, notes: &mut Notes) {
    let running = notes
        .require(
            board.layout.running(),
            "make slotup.slot= and root= name the same slot",
        )
        .flatten();
    for slot in Slot::BOTH {
        let device = board
            .check_no_overlap(slot)
            .and_then(|()| Device::open(board.layout.device(slot)?));
        let Some(device) = notes.require(device, "correct `slots` in /etc/slotup/config.yaml")
        else {
            continue;
        };
        let is_running = running == Some(slot);
        match (!is_running).then(|| Device::check_writable(device.path())) {
            Some(Err(error)) => notes.fail(
                format!("slot {slot}: {error:#}"),
                "the spare slot must be unmounted and writable, and slotup run as root",
            ),
            _ => notes.fine(format!(
                "slot {slot} is {}, {}{}",
                device.path().display(),
                ByteSize(device.size()),
                if is_running { ", running" } else { "" }
            )),
        }
    }
}

pub fn state(board: &Board, notes: &mut Notes) {
    // An unreadable environment has been noted already.
    let Ok(state) = board.store.read() else {
        return;
    };
    match state.situation() {
        Situation::Rescue => {
            let fix = "on a rescue system use `slotup install --slot`; otherwise put slotup.slot=a or b \
                       on the kernel command line";
            return notes.fail(state.describe(), fix);
        }
        Situation::Unconfirmed => {
            notes.fail(state.describe(), "`slotup confirm --force` keeps this slot")
        }
        Situation::BootloaderIgnored => notes.fail(
            state.describe(),
            "check that U-Boot reads this environment, and that bootcmd follows the slot variable",
        ),
        _ if state.hold => notes.warn("the hold is on", "`slotup hold off`"),
        _ => notes.fine(state.describe()),
    }
    if state.running_version().is_none() {
        notes.fail(
            "the running version is unknown",
            "put IMAGE_VERSION=X.Y.Z in the image's /etc/os-release",
        );
    }
}

pub fn keys(board: &Board, notes: &mut Notes) {
    let fix = "keep only Ed25519 public keys in PEM in that folder";
    let Some(Keys { folder, keys }) = notes.require(Keys::of(board), fix) else {
        return;
    };
    let folder = folder.display();
    match keys.len() {
        0 => notes.warn(
            format!("{folder} holds no key, so unsigned images are installed"),
            "put the vendor's public key there, in every image",
        ),
        count => notes.fine(format!(
            "images have to be signed; keys in {folder}: {count}"
        )),
    }
}

/// Says nothing on a board that has no credentials.
pub fn logins(board: &Board, notes: &mut Notes) {
    let fix = "write the file with `oras login --registry-config FILE HOST`";
    let Some(logins) = notes.require(net::logins(&board.config.download), fix) else {
        return;
    };
    for flaw in logins.entries().flatten() {
        notes.warn(format!("in download.auth, {flaw}"), fix);
    }
    let file = board.config.download.auth.as_ref();
    if file.is_some_and(|path| path.metadata().is_ok_and(|it| it.mode() & 0o004 != 0)) {
        notes.warn("every user can read download.auth", "`chmod 600` it");
    }
    match logins.entries().filter(Option::is_none).count() {
        0 => {}
        count => notes.fine(format!("logins in download.auth: {count}")),
    }
}

pub fn reboot(board: &Board, notes: &mut Notes) {
    let program = board
        .config
        .reboot_command
        .as_ref()
        .map_or("reboot", |words| &words[0]);
    match program::is_on_path(program) {
        true => notes.fine(format!("reboots by `{program}`")),
        false => notes.warn(
            format!("there is no `{program}`, so a reboot would not shut down in order"),
            "correct `rebootCommand` in /etc/slotup/config.yaml",
        ),
    }
}

pub fn clock(_: &Board, notes: &mut Notes) {
    let text = clock::timestamp();
    match clock::now() {
        None => notes.fail(
            format!("it says {text}, so no certificate is valid yet"),
            "start NTP, or: date -s 'YYYY-MM-DD hh:mm'",
        ),
        Some(_) => notes.fine(text),
    }
}
