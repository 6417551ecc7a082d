//! The command line: arguments in, results out, an exit status.

mod args;
mod doctor;
mod env;
mod install;
mod meter;
mod output;
mod status;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use self::args::{Arguments, Command, Switch};
use self::meter::Meter;
use crate::config::{self, Config};
use crate::fault::Reason;
use crate::host::{Host, signals};
use crate::update::{Board, console, run};

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    output::init_log();
    match dispatch(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::from(Reason::of(&error).exit_status())
        }
    }
}

fn dispatch(arguments: Arguments) -> Result<()> {
    signals::catch()?;
    let host = Host::new(arguments.root)?;
    let config = load_config(&host, arguments.config)?;
    let board = &Board::open(host, config);
    let mut meter = Meter::new();
    let meter = &mut |progress| meter.show(progress);
    let result = match arguments.command {
        Command::Manifests => {
            return output::raw(
                crate::cluster::manifests(&board.config.cluster.namespace).as_bytes(),
            );
        }
        Command::Doctor => return doctor::run(board),
        Command::Env(command) => return env::run(board, command),
        Command::Status { json } => return status::run(board, json),
        Command::Verify { slot } => return verify::run(board, slot, meter),
        Command::Run(arguments) => run::run(board, arguments.try_into()?, meter),
        Command::Install(arguments) => console::install(board, install::request(arguments)?, meter),
        Command::Confirm { force } => console::confirm(board, force),
        Command::Rollback { reboot, force } => console::rollback(board, force, reboot),
        Command::Hold { switch } => console::hold(board, switch == Switch::On),
    };
    output::result(&result?)
}

/// The default file may be missing; one that was asked for may not.
fn load_config(host: &Host, path: Option<PathBuf>) -> Result<Config> {
    let default =
        Some(host.path(config::DEFAULT_PATH)).filter(|path| path.is_symlink() || path.exists());
    path.or(default)
        .map_or(Ok(Config::default()), |path| Config::load(&path))
}
