//! `slotup env`: the U-Boot environment, as `fw_printenv` shows it.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::args::Env;
use super::output;
use crate::fault::{Because, Reason};
use crate::text;
use crate::uboot::{self, Store};
use crate::update::{Board, import, recovery};

pub fn run(board: &Board, command: Env) -> Result<()> {
    let store = board.store()?;
    match command {
        Env::Init { file, force } => {
            let env = read(&file, uboot::Env::from_text)?;
            output::result(&recovery::init_environment(board, env, force)?)
        }
        Env::Import { file } => {
            output::result(&import::import(board, read(&file, uboot::assignments)?)?)
        }
        Env::List => {
            let env = store.read()?;
            let mut variables = env.variables().into_iter();
            variables.try_for_each(|(name, value)| print(&[name, b"=", value].concat()))
        }
        Env::Get { name } => print(
            store
                .read()?
                .get(&name)
                .with_context(|| format!("{name:?} is not set"))?,
        ),
        Env::Set { assignments } => {
            let changes = assignments.iter().map(|text| split(text.as_bytes()));
            change(
                store,
                &changes
                    .collect::<Result<Vec<_>>>()
                    .because(Reason::InvalidConfig)?,
            )
        }
        Env::Unset { names } => {
            let changes: Vec<_> = names.iter().map(|name| (name.as_str(), &[][..])).collect();
            change(store, &changes)
        }
    }
}

fn read<T>(file: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
    text::read_file(file)
        .and_then(|text| parse(&text).with_context(|| file.display().to_string()))
        .because(Reason::InvalidConfig)
}

fn split(assignment: &[u8]) -> Result<(&str, &[u8])> {
    let equals = assignment.iter().position(|&byte| byte == b'=');
    let equals =
        equals.with_context(|| format!("\"{}\" is not NAME=VALUE", assignment.escape_ascii()))?;
    let name = std::str::from_utf8(&assignment[..equals]).context("a name is not UTF-8")?;
    Ok((name, &assignment[equals + 1..]))
}

fn change(store: &Store, changes: &[(&str, &[u8])]) -> Result<()> {
    let checked = changes
        .iter()
        .try_for_each(|(name, _)| uboot::check_name(name));
    checked.because(Reason::InvalidConfig)?;
    store.update(|env| {
        changes
            .iter()
            .try_for_each(|(name, value)| env.set(name, value))
    })
}

/// A script gets the very bytes, and a terminal nothing that could steer it.
fn print(line: &[u8]) -> Result<()> {
    match io::stdout().is_terminal() {
        true => output::raw((text::printable(&String::from_utf8_lossy(line)) + "\n").as_bytes()),
        false => output::raw(&[line, b"\n"].concat()),
    }
}
