//! Whether `altbootcmd`, which U-Boot runs past the boot limit, leads to the other slot.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{hush, script};
use crate::fault::fail;
use crate::uboot::Env;

/// Fails unless `altbootcmd` can be seen to choose either slot before it boots. What a script
/// in another file would do cannot be seen, and so does not count.
pub fn check_way_back(env: &Env, slot_variable: &str) -> Result<()> {
    const CURE: &str = "`slotup env import` a file with boot.env and the board's variables";
    if env.get("altbootcmd").is_none() {
        fail!(
            NoFallback,
            "the environment has no `altbootcmd`, so U-Boot would stop at its prompt rather \
             than fall back; {CURE}"
        );
    }
    if let missing @ [_, ..] = &script::missing_parts(env)[..] {
        fail!(
            NoFallback,
            "the boot script lacks {}; {CURE}",
            missing.join(", ")
        );
    }
    let mut reader = Reader {
        env,
        slot_variable,
        ordinary_boot: hush::reached(env, "bootcmd", "altbootcmd"),
        seen: BTreeSet::new(),
        open_conditions: 0,
        has_booted: false,
        values: Vec::new(),
    };
    reader.follow("altbootcmd", 0);
    let can_choose = |slot: &str| {
        let mut values = reader.values.iter();
        values.any(|value| value == slot || value.contains('$'))
    };
    if !(can_choose("a") && can_choose("b")) {
        fail!(
            NoFallback,
            "`altbootcmd` does not set `{slot_variable}` to the other slot before it boots, so an \
             image that does not start would be tried for ever; {CURE}"
        );
    }
    Ok(())
}

/// No real script nests `run` this deeply.
const DEEPEST: usize = 32;

/// Follows the commands of `altbootcmd` in their order.
struct Reader<'a> {
    env: &'a Env,
    slot_variable: &'a str,
    /// The variables that `bootcmd` runs.
    ordinary_boot: BTreeSet<String>,
    seen: BTreeSet<String>,
    open_conditions: usize,
    /// A boot has begun outside any `if`, so no later command is reached.
    has_booted: bool,
    /// What the slot variable is set to.
    values: Vec<String>,
}

impl Reader<'_> {
    fn follow(&mut self, name: &str, depth: usize) {
        if self.begins_ordinary_boot(name) {
            self.has_booted |= self.open_conditions == 0;
            return;
        }
        if depth > DEEPEST || !self.seen.insert(name.into()) {
            return;
        }
        for command in hush::commands(self.env, name) {
            let words = hush::without_keywords(&command);
            let keywords = &command[..command.len() - words.len()];
            self.open_conditions += keywords.iter().filter(|word| *word == "if").count();
            match words[..] {
                _ if self.has_booted => return,
                ["fi", ..] => self.open_conditions = self.open_conditions.saturating_sub(1),
                ["run", ref names @ ..] => {
                    for (name, slot) in names.iter().flat_map(|it| [(it, "a"), (it, "b")]) {
                        self.follow(&self.with_slot(name, slot), depth + 1);
                    }
                }
                ["setenv", .., variable, value] | ["env", "set", .., variable, value]
                    // To set the variable to its own value switches nothing.
                    if variable == self.slot_variable && !self.with_slot(value, "").is_empty() =>
                {
                    self.values.push(value.into())
                }
                _ => {}
            }
        }
    }

    /// An ordinary boot may change the slot after a load error, but not for an image that
    /// loads and then fails. So what it sets is no way back.
    fn begins_ordinary_boot(&self, name: &str) -> bool {
        let starts_kernel = |name: &String| {
            let is_start = |command: &Vec<String>| {
                let program = hush::without_keywords(command).first().copied();
                program.is_some_and(|it| {
                    it.starts_with("boot") && !it.contains('=') || it == "sysboot"
                })
            };
            name == "ab_start" || hush::commands(self.env, name).iter().any(is_start)
        };
        name == "bootcmd"
            || self.ordinary_boot.contains(name)
                && hush::reached(self.env, name, "altbootcmd")
                    .iter()
                    .any(starts_kernel)
    }

    fn with_slot(&self, word: &str, slot: &str) -> String {
        let variable = self.slot_variable;
        word.replace(&format!("${{{variable}}}"), slot)
            .replace(&format!("${variable}"), slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIPPED: &str = include_str!("../../board/common/boot.env");

    fn has_way_back(text: &str) -> bool {
        check_way_back(&Env::from_text(text).unwrap(), "slot").is_ok()
    }

    #[test]
    fn the_shipped_scripts_have_a_way_back() {
        let gateway = include_str!("../../board/mono-gateway/state.env");
        assert!(has_way_back(SHIPPED));
        assert!(has_way_back(&format!("{SHIPPED}{gateway}")));
        assert!(has_way_back(include_str!("../../tests/released/boot.env")));
    }

    #[test]
    fn a_way_back_has_to_choose_either_slot_before_it_boots() {
        let swap = "swap=if test ${slot} = a; then setenv slot b; else env set slot 'a'; fi";
        for (fallback, expected) in [
            ("run swap; saveenv; run bootcmd", true),
            ("run swap bootcmd", true),
            (
                "run from_${slot}\nfrom_a=setenv slot b\nfrom_b=setenv -f slot a",
                true,
            ),
            (
                "if test $slot = a; then setenv slot b; run bootcmd; fi; setenv slot a; boot",
                true,
            ),
            ("run swap\nbootcmd=run ab_boot || run swap", true),
            ("run bootcmd", false),
            ("run ab_boot", false),
            ("run bootcmd; run swap", false),
            ("setenv upgrade_available 0; saveenv; reset", false),
            ("setenv slot a; saveenv; run bootcmd", false),
            ("setenv slot ${slot}; saveenv; run bootcmd", false),
            ("setenv side b; echo setenv slot b", false),
            ("run absent", false),
            ("run altbootcmd", false),
            ("load mmc 0 0 other.scr && source 0", false),
        ] {
            let text = format!("{SHIPPED}{swap}\naltbootcmd={fallback}\n");
            assert_eq!(has_way_back(&text), expected, "{fallback}");
        }
    }
}
