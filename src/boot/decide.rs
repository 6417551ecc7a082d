//! The next step of `run`, as a pure function of what is and what is wanted.

use super::record::{Record, Requester, SlotState};
use super::state::{Situation, State};
use crate::slot::Slot;

/// What the OSUpgrade asks of this board right now.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Wish {
    Nothing,
    /// The next image on the path, as the record that its slot would get.
    Install {
        request: Box<Record>,
        paused: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Record what happened behind slotup's back.
    Tidy,
    /// Run the health gates, then confirm or roll back.
    Judge,
    Reboot,
    /// Run `kubeadm upgrade`, which the running image still owes.
    Kubeadm,
    /// Find out the wish. Nothing above needs one.
    Ask,
    /// Tie the bad image in this slot to the wish, and so to its `retryNonce`.
    NoteNonce(Slot),
    Stage(Slot),
    Arm(Slot),
    Rest(Rest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Done,
    Paused,
    Held,
    /// The wanted image has failed before, in this slot.
    Condemned(Slot),
    /// `kubeadm upgrade` has failed, and no corrected image is on offer.
    Owing,
    /// The next move is a person's.
    Console,
}

pub fn decide(state: &State, wish: Option<&Wish>) -> Step {
    let Some(spare) = state.boot.running.map(Slot::other) else {
        return Step::Rest(Rest::Console);
    };
    match state.situation() {
        Situation::FellBack | Situation::BootloaderIgnored | Situation::StrayFlag => Step::Tidy,
        Situation::Trial => Step::Judge,
        Situation::RollingBack => Step::Reboot,
        Situation::Armed => match state.requester_of(spare) {
            Some(Requester::Cluster | Requester::File) if state.hold => Step::Rest(Rest::Held),
            Some(Requester::Cluster | Requester::File) => Step::Reboot,
            _ => Step::Rest(Rest::Console),
        },
        Situation::Rescue | Situation::Unconfirmed | Situation::Diverted => {
            Step::Rest(Rest::Console)
        }
        Situation::Settled if state.owes_kubeadm() => match wish {
            None => Step::Kubeadm,
            Some(wish) => correction(wish, state, spare).unwrap_or(Step::Rest(Rest::Owing)),
        },
        Situation::Settled => match wish {
            None => Step::Ask,
            Some(Wish::Nothing) => Step::Rest(Rest::Done),
            Some(Wish::Install { request, paused }) => towards(request, *paused, state, spare),
        },
    }
}

/// An image whose kubeadm keeps failing may be replaced within its minor.
fn correction(wish: &Wish, state: &State, spare: Slot) -> Option<Step> {
    let Wish::Install { request, paused } = wish else {
        return None;
    };
    let minor = |record: &Record| record.kubernetes_inside().map(|version| version.minor);
    let step = towards(request, *paused, state, spare);
    (minor(request) == minor(state.running_record()?) && !matches!(step, Step::Rest(_)))
        .then_some(step)
}

fn towards(request: &Record, paused: bool, state: &State, spare: Slot) -> Step {
    let present = state.records[spare]
        .as_ref()
        .filter(|record| record.is_same_image(request));
    if state.records[spare]
        .as_ref()
        .is_some_and(Record::is_bad_and_unnamed)
    {
        return Step::NoteNonce(spare);
    }
    match present.map(|record| (record.state, record.nonce)) {
        Some((SlotState::Bad, nonce)) if nonce == request.nonce => {
            Step::Rest(Rest::Condemned(spare))
        }
        Some((SlotState::Bad, None)) => Step::NoteNonce(spare),
        _ if paused => Step::Rest(Rest::Paused),
        _ if state.hold => Step::Rest(Rest::Held),
        Some((SlotState::Staged, _)) => Step::Arm(spare),
        _ => Step::Stage(spare),
    }
}
