//! What the bootloader does with the environment of a board in the crash tests. That is U-Boot's
//! own environment with the stored script, or else a state partition.

use super::medium::{Operation, Part};
pub use crate::rig::bootloader::Variables;
use crate::rig::bootloader::{self, Faults};
use crate::rig::{ENV_SIZE, state_partition, stored};

fn is_state_partition(env: &[u8]) -> bool {
    env.len() == state_partition::SIZE
}

/// Returns the bytes of both copies, one after the other.
pub fn both_copies(env: &[u8]) -> Vec<u8> {
    match is_state_partition(env) {
        true => state_partition::copies(env),
        false => env.into(),
    }
}

/// Returns the index, the flag and the variables of the copy that the bootloader uses.
pub fn live(env: &[u8]) -> Option<(usize, u8, Variables)> {
    stored::live(&both_copies(env))
}

/// One boot, up to the start of a kernel.
pub struct Boot {
    pub slot: String,
    pub is_trial: bool,
    /// The writes and flushes that the bootloader has made.
    pub saves: Vec<Operation>,
}

/// Boots once from this environment. Returns `None` if no copy is valid.
pub fn boot(env: &[u8]) -> Option<Boot> {
    let (mut index, mut flag, variables) = live(env)?;
    let mut saves = Vec::new();
    if is_state_partition(env) {
        let boot = state_partition::boot(env, Faults::default());
        // U-Boot sends no flush after the script's write.
        for counter in boot.saves {
            let block = state_partition::encode_counter(env, counter);
            saves.push(Operation::Write(Part::Env, 0, block));
        }
        let (slot, is_trial) = boot.started?;
        let slot = slot.into();
        return Some(Boot {
            slot,
            is_trial,
            saves,
        });
    }
    let boot = bootloader::boot(&variables, Faults::default());
    for variables in boot.saves {
        (index, flag) = (1 - index, flag.wrapping_add(1));
        let copy = stored::encode(&variables, flag, ENV_SIZE);
        saves.extend([
            Operation::Write(Part::Env, index * ENV_SIZE, copy),
            Operation::Flush(Part::Env),
        ]);
    }
    Some(Boot {
        slot: boot.slot?.into(),
        is_trial: boot.is_trial,
        saves,
    })
}
