//! A board's build has none of the workstation's commands, and uses this file in place of the whole
//! folder.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::image::Observer;

/// The workstation's commands, of which a board's build has none.
#[derive(Subcommand)]
pub enum Command {}

/// Is never called, because no `Command` can exist.
pub fn run(
    command: Command,
    _root: Option<PathBuf>,
    _config: Option<PathBuf>,
    _meter: Observer,
    _print: fn(&[u8]) -> Result<()>,
) -> Result<()> {
    match command {}
}
