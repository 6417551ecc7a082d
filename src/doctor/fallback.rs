//! Checks that the board would fall back to the previous image if a new one crashed.
//!
//! These checks only read the boot script, and do not run it. A script that does not switch slots
//! is a failure. Anything else that it lacks is a warning, because the board still boots.

use super::notes::Notes;
use crate::board::Board;
use crate::boot::{Evidence, check_fallback, script};
use crate::text;
use crate::uboot::Env;

/// The default of `TRIAL_LIMIT` in board/common/slotup-service, in seconds.
const DEFAULT_TRIAL_LIMIT: u64 = 1800;

const IMPORT: &str = "run `slotup env import FILE`, where FILE holds this release's boot.env followed \
                      by the board's own variables; an image usually has such a file as \
                      /etc/slotup/uboot.env";

/// Checks the stored script, the reset after a kernel panic, and the service's limit on a trial.
pub fn check(board: &Board, notes: &mut Notes) {
    let (cmdline, is_stored) = (board.host.cmdline(), !board.store.is_in_state_partition());
    let slot_variable = &board.config.env.slot_variable;
    if let Ok(env) = board.store.environment().and_then(|store| store.read())
        && is_stored
        && notes
            .require(check_fallback(&env, slot_variable), IMPORT)
            .is_some()
    {
        stored_script(board, &env, Evidence::parse(&cmdline).script, notes);
    }

    let mut words = cmdline.split_whitespace().rev();
    let argument = words.find_map(|word| word.strip_prefix("panic="));
    let setting = text::read_file(&board.host.path("/proc/sys/kernel/panic")).ok();
    let fix = match is_stored {
        true => {
            "add panic=5 to the variable that holds the kernel's arguments, with `slotup env set`"
        }
        false => {
            "remove panic= from ab_args, in board.env on the partition `boot` or in /boot/boot.env"
        }
    };
    match argument.or(setting.as_deref().map(str::trim)) {
        Some("0") => notes.fail(
            "a kernel panic would hang the board, so U-Boot could not fall back",
            fix,
        ),
        Some(_) => notes.fine("a kernel panic resets the board"),
        None => notes.warn("nothing shows that a kernel panic resets the board", fix),
    }
    trial_limit(board, notes);
}

/// Checks that the stored script is current and complete. `booted` is the version of the script
/// that started the running kernel.
fn stored_script(board: &Board, env: &Env, booted: Option<u32>, notes: &mut Notes) {
    const STRANDS: &str = "the boot script is outdated: after a load error it can leave the \
                           board retrying a slot that never worked";
    if script::is_elsewhere(env) {
        return match booted < Some(script::FIRST_THAT_RESCUES) {
            true => notes.warn(
                STRANDS,
                "it is in the firmware's environment, so run `provision FILE` with the files of \
                 slotup 0.1.0, which does `slotup env import` there. This check passes after the \
                 next boot",
            ),
            false => notes.fine("a current boot script started this kernel"),
        };
    }
    match script::version(env).unwrap_or(1) {
        _ if !script::is_shipped(env) => {}
        ..script::FIRST_THAT_RESCUES => notes.warn(STRANDS, IMPORT),
        script::FIRST_THAT_RESCUES..script::FIRST_THAT_COUNTS => notes.warn(
            "the boot script is outdated: it never falls back on a U-Boot that does not count boots",
            IMPORT,
        ),
        _ => {}
    }
    match &gaps(env, &board.config.env.slot_variable)[..] {
        [] => notes.fine(
            "altbootcmd switches the slot, clears upgrade_available and saves the environment",
        ),
        gaps => gaps.iter().for_each(|gap| notes.warn(gap, IMPORT)),
    }
}

/// Warns if slotup-service would end a trial before the health gates can decide it.
fn trial_limit(board: &Board, notes: &mut Notes) {
    let settings = text::read_file(&board.host.path("/etc/default/slotup")).unwrap_or_default();
    let limit = trial_limit_in(&settings);
    let health = &board.config.health;
    for (key, span) in [
        ("timeout", health.timeout),
        ("minUptime", health.min_uptime),
    ] {
        if let Some(limit) = limit.filter(|&limit| limit <= span.0.as_secs()) {
            notes.warn(
                format!("slotup-service ends a trial after {limit} s, before health.{key} is over"),
                "raise TRIAL_LIMIT in /etc/default/slotup",
            );
        }
    }
}

/// Returns the `TRIAL_LIMIT` that the service's `settings` lead to. They are shell code, so the
/// result is `None` if the value is not a plain number.
fn trial_limit_in(settings: &str) -> Option<u64> {
    let code = settings.lines().flat_map(|line| line.split('#').next());
    let words = code.flat_map(|line| line.split([' ', '\t', ';']));
    match words
        .rev()
        .find_map(|word| word.strip_prefix("TRIAL_LIMIT="))
    {
        Some(value) => value.trim_matches(['"', '\'']).parse().ok(),
        None => Some(DEFAULT_TRIAL_LIMIT),
    }
}

/// Returns a message for each thing that a fallback needs, and that the boot script does not seem
/// to do. `slot` is the name of the slot variable.
fn gaps(env: &Env, slot: &str) -> Vec<String> {
    let fallback = format!(" {} ", script::words(env, "altbootcmd").join(" "));
    let runs = |command: &str| fallback.contains(&format!(" {command} "));
    let sets = |name: &str| runs(&format!("setenv {name}")) || runs(&format!("env set {name}"));
    let mut gaps = Vec::new();
    if !script::reads(env, slot) {
        gaps.push(format!("bootcmd does not seem to read `{slot}`"));
    }
    if !sets("upgrade_available") {
        gaps.push("altbootcmd does not seem to clear upgrade_available".into());
    }
    if !["saveenv", "env save", "mmc write"].into_iter().any(runs) {
        gaps.push("altbootcmd does not seem to save the environment".into());
    }
    gaps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_limit_is_the_last_one_set_or_else_the_services_default() {
        let service = include_str!("../../board/common/slotup-service");
        assert!(service.contains(&format!("\nTRIAL_LIMIT={DEFAULT_TRIAL_LIMIT}\n")));
        assert_eq!(trial_limit_in("#TRIAL_LIMIT=5"), Some(DEFAULT_TRIAL_LIMIT));
        let settings = "TRIAL_LIMIT=5\nTRIAL_LIMIT='7' REBOOT_WAIT=2 # TRIAL_LIMIT=9";
        assert_eq!(trial_limit_in(settings), Some(7));
        assert_eq!(trial_limit_in("TRIAL_LIMIT=$LONG"), None);
    }

    #[test]
    fn the_shipped_script_has_no_gap_and_a_hasty_one_has() {
        let shipped = Env::from_text(include_str!("../../board/common/boot.env")).unwrap();
        assert_eq!(gaps(&shipped, "slot"), [""; 0]);
        let hasty =
            Env::from_text("bootcmd=run x\nx=load ${slot}\naltbootcmd=setenv slot a; run bootcmd")
                .unwrap();
        let gaps = gaps(&hasty, "slot").join("\n");
        assert!(
            gaps.lines().count() == 2 && gaps.contains("clear") && gaps.contains("save"),
            "{gaps}"
        );
    }
}
