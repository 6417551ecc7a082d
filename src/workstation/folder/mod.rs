//! Keeps a folder of releases: `slotup publish` adds to it, and `slotup catalog` looks after it.
//!
//! - `store` reads the folder, and has the locks and the order of writes that keep its catalog true.
//! - `yaml` edits the catalog's text.
//! - `boards` says what the catalog means for each board, and `paths` follows the upgrade paths.
//! - `publish`, `check`, `promote` and `prune` are the commands.

mod boards;
mod check;
mod paths;
mod promote;
mod prune;
pub mod publish;
mod store;
mod yaml;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};

use self::store::Folder;
use crate::config::DownloadSettings;
use crate::fault::Reason;
use crate::image::Observer;
use crate::release::Version;

/// The arguments of `slotup catalog`.
#[derive(Args)]
pub struct CatalogArguments {
    /// The folder that `slotup publish` keeps
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(subcommand)]
    command: CatalogCommand,
}

// The subcommands of `slotup catalog`. The comments are their help text.
#[derive(Subcommand)]
enum CatalogCommand {
    /// Check every file, signature, delta and upgrade path
    Check {
        /// Require a signature by this public key; may be repeated
        #[arg(long, value_name = "FILE")]
        key: Vec<PathBuf>,
    },
    /// Make this version the one that `stable` stands for
    Stable { version: Version },
    /// Keep all boards from installing this version
    Block { version: Version },
    /// Delete old releases, but keep every upgrade path whole
    Prune {
        /// Keep each board's newest N releases
        #[arg(long, value_name = "N")]
        keep: NonZeroUsize,
    },
}

/// Runs `slotup catalog`, and passes its output to `print`.
pub fn run(
    arguments: CatalogArguments,
    settings: &DownloadSettings,
    observer: Observer,
    print: fn(&[u8]) -> Result<()>,
) -> Result<()> {
    let folder = &Folder::open(arguments.folder)?;
    let said = match arguments.command {
        CatalogCommand::Check { key } => {
            // Whatever goes wrong, the exit status of `check` is 1.
            let checked = check::run(folder, &key, settings, observer, print);
            checked.map_err(|error| Reason::Error.error(error))?
        }
        CatalogCommand::Stable { version } => promote::set_stable(folder, &version)?,
        CatalogCommand::Block { version } => promote::block(folder, &version)?,
        CatalogCommand::Prune { keep } => prune::run(folder, keep.get())?,
    };
    print(said.as_bytes())
}
