//! `env import`: a new boot script for a board in the field.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use log::warn;

use super::board::Board;
use crate::boot::{RECORDS, counts_in_vain, is_state_variable, script};
use crate::fault::fail;
use crate::small;
use crate::uboot::{Assignment, Env};

/// What a word processor or a web page makes of blanks, dashes and quotes, and
/// what an editor leaves of a byte that it could not decode.
const PASTED: &str = "\u{a0}\u{2013}\u{2014}\u{2018}\u{2019}\u{201c}\u{201d}\u{fffd}";
const PASTED_IN_WINDOWS_1252: &[u8] = b"\xa0\x96\x97\x91\x92\x93\x94";

/// Sets the variables in one write, so that a power cut leaves no mixture of two
/// scripts. The file also has a factory board's A/B state, which is left out.
pub fn import(board: &Board, assignments: Vec<Assignment>) -> Result<String> {
    if assignments.is_empty() {
        fail!(InvalidConfig, "the file has no NAME=VALUE line");
    }
    // Of two values the later counts, as when the board's file follows boot.env.
    let mut variables: BTreeMap<_, _> = small::collect(assignments);
    variables.retain(|name, _| !is_state_variable(name, &board.config.env.slot_variable));

    for (name, value) in &variables {
        if let Some(sign) = pasted_character(value) {
            fail!(
                InvalidConfig,
                "the value of {name} holds {sign}, as pasted or re-encoded text does; retype it, \
                 or use `slotup env set` if it is meant"
            );
        }
    }

    let changed = board.store()?.update(|env| {
        let before = env.clone();
        ensure!(
            !script::is_elsewhere(env) || !variables.keys().any(|name| name.starts_with("ab_")),
            "this environment holds only the A/B state, and the firmware's holds the boot \
             script; on a Mono Gateway, use `provision FILE`"
        );
        variables.retain(|name, value| before.get(name).unwrap_or_default() != &value[..]);
        for (name, value) in &variables {
            env.set(name, value)?;
        }
        if !variables.is_empty() {
            check_still_boots(&before, env)?;
            // A firmware's own environment has no records, and never gets any.
            if RECORDS.0.iter().any(|name| env.get(name).is_some()) {
                board.check_room_in(env.clone())?;
            }
        }
        Ok(variables.len())
    })?;
    Ok(format!(
        "variables changed: {changed}; the A/B state is as it was"
    ))
}

fn pasted_character(value: &[u8]) -> Option<String> {
    value.utf8_chunks().find_map(|chunk| {
        let character = chunk.valid().chars().find(|&c| PASTED.contains(c));
        let byte = chunk
            .invalid()
            .iter()
            .find(|byte| PASTED_IN_WINDOWS_1252.contains(byte));
        character
            .map(String::from)
            .or(byte.map(|byte| format!("the byte {byte:#x}")))
    })
}

fn check_still_boots(before: &Env, after: &Env) -> Result<()> {
    let mut unset = script::FROM_THE_BOARD.to_vec();
    unset.retain(|name| after.get(name).is_none());
    let undefined = script::undefined(after);
    let mut needed = undefined.iter().map(String::as_str).chain(unset.clone());
    if let Some(name) = needed.find(|name| before.get(name).is_some()) {
        bail!("the file removes `{name}`, without which the board may not boot");
    }
    let missing = script::missing_parts(after);
    ensure!(
        missing.is_empty(),
        "the boot script would lack {}; is the file cut short?",
        missing.join(", ")
    );
    ensure!(
        !counts_in_vain(after) || counts_in_vain(before),
        "the file turns `bootlimit` off during a trial, which could then never fall back"
    );
    if after.get("ab_boot").is_some() && !unset.is_empty() {
        warn!(
            "the board will NOT boot until {} are set; import the board's own file too",
            unset.join(", ")
        );
    }
    Ok(())
}
