//! A failed lock halts its image. It is the only record of the halt, so nothing
//! that happens to the failed board can lift it.

use super::action::{Action, Call, Next, Subject};
use super::{Facts, come_up, holdings, soak, target, turn};
use crate::boot::{Record, Requester, SlotState, State};
use crate::cluster::{IMAGE_LABEL, Lock, LockSpec, Node, SOAKED_LABEL, Upgrade};
use crate::fault::Reason;
use crate::release::{Selector, UpgradePath};
use crate::slot::Slot;
use crate::text;

/// The length that the CRD allows.
const MAX_MESSAGE: usize = 1024;

/// Waits while the image is halted, on whichever node it failed.
pub fn obey(facts: &Facts, request: &Record) -> Next<()> {
    if !facts.takes_turns() {
        return Ok(());
    }
    let checksum = checksum_of(request).unwrap_or_default();
    for lock in facts.locks()? {
        if halts(facts, lock, &checksum)? {
            // `summary` finds the holder by these first words.
            let message = format!(
                "waiting for {}, which rolled back from {} or does not work with it, and holds the \
                 failed lock {}; correct the image or change retryNonce",
                lock.spec.node_name, lock.spec.version, lock.name
            );
            return Err(Action::Wait {
                cause: Reason::RolloutHalted.cause(message),
                on: Vec::new(),
            });
        }
    }
    Ok(())
}

fn halts(facts: &Facts, lock: &Lock, checksum: &str) -> Next<bool> {
    Ok(lock.spec.failed && lock.spec.checksum == checksum && same_attempt(facts, lock)?.is_some())
}

/// The same as [`raise`], but a board that shows no failure asks nothing.
pub fn raise_if_rejected(facts: &Facts) -> Next<()> {
    match Slot::BOTH.into_iter().any(|slot| is_rejected(facts, slot)) {
        true => raise(facts),
        false => Ok(()),
    }
}

/// Returns once each image that has failed here is halted.
pub fn raise(facts: &Facts) -> Next<()> {
    if !facts.takes_turns() {
        return Ok(());
    }
    for lock in facts.own_locks()? {
        // The failure of a node that was down already says nothing about the image.
        if !(lock.spec.failed || lock.was_not_ready || lock.name == turn::CONTROL_PLANE)
            && let Some(why) = failure_under(facts, lock)
            && same_attempt(facts, lock)?.is_some()
        {
            return Err(fail(facts, lock.clone(), &why)?);
        }
    }
    // A node that had completed the image holds no lock. Its label goes once it has
    // made one, so that a halt which an admin deletes does not come back.
    let label = facts.node()?.labels.get(IMAGE_LABEL);
    for slot in Slot::BOTH
        .into_iter()
        .filter(|&slot| is_rejected(facts, slot))
    {
        if let Some(record) = &facts.board.records[slot]
            && record
                .digest
                .is_some_and(|digest| label == Some(&Node::image_label(digest)))
        {
            halt_completed(facts, record)?;
            holdings::label(facts, vec![(IMAGE_LABEL, None), (SOAKED_LABEL, None)])?;
        }
    }
    Ok(())
}

fn halt_completed(facts: &Facts, record: &Record) -> Next<()> {
    let checksum = checksum_of(record).unwrap_or_default();
    for lock in facts.own_locks()? {
        if halts(facts, lock, &checksum)? {
            return Ok(());
        }
    }
    let labels = target::labels(facts)?;
    let is_concerned = |upgrade: &&Upgrade| {
        record.upgrade == Some(upgrade.tag)
            || upgrade
                .selector
                .as_ref()
                .is_ok_and(|selector| selector.matches(&labels))
    };
    for upgrade in facts.upgrades()?.iter().rev().filter(is_concerned) {
        if record.upgrade == Some(upgrade.tag) || asks_for(facts, upgrade, &checksum)? {
            let locks = facts.locks()?;
            let is_free = |name: &String| locks.iter().all(|lock| lock.name != *name);
            let lock = Lock {
                name: turn::reboot_locks().find(is_free).unwrap_or_default(),
                spec: LockSpec {
                    node_name: facts.node()?.name.clone(),
                    upgrade: upgrade.name.clone(),
                    upgrade_uid: upgrade.uid.clone(),
                    version: record.name(),
                    checksum,
                    ..LockSpec::default()
                },
                nonce: upgrade.spec.as_ref().ok().map(|spec| spec.nonce()),
                ..Lock::default()
            };
            return Err(fail(
                facts,
                lock,
                &format!("{} was rolled back by hand", record.name()),
            )?);
        }
    }
    Ok(())
}

fn fail(facts: &Facts, mut lock: Lock, why: &str) -> Next<Action> {
    lock.is_still_down = facts.node()?.has_cordon_mark || holdings::is_down(facts);
    (lock.spec.failed, lock.spec.message) = (true, Some(text::excerpt(why, MAX_MESSAGE)));
    Ok(Action::store(lock))
}

/// Whether the image in `slot` has failed, or a person is leaving it.
pub fn is_rejected(facts: &Facts, slot: Slot) -> bool {
    let (board, other) = (&facts.board, slot.other());
    let is_left = board.state_of(other) == Some(SlotState::Trial)
        && board.requester_of(other) == Some(Requester::Rollback);
    // A person may have put the same image in both slots.
    (is_left || board.state_of(slot) == Some(SlotState::Bad))
        && checksum_in(board, slot) != checksum_in(board, other)
}

fn checksum_in(board: &State, slot: Slot) -> Option<String> {
    checksum_of(board.records[slot].as_ref()?)
}

pub fn checksum_of(record: &Record) -> Option<String> {
    Some(record.digest?.to_string())
}

