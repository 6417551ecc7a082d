//! Defines the command line of `slotup pack`. The comments of the fields are its help text.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::release::{Parts, Signature, Version};

/// The arguments of `slotup pack`.
#[derive(Args)]
pub struct PackArguments {
    #[command(flatten)]
    pub input: ImageArguments,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Where it will be served [default: its file name]
    #[arg(long)]
    pub url: Option<String>,
    /// Also write a delta from this packed image; may be repeated
    #[arg(long, value_name = "OLD")]
    pub from: Vec<String>,
}

/// The arguments that say what to pack, which `pack` and `publish` share.
#[derive(Args)]
pub struct ImageArguments {
    /// The image; - is standard input
    pub image: String,
    /// Its version, such as v1.34.3
    #[arg(long, value_name = "V")]
    pub version: Version,
    /// The only board that it is for
    #[arg(long, value_name = "BOARD", value_parser = check_board_name)]
    pub compatible: Option<String>,
    /// Add a part for the partitions NAME.a and NAME.b
    #[arg(long, value_name = "NAME=FILE", value_parser = parse_part)]
    pub part: Vec<(String, PathBuf)>,
    /// Sign it with this Ed25519 key; may be repeated
    #[arg(long, value_name = "FILE")]
    pub key: Vec<PathBuf>,
    /// Add a signature that was made elsewhere; may be repeated
    #[arg(long, value_name = "S")]
    pub signature: Vec<Signature>,
    /// Take the bytes as they are, whatever they look like
    #[arg(long)]
    pub raw: bool,
    /// The zstd level, 1 to 19
    #[arg(long, value_name = "N", default_value_t = 17)]
    #[arg(value_parser = clap::value_parser!(i32).range(1..=19))]
    pub level: i32,
}

fn parse_part(text: &str) -> Result<(String, PathBuf)> {
    let pair = text.split_once('=').filter(|(_, file)| !file.is_empty());
    let (name, file) = pair.context("expected NAME=FILE, such as boot=boot.ext4")?;
    Parts::check_name(name)?;
    Ok((name.into(), file.into()))
}

/// Accepts a board's name only if it is short and printable, so that it cannot add a line to the
/// metadata.
fn check_board_name(name: &str) -> Result<String> {
    let is_plain = name.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    ensure!(
        is_plain && (1..=128).contains(&name.len()),
        "a board's name is 1 to 128 characters of printable ASCII"
    );
    ensure!(
        name == name.trim(),
        "a board's name cannot begin or end with a space"
    );
    Ok(name.into())
}
