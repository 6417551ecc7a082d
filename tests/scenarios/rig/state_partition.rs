//! The bytes of a state partition, as docs/design.md describes them. This shares no code with
//! slotup.

use super::boot_scr::{self, Boot, Counter};
use super::bootloader::{Faults, Variables};
use super::stored;

/// The offsets of the two copies of the A/B state, on a disk with blocks of 512 bytes.
pub const COPIES: [usize; 2] = [0x8000, 0x10000];
pub const COPY_SIZE: usize = 0x2000;
/// The number of bytes of the partition that are in use.
pub const SIZE: usize = COPIES[1] + COPY_SIZE;

/// Returns a partition with no boot counter, and with `variables` in two copies that have these
/// `flags`.
pub fn encode(variables: &Variables, flags: [u8; 2]) -> Vec<u8> {
    let mut partition = vec![0xff; SIZE];
    for (offset, flag) in COPIES.into_iter().zip(flags) {
        partition[offset..][..COPY_SIZE]
            .copy_from_slice(&stored::encode(variables, flag, COPY_SIZE));
    }
    partition
}

/// Returns the bytes of both copies, one after the other.
pub fn copies(partition: &[u8]) -> Vec<u8> {
    COPIES.map(|at| &partition[at..][..COPY_SIZE]).concat()
}

/// Returns the CRC and the flag of the live copy.
fn live_header(partition: &[u8]) -> Option<&[u8]> {
    let (index, ..) = stored::live(&copies(partition))?;
    Some(&partition[COPIES[index]..][..5])
}

/// Returns the block in which the script would store `counter`.
pub fn encode_counter(partition: &[u8], counter: Counter) -> Vec<u8> {
    let as_hex = |digits: &str| u8::from_str_radix(digits, 16).unwrap();
    let mut block = live_header(partition).unwrap().to_vec();
    let boots = as_hex(&counter.boots.to_string());
    block.extend([as_hex(counter.slot), counter.is_trial.into(), boots]);
    block.extend_from_within(4..);
    block.resize(512, 0);
    block
}

/// Returns the boot counter, if it is valid.
pub fn counter(partition: &[u8]) -> Option<Counter> {
    let is_valid =
        partition[..5] == *live_header(partition)? && partition[4..8] == partition[8..12];
    is_valid.then(|| Counter {
        slot: if partition[5] == 0xb { "b" } else { "a" },
        is_trial: partition[6] != 0,
        boots: format!("{:x}", partition[7]).parse().unwrap(),
    })
}

/// Runs the imitation of `boot.scr` on a partition that has a valid copy.
pub fn boot(partition: &[u8], faults: Faults) -> Boot {
    let (.., variables) = stored::live(&copies(partition)).unwrap();
    boot_scr::boot(&variables, counter(partition), faults)
}
