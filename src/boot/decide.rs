//! The next step for the slots, as a pure function of their state.

use super::record::{Record, Requester, SlotState};
use super::state::{Situation, State};
use crate::slot::Slot;

/// What the board has to do first, whatever image is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Record what U-Boot or a person did.
    Reconcile,
    /// Run the health gates, then confirm or roll back.
    RunGates,
    Reboot,
    /// It would reboot, but for the hold.
    Held,
    /// The next move is a person's.
    Console,
}

/// What brings a settled board nearer to an image, in its spare slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotStep {
    /// Tie the bad image in the slot to the request, and so to its `retryNonce`.
    NoteNonce,
    Stage,
    /// The slot has held the image. It is staged as it is, if it still does.
    Restage,
    Arm,
    Held,
    /// The image has failed before.
    KnownBad,
}

/// `None` if the board is settled.
pub fn due(state: &State) -> Option<Due> {
    let asker = state.next.and_then(|next| state.requester_of(next));
    Some(match state.situation() {
        Situation::Settled => return None,
        Situation::FellBack | Situation::BootloaderIgnored | Situation::StrayFlag => Due::Reconcile,
        Situation::Trial => Due::RunGates,
        Situation::RollingBack => Due::Reboot,
        Situation::Armed => match asker {
            Some(Requester::Cluster | Requester::File) if state.hold => Due::Held,
            Some(Requester::Cluster | Requester::File) => Due::Reboot,
            _ => Due::Console,
        },
        Situation::Rescue | Situation::Unconfirmed | Situation::Diverted => Due::Console,
    })
}

/// `request` is the record that the slot would get.
pub fn towards(request: &Record, state: &State, spare: Slot) -> SlotStep {
    let present = state.records[spare]
        .as_ref()
        .filter(|record| record.is_same_image(request));
    match present.map(|record| (record.state, record.nonce)) {
        Some((SlotState::Bad, nonce)) if nonce == request.nonce => SlotStep::KnownBad,
        Some((SlotState::Bad, None)) => SlotStep::NoteNonce,
        _ if state.hold => SlotStep::Held,
        Some((SlotState::Staged, _)) => SlotStep::Arm,
        _ if present.is_some_and(|record| !record.is_damaged()) => SlotStep::Restage,
        _ => SlotStep::Stage,
    }
}
