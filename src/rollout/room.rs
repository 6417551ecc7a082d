//! Whether there is room for this node to go down, and which `reboot-N` lock it would take.

use std::collections::{BTreeSet, HashSet};

use super::fact::{Known, Subject};
use super::facts::Facts;
use super::records::checksum_of;
use super::step::{Step, need};
use super::update::Update;
use crate::cluster::{Lock, Peer, Peers};
use crate::fault::Reason;
use crate::release::{Digest, SoakTimes, Spec};

/// A message names at most this many nodes or locks.
const NAMED: usize = 5;

/// Returns the set of nodes that `spec` selects.
pub fn selected(spec: &Spec) -> Peers {
    Peers::selected_by(spec.node_selector.clone())
}

/// Returns the set of nodes that count as having been the canary of an image. If one of them is
/// Ready, the image needs no other. Where a soak is asked for, only a node that has soaked counts.
pub fn past_canaries(times: &SoakTimes, image: Digest) -> Peers {
    match times.canary().0.is_zero() {
        true => Peers::Completed(image),
        false => Peers::Soaked(image),
    }
}

/// Whether the node holds a reboot lock that has not failed.
pub fn has_live_lock(facts: &Facts) -> Known<bool> {
    let mut own = facts.own_locks()?.into_iter();
    Ok(own.any(|lock| lock.is_reboot_lock() && !lock.spec.failed))
}

/// Whether the node holds a reboot lock that counts it as down, even if that lock has failed.
pub fn has_turn(facts: &Facts) -> Known<bool> {
    let mut own = facts.own_locks()?.into_iter();
    Ok(own.any(|lock| lock.is_reboot_lock() && lock.counts_as_down()))
}

/// Whether the node has not come up from its last update. To make it wait would spare nothing.
fn is_still_down(facts: &Facts) -> Known<bool> {
    Ok(facts.is_down() && has_turn(facts)?)
}

/// Returns the names of the other nodes whose locks count them as down.
pub fn other_holders(facts: &Facts) -> Known<HashSet<&String>> {
    let me = &facts.node()?.name;
    let locks = facts.locks()?.iter().filter(|lock| lock.counts_as_down());
    let holders = locks.map(|lock| &lock.spec.node_name);
    Ok(holders.filter(|holder| *holder != me).collect())
}

/// Whether `peer` is in service, or is out of service only because it is one of the lock `holders`.
pub fn can_go(peer: &Peer, holders: &HashSet<&String>) -> bool {
    peer.can_get_pods() || holders.contains(&peer.name)
}

/// Returns the nodes in `which`, a set of nodes that have the image. If all nodes go one at a time,
/// it does not matter which have the image, so this saves the read and returns none.
fn with_image<'a>(facts: &'a Facts, spec: &Spec, which: Option<&Peers>) -> Known<&'a [Peer]> {
    match (spec.max_unavailable(), selected(spec), which) {
        (1, Peers::All, _) | (.., None) => Ok(&[]),
        (.., Some(which)) => facts.peers(which),
    }
}

/// Waits while `maxUnavailable` other nodes hold a lock.
pub fn wait_for_lock_holders(facts: &Facts, update: &Update) -> Step {
    let is_full = need!(other_holders(facts)).len() >= update.resolved.spec.max_unavailable();
    match is_full && !need!(is_still_down(facts)) {
        true => wait_for_a_lock(facts),
        false => Step::Finished(()),
    }
}

