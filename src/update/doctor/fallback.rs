//! Whether a dead image would lead back to the old one.
//!
//! U-Boot's script is only read here, not run, so what seems to be missing
//! from it is a warning: it may be done in a file that the script loads.

use super::Notes;
use crate::text;
use crate::uboot::Env;
use crate::update::Board;
use crate::update::board::check_fallback;

const SCRIPT: &str = "take the boot script from board/common/boot.env";

/// `ab_version` in board/common/boot.env. The first script had none.
const SCRIPT_VERSION: u32 = 2;

pub fn check(board: &Board, notes: &mut Notes) {
    let cmdline = board.host.cmdline();
    let argument = |key: &str| {
        let mut words = cmdline.split_whitespace().rev();
        words.find_map(|word| word.strip_prefix(key))
    };
    if let Ok(env) = board.store().and_then(|store| store.read())
        && notes.require(check_fallback(&env), SCRIPT).is_some()
    {
        script(board, &env, argument("slotup.script="), notes);
    }

    let setting = text::read_file(&board.host.path("/proc/sys/kernel/panic")).ok();
    let fix = "add panic=5 to the kernel command line";
    match argument("panic=").or(setting.as_deref().map(str::trim)) {
        Some("0") => notes.fail(
            "a kernel panic would hang the board, and count no boot",
            fix,
        ),
        Some(_) => notes.fine("a kernel panic resets the board"),
        None => notes.warn("nothing shows that a kernel panic resets the board", fix),
    }
    watchdog(board, notes);
}

/// `booted` is the version of the script that started this kernel.
fn script(board: &Board, env: &Env, booted: Option<&str>, notes: &mut Notes) {
    const OUTDATED: &str = "the boot script is outdated: after a load error it can leave the \
                            board retrying a slot that never worked";
    let is_outdated =
        |version: Option<&str>| version.and_then(|text| text.parse().ok()) < Some(SCRIPT_VERSION);
    let is_ours = expand(env, "altbootcmd").contains(" ab_other ");
    // On a Mono Gateway this environment has the A/B state, and the firmware's
    // has the script.
    let is_elsewhere = is_ours && env.get("ab_other").is_none();
    if is_elsewhere {
        return match is_outdated(booted) {
            true => notes.warn(
                OUTDATED,
                "it is in the firmware's environment: run this release's `provision FILE`, which \
                 does `slotup env import` there. This check passes after the next boot",
            ),
            false => notes.fine("a current boot script started this kernel"),
        };
    }
    if is_ours && is_outdated(stored_version(env)) {
        notes.warn(
            OUTDATED,
            "`slotup env import FILE`, with this release's boot.env followed by the board's own \
             variables; an image usually has that as /etc/slotup/uboot.env",
        );
    }
    match &gaps(env, &board.config.env.slot_variable)[..] {
        [] => notes.fine("altbootcmd switches the slot, clears the flag and saves"),
        gaps => gaps.iter().for_each(|gap| notes.warn(gap, SCRIPT)),
    }
}

fn stored_version(env: &Env) -> Option<&str> {
    let script = str::from_utf8(env.get("ab_boot")?).ok()?;
    script.split_once("ab_version=")?.1.split(';').next()
}

fn watchdog(board: &Board, notes: &mut Notes) {
    let state = text::read_file(&board.host.path("/sys/class/watchdog/watchdog0/state"));
    let fault = match board.host.path("/dev/watchdog").exists() {
        false => "there is no /dev/watchdog",
        true if state.is_ok_and(|state| state.trim() == "inactive") => {
            "no program has opened /dev/watchdog"
        }
        true => return notes.fine("there is a watchdog"),
    };
    notes.warn(
        format!("{fault}, so an image that hangs would not fall back"),
        "start the watchdog in U-Boot (ab_watchdog), and feed it from Linux",
    );
}

fn gaps(env: &Env, slot: &str) -> Vec<String> {
    let (boot, fallback) = (expand(env, "bootcmd"), expand(env, "altbootcmd"));
    let has =
        |script: &str, phrases: &[String]| phrases.iter().any(|phrase| script.contains(phrase));
    let sets = |name: &str| ["setenv", "env set"].map(|verb| format!(" {verb} {name} "));
    let saves = [" saveenv ", " env save ", " mmc write "].map(String::from);
    let needs = [
        (
            has(&boot, &[format!(" {slot} ")]),
            format!("bootcmd does not seem to read `{slot}`"),
        ),
        (
            has(&fallback, &sets(slot)),
            format!("altbootcmd does not seem to set `{slot}`"),
        ),
        (
            has(&fallback, &sets("upgrade_available")),
            "altbootcmd does not seem to clear upgrade_available".into(),
        ),
        (
            has(&fallback, &saves),
            "altbootcmd does not seem to save the environment".into(),
        ),
    ];
    needs
        .into_iter()
        .filter(|(is_met, _)| !is_met)
        .map(|(_, gap)| gap)
        .collect()
}

/// The words of a variable and of all that it names, each between spaces.
fn expand(env: &Env, name: &str) -> String {
    let mut names = vec![name.to_owned()];
    let mut words = String::from(" ");
    let mut next = 0;
    while let Some(value) = names
        .get(next)
        .map(|name| env.get(name).unwrap_or_default())
    {
        let value = String::from_utf8_lossy(value);
        for word in value
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
        {
            words += &format!("{word} ");
            if env.get(word).is_some() && !names.iter().any(|name| name == word) {
                names.push(word.into());
            }
        }
        next += 1;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_script_has_no_gap_and_a_hasty_one_has() {
        let shipped = Env::from_text(include_str!("../../../board/common/boot.env")).unwrap();
        assert_eq!(gaps(&shipped, "slot"), [""; 0]);
        let version = SCRIPT_VERSION.to_string();
        assert_eq!(stored_version(&shipped), Some(&*version));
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
