//! What the boot script has said about this boot, on the kernel command line.

/// The evidence that the boot script has left. A field is `None` if the script has said nothing
/// about it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evidence {
    /// The version of the script that has started the kernel, from `slotup.script=`.
    pub script: Option<u32>,
    /// Whether the script has seen what slotup stores, from `slotup.read=`.
    pub has_read_state: Option<bool>,
    /// The count that `boot.scr` has stored and read back, or 0 if it could not. This comes from
    /// `slotup.boots=`, which no other script passes.
    pub boots: Option<u32>,
    /// Whether `boot.scr` has started a watchdog, from `slotup.watchdog=`.
    pub has_started_watchdog: Option<bool>,
}

impl Evidence {
    pub fn parse(cmdline: &str) -> Self {
        let number = |key: &str| {
            let mut words = cmdline.split_whitespace().rev();
            words.find_map(|word| word.strip_prefix(key))?.parse().ok()
        };
        let flag = |key| number(key).map(|value: u32| value != 0);
        Self {
            script: number("slotup.script="),
            has_read_state: flag("slotup.read="),
            boots: number("slotup.boots="),
            has_started_watchdog: flag("slotup.watchdog="),
        }
    }

    /// Whether `boot.scr` has started the kernel.
    pub fn is_from_boot_scr(&self) -> bool {
        self.boots.is_some()
    }
}