/// Waits while the lock holders and the NotReady nodes together reach `maxUnavailable`. Also waits
/// while all nodes that have completed the image are NotReady, since the image may be the cause.
pub fn wait_for_not_ready_nodes(facts: &Facts, update: &Update) -> Step {
    let (me, spec) = (need!(facts.node()), update.resolved.spec);
    // A node that has completed the image may have left the selector through slotup's own labels.
    let (selected, running) = (
        selected(spec),
        update.request().digest.map(Peers::Completed),
    );
    let completed = need!(with_image(facts, spec, running.as_ref()));
    // A node that is down already may take an image, which may be what repairs it.
    if need!(is_still_down(facts)) || !me.is_ready {
        return Step::Finished(());
    }
    let holders = need!(other_holders(facts));
    let is_down = |peer: &&Peer| {
        !peer.is_ready
            && !peer.is_set_aside()
            && peer.name != me.name
            && !holders.contains(&peer.name)
    };
    let all = need!(facts.peers(&selected)).iter().chain(completed);
    let down: BTreeSet<_> = all.filter(is_down).map(|peer| &*peer.name).collect();
    let is_down_with_image = completed.iter().any(|peer| is_down(&peer));
    let why = if holders.len() + down.len() >= spec.max_unavailable() {
        format!("maxUnavailable is {}", spec.max_unavailable())
    } else if is_down_with_image && !completed.iter().any(|peer| peer.is_ready) {
        "no node with this image is Ready".into()
    } else {
        return Step::Finished(());
    };
    let names = Vec::from_iter(down.into_iter().take(NAMED)).join(", ");
    let message = format!("waiting for {names} to be Ready, or to be cordoned by an admin: {why}");
    let mut watched = vec![selected];
    watched.extend(running.filter(|_| is_down_with_image));
    let watched = watched.into_iter().map(Subject::Peers).collect();
    Step::wait_watching(watched, Reason::NodesNotReady, message)
}

/// Finishes with the name of the reboot lock that the node has to take, or with `None` if it holds
/// that lock already. Waits while no lock is free for it.
///
/// The first name whose lock has not failed is the canary's. An image that still needs a canary
/// needs that very lock, so only one node at a time tries it.
pub fn choose_reboot_lock(facts: &Facts, update: &Update) -> Step<Option<String>> {
    let (me, locks) = (&need!(facts.node()).name, need!(facts.locks()));
    let (spec, soak) = (update.resolved.spec, &update.resolved.upgrade.soak);
    let named = |name: &str| locks.iter().find(|lock| lock.name == name);
    let mut usable = Lock::reboot_names().filter(|it| named(it).is_none_or(|it| !it.spec.failed));
    let canary = usable.next().unwrap_or_default();
    let past_canaries = update
        .request()
        .digest
        .map(|image| match update.request().is_return {
            true => Peers::Completed(image),
            false => past_canaries(soak, image),
        });
    if need!(with_image(facts, spec, past_canaries.as_ref()))
        .iter()
        .any(|peer| peer.is_ready)
    {
        // The canary's lock comes last, to leave it free for the first try of another image.
        let mut names = usable.take(spec.max_unavailable() - 1).chain([canary]);
        return match names.find(|name| named(name).is_none()) {
            _ if need!(has_live_lock(facts)) => Step::Finished(None),
            None => wait_for_a_lock(facts),
            free => Step::Finished(free),
        };
    }
    let checksum = checksum_of(update.request()).unwrap_or_default();
    let is_in_the_way = |lock: &Lock| {
        (lock.name == canary || lock.spec.checksum == checksum)
            && lock.spec.node_name != *me
            && !lock.spec.failed
            && lock.is_reboot_lock()
    };
    if locks.iter().any(is_in_the_way) {
        let message = describe_wait(locks, "one node to complete this image");
        return Step::wait_watching(
            Vec::from_iter(past_canaries.map(Subject::Peers)),
            Reason::WaitingForCanary,
            message,
        );
    }
    Step::Finished(named(&canary).is_none().then_some(canary))
}

/// Waits until another node releases a lock.
pub fn wait_for_a_lock<T>(facts: &Facts) -> Step<T> {
    let message = describe_wait(need!(facts.locks()), "a lock");
    Step::wait(Reason::WaitingForLock, message)
}

fn describe_wait(locks: &[Lock], what: &str) -> String {
    let describe = |lock: &Lock| format!("{} with {}", lock.name, lock.spec.node_name);
    let held = Vec::from_iter(locks.iter().take(NAMED).map(describe));
    format!("waiting for {what}; last seen: {}", held.join(", "))
}
