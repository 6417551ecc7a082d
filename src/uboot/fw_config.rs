//! `fw_env.config`: a line for each copy of the environment.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

pub const MAX_SIZE: usize = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub device: PathBuf,
    /// From the end of the device, if negative.
    pub offset: i64,
    pub size: usize,
}

/// Its line in the file.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let device = self.device.display();
        write!(f, "{device} {:#x} {:#x}", self.offset, self.size)
    }
}

pub fn parse(text: &str) -> Result<Vec<Place>> {
    let mut places = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let uncommented = line.split('#').next().unwrap_or_default();
        let columns: Vec<_> = uncommented.split_whitespace().collect();
        if !columns.is_empty() {
            places.push(place(&columns).with_context(|| format!("line {number}"))?);
        }
    }
    match &places[..] {
        [_] => {}
        [first, second] => ensure!(
            first.size == second.size,
            "the two copies differ in size ({:#x} and {:#x})",
            first.size,
            second.size
        ),
        _ => bail!("it lists {} copies; U-Boot has one or two", places.len()),
    }
    Ok(places)
}

fn place(columns: &[&str]) -> Result<Place> {
    ensure!(
        !columns[0].ends_with(':') && columns[0] != "---",
        "this is libubootenv's YAML form, which is not supported; write one line for each \
         copy: DEVICE OFFSET SIZE"
    );
    ensure!(
        !columns[0].starts_with("/dev/ubi"),
        "an environment on a UBI volume is not supported"
    );
    let [device, offset, size, sectors @ ..] = columns else {
        bail!("expected DEVICE OFFSET SIZE, such as: /dev/mmcblk0 0x400000 0x4000");
    };
    for column in sectors {
        hex(column).with_context(|| format!("{column:?} is not a sector size or count in hex"))?;
    }
    let size = hex(size).with_context(|| format!("the size {size:?} is not a hex number"))?;
    ensure!(
        (0x10..=MAX_SIZE).contains(&size),
        "the size {size:#x} is not between 0x10 and {MAX_SIZE:#x} (sizes are always hex)"
    );
    Ok(Place {
        device: device.into(),
        offset: c_integer(offset)
            .with_context(|| format!("the offset {offset:?} is not a number"))?,
        size,
    })
}

fn without_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

/// Hex, with or without `0x`.
fn hex(text: &str) -> Option<usize> {
    usize::from_str_radix(without_0x(text).unwrap_or(text), 16).ok()
}

/// As C reads it: `0x` is hex, a leading `0` octal, the rest decimal.
fn c_integer(text: &str) -> Option<i64> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let magnitude = match without_0x(digits) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None if digits.starts_with('0') => u64::from_str_radix(digits, 8),
        None => digits.parse(),
    };
    Some(sign * i64::try_from(magnitude.ok()?).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_are_c_style_and_sizes_always_hex() {
        for (line, offset) in [
            ("/dev/x 0x1000 2000", 4096),
            ("/dev/x 4096 0x2000 200 10", 4096),
            ("/dev/x\t010 0X2000# comment", 8),
            ("/dev/x -0x2000 0x2000", -8192),
        ] {
            let place = parse(line).unwrap().remove(0);
            assert_eq!((place.offset, place.size), (offset, 0x2000), "{line}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("# only this", "0 copies"),
            ("\n/dev/x 0", "line 2: expected DEVICE"),
            ("/dev/x 4k 0x2000", "offset \"4k\""),
            ("/dev/x 0 0xffffffff", "not between"),
            ("/dev/x 0 0x2000\n/dev/x 0x2000 0x4000", "differ in size"),
            ("/dev/ubi0:env 0 0x4000", "UBI"),
            ("uboot:\n  size: 0x4000", "YAML"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
