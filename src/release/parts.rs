//! The table of an image that has several parts, such as a boot partition beside the root.
//!
//! The raw image begins with the table. Each further part follows at the next multiple of 1 MiB,
//! and the root comes last. docs/images.md has the format.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

/// The name of the part that every slot has.
pub const ROOT_PART: &str = "rootfs";

/// The text with which a raw image of several parts begins.
const MAGIC: &str = "slotup-parts 1\n";

const MAX_PARTS: usize = 8;
const MAX_NAME_LENGTH: usize = 16;
const MAX_SIZE: u64 = 1 << 40;

/// One part of an image, other than its root.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Part {
    /// The part goes to the partition that is named `NAME.a` or `NAME.b`.
    pub name: String,
    /// The size of the part, in bytes.
    pub size: u64,
}

/// The parts that an image has besides its root, in the order of their names. Most images have
/// none. As text they look like `boot:33554432,verity:1048576`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Parts(Vec<Part>);

impl Parts {
    /// The table takes this many bytes of the raw image, and each part starts at a multiple of it.
    pub const ALIGNMENT: u64 = 1 << 20;

    /// Returns the table of these `parts`. Fails if they could not be stored in a slot record.
    pub fn new(mut parts: Vec<Part>) -> Result<Self> {
        ensure!(
            parts.len() <= MAX_PARTS,
            "an image has at most {MAX_PARTS} parts besides its root"
        );
        parts.sort();
        for (number, Part { name, size }) in parts.iter().enumerate() {
            Self::check_name(name)?;
            ensure!(
                parts[..number].iter().all(|other| other.name != *name),
                "the part {name} is given twice"
            );
            ensure!(
                (1..=MAX_SIZE).contains(size),
                "the part {name} is empty, or is over 1 TiB"
            );
        }
        Ok(Self(parts))
    }

    /// Checks that `name` can be the name of a part other than the root.
    pub fn check_name(name: &str) -> Result<()> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
        ensure!(
            (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_plain),
            "{name:?} is not a part's name, which has 1 to {MAX_NAME_LENGTH} lower-case letters, \
             digits, '-' and '_'"
        );
        ensure!(
            name != ROOT_PART,
            "{ROOT_PART} is the name of the root, so no other part can have it"
        );
        Ok(())
    }

    /// Returns the parts of the raw image that begins with `start`. An image without a valid table
    /// has none.
    pub fn of_image(start: &[u8]) -> Self {
        let parse = |rest: &[u8]| {
            let line = rest.split(|&byte| byte == b'\n').next()?;
            str::from_utf8(line).ok()?.parse().ok()
        };
        let rest = start.strip_prefix(MAGIC.as_bytes());
        rest.and_then(parse).unwrap_or_default()
    }

    /// Fills `buffer` with the bytes that the raw image has at `offset`, within its table.
    ///
    /// The table is filled up with line ends. A slotup that does not know this format therefore
    /// takes the image for text, and refuses it.
    pub fn read_table(&self, buffer: &mut [u8], offset: u64) {
        buffer.fill(b'\n');
        let text = format!("{MAGIC}{self}");
        let rest = text.bytes().skip(offset as usize);
        buffer
            .iter_mut()
            .zip(rest)
            .for_each(|(to, byte)| *to = byte);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Part> {
        self.0.iter()
    }

    pub fn has(&self, name: &str) -> bool {
        self.iter().any(|part| part.name == name)
    }

    /// Returns the offset in the raw image of the part with this `number`, counted from 0. The
    /// number after the last part's is that of the root.
    pub fn offset_of(&self, number: usize) -> u64 {
        let padded = |part: &Part| part.size.next_multiple_of(Self::ALIGNMENT);
        match self.is_empty() {
            true => 0,
            false => Self::ALIGNMENT + self.iter().take(number).map(padded).sum::<u64>(),
        }
    }

    /// Returns the offset of the root in the raw image.
    pub fn root_offset(&self) -> u64 {
        self.offset_of(self.0.len())
    }
}

impl FromStr for Parts {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let part = |text: &str| {
            let (name, size) = text.split_once(':')?;
            let (name, size) = (name.into(), size.parse().ok()?);
            Some(Part { name, size })
        };
        let parts = text.split(',').map(part).collect::<Option<_>>();
        Self::new(parts.context("its table of parts is not a list of NAME:SIZE")?)
    }
}

impl fmt::Display for Parts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let word = |part: &Part| format!("{}:{}", part.name, part.size);
        f.write_str(&Vec::from_iter(self.iter().map(word)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_starts_at_the_next_mebibyte_and_the_root_comes_last() {
        let parts: Parts = "verity:1,boot:1048577".parse().unwrap();
        assert_eq!(parts.to_string(), "boot:1048577,verity:1");
        assert_eq!([0, 1, 2].map(|it| parts.offset_of(it) >> 20), [1, 3, 4]);
        assert_eq!(Parts::default().root_offset(), 0);

        let mut start = [0; 512];
        parts.read_table(&mut start, 0);
        assert_eq!(Parts::of_image(&start), parts);
    }

    #[test]
    fn a_table_that_could_name_another_device_or_break_a_record_is_refused() {
        let nine = Vec::from_iter((0..9).map(|it| format!("p{it}:1"))).join(",");
        let huge = format!("boot:{}", u64::MAX);
        for text in [
            "", "boot", "boot:0", "../x:1", "a b:1", "rootfs:1", "a:1,a:2", &nine, &huge,
        ] {
            assert!(text.parse::<Parts>().is_err(), "{text}");
        }
    }
}
