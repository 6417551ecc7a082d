//! Checks the slots and their state, the keys, the logins, the reboot command and the clock.

use std::os::unix::fs::MetadataExt;

use bytesize::ByteSize;

use super::notes::Notes;
use crate::board::Board;
use crate::boot::Situation;
use crate::host::{clock, program};
use crate::install::Keys;
use crate::net;
use crate::slot::{Device, Slot};

/// Checks that both slots exist and overlap nothing, and that the spare slot can be written.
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
                "unmount the spare slot, make it writable, and run slotup as root",
            ),
            _ => notes.fine(format!(
                "slot {slot} is {}, {}{}",
                device.path().display(),
                ByteSize(device.size()),
                if is_running { ", running" } else { "" }
            )),
        }
    }
    if let Some(running) = running {
        further_parts(board, running, notes);
    }
}

/// Checks that the spare slot could take an image with the same parts as the `running` one.
fn further_parts(board: &Board, running: Slot, notes: &mut Notes) {
    let spare = running.other();
    let Ok(state) = board.store.read() else {
        return;
    };
    let Some(parts) = state.running_record().map(|it| &it.parts) else {
        return;
    };
    if parts.is_empty() {
        return;
    }
    let fix = format!("make sure that each partition NAME.{spare} exists, and is not mounted");
    let devices = notes.require(board.devices_to_write(spare, parts), &fix);
    for (part, path) in parts.iter().zip(devices.iter().flat_map(|it| &it.others)) {
        if notes.require(Device::check_writable(path), &fix).is_some() {
            let (name, path) = (&part.name, path.display());
            notes.fine(format!("the part {name} of slot {spare} is {path}"));
        }
    }
}

/// Checks that the board's situation allows an update, and that the running version is known.
pub fn state(board: &Board, notes: &mut Notes) {
    // If the environment cannot be read, the check `environment` has reported that already.
    let Ok(state) = board.store.read() else {
        return;
    };
    match state.situation() {
        Situation::Rescue => {
            let fix = "on a rescue system, use `slotup install --slot`; otherwise put \
                       slotup.slot=a or slotup.slot=b on the kernel command line";
            return notes.fail(state.describe(), fix);
        }
        Situation::Unconfirmed => notes.fail(
            state.describe(),
            "to keep the running slot, run `slotup confirm --force`",
        ),
        Situation::BootloaderIgnored => notes.fail(
            state.describe(),
            "follow the fixes for `bootloader` above, and run `slotup rollback` to disarm the slot",
        ),
        _ if state.hold => notes.warn("the hold is on", "to allow updates, run `slotup hold off`"),
        _ => notes.fine(state.describe()),
    }
    if state.running_version().is_none() {
        notes.fail(
            "the running version is unknown",
            "put IMAGE_VERSION=X.Y.Z in the image's /etc/os-release",
        );
    }
}

/// Checks that the keys for verifying signatures can be read, and warns if there are none.
pub fn keys(board: &Board, notes: &mut Notes) {
    let fix = "keep only Ed25519 public keys in PEM format in that folder";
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

/// Checks the logins in `download.auth`. It reports nothing on a board that has none.
pub fn logins(board: &Board, notes: &mut Notes) {
    let fix = "write the file with `oras login --registry-config FILE HOST`";
    let Some(logins) = notes.require(net::logins(&board.config.download), fix) else {
        return;
    };
    for problem in logins.entries().flatten() {
        notes.warn(format!("in download.auth, {problem}"), fix);
    }
    let file = board.config.download.auth.as_ref();
    if file.is_some_and(|path| path.metadata().is_ok_and(|it| it.mode() & 0o004 != 0)) {
        notes.warn(
            "every user can read download.auth",
            "run `chmod 600` on that file",
        );
    }
    match logins.entries().filter(Option::is_none).count() {
        0 => {}
        count => notes.fine(format!("logins in download.auth: {count}")),
    }
}

/// Checks that the program of `rebootCommand` exists.
pub fn reboot(board: &Board, notes: &mut Notes) {
    let program = board
        .config
        .reboot_command
        .as_ref()
        .map_or("reboot", |words| &words[0]);
    match program::is_on_path(program) {
        true => notes.fine(format!("slotup reboots the board with `{program}`")),
        false => notes.warn(
            format!("there is no `{program}`, so slotup would reboot without an orderly shutdown"),
            "correct `rebootCommand` in /etc/slotup/config.yaml",
        ),
    }
}

/// Checks that the wall clock has been set.
pub fn clock(_: &Board, notes: &mut Notes) {
    let text = clock::timestamp();
    match clock::now() {
        None => notes.fail(
            format!("the clock says {text}, so no certificate is valid yet"),
            "start NTP, or set the clock with `date -s 'YYYY-MM-DD hh:mm'`",
        ),
        Some(_) => notes.fine(text),
    }
}
