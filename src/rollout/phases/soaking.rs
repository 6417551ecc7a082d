//! Soaking: the node runs pods again but keeps its lock. By default only the canary does this.
//!
//! The node first has to pass its final check. It does not label itself with the image yet, so the
//! other nodes go on waiting for the canary.
//!
//! The lock records in which boot and at which uptime the soak began. So the soak survives a
//! restart of slotup, slotup can tell if the board has rebooted, and no two clocks are compared.
//! `releasing` is next.

use crate::cluster::{CANARY_LABEL, Lock, Node, Peers, SoakStart, Upgrade};
use crate::fault::{Cause, Reason};
use crate::release::Tag;
use crate::rollout::action::{Action, Call, Change, Soak};
use crate::rollout::fact::Known;
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, need};
use crate::rollout::{halt, labels, records, room};
use crate::text::Span;

/// A soak begins this many seconds after the node has read its clock, since it is uncordoned later.
const MARGIN_SECONDS: u64 = 2;

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The node has lasted its soak since slotup last changed it.
    pub has_soaked: bool,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        match (action, outcome) {
            (Action::Soak(_), Outcome::Verdict(Ok(()))) => self.has_soaked = true,
            (Action::Record(Change::ScheduleKubeadm(_)), Outcome::Recorded(_)) => {
                self.has_soaked = false
            }
            _ => {}
        }
    }
}

pub fn step(facts: &Facts, state: &State) -> Step {
    prepare(facts, state).then(|soak| match soak {
        Some(soak) => Step::Do(Action::Soak(soak)),
        None => Step::Finished(()),
    })
}

/// Records the soak in the lock, and uncordons the node. Finishes with the soak that is then under
/// way, or with `None` if the node has no soak ahead of it.
pub fn prepare(facts: &Facts, state: &State) -> Step<Option<Soak>> {
    // A node that is about to run kubeadm again soaks after that.
    if facts.is_down() || state.has_soaked || facts.findings.is_about_to_run_kubeadm() {
        return Step::Finished(None);
    }
    let Some((lock, upgrade)) = need!(soak_lock(facts)) else {
        return Step::Finished(None);
    };
    // The soak belongs to this boot, and to the present `retryNonce`.
    let mut wanted = Lock {
        nonce: upgrade.nonce().or(lock.nonce),
        boot: Some(facts.board.boot.id),
        ..lock.clone()
    };
    if lock.spec.failed {
        return retry_failed_soak(lock, wanted);
    }
    find_start(facts, lock, upgrade).then(|start| {
        let length = match start.is_canary {
            true => need!(canary_time(facts, upgrade)),
            false => upgrade.soak.others,
        };
        if length.0.is_zero() {
            return Step::Finished(None);
        }
        // The node works now, whatever it did before, so from here a failure counts against the
        // image.
        (wanted.soak, wanted.was_not_ready) = (Some(start), false);
        let image = lock.spec.checksum.parse().ok().map(Node::image_label);
        let workloads = lock.workloads.clone();
        let is_uncordoned = !need!(facts.node()).has_cordon_mark;
        Step::unless(
            wanted == *lock,
            Action::Call(Call::StoreLock(wanted.into())),
        )
        .then(|()| labels::withdraw_image_for_soak(facts, image.filter(|_| start.is_canary)))
        .then(|()| Step::unless(is_uncordoned, Action::Call(Call::Uncordon)))
        .then(|()| {
            Step::Finished(Some(Soak {
                start,
                length,
                workloads,
            }))
        })
    })
}

/// Returns how long this node soaks if it is the canary of `upgrade`.
fn canary_time(facts: &Facts, upgrade: &Upgrade) -> Known<Span> {
    let times = &upgrade.soak;
    if times.canary() == times.only_node() {
        return Ok(times.canary());
    }
    let (me, selector) = (
        &facts.node()?.name,
        upgrade.selector.clone().unwrap_or_default(),
    );
    let is_alone = facts
        .peers(&Peers::selected_by(selector))?
        .iter()
        .all(|peer| peer.name == *me);
    Ok(if is_alone {
        times.only_node()
    } else {
        times.canary()
    })
}

/// Takes a lock to soak again, if this node is a canary whose soak was cut short and `upgrade`
/// needs one for the same image. Otherwise the node stops being the canary. `idle` asks this.
pub fn resume(facts: &Facts, upgrade: &Upgrade) -> Step {
    let record =
        records::kept_record(&facts.board).filter(|_| facts.follows_cluster() && !facts.is_down());
    let Some(record) = record else {
        return Step::Finished(());
    };
    if !labels::names_image(need!(facts.node()), CANARY_LABEL, record) {
        return Step::Finished(());
    }
    let lock = need!(halt::new_lock(facts, upgrade, record));
    let is_due = !need!(canary_time(facts, upgrade)).0.is_zero()
        && need!(halt::is_still_wanted(facts, upgrade, &lock))
        && need!(halt::halting_lock(facts, need!(facts.locks()), record)).is_none()
        && need!(is_canary(facts, &lock, upgrade));
    let others = need!(room::other_holders(facts)).len();
    match is_due {
        false => labels::set(facts, vec![(CANARY_LABEL, None)]),
        true if need!(room::has_live_lock(facts)) => Step::Finished(()),
        true if others > 0 => room::wait_for_a_lock(facts),
        true => Step::call(Call::StoreLock(lock.into())),
    }
}

