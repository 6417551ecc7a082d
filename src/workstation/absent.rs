//! This stands for the folder in a board's build, which has none of the workstation's commands.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use crate::image::Progress;

#[derive(Subcommand)]
pub enum Command {}

pub fn run(
    command: Command,
    _root: Option<PathBuf>,
    _config: Option<PathBuf>,
    _meter: &mut dyn FnMut(Progress),
    _print: fn(&[u8]) -> Result<()>,
) -> Result<()> {
    match command {}
}
