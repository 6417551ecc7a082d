//! One stored copy: a CRC, a flag byte if it is one of two, then the data.

use std::fmt;

use anyhow::{Result, ensure};

/// Nothing on the medium says which of these it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Single,
    Redundant,
}

impl Form {
    const CRC: usize = 4;
    pub const FLAG_OFFSET: u64 = Self::CRC as u64;

    fn header(self) -> usize {
        match self {
            Self::Single => Self::CRC,
            Self::Redundant => Self::CRC + 1,
        }
    }

    /// The flag and the data area, if the CRC is right.
    pub fn decode(self, copy: &[u8]) -> Option<(u8, &[u8])> {
        let (header, data) = copy.split_at_checked(self.header())?;
        let (crc, flag) = header.split_at(Self::CRC);
        (crc == crc32fast::hash(data).to_ne_bytes()).then(|| (*flag.first().unwrap_or(&0), data))
    }

    pub fn encode(self, data: &[u8], flag: u8, size: usize, padding: u8) -> Result<Vec<u8>> {
        let needed = self.header() + data.len();
        ensure!(
            needed <= size,
            "the environment is full: {needed} bytes are needed and it has {size}; \
             remove a variable with `slotup env unset`"
        );
        let mut copy = vec![flag; self.header()];
        copy.extend(data);
        copy.resize(size, padding);
        let crc = crc32fast::hash(&copy[self.header()..]);
        copy[..Self::CRC].copy_from_slice(&crc.to_ne_bytes());
        Ok(copy)
    }

    /// Finds the form and size under which `bytes` start with a valid copy.
    pub fn guess(bytes: &[u8]) -> Option<(Self, usize)> {
        const STEP: usize = 0x100;
        [Self::Single, Self::Redundant]
            .into_iter()
            .find_map(|form| {
                let mut crc = crc32fast::Hasher::new();
                let mut from = form.header();
                (STEP..=bytes.len()).step_by(STEP).find_map(|size| {
                    crc.update(&bytes[from..size]);
                    from = size;
                    (bytes[..Self::CRC] == crc.clone().finalize().to_ne_bytes())
                        .then_some((form, size))
                })
            })
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Single => "single (one line)",
            Self::Redundant => "redundant (two lines)",
        })
    }
}

/// How the flag tells the newer of two valid copies.
#[derive(Clone, Copy, PartialEq)]
pub enum Flags {
    /// It counts up and wraps, but only from 255 to 0: the comparison is not
    /// modular.
    Incremental,
    /// On NOR: 1 is active, and is then programmed to 0 without an erase.
    Boolean,
}

impl Flags {
    pub fn second_wins(self, first: u8, second: u8) -> bool {
        match (self, first, second) {
            (Self::Incremental, 255, 0) => true,
            (Self::Incremental, 0, 255) => false,
            (Self::Incremental, ..) => second > first,
            (Self::Boolean, 0, 1) | (Self::Boolean, 0..=254, 255) => true,
            (Self::Boolean, ..) => false,
        }
    }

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
        let second_wins = |first, second| Flags::Incremental.second_wins(first, second);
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