/// Clears the failure in the `stored` lock if the `renewed` one has another `retryNonce`, so that
/// the node soaks again. A node that is still down cannot soak, and keeps its failed lock.
fn retry_failed_soak(stored: &Lock, mut renewed: Lock) -> Step<Option<Soak>> {
    if stored.is_still_down || renewed.nonce == stored.nonce {
        return Step::Finished(None);
    }
    (renewed.spec.failed, renewed.spec.message, renewed.soak) = (false, None, None);
    Step::call(Call::StoreLock(renewed.into()))
}

/// Finishes with the start that `lock` records. If it records none in this boot, the soak starts as
/// soon as the final check has passed.
fn find_start(facts: &Facts, lock: &Lock, upgrade: &Upgrade) -> Step<SoakStart> {
    match lock.soak {
        Some(start) if !records::has_rebooted_in_soak(&facts.board, lock) => Step::Finished(start),
        _ => final_check(facts).then(|()| {
            Step::Finished(SoakStart {
                uptime: facts.uptime.as_secs() + MARGIN_SECONDS,
                is_canary: need!(is_canary(facts, lock, upgrade)),
            })
        }),
    }
}

/// Runs the gates, unless they have run since slotup last changed the node and it is still Ready.
/// A node does this before it takes pods again, with or without a soak.
pub fn final_check(facts: &Facts) -> Step {
    let is_done =
        facts.findings.health.is_some() && need!(facts.node()).is_ready_in(facts.board.boot.id);
    Step::unless(is_done, Action::FinalCheck)
}

/// Whether this node is the canary of the image of `lock`, because no other Ready node has been.
fn is_canary(facts: &Facts, lock: &Lock, upgrade: &Upgrade) -> Known<bool> {
    let Ok(image) = lock.spec.checksum.parse() else {
        return Ok(true);
    };
    let mut earlier = facts
        .peers(&room::past_canaries(&upgrade.soak, image))?
        .iter();
    Ok(!earlier.any(|peer| peer.is_ready && peer.name != lock.spec.node_name))
}

/// Returns the failed lock and its cause, if the running image has failed in its soak. The image
/// then does not count as completed, although it may work by now.
pub fn failure(facts: &Facts) -> Known<Option<(&Lock, Cause)>> {
    let failed = soak_lock(facts)?.filter(|(lock, _)| lock.spec.failed);
    Ok(failed.map(|(lock, _)| {
        let why = lock.spec.message.as_deref().unwrap_or("it has failed");
        let message = format!("{why}; it soaks again with a new retryNonce");
        (lock, Reason::SoakFailed.cause(message))
    }))
}

/// Whether the node is known to hold a lock for a soak that has not failed.
pub fn is_soaking(facts: &Facts) -> bool {
    let is_soak = |lock: &&Lock| lock.soak.is_some() && !lock.spec.failed;
    facts.own_locks().is_ok_and(|own| own.iter().any(is_soak))
}

/// Returns the lock under which the node got its running image, and that lock's OSUpgrade, if the
/// OSUpgrade asks for a soak and still leads through that image. A node that has returned to an
/// earlier image does not soak.
fn soak_lock(facts: &Facts) -> Known<Option<(&Lock, &Upgrade)>> {
    let record = records::kept_record(&facts.board).filter(|it| !it.is_return);
    let Some(record) = record.filter(|_| facts.follows_cluster()) else {
        return Ok(None);
    };
    let is_resumed = labels::names_image(facts.node()?, CANARY_LABEL, record);
    let is_for_image = |lock: &&Lock| {
        lock.is_reboot_lock()
            && records::is_for(lock, record)
            && (is_resumed || record.upgrade == Some(Tag::of(&lock.spec.upgrade_uid)))
    };
    let own = facts.own_locks()?.into_iter().filter(is_for_image);
    let Some(lock) = own.min_by_key(|lock| lock.spec.failed) else {
        return Ok(None);
    };
    let mut upgrades = facts.upgrades()?.iter();
    let upgrade = upgrades.find(|upgrade| upgrade.uid == lock.spec.upgrade_uid);
    Ok(match upgrade.filter(|upgrade| upgrade.soak.is_enabled()) {
        Some(upgrade) if halt::is_still_wanted(facts, upgrade, lock)? => Some((lock, upgrade)),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::boot::Why;
    use crate::cluster::{IMAGE_LABEL, SOAKED_LABEL};
    use crate::rollout::examples::Example;
    use crate::rollout::{Ending, Phase};

    /// Returns a canary whose next action is its soak.
    fn canary() -> Example {
        let mut example = Example::worker().with_spec(json!({"soak": {"canary": "1h"}}));
        example.run_to(Phase::Soaking);
        while !matches!(example.next().action, Action::Soak(_)) {
            example.take();
        }
        example
    }

    #[test]
    fn a_canary_soaks_uncordoned_with_its_lock_and_claims_the_image_only_afterwards() {
        let mut example = canary();
        assert!(!example.node.is_cordoned && example.locks[0].soak.is_some());
        assert!(!example.node.labels.contains_key(IMAGE_LABEL));
        example.run_to_end();
        assert!(example.node.labels.contains_key(SOAKED_LABEL));
    }

    #[test]
    fn a_failure_in_the_soak_halts_the_image() {
        let mut example = canary();
        example.take_with(Example::failed_gate(Why::Pods));
        let ending = example.run_to_end();
        assert!(matches!(ending, Ending::Failed(cause) if cause.reason == Reason::SoakFailed));
        assert!(example.locks[0].spec.failed);
    }
}
