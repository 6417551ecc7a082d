//! Probation: a node looks after the image that it has completed, while other nodes have yet to go.
//!
//! Whatever does not work is a *doubt*, and `doubts` finds them. The node shows its doubts on its
//! Node, and no other node boots the image meanwhile. A doubt that lasts halts the image, and
//! `reverting` is next.

use super::action::Call;
use super::fact::{Known, Subject};
use super::facts::Facts;
use super::step::{Step, need};
use super::{doubts, halt, handover, labels, records};
use crate::boot::{Record, Requester};
use crate::cluster::{Doubts, IMAGE_LABEL, PeerStatus, Upgrade, WATCHING_LABEL};
use crate::host::hooks::HookPoint;
use crate::release::VersionRef;

/// Keeps the doubts on the Node true, and halts the image if one of them has lasted.
pub fn step(facts: &Facts) -> Step {
    if !facts.follows_cluster() {
        return Step::Finished(());
    }
    let Some((record, upgrade)) = need!(image_on_probation(facts)) else {
        return publish(facts, None);
    };
    let node = need!(facts.node());
    // An admin's cordon suspends the probation, but the node goes on saying that it is the canary.
    let (mut doubts, condemning) = match node.is_cordoned {
        true => Default::default(),
        false => need!(doubts::find(facts, upgrade, record)),
    };
    // A node does not condemn an image that it has gone back to, since its other slot has the bad
    // one.
    if let Some(message) = condemning.filter(|_| !record.is_return)
        && need!(has_another_node_to_go(facts, record, upgrade))
    {
        let name = facts.board.name_of(facts.running());
        let why = format!("{name} was completed, but does not work: {message}");
        return halt::store_as_failed(facts, need!(halt::new_lock(facts, upgrade, record)), &why);
    }
    let is_canary = node.labels.contains_key(WATCHING_LABEL);
    if is_canary {
        doubts.turns = Some(need!(handover::turns_tag(facts, record)));
        doubts.sent = need!(doubts::sent_workloads(facts, record));
    }
    let is_worth_storing = is_canary || doubts.has_any() || !doubts.cleared.is_empty();
    publish(facts, is_worth_storing.then_some(doubts))
}

/// Returns the subjects that a node on probation has to watch, besides those that every node does.
pub fn watched(facts: &Facts) -> impl Iterator<Item = Subject> {
    let is_on_probation = !facts.has_failed()
        && facts.node().is_ok_and(|node| !node.is_cordoned)
        && matches!(image_on_probation(facts), Ok(Some(_)));
    let subjects = [Subject::Pods, Subject::Hooks(HookPoint::Health)];
    // A doubt condemns the image only if another node reports that it has yet to go. A node that
    // has looked for such a report keeps watching for one.
    let reports = Some(Subject::Statuses).filter(|it| facts.is_cached(it));
    subjects
        .into_iter()
        .chain(reports)
        .filter(move |_| is_on_probation)
}

/// Returns the running image, and an unfinished OSUpgrade that sends nodes through it, if this node
/// has completed that image in a rollout.
fn image_on_probation(facts: &Facts) -> Known<Option<(&Record, &Upgrade)>> {
    let record =
        records::kept_record(&facts.board).filter(|_| facts.is_resident && facts.follows_cluster());
    let Some(record) = record.filter(|it| it.by == Some(Requester::Cluster)) else {
        return Ok(None);
    };
    let node = facts.node()?;
    if !labels::names_image(node, IMAGE_LABEL, record) {
        return Ok(None);
    }
    // The OSUpgrade of another ring counts if that can be told without fetching its catalog.
    let concerns_node = |upgrade: &Upgrade| {
        record.upgrade == Some(upgrade.tag)
            || upgrade.spec.as_ref().is_ok_and(|spec| {
                spec.node_selector.matches(&node.labels)
                    || facts.catalog(&spec.catalog).is_ok()
                    || record.version.clone().map(VersionRef::Exactly).as_ref()
                        == Some(&spec.version)
            })
    };
    let checksum = records::checksum_of(record).unwrap_or_default();
    for upgrade in facts.upgrades()?.iter().rev() {
        if !facts.is_finished(upgrade)?
            && concerns_node(upgrade)
            && halt::asks_for(facts, upgrade, &checksum)?
        {
            return Ok(Some((record, upgrade)));
        }
    }
    Ok(None)
}

