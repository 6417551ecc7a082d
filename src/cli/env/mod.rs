//! `slotup env` reads and changes the U-Boot environment. It lists the variables as `fw_printenv`
//! does.

mod import;
mod init;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::args::EnvCommand;
use super::output;
use crate::board::Board;
use crate::config::check_variable_name;
use crate::fault::{Because, Reason, fail};
use crate::text;
use crate::uboot::{self, Assignment, EnvText, Store};

pub fn run(board: &Board, command: EnvCommand) -> Result<()> {
    if let EnvCommand::Import { .. } | EnvCommand::Init { file: Some(_), .. } = command {
        check_takes_script(board)?;
    }
    match command {
        EnvCommand::Init { file, force } => output::result(&match file {
            Some(file) => init::init_environment(board, &read(&file)?, force)?,
            None => init::init_state_partition(board, force)?,
        }),
        EnvCommand::Import { file } => output::result(&import::import(board, &read(&file)?)?),
        EnvCommand::List => print(
            board
                .store
                .environment()?
                .read()?
                .listing()
                .into_iter()
                .map(Vec::from),
        ),
        EnvCommand::Get { name } => {
            let value = board
                .store
                .environment()?
                .read()?
                .get(&name)
                .map(<[u8]>::to_vec);
            print([value.with_context(|| format!("{name:?} is not set"))?])
        }
        EnvCommand::Set { assignments } => {
            let parse = |text: &OsString| {
                uboot::assignment(text.as_bytes()).with_context(|| format!("{text:?}"))
            };
            change(
                board.store.environment()?,
                assignments.iter().map(parse).collect(),
            )
        }
        EnvCommand::Unset { names } => {
            let removal = |name: String| check_variable_name(&name).map(|()| (name, Vec::new()));
            change(
                board.store.environment()?,
                names.into_iter().map(removal).collect(),
            )
        }
    }
}

/// Refuses to put a boot script into a state partition, where nothing would run it.
fn check_takes_script(board: &Board) -> Result<()> {
    if board.store.is_in_state_partition() {
        fail!(
            InvalidConfig,
            "this board boots with boot.scr, which takes its variables from board.env on the \
             partition `boot`, and from /boot/boot.env in the image; to rebuild the A/B state, run \
             `slotup env init` with no file"
        );
    }
    Ok(())
}

fn read(file: &Path) -> Result<EnvText> {
    text::read_file_bytes(file)
        .and_then(|text| EnvText::parse(&text).with_context(|| file.display().to_string()))
        .because(Reason::InvalidConfig)
}

fn change(store: &Store, arguments: Result<Vec<Assignment>>) -> Result<()> {
    let mut changes = arguments.because(Reason::InvalidConfig)?.into_iter();
    store.update(|env| changes.try_for_each(|(name, value)| env.set(&name, value)))
}

/// Prints `lines`. A script gets their exact bytes. A terminal gets only printable characters, so
/// that a value cannot control it.
fn print(lines: impl IntoIterator<Item = Vec<u8>>) -> Result<()> {
    let (mut bytes, is_terminal) = (Vec::new(), io::stdout().is_terminal());
    for line in lines {
        bytes.extend(match is_terminal {
            true => text::printable(&String::from_utf8_lossy(&line)).into(),
            false => line,
        });
        bytes.push(b'\n');
    }
    output::raw(&bytes)
}
