//! The boot counter, which is the one block that `boot.scr` writes.
//!
//! That script cannot write an environment, because stock U-Boot cannot compute a CRC. So it stores
//! the three variables that it would have changed in the boot counter, and slotup reads the
//! environment with those three laid over it. The counter names the copy of the environment that it
//! builds on. Any write to the environment therefore also puts an end to the counter.
//!
//! board/common/boot.cmd describes the bytes.

use anyhow::Result;

use super::env::Env;
use crate::slot::Slot;

/// The CRC and the flag with which a copy of a redundant environment begins.
pub type CopyHeader = [u8; 5];

/// What `boot.scr` has decided in the last boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BootCounter {
    /// The slot that the script has chosen.
    pub slot: Slot,
    pub is_trial: bool,
    /// In a trial this is the number of its boots. Otherwise it is the number of boots in a row
    /// that have not reached slotup.
    pub boots: u8,
}

impl BootCounter {
    /// Parses the counter's `block`. Returns `None` if the counter is cleared or torn, or builds on
    /// another copy than the `live` one.
    pub fn parse(block: &[u8], live: CopyHeader) -> Option<Self> {
        let bytes: &[u8; 12] = block.first_chunk()?;
        let [.., slot, trial, boots, _, _, _, _] = *bytes;
        (bytes.starts_with(&live) && bytes[4..8] == bytes[8..]).then(|| Self {
            slot: if slot == 0xb { Slot::B } else { Slot::A },
            is_trial: trial != 0,
            boots: (boots >> 4) * 10 + (boots & 0xf),
        })
    }

    /// Sets the variables of `env` as the script would have saved them. The count is kept only for
    /// a trial, since outside one it starts again whenever slotup writes.
    pub fn apply(self, env: &mut Env) -> Result<()> {
        let boots = if self.is_trial { self.boots } else { 0 };
        env.set("slot", self.slot.to_string())?;
        env.set("upgrade_available", u8::from(self.is_trial).to_string())?;
        env.set("bootcount", boots.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_counts_only_if_it_is_whole_and_builds_on_the_live_copy() {
        let (live, block) = (
            [1, 2, 3, 4, 5],
            [1, 2, 3, 4, 5, 0xb, 1, 0x10, 5, 0xb, 1, 0x10],
        );
        let counter = BootCounter::parse(&block, live).unwrap();
        assert_eq!(
            (counter.slot, counter.is_trial, counter.boots),
            (Slot::B, true, 10)
        );
        for at in 0..block.len() {
            let mut torn = block;
            torn[at] ^= 1;
            assert_eq!(BootCounter::parse(&torn, live), None, "byte {at}");
        }
    }
}
