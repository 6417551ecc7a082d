//! Defines the command line of `slotup disk`. The comments of the fields are its help text.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;

/// The largest size or offset that is accepted, in bytes.
const MAX_BYTES: u64 = 1 << 40;

/// The arguments of `slotup disk`.
#[derive(Args)]
pub struct DiskArguments {
    /// The packed image for slot a
    #[arg(value_name = "PACKED")]
    pub image: PathBuf,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// The size of each root [default: twice the image's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub slot_size: Option<u64>,
    /// The same for a further part; may be repeated
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_part_size)]
    pub part_size: Vec<(String, u64)>,
    /// Put a loader at this offset; may be repeated
    #[arg(long, value_name = "FILE@OFFSET", value_parser = parse_firmware)]
    pub firmware: Vec<(PathBuf, u64)>,
    /// Copy this folder's files to the FAT partition
    #[arg(long, value_name = "DIR")]
    pub files: Option<PathBuf>,
    /// The medium's sector size, 512 or 4096
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = parse_sector_size)]
    pub sector_size: u64,
}

/// Parses a number of bytes. As for `dd` and `sfdisk`, K, M and G are powers of 1024.
fn parse_size(text: &str) -> Result<u64> {
    let is_binary = text.ends_with(|c| "kKmMgGtT".contains(c));
    let size = match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None if is_binary => format!("{text}iB").parse().ok().map(|ByteSize(it)| it),
        None => text.parse().ok().map(|ByteSize(it)| it),
    };
    size.filter(|&size| size <= MAX_BYTES)
        .context("expected a number of bytes up to 1T, such as 32K, 512M, 4GiB or 0x8000")
}

fn parse_part_size(text: &str) -> Result<(String, u64)> {
    let (name, size) = text
        .split_once('=')
        .context("expected NAME=SIZE, such as boot=256M")?;
    Ok((name.into(), parse_size(size)?))
}

fn parse_firmware(text: &str) -> Result<(PathBuf, u64)> {
    let (file, offset) = text
        .rsplit_once('@')
        .context("expected FILE@OFFSET, such as u-boot-rockchip.bin@32K")?;
    let lower = offset.to_lowercase();
    ensure!(
        !["kb", "mb", "gb"].iter().any(|unit| lower.ends_with(unit)),
        "{offset} could count in powers of 1000 or of 1024; write K or KiB, or M or MiB"
    );
    let offset = parse_size(offset)?;
    ensure!(
        offset.is_multiple_of(512),
        "the offset counts bytes and not sectors, so it has to be a multiple of 512"
    );
    Ok((file.into(), offset))
}

fn parse_sector_size(text: &str) -> Result<u64> {
    let size = parse_size(text).ok().filter(|it| [512, 4096].contains(it));
    size.context("expected 512 or 4096")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_is_read_as_dd_reads_it_or_is_refused() {
        for text in ["32K", "32k", "32KiB", "32 KiB", "32768", "0x8000"] {
            let parsed = parse_firmware(&format!("a@b@{text}")).unwrap();
            assert_eq!(parsed, ("a@b".into(), 32768), "{text}");
        }
        for text in ["64KB", "64", "", "-512", "lots", "9999T", "0x"] {
            assert!(parse_firmware(&format!("a@{text}")).is_err(), "{text}");
        }
    }
}
