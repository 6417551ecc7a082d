//! The soak: a node that has passed its gates serves again, but keeps its lock for a
//! while. It does not label itself with the image yet, so nobody takes that for proven.
//!
//! The lock says in which boot the soak began, and at what uptime. So it outlasts
//! the process, a reboot shows, and no two clocks are compared.

use super::action::{Action, Call, Next};
use super::{Facts, halt, holdings, turn};
use crate::cluster::{IMAGE_LABEL, Lock, Peers, SOAKED_LABEL, SoakStart, Upgrade};
use crate::config::Span;
use crate::fault::{Cause, Reason};
use crate::release::{Digest, SoakTimes, Tag};

/// The node serves only a moment after it has read its clock.
const MARGIN_SECONDS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Soak {
    pub start: SoakStart,
    pub length: Span,
}

/// Returns once the node serves in its soak, or has none ahead of it.
pub fn begin(facts: &Facts) -> Next<Option<Soak>> {
    let memory = &facts.memory;
    if !facts.takes_turns()
        || holdings::is_down(facts)
        || memory.has_soaked
        || memory.is_preflighted
    {
        return Ok(None);
    }
    let Some((lock, upgrade)) = soak_lock(facts)? else {
        return Ok(None);
    };
    let asked = upgrade.spec.as_ref().ok().map(|spec| spec.nonce());
    let mut wanted = Lock {
        nonce: asked.or(lock.nonce),
        boot: Some(facts.board.boot.id),
        ..lock.clone()
    };
    if lock.spec.failed {
        // A new `retryNonce` asks for another soak.
        (wanted.spec.failed, wanted.spec.message, wanted.soak) = (false, None, None);
        return match lock.is_still_down || wanted.nonce == lock.nonce {
            true => Ok(None),
            false => Err(Action::store(wanted)),
        };
    }
    let start = match lock.soak.filter(|_| !has_rebooted(facts, lock)) {
        Some(start) => start,
        None => {
            holdings::await_proof(facts)?;
            SoakStart {
                uptime: facts.uptime.as_secs() + MARGIN_SECONDS,
                is_canary: is_first(facts, lock, &upgrade.soak)?,
            }
        }
    };
    let length = match start.is_canary {
        true => upgrade.soak.canary,
        false => upgrade.soak.others,
    };
    if length.0.is_zero() {
        return Ok(None);
    }
    // It works now, whatever it did before, so a failure counts against the image.
    (wanted.soak, wanted.was_not_ready) = (Some(start), false);
    if wanted != *lock {
        return Err(Action::store(wanted));
    }
    holdings::label(facts, vec![(IMAGE_LABEL, None), (SOAKED_LABEL, None)])?;
    if facts.node()?.has_cordon_mark {
        return Err(Action::Call(Call::Uncordon));
    }
    Ok(Some(Soak { start, length }))
}

/// Why the running image does not count as completed, although it may work by now.
pub fn failure(facts: &Facts) -> Next<Option<(&Lock, Cause)>> {
    let failed = soak_lock(facts)?.filter(|(lock, _)| lock.spec.failed);
    Ok(failed.map(|(lock, _)| {
        let why = lock.spec.message.as_deref().unwrap_or("it has failed");
        let message = format!("{why}; it soaks again with a new retryNonce");
        (lock, Reason::SoakFailed.cause(message))
    }))
}

pub fn is_under_way(facts: &Facts) -> bool {
    let is_soaking = |lock: &&Lock| lock.soak.is_some() && !lock.spec.failed;
    facts
        .own_locks()
        .is_ok_and(|own| own.iter().any(is_soaking))
}

pub fn has_rebooted(facts: &Facts, lock: &Lock) -> bool {
    lock.soak.is_some() && lock.boot != Some(facts.board.boot.id)
}

/// The lock under which the node came by the running image, if its OSUpgrade asks for
/// a soak, and still for that image.
fn soak_lock(facts: &Facts) -> Next<Option<(&Lock, &Upgrade)>> {
    let Some(record) = holdings::kept_record(facts).filter(|_| facts.takes_turns()) else {
        return Ok(None);
    };
    let is_its = |lock: &&Lock| {
        lock.name != turn::CONTROL_PLANE
            && halt::is_for(lock, record)
            && record.upgrade == Some(Tag::of(&lock.spec.upgrade_uid))
    };
    let own = facts.own_locks()?.into_iter().filter(is_its);
    let Some(lock) = own.min_by_key(|lock| lock.spec.failed) else {
        return Ok(None);
    };
    let mut upgrades = facts.upgrades()?.iter();
    Ok(
        match upgrades.find(|upgrade| upgrade.uid == lock.spec.upgrade_uid) {
            Some(upgrade) if upgrade.soak.is_asked() && halt::is_wanted(facts, upgrade, lock)? => {
                Some((lock, upgrade))
            }
            _ => None,
        },
    )
}

/// The nodes of which one that is Ready spares an image its canary. An image that was
/// installed by hand, or whose soak was cut short, has still to last one.
pub fn proof(times: &SoakTimes, image: Digest) -> Peers {
    match times.canary.0.is_zero() {
        true => Peers::Running(image),
        false => Peers::Soaked(image),
    }
}

fn is_first(facts: &Facts, lock: &Lock, times: &SoakTimes) -> Next<bool> {
    let Ok(image) = lock.spec.checksum.parse() else {
        return Ok(true);
    };
    let (me, mut completed) = (
        &lock.spec.node_name,
        facts.peers(&proof(times, image))?.iter(),
    );
    Ok(!completed.any(|peer| peer.is_ready && peer.name != *me))
}
