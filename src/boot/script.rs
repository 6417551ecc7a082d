//! What can be told of the stored boot script by reading it.

use std::collections::BTreeSet;

use super::hush;
use crate::uboot::Env;

/// `ab_version` in board/common/boot.env. The first script had none.
pub const VERSION: u32 = 2;

/// What board/common/boot.env leaves to the board's own file, and cannot boot without.
pub const FROM_THE_BOARD: [&str; 5] = ["ab_disk", "ab_part_a", "ab_part_b", "ab_load", "ab_start"];

/// It runs this only if the board has set it.
const OPTIONAL: &str = "ab_root";

/// The script boots without this, after U-Boot has printed an error.
pub const WATCHDOG: &str = "ab_watchdog";

/// Whether `altbootcmd` is that of board/common/boot.env, in any version.
pub fn is_ours(env: &Env) -> bool {
    words(env, "altbootcmd")
        .iter()
        .any(|word| word == "ab_other")
}

/// On a Mono Gateway this environment has the A/B state, and the firmware's has
/// the script.
pub fn is_elsewhere(env: &Env) -> bool {
    is_ours(env) && env.get("ab_other").is_none() && env.get("ab_boot").is_none()
}

pub fn version(env: &Env) -> Option<u32> {
    let script = str::from_utf8(env.get("ab_boot")?).ok()?;
    let rest = script.split_once("ab_version=")?.1;
    rest.split(';').next()?.parse().ok()
}

/// The variables that a boot or a fallback would `run`, and that are not set.
pub fn undefined(env: &Env) -> BTreeSet<String> {
    let mut names = hush::reached(env, "bootcmd", "");
    names.extend(hush::reached(env, "altbootcmd", ""));
    names.retain(|name| env.get(name).is_none() && name != OPTIONAL);
    names
}

/// The variables of [`FROM_THE_BOARD`] that our own script would need here, and does not have.
pub fn missing_from_the_board(env: &Env) -> Vec<&'static str> {
    let is_missing = |name: &&str| env.get("ab_boot").is_some() && env.get(name).is_none();
    FROM_THE_BOARD.into_iter().filter(is_missing).collect()
}

/// Whether a boot looks at this variable.
pub fn reads(env: &Env, variable: &str) -> bool {
    words(env, "bootcmd").iter().any(|word| word == variable)
}

/// The parts of our own script that are missing, as from a file that was cut short.
pub fn missing_parts(env: &Env) -> Vec<String> {
    let is_part = |name: &String| {
        name.starts_with("ab_") && name != WATCHDOG && !FROM_THE_BOARD.contains(&&**name)
    };
    match version(env) {
        Some(_) => undefined(env).into_iter().filter(is_part).collect(),
        None => Vec::new(),
    }
}

/// The words of a variable, and of all that it names.
pub fn words(env: &Env, name: &str) -> Vec<String> {
    let mut names = vec![name.to_owned()];
    let mut words = Vec::new();
    let mut next = 0;
    while let Some(name) = names.get(next) {
        let value = String::from_utf8_lossy(env.get(name).unwrap_or_default());
        for word in value
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
        {
            words.push(word.into());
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
    fn the_shipped_script_is_current_and_whole_and_none_that_is_cut_short_is() {
        let (outdated, shipped) = (
            include_str!("../../tests/released/4840c94/boot.env"),
            include_str!("../../board/common/boot.env"),
        );
        for (end, _) in shipped.match_indices('\n') {
            let env = Env::from_text(&format!("{outdated}{}", &shipped[..end])).unwrap();
            let seems_current = version(&env) == Some(VERSION) && missing_parts(&env).is_empty();
            assert_eq!(seems_current, end + 1 == shipped.len(), "{end}");
        }
    }
}
