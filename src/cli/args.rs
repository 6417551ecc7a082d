//! The arguments and their help, which fits 80 columns.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::Span;
use crate::fault::{Because, Reason};
use crate::image::Format;
use crate::release::{Digest, Label, Signature, Version};
use crate::slot::Slot;
use crate::source::Location;
use crate::update::run;

/// A/B updater for Kubernetes appliances that boot with U-Boot
#[derive(Parser)]
#[command(
    version,
    after_help = "\
Examples:
  slotup status
  slotup doctor
  slotup install /mnt/usb/appliance.img.zst --version v1.34.3 --reboot
  slotup rollback --reboot

Exit status: 0 done, 1 failed, 2 usage or configuration, 75 try again later."
)]
pub struct Arguments {
    /// Look for every default path beneath DIR
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    pub root: Option<PathBuf>,
    /// Read FILE, not /etc/slotup/config.yaml
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    pub config: Option<PathBuf>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    OnBoard(OnBoard),
    /// Say what an OSUpgrade would do to a cluster, and what would stop it
    #[cfg(feature = "workstation")]
    #[command(after_help = "\
It changes nothing. Exit status: 0 if the rollout could finish, else 1.

Example:
  slotup plan upgrade.yaml && kubectl apply -f upgrade.yaml")]
    Plan(Plan),
    /// Make an image of which boards fetch only what they lack
    #[cfg(feature = "workstation")]
    #[command(after_help = "\
The result is an ordinary .zst. Its catalog entry goes to standard output.
Deltas are written beside it, and have to be served beside it too.

Example:
  slotup pack rootfs.ext4 --version v1.34.3 --output v1.34.3.img.zst \\
    --from v1.34.0.img.zst")]
    Pack(Pack),
}

#[derive(Subcommand)]
pub enum OnBoard {
    /// Finish a trial, then install what the OSUpgrade asks for
    #[command(after_help = "\
Examples:
  slotup run --watch
  slotup run --dry-run
  slotup run --from /mnt/usb/upgrade.yaml")]
    Run(Run),
    /// Show both slots, and what boots next
    #[command(after_help = "Example:\n  slotup status --json")]
    Status {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
        /// Print metrics in Prometheus's text format
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
    },
    /// Write an image to the spare slot, verify it and arm it
    #[command(after_help = "\
The image is raw, zstd, gzip or xz. Its SHA-256 and size are those of the raw
bytes. A packed image brings them along, and its version.

Examples:
  slotup install /mnt/usb/packed.img.zst --reboot
  slotup install appliance.img.zst --version v1.34.3 --reboot
  slotup install https://host/a.img.zst --version v1.34.3 --sha256 9f86...0a08
  slotup install oci://registry.example/os:v1.34.3
  slotup install /dev/sda1 --version v1.34.3 --slot a   # on a rescue system")]
    Install(Install),
    /// Keep the slot that is on trial
    #[command(after_help = "Example:\n  slotup confirm")]
    Confirm {
        /// Keep the running slot, whatever is pending
        #[arg(long)]
        force: bool,
    },
    /// Go back to the other slot, or disarm it
    #[command(after_help = "Example:\n  slotup rollback --reboot")]
    Rollback {
        /// Reboot, if that is needed
        #[arg(long)]
        reboot: bool,
        /// Try the other slot even if it is not marked good
        #[arg(long)]
        force: bool,
    },
    /// Keep `run` from starting updates, across reboots
    #[command(after_help = "Example:\n  slotup hold on")]
    Hold {
        #[arg(value_name = "on|off", hide_possible_values = true)]
        switch: Switch,
    },
    /// Read a slot, and compare it with what was installed
    #[command(after_help = "Example:\n  slotup verify b")]
    Verify {
        /// The slot; both if left out
        #[arg(value_name = "a|b")]
        slot: Option<Slot>,
    },
    /// Read or change the U-Boot environment
    #[command(
        subcommand,
        after_help = "\
Examples:
  slotup env get slot
  slotup env set bootdelay=3 bootlimit=5
  slotup env import /etc/slotup/uboot.env"
    )]
    Env(Env),
    /// Check all that an update needs, and say how to fix it
    #[command(after_help = "Example:\n  slotup doctor")]
    Doctor,
    /// Print the CRDs, the RBAC and the admission policy
    #[command(after_help = "Example:\n  slotup manifests | kubectl apply -f -")]
    Manifests,
}

