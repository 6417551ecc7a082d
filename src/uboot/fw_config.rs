//! Parses `fw_env.config`, which says where the environment is stored. The file has a line for each
//! copy, or is in libubootenv's YAML form.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::text::Tree;

/// The largest size of one copy that is accepted, in bytes.
pub const MAX_SIZE: usize = 4 << 20;

/// The location of one copy of the environment, as `fw_env.config` gives it.
#[derive(Debug, PartialEq, Eq)]
pub struct CopyLocation {
    /// The path of the device or file, or `mtd:LABEL` for a flash partition.
    pub device: PathBuf,
    /// The offset of the copy, in bytes. A negative offset counts from the end of the device.
    pub offset: i64,
    /// The size of the copy in bytes, including its header.
    pub size: usize,
}

/// Formats the location as a line of `fw_env.config`.
impl fmt::Display for CopyLocation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let device = self.device.display();
        write!(f, "{device} {:#x} {:#x}", self.offset, self.size)
    }
}

/// What `fw_env.config` says about one environment.
#[derive(Debug, PartialEq, Eq)]
pub struct FwConfig {
    /// The locations of the environment's one or two copies.
    pub places: Vec<CopyLocation>,
    /// The file that `fw_printenv` locks, if it is not the usual one.
    pub lock: Option<PathBuf>,
}

/// Parses the text of `fw_env.config`. The YAML form may describe several environments: `namespace`
/// chooses one of them, and the default is the first.
pub fn parse(text: &str, namespace: Option<&str>) -> Result<FwConfig> {
    let config = match is_yaml(text) {
        true => parse_yaml(text, namespace)?,
        false => parse_lines(text)?,
    };
    match &config.places[..] {
        [_] => {}
        [first, second] => ensure!(
            first.size == second.size,
            "the two copies differ in size ({:#x} and {:#x})",
            first.size,
            second.size
        ),
        places => bail!(
            "it lists {} copies of the environment, but U-Boot has one or two",
            places.len()
        ),
    }
    Ok(config)
}

fn columns(line: &str) -> Vec<&str> {
    let uncommented = line.split('#').next().unwrap_or_default();
    uncommented.split_whitespace().collect()
}

fn is_yaml(text: &str) -> bool {
    let first = text.lines().map(columns).find(|it| !it.is_empty());
    match first.unwrap_or_default()[..] {
        [_, ":", ..] | ["---" | "%YAML", ..] => true,
        [word, ..] => word.ends_with(':') || word.starts_with('{'),
        [] => false,
    }
}

fn parse_lines(text: &str) -> Result<FwConfig> {
    let mut places = Vec::new();
    for (number, columns) in (1..).zip(text.lines().map(columns)) {
        if !columns.is_empty() {
            places.push(parse_line(&columns).with_context(|| format!("line {number}"))?);
        }
    }
    Ok(FwConfig { places, lock: None })
}

fn parse_line(columns: &[&str]) -> Result<CopyLocation> {
    let [device, offset, size, sectors @ ..] = columns else {
        bail!("expected DEVICE OFFSET SIZE, such as: /dev/mmcblk0 0x400000 0x4000");
    };
    for column in sectors {
        hex(column).with_context(|| format!("{column:?} is not a sector size or count in hex"))?;
    }
    let size = hex(size).with_context(|| format!("the size {size:?} is not a hex number"))?;
    let offset = offset.parse::<Integer>().context("the offset")?;
    checked_location(device, offset.0, size)
}

fn parse_yaml(text: &str, namespace: Option<&str>) -> Result<FwConfig> {
    let document = Tree::parse(text)?;
    let name = namespace.or(document.first_key());
    let name = name.context("it has no namespace, such as `uboot:`")?;
    let chosen = document.get(name).present();
    let chosen = chosen.with_context(|| format!("it has no namespace {name:?} with any keys"))?;
    chosen.check_keys(&["size", "lockfile", "devices", "writelist"])?;
    let Integer(size) = chosen.get("size").required()?;
    let location_of = |device: &Tree| {
        // A misspelt `offset` would put the environment at the start of the device.
        device.check_keys(&["path", "offset", "sectorsize", "disablelock", "unlock"])?;
        let offset = device.get("offset").optional()?.unwrap_or(Integer(0));
        let path: String = device.get("path").required()?;
        checked_location(&path, offset.0, size.try_into().unwrap_or(0))
            .map_err(|it| device.mistake(it))
    };
    let devices = chosen.get("devices").present()?.items()?;
    Ok(FwConfig {
        places: devices.iter().map(location_of).collect::<Result<_>>()?,
        lock: chosen.get("lockfile").optional()?,
    })
}

/// Returns the location, unless it is on a UBI volume or its size is out of range.
fn checked_location(device: &str, offset: i64, size: usize) -> Result<CopyLocation> {
    ensure!(
        !device.starts_with("/dev/ubi"),
        "an environment on a UBI volume is not supported"
    );
    ensure!(
        (0x10..=MAX_SIZE).contains(&size),
        "the size {size:#x} is not between 0x10 and {MAX_SIZE:#x} (without 0x, a size is hex in \
         a line of columns, and decimal in YAML)"
    );
    let device = device.into();
    Ok(CopyLocation {
        device,
        offset,
        size,
    })
}

/// A number that is written in C's notation.
struct Integer(i64);

impl FromStr for Integer {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let integer = c_integer(text).map(Self);
        integer.with_context(|| format!("{text:?} is not a number"))
    }
}

fn without_0x(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or(text.strip_prefix("0X"))
}

/// Parses a hexadecimal number, with or without `0x`.
fn hex(text: &str) -> Option<usize> {
    usize::from_str_radix(without_0x(text).unwrap_or(text), 16).ok()
}

/// Parses a number as C does: it is hexadecimal after `0x`, octal after `0`, and otherwise decimal.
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
            let location = parse(line, None).unwrap().places.remove(0);
            assert_eq!((location.offset, location.size), (offset, 0x2000), "{line}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("# only this", "0 copies"),
            ("\n/dev/x 0", "line 2: expected DEVICE"),
            ("/dev/x 4k 0x2000", "offset: \"4k\""),
            ("/dev/x 0 0xffffffff", "not between"),
            ("/dev/x 0 0x2000\n/dev/x 0x2000 0x4000", "differ in size"),
            ("/dev/ubi0:env 0 0x4000", "UBI"),
            ("uboot:\n  size: 0x4000", "uboot: missing field `devices`"),
            (
                "u: {size: 16k}",
                "u.size: \"16k\" is not a number at line 1",
            ),
            (
                "u: {size: 99, devices: [{path: x, ofset: 9}]}",
                "u.devices[0]: unknown field `ofset`",
            ),
        ] {
            let error = format!("{:#}", parse(text, None).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
