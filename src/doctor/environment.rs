//! The environment's copies, and where they are if not where they should be.

use std::collections::BTreeSet;

use super::Notes;
use crate::uboot::{self, Store};
use crate::update::Board;

pub fn check(board: &Board, notes: &mut Notes) {
    let store = match board.store().and_then(|store| store.read().map(|_| store)) {
        Ok(store) => store,
        Err(error) => return notes.fail(format!("{error:#}"), &suggest_place(board)),
    };
    for (copy, is_valid) in store.validity() {
        match is_valid {
            true => notes.fine(format!("the copy in {copy} is valid")),
            false => notes.warn(
                format!("the copy in {copy} is not valid"),
                "any write mends it, such as `slotup hold on; slotup hold off`; but first check that U-Boot has it at that offset",
            ),
        }
    }
    if let Some(weakness) = store.weakness() {
        notes.warn(
            weakness,
            "give U-Boot two copies, in erase blocks of their own",
        );
    }
    if notes
        .require(
            board.observe(),
            "set it to the running slot with `slotup env set`",
        )
        .is_some()
    {
        notes.require(
            board.check_room(),
            "free some space, or make the device writable",
        );
    }
}

fn suggest_place(board: &Board) -> String {
    let configured = board.store().map(Store::devices).unwrap_or_default();
    let devices: BTreeSet<_> = configured.into_iter().chain(board.layout.disk()).collect();
    let found: Vec<_> = devices
        .iter()
        .flat_map(|device| uboot::search(device))
        .collect();
    match found.first() {
        None => "no valid copy is to be found. If fw_env.config has the place that U-Boot uses: \
                 `slotup env init FILE`"
            .into(),
        Some(first) => format!(
            "what is stored is {}; put this in fw_env.config:{}",
            first.form(),
            found
                .iter()
                .map(|copy| format!("\n  {copy}"))
                .collect::<String>()
        ),
    }
}
