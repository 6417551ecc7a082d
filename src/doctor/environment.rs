//! Checks the copies of the environment. If they cannot be read, it searches the disk for them.

use std::path::PathBuf;

use super::notes::Notes;
use crate::board::Board;
use crate::uboot::{self, Store};

/// Checks that the environment is valid and redundant, says which slot boots, and has room for the
/// slot records.
pub fn check(board: &Board, notes: &mut Notes) {
    let store = match board
        .store
        .environment()
        .and_then(|store| store.read().map(|_| store))
    {
        Ok(store) => store,
        Err(error) if board.store.is_in_state_partition() => {
            return notes.fail(format!("{error:#}"), "run `slotup env init`, and reboot");
        }
        Err(error) => return notes.fail(format!("{error:#}"), &suggest_place(board)),
    };
    for (copy, is_valid) in store.validity() {
        match is_valid {
            true => notes.fine(format!("the copy in {copy} is valid")),
            false if store.is_in_state_partition() => notes.warn(
                format!("the copy in {copy} is not valid"),
                "any write repairs it, such as `slotup hold on; slotup hold off`",
            ),
            false => notes.warn(
                format!("the copy in {copy} is not valid"),
                "first check that U-Boot has a copy at that offset; any write then repairs it, \
                 such as `slotup hold on; slotup hold off`",
            ),
        }
    }
    let fix =
        "give U-Boot two copies of the environment, each in sectors or erase blocks of its own";
    if notes.require(board.store.check_redundant(), fix).is_some()
        && let Some(power_cut_risk) = store.power_cut_risk()
    {
        notes.warn(power_cut_risk, fix);
    }
    let fix = "set the slot variable to the running slot with `slotup env set`";
    if let Some(state) = notes.require(board.store.read(), fix) {
        if state.next.is_none() {
            let variable = &board.config.env.slot_variable;
            notes.fail(
                format!("the environment has no `{variable}`, which says what boots"),
                fix,
            );
        }
        let fix = "remove unused variables from the environment, or make its device writable";
        notes.require(board.store.check_room(), fix);
    }
}

/// Searches for valid copies of the environment, and returns the fix that follows from the result.
fn suggest_place(board: &Board) -> String {
    let mut devices = board
        .store
        .environment()
        .map(Store::devices)
        .unwrap_or_default();
    devices.dedup();
    devices.extend(board.layout.disk().filter(|disk| !devices.contains(disk)));
    let search = |device: &PathBuf| uboot::search(device);
    let found: Vec<_> = devices.iter().flat_map(search).collect();
    let Some(form) = found.first().map(|copy| copy.form) else {
        return "slotup found no valid copy on the disk. If fw_env.config names the place that \
                U-Boot uses, rebuild the environment with `slotup env init FILE`"
            .into();
    };
    let line = |copy: &uboot::Found| format!("\n  {}", copy.place);
    let lines: String = found.iter().map(line).collect();
    format!("the environment on the disk is {form}; put this in fw_env.config:{lines}")
}