/// A summary can be unfinished for other causes, such as a catalog that cannot be read. So before
/// the node condemns its image, it makes sure that some node has yet to complete that image.
fn has_another_node_to_go(facts: &Facts, record: &Record, upgrade: &Upgrade) -> Known<bool> {
    let is_to_go = |it: &&PeerStatus| {
        it.next.is_some() && (it.next == record.version || it.target == record.version)
    };
    Ok(!doubts::locks_of_others(facts, record)?.is_empty()
        || facts.statuses(upgrade)?.iter().any(is_to_go))
}

fn publish(facts: &Facts, doubts: Option<Doubts>) -> Step {
    let node = need!(facts.node());
    let is_shown = node.doubts.as_deref() == doubts.as_ref()
        && Doubts::labels(doubts.as_ref())
            .iter()
            .all(|(key, value)| node.labels.get(*key) == value.as_ref());
    match is_shown {
        true => Step::Finished(()),
        false => Step::call(Call::Doubt(doubts.map(Box::new))),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;
    use crate::cluster::{DOUBTED_LABEL, Pod};
    use crate::fault::Reason;
    use crate::release::Tag;
    use crate::rollout::examples::Example;
    use crate::rollout::{Action, Fact, Phase};

    const TIMEOUT: Duration = Duration::from_secs(600);

    /// Returns a node that has completed the image, while the other node is drained of `web`.
    fn on_probation() -> Example {
        let mut example = Example::worker();
        example.run_to_end();
        example.pass.facts.health_timeout = TIMEOUT;
        example.lock_for_the_other_node().workloads = vec![Tag::of("web")];
        example
    }

    /// Labels the node as the canary, with a tag that fits no turn.
    fn make_canary(example: &mut Example) {
        let labels = &mut example.node.labels;
        labels.insert(WATCHING_LABEL.into(), "0".into());
    }

    fn crashing(workload: &str, restart_count: u64) -> Pod {
        Pod {
            workload: Some(Tag::of(workload)),
            restart_count,
            ..Pod::default()
        }
    }

    fn is_idle(example: &mut Example) -> bool {
        matches!(example.next().action, Action::End(_))
    }

    #[test]
    fn a_pod_that_worked_on_the_old_image_is_a_doubt_until_it_runs() {
        let mut example = on_probation();
        example.pods.push(crashing("web", 1));
        example.take();
        assert!(example.node.labels.contains_key(DOUBTED_LABEL) && is_idle(&mut example));
        example.pods[0].is_ready = true;
        example.take();
        assert!(!example.node.labels.contains_key(DOUBTED_LABEL));
        example.pods[0].is_ready = false;
        example.take();
        assert!(
            example.node.labels.contains_key(DOUBTED_LABEL),
            "it has crashed later"
        );
    }

    #[test]
    fn the_canary_answers_any_number_of_turns_in_one_pass() {
        let mut example = on_probation();
        let idle = example.next().action;
        make_canary(&mut example);
        for turn in 0..20 {
            example.locks[0].uid = Some(turn.to_string());
            let changes = vec![Fact::Locks(example.locks.clone())];
            example.pass.observe(&idle, None, changes);
            assert!(matches!(
                example.take().action,
                Action::Call(Call::Doubt(_))
            ));
        }
    }

    #[test]
    fn a_workload_that_runs_only_after_the_turn_is_not_doubted_in_the_next() {
        let mut example = on_probation();
        example.pods.push(crashing("web", 1));
        example.take();
        let turn = example.locks.remove(0);
        example.pods[0].is_ready = true;
        example.take();
        example.locks.push(turn);
        example.pods[0].is_ready = false;
        assert!(is_idle(&mut example) && !example.node.labels.contains_key(DOUBTED_LABEL));
    }

    #[test]
    fn a_refusal_outlasts_its_pod_until_the_retry_nonce_changes() {
        let mut example = on_probation();
        let mut pod = crashing("web", 0);
        (pod.has_ended, pod.is_refused) = (true, true);
        example.pods.push(pod);
        example.take();
        example.pods.clear();
        example.pass.facts.uptime += TIMEOUT;
        example.take();
        assert!(example.node.labels.contains_key(DOUBTED_LABEL) && is_idle(&mut example));
        let mut example = example.with_spec(json!({"retryNonce": "again"}));
        example.run_to_end();
        assert!(!example.node.labels.contains_key(DOUBTED_LABEL));
    }

    #[test]
    fn a_canary_that_has_missed_a_turn_doubts_the_pods_of_that_turn_also_after_a_cordon() {
        let mut example = on_probation();
        make_canary(&mut example);
        for is_cordoned in [true, false] {
            example.node.is_cordoned = is_cordoned;
            example.take();
        }
        example.locks.clear();
        example.pods.push(crashing("web", 1));
        example.take();
        assert!(example.node.labels.contains_key(DOUBTED_LABEL));
    }

    #[test]
    fn a_doubt_outlasts_the_gap_between_two_pods_but_not_a_workload_that_has_left() {
        let mut example = on_probation();
        example.pods.push(crashing("web", 1));
        example.take();
        example.pods.clear();
        example.pass.facts.uptime += Duration::from_secs(9);
        assert!(is_idle(&mut example) && example.node.labels.contains_key(DOUBTED_LABEL));
        example.pass.facts.uptime += Duration::from_secs(11);
        example.take();
        assert!(!example.node.labels.contains_key(DOUBTED_LABEL));
    }

    #[test]
    fn a_pod_that_keeps_crashing_condemns_the_image_only_if_it_worked_before() {
        let mut example = on_probation();
        example.pods.push(crashing("broken", 9));
        assert!(is_idle(&mut example));
        example.pods.push(crashing("web", 9));
        example.take();
        example.pass.facts.uptime += TIMEOUT;
        // The other node's drain may be the cause, so the node only notes that the pod is still
        // there.
        assert!(matches!(
            example.take().action,
            Action::Call(Call::Doubt(_))
        ));
        assert!(is_idle(&mut example));

        example.locks.clear();
        example.statuses.push(PeerStatus {
            upgrade_uid: "example".into(),
            next: example.pass.facts.board.running_version(),
            ..PeerStatus::default()
        });
        example.take();
        example.pass.facts.uptime += TIMEOUT;
        example.run_to(Phase::Reverting);
        assert!(example.locks.iter().any(|lock| lock.spec.failed));
    }

    #[test]
    fn a_node_that_has_gone_back_to_an_image_does_not_condemn_it() {
        let mut example = on_probation();
        let running = example.pass.facts.running();
        example.pass.facts.board.records[running]
            .as_mut()
            .unwrap()
            .is_return = true;
        example.node.is_ready = false;
        example.take();
        example.pass.facts.uptime += TIMEOUT;
        assert!(is_idle(&mut example) && example.node.labels.contains_key(DOUBTED_LABEL));
    }

    #[test]
    fn a_hook_that_fails_for_the_health_timeout_condemns_the_image_while_others_have_yet_to_go() {
        let mut example = on_probation();
        example.hooks = Err(Reason::HookFailed.cause("no uplink"));
        example.take();
        assert!(is_idle(&mut example));
        example.pass.facts.uptime += TIMEOUT;
        let turn = example.locks.remove(0);
        assert!(is_idle(&mut example));
        example.locks.push(turn);
        assert!(
            matches!(example.take().action, Action::Call(Call::StoreLock(lock)) if lock.spec.failed)
        );
    }
}
