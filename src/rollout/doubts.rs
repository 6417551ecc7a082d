//! Finds what does not work on a node on probation, and keeps a timer for each such thing.
//!
//! The node looks at its Node, its `health` hooks, and the pods that another node's drain sends it.
//! What it remembers is stored on the Node, and so survives a restart of slotup.
//!
//! A pod may fail only because it needs another that the drain has taken away, such as a database
//! on a local disk. So a pod's timer runs only while no node has a turn. If the pod then runs, its
//! workload is not doubted again, and the other node's next turn gets through.

use std::collections::BTreeSet;
use std::time::Duration;

use super::fact::Known;
use super::facts::Facts;
use super::records;
use crate::boot::Record;
use crate::cluster::{Doubts, Lock, Node, Pod, Upgrade};
use crate::health::explain_unproven;
use crate::host::hooks::HookPoint;
use crate::release::Tag;
use crate::text;

/// A workload stays in doubt for up to this many seconds after its last pod here has gone. A
/// StatefulSet replaces a failed pod at once, and the gap between two pods proves nothing.
const MEMORY_OF_PODS: u64 = 20;
/// A message that is stored on the Node is cut to this length.
const MAX_MESSAGE: usize = 512;

/// One thing that is in doubt just now.
struct Doubt {
    /// The thing's key in [`Doubts::since`].
    thing: String,
    /// A message, and the time after which the doubt condemns the image. This is `None` for a pod
    /// that is Ready or has gone, which only makes other nodes wait.
    failure: Option<(String, Duration)>,
}

/// Returns the doubts about the running image of `record`. If one has lasted long enough to condemn
/// the image, this also returns its message. A doubt condemns only after it has been stored on the
/// Node, so other nodes keep waiting even if the halt cannot be stored.
pub fn find(facts: &Facts, upgrade: &Upgrade, record: &Record) -> Known<(Doubts, Option<String>)> {
    let (mut doubts, now) = (stored(facts, upgrade, record)?, facts.uptime.as_secs());
    let of_pods = about_pods(facts, &sent_workloads(facts, record)?, &mut doubts)?;
    let are_pods_timed = !facts.locks()?.iter().any(Lock::is_turn);

    let (timers, mut condemning) = (std::mem::take(&mut doubts.since), None);
    for (all, is_timed) in [(about_board(facts)?, true), (of_pods, are_pods_timed)] {
        for Doubt { thing, failure } in all {
            let began = timers.get(&thing).copied().flatten().filter(|_| is_timed);
            if let Some((began, (message, grace))) = began.zip(failure)
                && now.saturating_sub(began) >= grace.as_secs()
            {
                condemning.get_or_insert(message);
            }
            let since = is_timed.then_some(began.unwrap_or(now));
            doubts.since.insert(thing, since);
        }
    }
    Ok((doubts, condemning))
}

/// Returns the doubts that the Node has about this attempt, without the times of another boot.
fn stored(facts: &Facts, upgrade: &Upgrade, record: &Record) -> Known<Doubts> {
    let image = record.digest.map(Node::image_label).unwrap_or_default();
    let attempt = Tag::of(&format!(
        "{} {}",
        upgrade.tag,
        upgrade.nonce().unwrap_or_default()
    ));
    let stored = facts.node()?.doubts.as_deref();
    let stored = stored.filter(|it| it.image == image && it.attempt == attempt);
    let mut doubts = stored.cloned().unwrap_or_default();
    if doubts.boot != facts.board.boot.id {
        doubts.since.values_mut().for_each(|since| *since = None);
        doubts.pod_seen = None;
    }
    (doubts.image, doubts.attempt, doubts.boot) = (image, attempt, facts.board.boot.id);
    Ok(doubts)
}

