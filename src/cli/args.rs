//! The commands, their arguments and their help.
//!
//! clap prints each `///` comment in this file as help, which has to fit 80 columns. Comments for
//! the reader of the code therefore use `//`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::agent;
use crate::config::Config;
use crate::release::{Digest, Version};
use crate::slot::Slot;
use crate::source::Location;
use crate::text::Span;
use crate::workstation;

// The whole command line: the options that all commands take, and one command.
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
pub struct CommandLine {
    /// Look for every default path beneath DIR
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    pub root: Option<PathBuf>,
    /// Read FILE in place of /etc/slotup/config.yaml
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    pub config: Option<PathBuf>,
    #[command(subcommand)]
    pub command: AnyCommand,
}

// Any of slotup's commands. The help lists both kinds together.
#[derive(Subcommand)]
pub enum AnyCommand {
    #[command(flatten)]
    Board(BoardCommand),
    #[command(flatten)]
    Workstation(workstation::Command),
}

// The commands that use a board's configuration.
#[derive(Subcommand)]
pub enum BoardCommand {
    /// Finish a trial, then install what the OSUpgrade asks for
    #[command(after_help = "\
Examples:
  slotup run --watch
  slotup run --dry-run
  slotup run --from /mnt/usb/upgrade.yaml
  slotup run --from https://host/catalog.yaml    # follows its `stable`")]
    Run(RunArguments),
    /// Show both slots, and what boots next
    #[command(after_help = "Example:\n  slotup status --json")]
    Status {
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
        /// Print metrics in Prometheus's text format
        #[arg(long, conflicts_with = "json")]
        prometheus: bool,
        /// Exit with 10 in a trial, and 11 outside one
        #[arg(long, conflicts_with_all = ["json", "prometheus"])]
        check_trial: bool,
    },
    /// Write an image to the spare slot, verify it and arm it
    #[command(after_help = "\
The image is raw, or compressed with zstd, gzip or xz. Its SHA-256 and size are
those of the raw bytes. A packed image states them itself, and its version too.
From a folder or a catalog, slotup takes `stable`, or else the newest release.

Examples:
  slotup install /mnt/usb/releases --reboot
  slotup install /mnt/usb/packed.img.zst --reboot
  slotup install appliance.img.zst --version v1.34.3 --reboot
  slotup install https://host/a.img.zst --version v1.34.3 --sha256 9f86...0a08
  slotup install oci://registry.example/os:v1.34.3
  slotup install /dev/sda1 --version v1.34.3 --slot a   # on a rescue system")]
    Install(InstallArguments),
    /// Keep the slot that is on trial, and end its trial
    #[command(after_help = "Example:\n  slotup confirm")]
    Confirm {
        /// Keep the running slot even if it is not on trial
        #[arg(long)]
        force: bool,
    },
    /// Go back to the previous slot, or disarm the spare slot
    #[command(after_help = "Example:\n  slotup rollback --reboot")]
    Rollback {
        /// Reboot if the rollback needs it
        #[arg(long)]
        reboot: bool,
        /// Try the other slot even if it is not marked good
        #[arg(long)]
        force: bool,
    },
    /// Keep `run` from starting updates, even after a reboot
    #[command(after_help = "Example:\n  slotup hold on")]
    Hold {
        #[arg(value_name = "on|off", hide_possible_values = true)]
        switch: Switch,
    },
    /// Read a slot, and compare it with what was installed
    #[command(after_help = "Example:\n  slotup verify b")]
    Verify {
        /// The slot to verify [default: both]
        #[arg(value_name = "a|b")]
        slot: Option<Slot>,
    },
    /// Show an image's or a delta's version, board, parts and signatures
    #[command(after_help = "Example:\n  slotup inspect releases/v1.34.3.img.zst")]
    Inspect {
        /// The image or the delta
        #[arg(value_name = "FILE|URL")]
        source: String,
        /// Take the bytes as they are, whatever they look like
        #[arg(long)]
        raw: bool,
        /// Print JSON, for scripts
        #[arg(long)]
        json: bool,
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
    Env(EnvCommand),
    /// Check all that an update needs, and say how to fix each fault
    #[command(after_help = "Example:\n  slotup doctor")]
    Doctor,
    /// Print the CRDs, the RBAC and the admission policy
    #[command(after_help = "Example:\n  slotup manifests | kubectl apply -f -")]
    Manifests,
}

// The arguments of `slotup run`.
#[derive(Args)]
pub struct RunArguments {
    /// Keep running, and act on every change
    #[arg(long, conflicts_with = "dry_run")]
    watch: bool,
    /// Limit each wait for the cluster [default: 2m]
    #[arg(long, value_name = "DURATION")]
    wait: Option<Span>,
    /// Follow this OSUpgrade or catalog, not a cluster
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// Stop before the reboot
    #[arg(long)]
    pub no_reboot: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

impl RunArguments {
    // Returns the options of the agent. `--from` goes before the `from` of the configuration.
    pub fn into_options(self, config: &Config) -> anyhow::Result<agent::Options> {
        let from = self.from.as_deref().or(config.from.as_deref());
        Ok(agent::Options {
            watch: self.watch,
            wait: self.wait.map(|span| span.0),
            from: from.map(Location::from_argument).transpose()?,
            reboot: !self.no_reboot,
            dry_run: self.dry_run,
        })
    }
}

// The arguments of `slotup install`.
#[derive(Args)]
pub struct InstallArguments {
    /// An image, a folder or a catalog; - is standard input
    #[arg(value_name = "FILE|DIR|URL|-")]
    pub source: String,
    /// The image's version, or the one to take from a catalog
    #[arg(long, value_name = "V")]
    pub version: Option<Version>,
    /// The raw image's SHA-256; optional for a local file
    #[arg(long, value_name = "HEX")]
    pub sha256: Option<Digest>,
    /// The raw image's size in bytes
    #[arg(long, value_name = "N")]
    pub size: Option<u64>,
    /// The image's signature, in base64
    #[arg(long, value_name = "S")]
    pub signature: Option<String>,
    /// Skip the signature check, even if the board has keys
    #[arg(long)]
    pub allow_unsigned: bool,
    /// Write the bytes as they are, whatever they look like
    #[arg(long)]
    pub raw: bool,
    /// The slot to write, if neither slot is running
    #[arg(long, value_name = "a|b")]
    pub slot: Option<Slot>,
    /// Reboot into the new image
    #[arg(long)]
    pub reboot: bool,
}

impl InstallArguments {
    // Whether an option is given that fits one image, and not a catalog.
    pub fn describes_an_image(&self) -> bool {
        self.sha256.is_some() || self.size.is_some() || self.signature.is_some() || self.raw
    }
}

// The argument of `slotup hold`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

// The subcommands of `slotup env`.
#[derive(Subcommand)]
pub enum EnvCommand {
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
    /// Rebuild a destroyed A/B state, or a whole environment from a file
    #[command(after_help = "\
Examples:
  slotup env init                          # on a board that boots with boot.scr
  slotup env init /etc/slotup/uboot.env    # on a board with a stored script")]
    Init {
        file: Option<PathBuf>,
        /// Replace the environment even if it is valid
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
        let mut command = CommandLine::command();
        command.build();
        check(&mut command);
    }
}
