//! `slotup verify`: a line for each slot.

use anyhow::{Result, ensure};

use super::output;
use crate::image::Progress;
use crate::slot::Slot;
use crate::update::Board;
use crate::update::inspect::{Finding, inspect};

pub fn run(board: &Board, asked: Option<Slot>, meter: &mut dyn FnMut(Progress)) -> Result<()> {
    let mut failed = Vec::new();
    for slot in asked.map_or(Slot::BOTH.into(), |slot| vec![slot]) {
        let (is_fine, words) = match inspect(board, slot, meter)? {
            Finding::Intact => (true, "intact"),
            Finding::Changed => (true, "changed by running, as a writable file system is"),
            Finding::Corrupt => (false, "corrupt: it differs from what was installed"),
            Finding::Incomplete => (false, "incomplete: its last install did not succeed"),
            Finding::Unrecorded => (asked.is_none(), "not checked: no digest is recorded"),
        };
        output::result(&format!("slot {slot}: {words}"))?;
        failed.extend((!is_fine).then(|| format!("slot {slot}")));
    }
    ensure!(failed.is_empty(), "{} did not verify", failed.join(" and "));
    Ok(())
}
