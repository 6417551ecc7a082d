//! Finds the devices of the two slots, tells which slot is running, and does direct I/O on them.

mod device;
mod extent;
mod find;
mod joined;
mod partitions;
pub mod running;
mod sysfs;
mod table;

use std::fmt;
use std::ops::{Index, IndexMut};
use std::str::FromStr;

pub use device::{ALIGNMENT, Device, is_read_only};
pub use extent::Extent;
pub use find::Layout;
pub use joined::{SlotDevice, SlotPath};
pub use sysfs::BlockDevice;
pub use table::PartitionTable;

/// One of the two places, `a` and `b`, that each hold an image. A slot is the partition of a root
/// file system, with one more partition for each further part of the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Slot {
    A,
    B,
}

impl Slot {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    pub fn other(self) -> Self {
        match self {
            Self::A => Self::B,
            Self::B => Self::A,
        }
    }
}

impl FromStr for Slot {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        match text {
            "a" => Ok(Self::A),
            "b" => Ok(Self::B),
            _ => anyhow::bail!("{text:?} is not a slot; the slots are a and b"),
        }
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(["a", "b"][*self as usize])
    }
}

/// A pair of values, one for each slot, that is indexed by [`Slot`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PerSlot<T>(pub [T; 2]);

impl<T> PerSlot<T> {
    pub fn from_fn(value: impl FnMut(Slot) -> T) -> Self {
        Self(Slot::BOTH.map(value))
    }
}

impl<T> Index<Slot> for PerSlot<T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        &self.0[slot as usize]
    }
}

impl<T> IndexMut<Slot> for PerSlot<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.0[slot as usize]
    }
}
