//! An imitation of board/common/boot.cmd, over the variables of the A/B state.
//!
//! The model, the crash harness and the scenarios all boot through it. It shares no code with
//! slotup, and the scenarios in `qemu::stock` hold it to the real script on the real U-Boot.

use super::bootloader::{Faults, Variables, is_good, is_whole};

/// A slot is left after this many boots in a row that have not reached slotup.
const MOST_BOOTS: u8 = 10;

/// What the boot counter says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Counter {
    pub slot: &'static str,
    pub is_trial: bool,
    pub boots: u8,
}

/// What the script does between one reset and the next.
pub struct Boot {
    /// Each counter that was saved, in order.
    pub saves: Vec<Counter>,
    /// The slot whose kernel starts, and whether that is a trial. It is `None` if none starts.
    pub started: Option<(&'static str, bool)>,
}

/// Runs the script once, with this valid `state` and the `counter` that builds on it.
pub fn boot(state: &Variables, counter: Option<Counter>, faults: Faults) -> Boot {
    let number = |name| state.get(name).and_then(|it| it.parse::<u8>().ok());
    let other = |slot| if slot == "a" { "b" } else { "a" };
    let (good, whole) = (|slot| is_good(state, slot), |slot| is_whole(state, slot));
    let first_boot = |slot, is_trial| Counter {
        slot,
        is_trial,
        boots: 1,
    };

    let is_trial = number("upgrade_available").is_some_and(|flag| flag != 0);
    let mut now = counter.unwrap_or(Counter {
        slot: other(if state["slot"] == "b" { "a" } else { "b" }),
        is_trial,
        boots: number("bootcount").filter(|_| is_trial).unwrap_or(0),
    });
    now.boots = now.boots.min(MOST_BOOTS) + 1;
    let limit = number("bootlimit").filter(|&it| it != 0).unwrap_or(3);
    if now.is_trial && now.boots > limit.min(MOST_BOOTS) {
        let fallback = Some(other(now.slot)).filter(|&slot| whole(slot));
        now = first_boot(fallback.unwrap_or(now.slot), false);
    } else if !now.is_trial && now.boots > MOST_BOOTS && good(other(now.slot)) {
        now = first_boot(other(now.slot), true);
    }
    if !good(now.slot) && good(other(now.slot)) {
        now = match (faults.read_only, now.is_trial) {
            (true, _) => first_boot(other(now.slot), false),
            (false, false) => first_boot(now.slot, true),
            (false, true) => now,
        };
    }

    let mut saves = Vec::from_iter((!faults.read_only).then_some(now));
    let (chosen, spare) = (now.slot, other(now.slot));
    let loads = |slot| !faults.unloadable.contains(slot);
    let mut started = loads(chosen).then_some((chosen, now.is_trial));
    if started.is_none() && whole(spare) {
        if faults.read_only {
            started = loads(spare).then_some((spare, false));
        } else if !now.is_trial {
            saves.push(match good(chosen) && !good(spare) {
                true => first_boot(chosen, true),
                false => Counter {
                    boots: 0,
                    ..first_boot(spare, true)
                },
            });
        }
    }
    Boot { saves, started }
}
