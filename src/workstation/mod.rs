//! Implements the commands for a workstation. A board's build has `absent.rs` in place of this
//! whole folder.

mod disk;
mod folder;
mod hangup;
mod output;
mod pack;
mod plan;
mod settings;
mod unpack;

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use self::settings::download_settings;
use crate::fault::Reason;
use crate::image::Observer;

/// The commands that run on a workstation, and not on a board.
#[derive(Subcommand)]
pub enum Command {
    /// Say what an OSUpgrade would do to a cluster, and what would stop it
    #[command(after_help = "\
It changes nothing. Exit status: 0 if the rollout could finish, else 1.

Example:
  slotup plan upgrade.yaml && kubectl apply -f upgrade.yaml")]
    Plan(plan::PlanArguments),
    /// Pack and sign an image, make its deltas, and list it in a catalog
    #[command(after_help = "\
The folder gets the files and a catalog.yaml. Serve it as it is, from a web
server, a registry or a USB stick.

Example:
  slotup publish rootfs.ext4 --version v1.34.3 --to releases \\
    --key vendor.key --stable")]
    Publish(Box<folder::publish::PublishArguments>),
    /// Check or prune a folder of releases, and promote or block one
    #[command(after_help = "\
Examples:
  slotup catalog releases check
  slotup catalog releases stable v1.34.3
  slotup catalog releases block v1.34.2
  slotup catalog releases prune --keep 5")]
    Catalog(folder::CatalogArguments),
    /// Pack one image, and print its entry for a catalog of your own
    #[command(after_help = "\
The result is an ordinary .zst. Its catalog entry goes to standard output.
Deltas are written beside it, and have to be served beside it too.

Example:
  slotup pack rootfs.ext4 --version v1.34.3 --output v1.34.3.img.zst \\
    --from v1.34.0.img.zst")]
    Pack(Box<pack::PackArguments>),
    /// Make the whole disk of a new board, with a packed image in slot a
    #[command(after_help = "\
A SIZE or an OFFSET is a number of bytes, with K, M or G for powers of 1024.

Examples:
  slotup disk v1.34.0.img.zst --output disk.img --slot-size 4G
  slotup disk v1.34.0.img.zst --output disk.img \\
    --firmware u-boot-rockchip.bin@32K")]
    Disk(disk::DiskArguments),
}

/// Runs `command`, and passes its output to `print`. `root` and `config` are the options that every
/// command has.
pub fn run(
    command: Command,
    root: Option<PathBuf>,
    config: Option<PathBuf>,
    meter: Observer,
    print: fn(&[u8]) -> Result<()>,
) -> Result<()> {
    match command {
        Command::Pack(arguments) => print(pack::run(*arguments, root, config, meter)?.as_bytes()),
        Command::Publish(arguments) => {
            let settings = download_settings(root, config, [&arguments.input.image])?;
            print(folder::publish::run(&arguments, &settings, meter)?.as_bytes())
        }
        Command::Catalog(arguments) => folder::run(
            arguments,
            &download_settings(root, config, [])?,
            meter,
            print,
        ),
        Command::Disk(arguments) => print(disk::run(arguments, meter)?.as_bytes()),
        // Whatever goes wrong, the exit status of `plan` is 1.
        Command::Plan(arguments) => {
            plan::run(arguments, root, config, print).map_err(|error| Reason::Error.error(error))
        }
    }
}
