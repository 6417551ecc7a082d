//! The command line. It parses the arguments, runs the command, prints the result and chooses the
//! exit status.

mod args;
mod backlog;
mod broken_config;
mod doctor;
mod env;
mod inspect;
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

use self::args::{AnyCommand, BoardCommand, CommandLine, Switch};
use self::meter::Meter;
use crate::board::Board;
use crate::fault::Reason;
use crate::host::{ConfigFile, Host, memory, signals};
use crate::image::Observer;
use crate::status::metrics;
use crate::{agent, text, workstation};

/// Returns the definition of the command line, from which the manual pages and the shell
/// completions are generated.
pub fn command() -> clap::Command {
    CommandLine::command()
}

/// Runs the command that the process's arguments name, and returns its exit status.
pub fn main() -> ExitCode {
    // A release is built to abort at a panic. Other builds must not go on without a thread either.
    #[cfg(panic = "unwind")]
    std::panic::set_hook(Box::new(|panic| {
        _ = writeln!(io::stderr(), "slotup {panic}");
        process::abort()
    }));
    let arguments = CommandLine::try_parse().unwrap_or_else(|error| {
        if !error.use_stderr() {
            error.exit();
        }
        // clap's error quotes an argument, which may be a URL with a password. So each line is
        // cleaned as a line of the log would be.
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

fn dispatch(arguments: CommandLine) -> Result<()> {
    signals::catch()?;
    memory::return_large_buffers();
    let mut meter = Meter::new();
    let meter = &mut |progress| meter.show(progress);
    let (root, config) = (arguments.root, arguments.config);
    match arguments.command {
        AnyCommand::Board(command) => run_on_board(
            &open_board(Host::new(root)?, config, &command)?,
            command,
            meter,
        ),
        AnyCommand::Workstation(command) => {
            workstation::run(command, root, config, meter, output::raw)
        }
    }
}

fn run_on_board(board: &Board, command: BoardCommand, meter: Observer) -> Result<()> {
    let result = match command {
        BoardCommand::Manifests => {
            return output::raw(
                crate::cluster::manifests(&board.config.cluster.namespace).as_bytes(),
            );
        }
        BoardCommand::Doctor => return doctor::run(board),
        BoardCommand::Env(command) => return env::run(board, command),
        BoardCommand::Status {
            prometheus: true, ..
        } => return output::raw(metrics::current(board)?.as_bytes()),
        BoardCommand::Status {
            check_trial: true, ..
        } => return status::exit_by_trial(board),
        BoardCommand::Status { json, .. } => return status::run(board, json),
        BoardCommand::Inspect { source, raw, json } => {
            return inspect::run(board, &source, raw, json, meter);
        }
        BoardCommand::Verify { slot } => return verify::run(board, slot, meter),
        BoardCommand::Run(arguments) => {
            if !arguments.dry_run {
                board.store.note_boot();
            }
            let options = arguments.into_options(&board.config)?;
            return output::result(&agent::run(board, options, meter)?);
        }
        BoardCommand::Install(arguments) => install::run(board, arguments, meter),
        BoardCommand::Confirm { force } => transitions::confirm(board, force),
        BoardCommand::Rollback { reboot, force } => transitions::rollback(board, force, reboot),
        BoardCommand::Hold { switch } => transitions::hold(board, switch == Switch::On),
    };
    metrics::Recorder::default().record(board);
    output::result(&result?)
}

fn open_board(host: Host, path: Option<PathBuf>, command: &BoardCommand) -> Result<Board> {
    let ConfigFile { text, config } = ConfigFile::read(&host, path)?;
    match config {
        Ok(config) => Ok(Board::open(host, config)),
        Err(mistake) => broken_config::open_board(host, &text, mistake, command),
    }
}
