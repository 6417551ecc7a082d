//! Whether a slot still holds what was installed.

use anyhow::Result;

use super::board::Board;
use crate::boot::{Record, Requester, SlotState, Why};
use crate::image::{self, Progress};
use crate::slot::{Device, Slot};

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    Intact,
    /// It differs, but it has run, and a writable file system changes then.
    Changed,
    /// It differs, and nothing should have written to it.
    Corrupt,
    Incomplete,
    /// No install by slotup recorded a digest.
    Unrecorded,
}

pub fn inspect(board: &Board, slot: Slot, meter: &mut dyn FnMut(Progress)) -> Result<Finding> {
    let state = board.observe()?;
    let Some(record) = &state.records[slot] else {
        return Ok(Finding::Unrecorded);
    };
    if record.is_damaged() {
        return Ok(Finding::Incomplete);
    }
    let Some((digest, size)) = record.digest.zip(record.size) else {
        return Ok(Finding::Unrecorded);
    };
    let device = Device::open(board.layout.device(slot)?)?;
    let verified = image::verify(&device, digest, size, &mut |progress| {
        meter(progress);
        Ok(())
    })?;
    let unbooted = state.changed_in_this_boot(slot) || state.next == Some(slot);
    let has_run = state.boot.running == Some(slot) || may_have_run(record, unbooted);
    Ok(match verified {
        Some(_) => Finding::Intact,
        None if has_run && !image::is_immutable(&device)? => Finding::Changed,
        None => Finding::Corrupt,
    })
}

fn may_have_run(record: &Record, awaits_its_trial: bool) -> bool {
    record.by == Some(Requester::Rollback)
        || match record.state {
            SlotState::Writing | SlotState::Staged => false,
            SlotState::Trial => !awaits_its_trial,
            SlotState::Good => true,
            SlotState::Bad => !matches!(record.why, Some(Why::Disarmed | Why::Ignored)),
        }
}