#[derive(Args)]
pub struct Run {
    /// Stay, and follow every change
    #[arg(long, conflicts_with = "dry_run")]
    watch: bool,
    /// Bounds each wait for the cluster [default: 2m]
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
    /// Take the OSUpgrade from here, not from a cluster
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// Stop short of rebooting
    #[arg(long)]
    pub no_reboot: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl TryFrom<Run> for run::Options {
    type Error = anyhow::Error;

    fn try_from(run: Run) -> anyhow::Result<Self> {
        Ok(Self {
            watch: run.watch,
            wait: run.wait.map(|span| span.0),
            from: run.from.as_deref().map(location).transpose()?,
            reboot: !run.no_reboot,
            dry_run: run.dry_run,
        })
    }
}

/// Not parsed by clap, whose error would quote a URL's secrets.
pub fn location(text: &str) -> anyhow::Result<Location> {
    text.parse().because(Reason::InvalidConfig)
}

pub fn format(is_raw: bool) -> Format {
    if is_raw {
        Format::Raw
    } else {
        Format::Detected
    }
}

#[derive(Args)]
pub struct Install {
    /// The image; - is standard input
    #[arg(value_name = "FILE|URL|-")]
    pub source: String,
    /// The image's version, such as v1.34.3
    #[arg(long, value_name = "V")]
    pub version: Option<Version>,
    /// Its SHA-256; optional for a local file
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<Digest>,
    /// Its size in bytes
    #[arg(long, value_name = "N")]
    pub size: Option<u64>,
    /// Its signature, in base64
    #[arg(long, value_name = "S")]
    pub signature: Option<String>,
    /// Check no signature, although there are keys
    #[arg(long)]
    pub allow_unsigned: bool,
    /// Take the bytes as they are, whatever they look like
    #[arg(long)]
    pub raw: bool,
    /// The slot to write, where neither is running
    #[arg(long, value_name = "a|b")]
    pub slot: Option<Slot>,
    /// Reboot into it
    #[arg(long)]
    pub reboot: bool,
}

#[derive(Args)]
pub struct Plan {
    /// The OSUpgrade; - is standard input
    pub file: String,
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Pack {
    /// The image; - is standard input
    pub image: String,
    /// Its version, such as v1.34.3
    #[arg(long, value_name = "V")]
    pub version: Version,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    pub output: PathBuf,
    /// Where it will be served [default: its file name]
    #[arg(long)]
    pub url: Option<String>,
    /// Also write a delta from this packed image; may be repeated
    #[arg(long, value_name = "OLD")]
    pub from: Vec<String>,
    /// The only board that it is for
    #[arg(long, value_name = "BOARD", value_parser = Label::check_board_name)]
    pub compatible: Option<String>,
    /// Sign it with this Ed25519 key
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Or store a signature that was made elsewhere
    #[arg(long, value_name = "S", conflicts_with = "key")]
    pub signature: Option<Signature>,
    /// Take the bytes as they are, whatever they look like
    #[arg(long)]
    pub raw: bool,
    /// The zstd level, 1 to 19
    #[arg(long, value_name = "N", default_value_t = 17, value_parser = clap::value_parser!(i32).range(1..=19))]
    pub level: i32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Subcommand)]
pub enum Env {
    /// Print every variable
    List,
    /// Print one variable's value
    Get { name: String },
    /// Set variables, all in one write
    Set {
        #[arg(required = true, value_name = "NAME=VALUE")]
        assignments: Vec<OsString>,
    },
    /// Remove variables, all in one write
    Unset {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Set a file's variables in one write, except the A/B state
    #[command(after_help = "Example:\n  slotup env import /etc/slotup/uboot.env")]
    Import { file: PathBuf },
    /// Rebuild a destroyed environment from NAME=VALUE lines
    #[command(after_help = "Example:\n  slotup env init /etc/slotup/uboot.env")]
    Init {
        file: PathBuf,
        /// Replace it even if it is valid
        #[arg(long)]
        force: bool,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn check(command: &mut clap::Command) {
        for line in command.render_long_help().to_string().lines() {
            assert!(
                line.len() <= 80 && line.is_ascii(),
                "{}: {line}",
                command.get_name()
            );
        }
        command.get_subcommands_mut().for_each(check);
    }

    #[test]
    fn help_fits_a_serial_console() {
        let mut command = Arguments::command();
        command.build();
        check(&mut command);
    }
}
