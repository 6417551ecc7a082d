//! The stored format of one copy of the environment: a CRC, then a flag byte if there are two
//! copies, then the data.

use std::fmt;

use anyhow::{Result, ensure};

/// The layout of a stored copy, which depends on whether the environment has one copy or two.
/// Nothing on the medium says which layout is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The environment has one copy, whose header is only the CRC.
    Single,
    /// The environment has two copies. A flag byte after each CRC tells which copy is newer.
    Redundant,
}

impl Form {
    const CRC_SIZE: usize = 4;
    /// The offset of the flag byte in a redundant copy.
    pub const FLAG_OFFSET: u64 = Self::CRC_SIZE as u64;

    fn header_size(self) -> usize {
        match self {
            Self::Single => Self::CRC_SIZE,
            Self::Redundant => Self::CRC_SIZE + 1,
        }
    }

    /// Returns the flag and the data area of `copy`, or `None` if its CRC is wrong. A single copy
    /// has no flag, so 0 is returned for it.
    pub fn decode(self, copy: &[u8]) -> Option<(u8, &[u8])> {
        let (header, data) = copy.split_at_checked(self.header_size())?;
        let (crc, flag) = header.split_at(Self::CRC_SIZE);
        (crc == crc32fast::hash(data).to_ne_bytes()).then(|| (*flag.first().unwrap_or(&0), data))
    }

    /// Returns a copy of `size` bytes that holds `data` and is filled up with `padding`. Fails if
    /// the data does not fit.
    pub fn encode(self, data: &[u8], flag: u8, size: usize, padding: u8) -> Result<Vec<u8>> {
        let needed = self.header_size() + data.len();
        ensure!(
            needed <= size,
            "the environment is full: {needed} bytes are needed and it has {size}; \
             remove a variable with `slotup env unset`"
        );
        let mut copy = vec![flag; self.header_size()];
        copy.extend(data);
        copy.resize(size, padding);
        let crc = crc32fast::hash(&copy[self.header_size()..]);
        copy[..Self::CRC_SIZE].copy_from_slice(&crc.to_ne_bytes());
        Ok(copy)
    }

    /// Returns the form and size with which `bytes` start with a valid copy, if there are any. Only
    /// sizes that are a multiple of 256 bytes are tried.
    pub fn guess(bytes: &[u8]) -> Option<(Self, usize)> {
        const STEP: usize = 0x100;
        [Self::Single, Self::Redundant]
            .into_iter()
            .find_map(|form| {
                let mut crc = crc32fast::Hasher::new();
                let mut from = form.header_size();
                (STEP..=bytes.len()).step_by(STEP).find_map(|size| {
                    crc.update(&bytes[from..size]);
                    from = size;
                    (bytes[..Self::CRC_SIZE] == crc.clone().finalize().to_ne_bytes())
                        .then_some((form, size))
                })
            })
    }
}

/// Names the form, with the number of lines that it takes in `fw_env.config`.
impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Single => "single (one line)",
            Self::Redundant => "redundant (two lines)",
        })
    }
}

/// The way in which the flag bytes tell which of two valid copies is newer.
#[derive(Clone, Copy, PartialEq)]
pub enum FlagScheme {
    /// Each write increments the flag, and the higher flag wins. The comparison is not modular: the
    /// only exception is that 0 wins over 255.
    Incremental,
    /// The newer copy has the flag 1. The older copy's flag is then programmed to 0, which NOR
    /// flash can do without an erase.
    Boolean,
}

impl FlagScheme {
    /// Whether U-Boot loads the second copy, if both copies are valid and have these flags.
    pub fn second_wins(self, first: u8, second: u8) -> bool {
        match (self, first, second) {
            (Self::Incremental, 255, 0) => true,
            (Self::Incremental, 0, 255) => false,
            (Self::Incremental, ..) => second > first,
            (Self::Boolean, 0, 1) | (Self::Boolean, 0..=254, 255) => true,
            (Self::Boolean, ..) => false,
        }
    }

    /// Returns the flag for a new copy that supersedes the copy with the flag `live`.
    pub fn after(self, live: u8) -> u8 {
        match self {
            Self::Incremental => live.wrapping_add(1),
            Self::Boolean => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_flag_wins_from_either_position() {
        let second_wins = |first, second| FlagScheme::Incremental.second_wins(first, second);
        for flag in 0..=255u8 {
            assert!(second_wins(flag, flag.wrapping_add(1)));
            assert!(!second_wins(flag.wrapping_add(1), flag));
            assert!(!second_wins(flag, flag));
        }
        assert!(!second_wins(254, 0) && !second_wins(255, 1));
    }

    #[test]
    fn form_and_size_are_found_from_the_bytes() {
        for form in [Form::Single, Form::Redundant] {
            let mut bytes = form.encode(b"a=1\0\0", 7, 0x4000, 0).unwrap();
            bytes.resize(0x10000, 0xff);
            assert_eq!(Form::guess(&bytes), Some((form, 0x4000)));
        }
        assert_eq!(Form::guess(&[0; 0x4000]), None);
    }
}
