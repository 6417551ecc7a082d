//! The command line: arguments in, results out, an exit status.

mod args;
mod backlog;
mod broken_config;
mod doctor;
mod env;
mod install;
mod meter;
mod output;
mod status;
mod transitions;
mod verify;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{self, ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use self::args::{Arguments, Command, OnBoard, Switch};
use self::meter::Meter;
use crate::board::Board;
use crate::fault::Reason;
use crate::host::{ConfigFile, Host, memory, signals};
use crate::image::Progress;
use crate::status::metrics;
use crate::{agent, text, workstation};

/// For the manual pages and the completions.
pub fn command() -> clap::Command {
    Arguments::command()
}

pub fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        // The complaint quotes an argument, which may be a URL with a password.
        let lines = error.to_string();
        let lines: String = lines
            .lines()
            .map(|line| text::loggable(line) + "\n")
            .collect();
        _ = io::stderr().write_all(lines.as_bytes());
        process::exit(error.exit_code())
    });
    output::init_log();
    let status = match dispatch(arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::from(Reason::of(&error).exit_status())
        }
    };
    backlog::drain();
    status
}

fn dispatch(arguments: Arguments) -> Result<()> {
    signals::catch()?;
    memory::return_large_buffers();
    let mut meter = Meter::new();
    let meter = &mut |progress| meter.show(progress);
    let (root, config) = (arguments.root, arguments.config);
    match arguments.command {
        Command::OnBoard(command) => on_board(
            &open_board(Host::new(root)?, config, &command)?,
            command,
            meter,
        ),
        Command::Workstation(command) => {
            workstation::run(command, root, config, meter, output::raw)
        }
    }
}

fn on_board(board: &Board, command: OnBoard, meter: &mut dyn FnMut(Progress)) -> Result<()> {
    let result = match command {
        OnBoard::Manifests => {
            return output::raw(
                crate::cluster::manifests(&board.config.cluster.namespace).as_bytes(),
            );
        }
        OnBoard::Doctor => return doctor::run(board),
        OnBoard::Env(command) => return env::run(board, command),
        OnBoard::Status {
            prometheus: true, ..
        } => return output::raw(metrics::current(board)?.as_bytes()),
        OnBoard::Status {
            check_trial: true, ..
        } => return status::exit_by_trial(board),
        OnBoard::Status { json, .. } => return status::run(board, json),
        OnBoard::Verify { slot } => return verify::run(board, slot, meter),
        OnBoard::Run(arguments) => {
            return output::result(&agent::run(board, arguments.try_into()?, meter)?);
        }
        OnBoard::Install(arguments) => install::run(board, arguments, meter),
        OnBoard::Confirm { force } => transitions::confirm(board, force),
        OnBoard::Rollback { reboot, force } => transitions::rollback(board, force, reboot),
        OnBoard::Hold { switch } => transitions::hold(board, switch == Switch::On),
    };
    metrics::Recorder::default().record(board);
    output::result(&result?)
}

fn open_board(host: Host, path: Option<PathBuf>, command: &OnBoard) -> Result<Board> {
    let ConfigFile { text, config } = ConfigFile::read(&host, path)?;
    match config {
        Ok(config) => Ok(Board::open(host, config)),
        Err(mistake) => broken_config::open_board(host, &text, mistake, command),
    }
}