fn about_board(facts: &Facts) -> Known<Vec<Doubt>> {
    let (node, mut all) = (facts.node()?, Vec::new());
    let doubt = |thing: &str, message| Doubt {
        thing: thing.into(),
        failure: Some((message, facts.health_timeout)),
    };
    if !node.is_ready {
        let (name, why) = (&node.name, &node.not_ready_message);
        all.push(doubt("node", format!("Node {name} is not Ready: {why}")));
    }
    if let Err(cause) = facts.hooks(HookPoint::Health)? {
        all.push(doubt("hooks", cause.message.clone()));
    }
    Ok(all)
}

/// Returns the doubts about the workloads that are being `sent` or were sent before, and brings the
/// `memory` of them up to date.
fn about_pods(facts: &Facts, sent: &BTreeSet<Tag>, memory: &mut Doubts) -> Known<Vec<Doubt>> {
    let (pods, clock, now) = (facts.pods()?, facts.pod_clock, facts.uptime.as_secs());
    let doubted = memory.since.keys().flat_map(|thing| thing.parse::<Tag>());
    let (recovered, doubted): (Vec<_>, Vec<_>) = doubted.partition(|it| clock.is_proven(pods, *it));
    let after_its_turn = recovered.into_iter().filter(|it| !sent.contains(it));
    memory.cleared.extend(after_its_turn);

    let to_prove = sent.iter().chain(&memory.sent).chain(&doubted).copied();
    let to_prove = Vec::from_iter(to_prove.filter(|it| !memory.cleared.contains(it)));
    let unproven = clock.unproven(pods, &to_prove);
    memory.pod_seen = match unproven.is_empty() {
        // The time is rounded, or the Node would have to be written at every look.
        false => Some(now - now % (MEMORY_OF_PODS / 2)),
        true => (memory.pod_seen).filter(|seen| !doubted.is_empty() && now < seen + MEMORY_OF_PODS),
    };
    // A refusal counts even if the pod is deleted, and its successor goes to another node.
    for pod in unproven.iter().filter(|pod| pod.is_refused) {
        let entry = memory.refusals.entry(pod.workload.unwrap_or_default());
        entry.or_insert_with(|| text::excerpt(&explain_unproven(pod), MAX_MESSAGE));
    }
    let runs_here = |it: &Tag| {
        pods.iter()
            .any(|pod| pod.workload == Some(*it) && pod.is_ready)
    };
    memory.refusals.retain(|workload, _| !runs_here(workload));

    let doubt = |workload: &Tag, failure| Doubt {
        thing: workload.to_string(),
        failure,
    };
    let of_pod = |pod: &&Pod| doubt(&pod.workload.unwrap_or_default(), failure_of(facts, pod));
    let of_refusal = |(it, why): (_, &String)| doubt(it, Some((why.clone(), clock.min_uptime)));
    let mut all = Vec::from_iter(unproven.iter().map(of_pod));
    all.extend(memory.refusals.iter().map(of_refusal));
    if memory.pod_seen.is_some() {
        all.extend(doubted.iter().map(|workload| doubt(workload, None)));
    }
    Ok(all)
}

fn failure_of(facts: &Facts, pod: &Pod) -> Option<(String, Duration)> {
    let longest = facts.health_timeout + facts.pod_clock.min_uptime;
    let grace = facts.pod_clock.time_to_blame(pod).unwrap_or(longest);
    (!pod.is_ready).then(|| (explain_unproven(pod), grace.min(longest)))
}

/// Returns the workloads that other nodes are sending to the image of `record`.
pub fn sent_workloads(facts: &Facts, record: &Record) -> Known<BTreeSet<Tag>> {
    let locks = locks_of_others(facts, record)?.into_iter();
    Ok(locks.flat_map(|lock| &lock.workloads).copied().collect())
}

/// Returns the locks that other nodes hold for the image of `record`, except those that have
/// failed.
pub fn locks_of_others<'a>(facts: &'a Facts, record: &Record) -> Known<Vec<&'a Lock>> {
    let (me, locks) = (&facts.node()?.name, facts.locks()?.iter());
    let is_for_image = |lock: &&Lock| {
        !lock.spec.failed && lock.spec.node_name != *me && records::is_for(lock, record)
    };
    Ok(locks.filter(is_for_image).collect())
}
