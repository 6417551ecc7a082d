//! The command line: arguments in, results out, an exit status.

mod args;
mod backlog;
mod doctor;
mod env;
mod install;
mod meter;
mod output;
#[cfg(feature = "workstation")]
mod pack;
#[cfg(feature = "workstation")]
mod pack_inputs;
#[cfg(feature = "workstation")]
mod plan;
mod salvage;
mod status;
mod verify;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{self, ExitCode};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::args::{Arguments, Command, OnBoard, Switch};
use self::meter::Meter;
use crate::config::{self, Config};
use crate::fault::{Because, Reason};
use crate::host::{Host, memory, signals};
use crate::image::Progress;
use crate::text;
use crate::update::{Board, console, metrics, run};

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
        #[cfg(feature = "workstation")]
        Command::Pack(arguments) => {
            let named_config = config.clone();
            // It has no use for a board's configuration unless it is given one, and
            // needs that only for a download.
            let config = Host::new(root).and_then(|host| match config {
                None => Ok(host.complete(Config::default())),
                path => whole_config(&host, path),
            });
            pack::run(arguments, config, named_config, meter)
        }
        // Whatever goes wrong, its exit status is 1.
        #[cfg(feature = "workstation")]
        Command::Plan(arguments) => {
            plan::run(arguments, root, config).map_err(|error| Reason::Error.error(error))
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
        OnBoard::Status { json, .. } => return status::run(board, json),
        OnBoard::Verify { slot } => return verify::run(board, slot, meter),
        OnBoard::Run(arguments) => {
            return output::result(&run::run(board, arguments.try_into()?, meter)?);
        }
        OnBoard::Install(arguments) => console::install(
            board,
            install::request(arguments, &board.config.download)?,
            meter,
        ),
        OnBoard::Confirm { force } => console::confirm(board, force),
        OnBoard::Rollback { reboot, force } => console::rollback(board, force, reboot),
        OnBoard::Hold { switch } => console::hold(board, switch == Switch::On),
    };
    metrics::Recorder::default().record(board);
    output::result(&result?)
}

/// Its text, and what that says. The default one may be missing; one that was asked
/// for may not.
fn read_config(host: &Host, path: Option<PathBuf>) -> Result<Option<(String, Result<Config>)>> {
    let default =
        Some(host.path(config::DEFAULT_PATH)).filter(|path| path.is_symlink() || path.exists());
    let Some(path) = path.or(default) else {
        let mistyped = host.path(config::DEFAULT_PATH).with_extension("yml");
        if mistyped.exists() {
            let error = format!(
                "{} would not be read; name it config.yaml",
                mistyped.display()
            );
            return Ok(Some((
                text::read_file(&mistyped)?,
                Err(Reason::InvalidConfig.error(error)),
            )));
        }
        return Ok(None);
    };
    let text = text::read_file(&path).because(Reason::InvalidConfig)?;
    let parsed = Config::parse(&text).with_context(|| path.display().to_string());
    Ok(Some((text, parsed.because(Reason::InvalidConfig))))
}

#[cfg(feature = "workstation")]
fn whole_config(host: &Host, path: Option<PathBuf>) -> Result<Config> {
    let config = read_config(host, path)?.map_or(Ok(Config::default()), |(_, parsed)| parsed)?;
    Ok(host.complete(config))
}

fn open_board(host: Host, path: Option<PathBuf>, command: &OnBoard) -> Result<Board> {
    let (text, error) = match read_config(&host, path)? {
        None => return Ok(Board::open(host, Config::default())),
        Some((_, Ok(config))) => return Ok(Board::open(host, config)),
        Some((text, Err(error))) => (text, error),
    };

    let Some(salvage) = salvage::salvage(&text) else {
        return Err(error);
    };

    use OnBoard::*;
    if let Run(run) = command
        && !run.dry_run
    {
        // The environment may be in doubt, but only the right one can show this boot's trial.
        let board = Board::open(host, salvage.config);
        console::fail_trial(&board, &error, !run.no_reboot)?;
        return Err(error);
    }

    // A person has to be able to rescue the board all the same.
    let is_rescue = matches!(
        command,
        Status { .. } | Env(_) | Rollback { .. } | Hold { .. }
    );
    if !is_rescue || salvage.is_environment_in_doubt {
        return Err(error);
    }
    let board = Board::open(host, salvage.config);
    let needs_running_slot = match command {
        Env(command) => matches!(command, args::Env::Init { .. }),
        _ => true,
    };
    if salvage.has_lost_slots
        && needs_running_slot
        && !matches!(board.layout.running(), Ok(Some(_)))
    {
        return Err(error);
    }
    log::warn!("{error:#}; going on without that part");
    Ok(board)
}
