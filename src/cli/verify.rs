//! `slotup verify` compares each slot with its slot record, and prints a line for it.

use anyhow::{Result, ensure};

use super::output;
use crate::board::Board;
use crate::boot::{Record, Requester, SlotState, Why};
use crate::image::{self, Observer};
use crate::slot::{Slot, SlotDevice};

/// Verifies the slot that was `asked` for, or else both slots. Fails if a slot is corrupt or
/// incomplete, or if the slot that was asked for has no checksum.
pub fn run(board: &Board, asked: Option<Slot>, meter: Observer) -> Result<()> {
    let mut failed = Vec::new();
    for slot in asked.map_or(Slot::BOTH.into(), |slot| vec![slot]) {
        let (is_fine, words) = match inspect(board, slot, meter)? {
            Integrity::Intact => (true, "intact"),
            Integrity::Changed => (
                true,
                "changed by running, which is normal for a writable file system",
            ),
            Integrity::Corrupt => (false, "corrupt: it differs from what was installed"),
            Integrity::Incomplete => (false, "incomplete: its last install did not succeed"),
            Integrity::Unrecorded => (asked.is_none(), "not checked: no checksum is recorded"),
        };
        output::result(&format!("slot {slot}: {words}"))?;
        failed.extend((!is_fine).then(|| format!("slot {slot}")));
    }
    ensure!(failed.is_empty(), "{} did not verify", failed.join(" and "));
    Ok(())
}

/// Whether a slot still holds what was installed.
#[derive(Clone, Copy, PartialEq)]
enum Integrity {
    Intact,
    /// The slot differs, but it has been booted, and a writable file system changes when it is
    /// used.
    Changed,
    /// The slot differs, and nothing should have written to it.
    Corrupt,
    /// The last install into the slot did not succeed.
    Incomplete,
    /// The slot has no recorded checksum, as is the case if slotup did not install its image.
    Unrecorded,
}

fn inspect(board: &Board, slot: Slot, meter: Observer) -> Result<Integrity> {
    let state = board.store.read()?;
    let Some(record) = &state.records[slot] else {
        return Ok(Integrity::Unrecorded);
    };
    if record.is_damaged() {
        return Ok(Integrity::Incomplete);
    }
    let Some((digest, size)) = record.digest.zip(record.size) else {
        return Ok(Integrity::Unrecorded);
    };
    let device = SlotDevice::open(&board.devices_in_use(slot)?)?;
    let verified = image::verify(&device, digest, size, meter)?;
    let unbooted = state.changed_in_this_boot(slot) || state.next == Some(slot);
    let has_run = state.boot.running == Some(slot) || may_have_run(record, unbooted);
    Ok(match verified {
        Some(_) => Integrity::Intact,
        None if has_run && !image::is_immutable(device.root())? => Integrity::Changed,
        None => Integrity::Corrupt,
    })
}

/// Whether the image of `record` may have been booted since it was written.
fn may_have_run(record: &Record, awaits_its_trial: bool) -> bool {
    record.by == Some(Requester::Rollback)
        || match record.state {
            SlotState::Writing | SlotState::Staged => false,
            SlotState::Trial => !awaits_its_trial,
            SlotState::Good => true,
            SlotState::Bad => !matches!(record.why, Some(Why::Disarmed | Why::Ignored)),
        }
}
