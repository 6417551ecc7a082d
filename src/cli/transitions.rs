//! `slotup confirm`, `rollback` and `hold`. These commands do not wait for a `run` that is active.
//! That `run` notices their change, and adapts to it.

use anyhow::{Context, Result};
use log::info;

use crate::agent;
use crate::board::Board;
use crate::boot::{Rollback, Situation};
use crate::host::reboot::reboot;

/// Ends the trial, and keeps the running slot. Returns the result in words.
pub fn confirm(board: &Board, force: bool) -> Result<String> {
    let (before, confirmed, after) = board
        .store
        .change(|state| Ok((state.clone(), state.confirm(force)?, state.clone())))?;
    let slot = after.boot.running.context("no slot is running")?;
    if !confirmed {
        return Ok(format!("nothing to confirm: {}", before.describe()));
    }
    if after.is_kubeadm_due() {
        return Ok(format!(
            "confirmed {}; `slotup run` has yet to run `kubeadm upgrade`",
            after.name_of(slot)
        ));
    }
    if before.situation() == Situation::Trial {
        board.hooks.after_confirming(slot, &after, false)?;
    }
    Ok(format!("confirmed {}", after.name_of(slot)))
}

/// Chooses the other slot for the next boot, or disarms it. Returns the result in words.
pub fn rollback(board: &Board, force: bool, should_reboot: bool) -> Result<String> {
    let (outcome, state) = board
        .store
        .change(|state| Ok((state.roll_back(force)?, state.clone())))?;
    let (to, verb) = match outcome {
        Rollback::Disarmed(slot) => {
            return Ok(format!(
                "disarmed {}; no reboot is needed",
                state.name_of(slot)
            ));
        }
        Rollback::Begun(to) => (to, "rolling"),
        Rollback::AlreadyPending(to) => (to, "already rolling"),
    };
    agent::tell_cluster(board);
    if should_reboot {
        board.hooks.before_rollback(to, &state);
    }
    reboot_if(
        should_reboot,
        board,
        format!("{verb} back to {}", state.name_of(to)),
    )
}

/// Turns the hold on or off. Returns the result in words.
pub fn hold(board: &Board, on: bool) -> Result<String> {
    board.store.change(|state| {
        state.hold = on;
        Ok(match on {
            true => "hold is on: `run` starts no update".into(),
            false => "hold is off".into(),
        })
    })
}

/// Reboots if the person has asked for that. `done` says what the command has done so far. Returns
/// the command's result in words.
pub fn reboot_if(should_reboot: bool, board: &Board, done: String) -> Result<String> {
    if !should_reboot {
        return Ok(format!("{done}; it boots next"));
    }
    info!("{done}; rebooting");
    reboot(&board.host, &board.config)?;
    Ok(done)
}
