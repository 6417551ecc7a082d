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

pub fn check(board: &Board, notes: &mut Notes) {
    if let Ok(env) = board.store().and_then(|store| store.read())
        && notes.require(check_fallback(&env), SCRIPT).is_some()
    {
        match &gaps(&env, &board.config.env.slot_variable)[..] {
            [] => notes.fine("altbootcmd switches the slot, clears the flag and saves"),
            gaps => gaps.iter().for_each(|gap| notes.warn(gap, SCRIPT)),
        }
    }

    let setting = text::read_file(&board.host.path("/proc/sys/kernel/panic")).ok();
    let cmdline = board.host.cmdline();
    let argument = cmdline
        .split_whitespace()
        .rev()
        .find_map(|word| word.strip_prefix("panic="));
    let fix = "add panic=5 to the kernel command line";
    match argument.or(setting.as_deref().map(str::trim)) {
        Some("0") => notes.fail(
            "a kernel panic would hang the board, and count no boot",
            fix,
        ),
        Some(_) => notes.fine("a kernel panic resets the board"),
        None => notes.warn("nothing shows that a kernel panic resets the board", fix),
    }
    match board.host.path("/dev/watchdog").exists() {
        true => notes.fine("there is a watchdog"),
        false => notes.warn(
            "there is no /dev/watchdog, so an image that hangs would not fall back",
            "start the watchdog in U-Boot (ab_watchdog), and feed it from Linux",
        ),
    }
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
