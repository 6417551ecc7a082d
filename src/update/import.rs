//! `env import`: a new boot script for a board in the field.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::board::Board;
use super::state::{counts_in_vain, is_state_variable};
use crate::fault::fail;

/// Sets the variables in one write, so that a power cut leaves no mixture of two
/// scripts. The file also has a factory board's A/B state, which is left out.
pub fn import(board: &Board, assignments: Vec<(String, String)>) -> Result<String> {
    if assignments.is_empty() {
        fail!(InvalidConfig, "the file has no NAME=VALUE line");
    }
    // Of two values the later counts, as when the board's file follows boot.env.
    let mut variables: BTreeMap<_, _> = assignments.into_iter().collect();
    variables.retain(|name, _| !is_state_variable(name, &board.config.env.slot_variable));

    let changed = board.store()?.update(|env| {
        let before = env.clone();
        variables.retain(|name, value| before.get(name).unwrap_or_default() != value.as_bytes());
        for (name, value) in &variables {
            env.set(name, value)?;
        }
        for name in ["bootcmd", "altbootcmd"] {
            ensure!(
                env.get(name).is_some() || before.get(name).is_none(),
                "the file removes `{name}`, without which U-Boot stops at its prompt"
            );
        }
        ensure!(
            !counts_in_vain(env) || counts_in_vain(&before),
            "the file turns `bootlimit` off during a trial, which could then never fall back"
        );
        if !variables.is_empty() {
            board.check_room_in(env.clone())?;
        }
        Ok(variables.len())
    })?;
    Ok(format!(
        "variables changed: {changed}; the A/B state is as it was"
    ))
}
