//! Inspects the boot script that is stored in the environment, without running it.
//!
//! The *shipped script* is the one in board/common/boot.env. A board may have its own instead.

use std::collections::BTreeSet;

use super::hush;
use crate::uboot::Env;

/// The first version of the shipped script that counts boots where U-Boot does not. The script
/// assigns its version to `ab_version`.
pub const FIRST_THAT_COUNTS: u32 = 3;

/// The first version that does not strand a board after a load error.
pub const FIRST_THAT_RESCUES: u32 = 2;

/// The variables that the shipped script cannot boot without, and that the board's own file has to
/// set.
pub const FROM_THE_BOARD: [&str; 5] = ["ab_disk", "ab_part_a", "ab_part_b", "ab_load", "ab_start"];

/// The variable that the shipped script runs only if the board has set it.
const OPTIONAL_ROOT: &str = "ab_root";

/// The variable that starts the watchdog. If it is not set, U-Boot prints an error, but the shipped
/// script still boots.
pub const WATCHDOG: &str = "ab_watchdog";

/// Whether `altbootcmd` is that of the shipped script, in any version.
pub fn is_shipped(env: &Env) -> bool {
    words(env, "altbootcmd")
        .iter()
        .any(|word| word == "ab_other")
}

/// Whether this environment calls the shipped script without holding it. On a Mono Gateway that
/// was set up with `state.env`, this environment has the A/B state, and the firmware's environment
/// has the script.
pub fn is_elsewhere(env: &Env) -> bool {
    is_shipped(env) && env.get("ab_other").is_none() && env.get("ab_boot").is_none()
}

/// Returns the version of the shipped script in `env`. Returns `None` if that script is not there,
/// or is the first one, which had no version.
pub fn version(env: &Env) -> Option<u32> {
    let script = str::from_utf8(env.get("ab_boot")?).ok()?;
    let rest = script.split_once("ab_version=")?.1;
    rest.split(';').next()?.parse().ok()
}

/// Returns the variables that a boot or a fallback would `run`, but that are not set.
pub fn undefined(env: &Env) -> BTreeSet<String> {
    let mut names = hush::reachable(env, "bootcmd", "");
    names.extend(hush::reachable(env, "altbootcmd", ""));
    names.retain(|name| env.get(name).is_none() && name != OPTIONAL_ROOT);
    names
}

/// Returns the variables of [`FROM_THE_BOARD`] that are not set, if `env` holds the shipped script.
pub fn missing_from_the_board(env: &Env) -> Vec<&'static str> {
    let is_missing = |name: &&str| env.get("ab_boot").is_some() && env.get(name).is_none();
    FROM_THE_BOARD.into_iter().filter(is_missing).collect()
}

/// Whether `bootcmd` mentions `variable`, directly or through other variables.
pub fn reads(env: &Env, variable: &str) -> bool {
    words(env, "bootcmd").iter().any(|word| word == variable)
}

/// Returns the shipped script's own variables that are missing from `env`, as they are after the
/// import of a truncated file.
pub fn missing_parts(env: &Env) -> Vec<String> {
    let is_part = |name: &String| {
        name.starts_with("ab_") && name != WATCHDOG && !FROM_THE_BOARD.contains(&&**name)
    };
    match version(env) {
        Some(_) => undefined(env).into_iter().filter(is_part).collect(),
        None => Vec::new(),
    }
}

/// Returns the words in the variable `name`, and in all variables that it mentions, directly or
/// through others.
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
    fn the_shipped_script_counts_as_current_and_complete_unless_it_is_truncated() {
        let (outdated, shipped) = (
            include_str!("../../tests/released/4840c94/boot.env"),
            include_str!("../../board/common/boot.env"),
        );
        for (end, _) in shipped.match_indices('\n') {
            let env = Env::from_text(&format!("{outdated}{}", &shipped[..end])).unwrap();
            let seems_current =
                version(&env) == Some(FIRST_THAT_COUNTS) && missing_parts(&env).is_empty();
            assert_eq!(seems_current, end + 1 == shipped.len(), "{end}");
        }
    }
}
