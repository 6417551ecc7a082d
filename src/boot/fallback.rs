//! Checks that the boot script can fall back. Past the boot limit U-Boot runs `altbootcmd`, which
//! has to boot the other slot.

use anyhow::Result;

use super::interpreter::can_switch;
use super::script;
use crate::fault::fail;
use crate::uboot::Env;

/// Checks that `altbootcmd` boots the other slot, whichever slot has failed. Only the environment
/// is inspected, so a fallback that relies on a script in another file does not pass.
pub fn check_fallback(env: &Env, slot_variable: &str) -> Result<()> {
    const ADVICE: &str = "`slotup env import` can install the boot script, from a file that \
                          holds boot.env followed by the board's own variables";
    if env.get("altbootcmd").is_none() {
        fail!(
            NoFallback,
            "the environment has no `altbootcmd`, so U-Boot would stop at its prompt rather \
             than fall back; {ADVICE}"
        );
    }
    if let missing @ [_, ..] = &script::missing_parts(env)[..] {
        fail!(
            NoFallback,
            "the boot script lacks {}; {ADVICE}",
            missing.join(", ")
        );
    }
    if !(can_switch(env, slot_variable, "a", "b") && can_switch(env, slot_variable, "b", "a")) {
        fail!(
            NoFallback,
            "`altbootcmd` does not set `{slot_variable}` to the other slot and boot that, so an \
             image that does not start would be tried for ever; {ADVICE}"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHIPPED: &str = include_str!("../../board/common/boot.env");

    fn can_fall_back(text: &str) -> bool {
        check_fallback(&Env::from_text(text).unwrap(), "slot").is_ok()
    }

    #[test]
    fn the_shipped_scripts_can_fall_back() {
        let gateway = include_str!("../../tests/released/0cba12c/gateway-state.env");
        assert!(can_fall_back(SHIPPED));
        assert!(can_fall_back(&format!("{SHIPPED}{gateway}")));
        assert!(can_fall_back(include_str!(
            "../../tests/released/4840c94/boot.env"
        )));
    }

    #[test]
    fn a_fallback_has_to_choose_the_other_slot_before_it_boots() {
        let swap = "swap=if test ${slot} = a; then setenv slot b; else env set slot 'a'; fi";
        for (fallback, expected) in [
            ("run swap; saveenv; run bootcmd", true),
            ("run swap bootcmd", true),
            (
                "run from_${slot}; boot\nfrom_a=setenv slot b\nfrom_b=setenv -f slot a",
                true,
            ),
            (
                "if test $slot = a; then setenv slot b; run bootcmd; fi; setenv slot a; boot",
                true,
            ),
            ("run swap bootcmd\nbootcmd=run ab_boot || run swap", true),
            ("run swap; saveenv; reset", true),
            (
                "test $slot = a && setenv next b || setenv next a; setenv slot $next; boot",
                true,
            ),
            ("setexpr next gsub a b; setenv slot ${next}; boot", true),
            (
                "if test x$slot != xa; then n=a; elif true; then n=b; fi; setenv slot $n; boot",
                true,
            ),
            ("run swap; saveenv", false),
            ("run swap; reset", false),
            ("run swap swap bootcmd", false),
            ("setenv slot b; setenv slot a; boot", false),
            ("setenv slot ${nowhere}; boot", false),
            (
                "if test $slot = a; then setenv slot a; else setenv slot b; fi; boot",
                false,
            ),
            (
                "if test $slot = a; then setenv slot b; fi; \
                 if test $slot = b; then setenv slot a; fi; boot",
                false,
            ),
            ("run twice\ntwice=x=$x$x; y && run twice twice", false),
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
            assert_eq!(can_fall_back(&text), expected, "{fallback}");
        }
    }
}
