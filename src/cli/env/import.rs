//! `slotup env import` sets the variables in a file, usually to give a board in the field a new
//! boot script.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use log::warn;

use crate::board::Board;
use crate::boot::{
    RECORDS, check_fallback, counts_without_limit, is_state_variable, mistyped, script,
};
use crate::fault::fail;
use crate::slot::Slot;
use crate::uboot::{Env, EnvText};

/// Sets the variables of `file` in one write, so that a power cut cannot leave a mixture of two
/// scripts. The file may also hold the A/B state of a new board, which is left out. Returns the
/// result in words.
pub fn import(board: &Board, file: &EnvText) -> Result<String> {
    let slot_variable = &board.config.env.slot_variable;
    if file.assignments.is_empty() {
        fail!(InvalidConfig, "the file has no NAME=VALUE line");
    }
    // If a variable is set twice, the later value counts. That lets the board's own variables
    // override those of boot.env.
    let mut variables = BTreeMap::new();
    for (name, value) in file.assignments.clone() {
        if !is_state_variable(&name, slot_variable) {
            variables.insert(name, value);
        }
    }

    for (name, value) in &variables {
        mistyped::check_not_pasted(name, value)?;
    }

    let (changed, chosen) = board.store.environment()?.update(|env| {
        let before = env.clone();
        ensure!(
            !script::is_elsewhere(env) || !variables.keys().any(|name| name.starts_with("ab_")),
            "this environment holds only the A/B state, and the firmware's environment holds the \
             boot script; on a Mono Gateway, use the `provision FILE` with which the board was \
             set up"
        );
        variables.retain(|name, value| before.get(name).unwrap_or_default() != &value[..]);
        for (name, value) in &variables {
            env.set(name, value)?;
        }
        if !variables.is_empty() {
            mistyped::check_boot_values(file, env)?;
            check_still_boots(&before, env, slot_variable)?;
            // Only an environment with slot records needs room for them. A firmware's own
            // environment never gets any.
            if RECORDS.0.iter().any(|name| env.get(name).is_some()) {
                board.store.check_room_in(env.clone())?;
            }
        }
        // The file has to hold all of the shipped script or none of it, so that a part of it is not
        // mixed with the rest of a stored script.
        check_script_is_whole(&file.to_env())?;
        check_last_line_is_whole(file)?;
        Ok((variables.len(), choose_slot(board, file, &before, env)?))
    })?;
    let state = match chosen {
        Some(slot) => format!("`{slot_variable}` is now {slot}"),
        None => "the A/B state is as it was".into(),
    };
    Ok(format!("variables changed: {changed}; {state}"))
}

/// Refuses a file that may have been cut short within its last line.
pub(super) fn check_last_line_is_whole(file: &EnvText) -> Result<()> {
    if file.ends_in_mid_line {
        fail!(
            InvalidConfig,
            "the file ends in the middle of a line, so it may be cut short; if it is whole, end \
             its last line with a newline"
        );
    }
    Ok(())
}

/// Fails if `env` holds only a part of the shipped boot script.
pub(super) fn check_script_is_whole(env: &Env) -> Result<()> {
    let missing = script::missing_parts(env);
    ensure!(
        missing.is_empty(),
        "the boot script would lack {}; is the file cut short?",
        missing.join(", ")
    );
    Ok(())
}

/// If only the new script reads the slot variable, this sets that variable to the running slot,
/// so that the board goes on booting it. Returns the slot that it has set.
fn choose_slot(board: &Board, file: &EnvText, before: &Env, env: &mut Env) -> Result<Option<Slot>> {
    let variable = &board.config.env.slot_variable;
    let was_in_use = before.get(variable).is_some() && script::reads(before, variable);
    if was_in_use || !script::reads(env, variable) {
        return Ok(None);
    }
    // On a rescue system no slot is running. The slot in the stored environment counts then, or
    // else the slot in the file.
    let chosen_in = |env: &Env| str::from_utf8(env.get(variable)?).ok()?.parse().ok();
    let slot = board.layout.running()?;
    let slot = slot.or(chosen_in(before)).or(chosen_in(&file.to_env()));
    let slot = slot.with_context(|| {
        format!("neither slot is running, so first choose one with `slotup env set {variable}=a`")
    })?;
    env.set(variable, slot.to_string())?;
    Ok(Some(slot))
}

/// Fails if the change from `before` to `after` could keep the board from booting, or from falling
/// back.
fn check_still_boots(before: &Env, after: &Env, slot_variable: &str) -> Result<()> {
    let (undefined, unset) = (
        script::undefined(after),
        script::missing_from_the_board(after),
    );
    let mut needed = undefined.iter().map(String::as_str).chain(unset.clone());
    if let Some(name) = needed.find(|name| before.get(name).is_some()) {
        bail!("the file removes `{name}`, without which the board may not boot");
    }
    check_script_is_whole(after)?;
    ensure!(
        !counts_without_limit(after) || counts_without_limit(before),
        "the file turns `bootlimit` off during a trial, which could then never fall back"
    );
    if !unset.is_empty() {
        let message = format!(
            "the board will NOT boot until {} are set; append the board's own variables to the \
             file",
            unset.join(", ")
        );
        // If the shipped script is stored already, it lacks these variables too. The import then
        // makes nothing worse, and only gets a warning.
        ensure!(before.get("ab_boot").is_some(), message);
        warn!("{message}");
    }
    let was_undefined = script::undefined(before);
    let is_new = |name: &&String| {
        !was_undefined.contains(*name)
            && *name != script::WATCHDOG
            && !unset.contains(&name.as_str())
    };
    if let Some(name) = undefined.iter().find(is_new) {
        bail!("the boot script would run `{name}`, which is not set; is the file cut short?");
    }
    ensure!(
        script::reads(after, slot_variable) || !script::reads(before, slot_variable),
        "with this file `bootcmd` would no longer look at `{slot_variable}`, which says what boots"
    );
    if check_fallback(before, slot_variable).is_ok() {
        check_fallback(after, slot_variable)
            .context("with this file the board could not fall back")?;
    }
    Ok(())
}
