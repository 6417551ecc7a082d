//! U-Boot's boot counting and board/common/boot.env, over the variables.
//!
//! This is the only imitation of them: the model, the scenarios, the crash
//! harness and the demo all boot through it. It shares no code with slotup, and
//! the scenarios in `qemu::stored_script` hold it to the real U-Boot.

use std::collections::BTreeMap;

pub type Variables = BTreeMap<String, String>;

/// What goes wrong in one boot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The letters of the slots whose kernel does not load.
    pub unloadable: &'static str,
    /// U-Boot cannot save the environment.
    pub read_only: bool,
    /// U-Boot was built without boot counting.
    pub does_not_count: bool,
}

pub struct Boot {
    /// Each environment that was saved, in order.
    pub saves: Vec<Variables>,
    /// The slot whose kernel starts, unless the board resets first.
    pub slot: Option<&'static str>,
    /// `slotup.trial` on the kernel command line.
    pub is_trial: bool,
}

/// Everything from one reset to the kernel, or to the next reset.
pub fn boot(stored: &Variables, faults: Faults) -> Boot {
    let mut u_boot = UBoot {
        variables: stored.clone(),
        saves: Vec::new(),
        faults,
    };
    if u_boot.is_past_the_limit() {
        u_boot.altbootcmd();
    }
    let slot = u_boot.ab_boot();
    Boot {
        slot,
        is_trial: u_boot.is_counting(),
        saves: u_boot.saves,
    }
}

/// The methods are named for the script's variables.
struct UBoot {
    variables: Variables,
    saves: Vec<Variables>,
    faults: Faults,
}

impl UBoot {
    /// U-Boot's own part, before any script.
    fn is_past_the_limit(&mut self) -> bool {
        if !self.is_counting() || self.faults.does_not_count {
            return false;
        }
        let count = self.number("bootcount") + 1;
        self.set("bootcount", &count.to_string());
        self.ab_save();
        (1..count).contains(&self.number("bootlimit"))
    }

    fn altbootcmd(&mut self) {
        if self.is_whole(self.other()) {
            self.set("slot", self.other());
        }
        self.set("upgrade_available", "0");
        self.set("bootcount", "0");
        self.ab_save();
    }

    fn ab_boot(&mut self) -> Option<&'static str> {
        self.ab_tally();
        self.ab_guard();
        match self.loads(self.chosen()) {
            true => Some(self.chosen()),
            false => self.ab_rescue(),
        }
    }

    /// A count with a leading zero is the script's own, so U-Boot has not counted this boot.
    fn ab_tally(&mut self) {
        let is_own = self.get("bootcount").is_empty() || self.get("bootcount").starts_with('0');
        if !self.is_counting() || !is_own {
            return;
        }
        let count = self.number("bootcount");
        if count == 9 || count > 0 && count == self.number("bootlimit") {
            return self.altbootcmd();
        }
        self.set("bootcount", &format!("0{}", count + 1));
        self.ab_save();
    }

    fn ab_guard(&mut self) {
        if !self.is_good(self.chosen()) && self.is_good(self.other()) {
            self.ab_try();
            if !self.ab_save() {
                self.set("slot", self.other());
                self.set("upgrade_available", "0");
            }
        }
    }

    fn ab_rescue(&mut self) -> Option<&'static str> {
        let other = self.other();
        if self.is_counting() || !self.is_whole(other) || !self.loads(other) {
            return None;
        }
        self.ab_try();
        if self.is_good(self.chosen()) && !self.is_good(other) && self.ab_save() {
            return None;
        }
        self.set("slot", other);
        if !self.ab_save() {
            self.set("upgrade_available", "0");
        }
        Some(other)
    }

    fn ab_try(&mut self) {
        if !self.is_counting() {
            self.set("upgrade_available", "1");
            self.set("bootcount", "01");
        }
        if self.number("bootlimit") == 0 {
            self.set("bootlimit", "3");
        }
    }

    fn ab_save(&mut self) -> bool {
        if !self.faults.read_only {
            self.saves.push(self.variables.clone());
        }
        !self.faults.read_only
    }

    fn chosen(&self) -> &'static str {
        if self.get("slot") == "b" { "b" } else { "a" }
    }

    fn other(&self) -> &'static str {
        if self.chosen() == "a" { "b" } else { "a" }
    }

    fn loads(&self, slot: &str) -> bool {
        !self.faults.unloadable.contains(slot)
    }

    fn is_counting(&self) -> bool {
        self.number("upgrade_available") != 0
    }

    fn is_good(&self, slot: &str) -> bool {
        is_good(&self.variables, slot)
    }

    fn is_whole(&self, slot: &str) -> bool {
        is_whole(&self.variables, slot)
    }

    fn number(&self, name: &str) -> u32 {
        self.get(name).parse().unwrap_or(0)
    }

    fn get(&self, name: &str) -> &str {
        self.variables.get(name).map_or("", String::as_str)
    }

    fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }
}

/// Whether the record of `slot` says `good`.
pub fn is_good(variables: &Variables, slot: &str) -> bool {
    record_has(variables, slot, &["good"])
}

/// Whether `slot` is neither half written nor holds wrong bytes, by its record.
pub fn is_whole(variables: &Variables, slot: &str) -> bool {
    let damage = [
        "writing",
        "why=checksum",
        "why=corrupt",
        "why=size",
        "why=too-large",
    ];
    !record_has(variables, slot, &damage)
}

fn record_has(variables: &Variables, slot: &str, words: &[&str]) -> bool {
    let record = variables.get(&format!("slotup_{slot}"));
    record.is_some_and(|record| record.split(' ').any(|word| words.contains(&word)))
}

/// Reads `NAME=VALUE` lines, as `fw_printenv` prints them.
pub fn parse(listing: &str) -> Variables {
    let pairs = listing.lines().filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

impl Boot {
    /// The variables that have another value on the medium after this boot.
    pub fn changes<'a>(&'a self, stored: &'a Variables) -> Vec<(&'a String, &'a String)> {
        let saved = self.saves.last().into_iter().flatten();
        saved
            .filter(|(name, value)| stored.get(*name) != Some(value))
            .collect()
    }

    pub fn command_line(&self) -> Option<String> {
        let trial = u8::from(self.is_trial);
        Some(format!("slotup.slot={} slotup.trial={trial}", self.slot?))
    }
}