fn slot_of(board: &State, lock: &Lock) -> Option<Slot> {
    let holds_it = |&slot: &Slot| checksum_in(board, slot).as_ref() == Some(&lock.spec.checksum);
    let is_running = board
        .running_record()
        .is_some_and(|record| is_for_factory_image(lock, record));
    Slot::BOTH
        .into_iter()
        .find(holds_it)
        .or(board.boot.running.filter(|_| is_running))
}

pub fn is_for(lock: &Lock, record: &Record) -> bool {
    checksum_of(record).as_ref() == Some(&lock.spec.checksum) || is_for_factory_image(lock, record)
}

/// Such an image has no digest on record, and takes a lock only to run kubeadm.
pub fn is_for_factory_image(lock: &Lock, record: &Record) -> bool {
    record.digest.is_none() && lock.spec.version == record.name()
}

/// How the image that `lock` was taken for has failed, if it has.
fn failure_under(facts: &Facts, lock: &Lock) -> Option<String> {
    let (board, version) = (&facts.board, &lock.spec.version);
    match (slot_of(board, lock), &facts.memory.evidence) {
        (Some(slot), _) if board.state_of(slot) == Some(SlotState::Bad) => {
            Some(come_up::condemned(board, slot).message)
        }
        (Some(slot), _) if is_rejected(facts, slot) => {
            Some(format!("{version} was rolled back by hand"))
        }
        (Some(slot), _) if slot == facts.running() && soak::has_rebooted(facts, lock) => {
            Some(format!("the node rebooted unasked while {version} soaked"))
        }
        // kubeadm is about to run again, so what the gates have said is about the last attempt.
        (Some(slot), _) if slot == facts.running() && facts.memory.is_preflighted => None,
        (Some(slot), evidence) if slot == facts.running() => Some(evidence.clone()?.err()?.message),
        (Some(slot), _) if board.state_of(slot) != Some(SlotState::Good) => None,
        // The node has rebooted since, and nothing says any more how that ended.
        _ => {
            let is_by_hand = |slot| board.requester_of(slot) == Some(Requester::Console);
            let has_rebooted = lock.boot.is_some_and(|boot| boot != board.boot.id);
            (has_rebooted && Slot::BOTH.into_iter().any(is_by_hand) && !board.is_kubeadm_due())
                .then(|| format!("{version} was replaced by hand before it was seen to work"))
        }
    }
}

/// Releases each of this node's failed locks whose image is no longer asked for.
pub fn lift(facts: &Facts) -> Next<()> {
    if !facts.takes_turns() {
        return Ok(());
    }
    for lock in facts
        .own_locks()?
        .into_iter()
        .filter(|lock| !turn::takes_room(lock))
    {
        match same_attempt(facts, lock)? {
            Some(upgrade) if is_wanted(facts, upgrade, lock)? => {}
            _ => return Err(Action::Call(Call::ReleaseLock(lock.clone().into()))),
        }
    }
    Ok(())
}

/// Whether the image that `lock` was taken for under `upgrade` is still asked for.
pub fn is_wanted(facts: &Facts, upgrade: &Upgrade, lock: &Lock) -> Next<bool> {
    asks_for(facts, successor(facts, upgrade)?, &lock.spec.checksum)
}

/// The OSUpgrade of `lock`, unless it is gone or has another `retryNonce`.
fn same_attempt<'a>(facts: &'a Facts, lock: &Lock) -> Next<Option<&'a Upgrade>> {
    // A stored lock may lack the annotation. The nonce is then in its holder's record alone.
    let is_own = facts.node()?.name == lock.spec.node_name;
    let slot = slot_of(&facts.board, lock).filter(|_| is_own);
    let record = slot.and_then(|slot| facts.board.records[slot].as_ref());
    let nonce = lock.nonce.or(record.and_then(|record| record.nonce));
    Ok(facts.upgrades()?.iter().find(|upgrade| {
        let asked = upgrade.spec.as_ref().ok().map(|spec| spec.nonce());
        upgrade.uid == lock.spec.upgrade_uid && nonce.zip(asked).is_none_or(|(a, b)| a == b)
    }))
}

/// The OSUpgrade that decides for the nodes of `upgrade`: itself, or a newer one that
/// selects all of them.
fn successor<'a>(facts: &'a Facts, upgrade: &'a Upgrade) -> Next<&'a Upgrade> {
    let everyone = Ok(Selector::default());
    let covers =
        |other: &&Upgrade| other.selector == upgrade.selector || other.selector == everyone;
    Ok(facts.upgrades()?.iter().rfind(covers).unwrap_or(upgrade))
}

/// Of any node, whatever this one runs by now. Only a plain no counts: with a spec or
/// a catalog that cannot be read, or that names no image, it still does.
fn asks_for(facts: &Facts, upgrade: &Upgrade, checksum: &str) -> Next<bool> {
    let Ok(spec) = &upgrade.spec else {
        return Ok(true);
    };
    let catalog = match facts.catalog(&spec.catalog) {
        Ok(catalog) => catalog,
        Err(_) if facts.memory.unreadable.contains(&spec.catalog) => return Ok(true),
        Err(_) => {
            return Err(Action::TryCall(Call::Read(Subject::Catalog(
                spec.catalog.clone(),
            ))));
        }
    };
    let version = catalog.resolve(&spec.version).ok();
    let answer = version.and_then(|version| catalog.leads_through(checksum, &version));
    Ok(
        match target::plan(facts, upgrade).map(|planned| planned.plan) {
            Ok(UpgradePath::Images(path))
                if path
                    .iter()
                    .any(|image| image.checksum.to_string() == checksum) =>
            {
                true
            }
            // A factory's version is in no catalog.
            Ok(UpgradePath::Reached) => answer.unwrap_or(false),
            _ => answer.unwrap_or(true),
        },
    )
}
