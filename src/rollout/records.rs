//! What the slot records say about an image, and about the locks that were taken for it.

use crate::boot::{Record, Requester, SlotState, State, Why};
use crate::cluster::{Lock, LockSpec, Node, Upgrade};
use crate::fault::{Cause, Reason};
use crate::slot::Slot;

/// Returns the cause that a node reports for the bad image in `slot`.
pub fn bad_image(board: &State, slot: Slot) -> Cause {
    let record = board.records[slot].as_ref();
    let why = record.and_then(|record| record.why.as_ref());
    let detail = board.failure_of(slot).map(|detail| format!(". {detail}"));
    why.map_or(Reason::RolledBack, Why::reason).cause(format!(
        "{} is bad: {}; publish a corrected image, or retry with an OSUpgrade's retryNonce{}",
        board.name_of(slot),
        record.map(Record::explain_why).unwrap_or_default(),
        detail.unwrap_or_default()
    ))
}

/// Whether the image in `slot` has failed, or a person is rolling back from it.
pub(super) fn is_rejected(board: &State, slot: Slot) -> bool {
    let other = slot.other();
    let is_being_left = board.state_of(other) == Some(SlotState::Trial)
        && board.requester_of(other) == Some(Requester::Rollback);
    // A person may have put the same image in both slots, and then still uses it.
    (is_being_left || board.state_of(slot) == Some(SlotState::Bad))
        && checksum_in(board, slot) != checksum_in(board, other)
}

/// Returns the record of the running image, unless that image is rejected.
pub(super) fn kept_record(board: &State) -> Option<&Record> {
    let running = board.boot.running?;
    board
        .running_record()
        .filter(|_| !is_rejected(board, running))
}

/// Returns the image's checksum as a lock holds it. A factory image has none.
pub(super) fn checksum_of(record: &Record) -> Option<String> {
    Some(record.digest?.to_string())
}

fn checksum_in(board: &State, slot: Slot) -> Option<String> {
    checksum_of(board.records[slot].as_ref()?)
}

/// Returns the slot that holds the image for which `lock` was taken.
pub(super) fn slot_of(board: &State, lock: &Lock) -> Option<Slot> {
    let holds_it = |&slot: &Slot| checksum_in(board, slot).as_ref() == Some(&lock.spec.checksum);
    let running = board.running_record();
    let is_running = running.is_some_and(|record| is_for_factory_image(lock, record));
    let slot = Slot::BOTH.into_iter().find(holds_it);
    slot.or(board.boot.running.filter(|_| is_running))
}

/// Returns the spec of a lock that `node` takes under `upgrade`, for the image of `record`.
pub(super) fn lock_spec(node: &Node, upgrade: &Upgrade, record: &Record) -> LockSpec {
    LockSpec {
        node_name: node.name.clone(),
        upgrade: upgrade.name.clone(),
        upgrade_uid: upgrade.uid.clone(),
        version: record.name(),
        checksum: checksum_of(record).unwrap_or_default(),
        ..LockSpec::default()
    }
}

/// Whether `lock` was taken for the image of this `record`.
pub fn is_for(lock: &Lock, record: &Record) -> bool {
    checksum_of(record).as_ref() == Some(&lock.spec.checksum) || is_for_factory_image(lock, record)
}

/// Whether `lock` was taken for the factory image of this `record`. Such an image has no digest on
/// record, and a node takes a lock for it only to run kubeadm.
pub(super) fn is_for_factory_image(lock: &Lock, record: &Record) -> bool {
    record.digest.is_none() && lock.spec.version == record.name()
}

/// Whether the board has rebooted since the soak that `lock` records began.
pub(super) fn has_rebooted_in_soak(board: &State, lock: &Lock) -> bool {
    lock.soak.is_some() && lock.boot != Some(board.boot.id)
}
