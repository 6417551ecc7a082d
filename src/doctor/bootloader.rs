//! Tells from this boot's evidence whether the bootloader reads the A/B state and counts boots.

use super::notes::Notes;
use crate::board::Board;
use crate::boot::{Evidence, Situation, mistyped, script};
use crate::uboot::Env;

const WATCH_THE_BOOT: &str = "reboot, and read the lines before `slotup:` on the serial console";

/// Reports what the boot script has said on the kernel command line.
pub fn check(board: &Board, notes: &mut Notes) {
    let evidence = Evidence::parse(&board.host.cmdline());
    // If the environment cannot be read, or no slot runs, other checks report that.
    let env = board.store.environment().and_then(|store| store.read());
    let (Ok(env), Some(_)) = (env, board.boot.running) else {
        return;
    };
    if board.store.is_in_state_partition() {
        boot_scr(evidence, notes);
        own_arguments(&board.host.cmdline(), notes);
    } else if evidence.is_from_boot_scr() {
        notes.fail(
            "boot.scr has started this kernel, and it does not read the environment that slotup uses",
            "remove env.config from /etc/slotup/config.yaml",
        );
    } else {
        stored_script(board, &env, evidence, notes);
    }
    if let Some(clone) = board.layout.clone_of_disk(board.host.is_simulated()) {
        notes.fail(
            format!(
                "{} has the same partition UUIDs as the slots' disk, so U-Boot and Linux may each \
                 use another disk",
                clone.display()
            ),
            "unplug the disk that the board is not meant to boot from, or erase its table with \
             `wipefs --all`",
        );
    }
}

fn boot_scr(evidence: Evidence, notes: &mut Notes) {
    match (evidence.has_read_state, evidence.boots) {
        (_, None) => notes.fail(
            "slotup's boot.scr has not started this kernel, so no update could boot",
            "mount the partition `boot`, and remove any extlinux.conf or boot.scr.uimg from it. If \
             U-Boot has a bootcmd of its own, make that run boot.scr",
        ),
        (Some(false) | None, _) => notes.fail(
            "boot.scr could not read the A/B state in this boot",
            &format!("{WATCH_THE_BOOT}; U-Boot needs the commands `itest` and `env import`"),
        ),
        (_, Some(0)) => notes.fail(
            "boot.scr could not store its count in this boot, so it would start no new image",
            &format!("check that the medium is not write-protected; {WATCH_THE_BOOT}"),
        ),
        _ => notes.fine("boot.scr has read the A/B state, and has counted this boot"),
    }
}

/// Checks `ab_args`, which comes last on the command line. Only `slotup disk` reads the `boot.env`
/// of an image, so no other check sees that of an update.
fn own_arguments(cmdline: &str, notes: &mut Notes) {
    let last = cmdline.split_once("slotup.watchdog=");
    let arguments = last.and_then(|(_, rest)| rest.split_once(' '));
    if arguments.is_some_and(|(_, it)| mistyped::check_typed_value("", it.as_bytes()).is_err()) {
        notes.warn(
            "ab_args is in quotes or holds pasted characters, so Linux has misread it",
            "retype it in the image's boot.env, without quotes around the value",
        );
    }
}

fn stored_script(board: &Board, env: &Env, evidence: Evidence, notes: &mut Notes) {
    const STORE_A_RECORD: &str = "store a slot record with `slotup hold on; slotup hold off`, \
                                  reboot, and run `slotup doctor` again. If this stays, correct \
                                  fw_env.config by what `env info` says at U-Boot's prompt";
    const GET_EVIDENCE: &str = "store the current boot script with `slotup env import \
                                /etc/slotup/uboot.env`, and reboot. If the board has to keep its \
                                script, run `slotup doctor` during the trial of its next update";
    let is_trial = board
        .store
        .read()
        .is_ok_and(|it| it.situation() == Situation::Trial);
    let is_counted = env.get("bootcount").is_some_and(|count| count != b"0");
    match evidence.has_read_state {
        // A count that is stored here shows both things at once, whatever the script.
        _ if is_trial && is_counted => {
            return notes.fine("U-Boot has read this environment, and has counted this boot");
        }
        _ if is_trial => {
            return notes.fail(
                "nothing has counted this boot of the trial, so a bad image would be tried for ever",
                "store the current boot script with `slotup env import /etc/slotup/uboot.env`, and \
                 check that `saveenv` works at U-Boot's prompt",
            );
        }
        Some(true) => notes.fine("U-Boot has read the slot records in this boot"),
        Some(false) => notes.warn(
            "U-Boot has seen no slot record in this boot, so nothing shows that it reads this \
             environment",
            STORE_A_RECORD,
        ),
        None => notes.warn(
            "nothing in this boot shows that U-Boot reads this environment",
            GET_EVIDENCE,
        ),
    }
    match evidence.script >= Some(script::FIRST_THAT_COUNTS) {
        true => notes.fine("the script that has started this kernel counts boots by itself"),
        false => notes.warn(
            "nothing in this boot shows that U-Boot counts boots",
            GET_EVIDENCE,
        ),
    }
}
