//! How a node hands its pods over to the nodes that run the new image already.
//!
//! A canary is drained, so it soaks empty. It gets the site's pods only from the next node's drain.
//! So each node lists its working workloads in its lock, and evicts their pods. An updated node
//! has doubts until those pods run on it, and the draining node waits meanwhile. `probation` is the
//! updated node's side of this. No node has to read another's pods.
//!
//! If the doubts last, the node gives up its turn, so that the pods which only it can run come
//! back.

use std::time::Duration;

use serde_json::json;

use super::action::{Action, Call};
use super::drain::Draining;
use super::fact::{Known, Subject};
use super::facts::Facts;
use super::outcome::Outcome;
use super::step::{Step, need};
use super::update::Update;
use super::{records, room};
use crate::boot::Record;
use crate::cluster::{Lock, Peer, Peers, Pod};
use crate::fault::Reason;
use crate::release::{Digest, Tag};

/// Within this time the evicted pods' successors are scheduled, and their nodes have noticed them.
const TIME_TO_ARRIVE: Duration = Duration::from_secs(10);
/// The pause between two looks at the updated nodes grows between these lengths.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// How far the current handover has got.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The node has requested its first round of evictions.
    has_begun: bool,
    /// The node has gone on to a second round.
    is_past_samples: bool,
    /// The time for which the node has waited since its cordon or its last eviction.
    waited: Duration,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        match (action, outcome) {
            (_, Outcome::Evicted { .. }) => {
                self.is_past_samples = std::mem::replace(&mut self.has_begun, true);
                self.waited = Duration::ZERO;
            }
            (Action::Call(Call::Cordon), _) => self.waited = Duration::ZERO,
            (Action::AwaitUpdatedNodes { .. }, Outcome::Slept(time)) => self.waited += *time,
            _ => {}
        }
    }
}

/// Moves one pod of each application that has several here, and waits to see it run. If the new
/// image cannot run an application, its other pods then go on serving.
pub fn send_samples(draining: &Draining, state: &State, update: &Update) -> Step {
    let facts = draining.facts;
    if state.is_past_samples {
        return Step::Finished(());
    }
    let listed = need!(facts.own_locks())
        .into_iter()
        .flat_map(|lock| &lock.workloads);
    let listed = Vec::from_iter(listed);
    let is_listed =
        |pod: &&Pod| pod.is_live() && pod.workload.is_some_and(|it| listed.contains(&&it));
    let pods = Vec::from_iter(need!(facts.pods()).iter().filter(is_listed));
    if pods.is_empty() || !need!(are_pods_being_tested(facts, update)) {
        return Step::Finished(());
    }
    if state.has_begun {
        return draining
            .wait_for_evicted()
            .then(|()| let_pods_arrive(facts, state, update))
            .then(|()| wait_while_doubted(facts, state, update));
    }
    let is_sample = |&(at, pod): &(usize, &&Pod)| {
        let is_sibling = |other: &&Pod| other.controller == pod.controller;
        pods[..at].iter().any(is_sibling) && !pods[at + 1..].iter().any(is_sibling)
    };
    let samples = pods.iter().enumerate().filter(is_sample);
    let samples = Vec::from_iter(samples.map(|(_, &pod)| pod.clone()));
    Step::unless(samples.is_empty(), Action::Evict(samples))
}

/// Waits after the drain until the updated nodes have seen the pods, and have no doubts about them.
pub fn finish(facts: &Facts, state: &State, update: &Update) -> Step {
    let_pods_arrive(facts, state, update)
        .then(|()| ask_canary_again(facts, state, update))
        .then(|()| wait_while_doubted(facts, state, update))
}

fn let_pods_arrive(facts: &Facts, state: &State, update: &Update) -> Step {
    if state.waited < TIME_TO_ARRIVE && need!(are_pods_being_tested(facts, update)) {
        let message = "waiting for the evicted pods to arrive at other nodes".into();
        let pause = TIME_TO_ARRIVE;
        return Step::Do(Action::AwaitUpdatedNodes { pause, message });
    }
    Step::Finished(())
}

/// The canary's slotup may have stopped during the drain. So a node that would be the second to
/// have the image changes its lock, and waits until the canary has seen that too.
fn ask_canary_again(facts: &Facts, state: &State, update: &Update) -> Step {
    let sends_pods = |lock: &&Lock| is_sending(lock, update.request());
    if let Some(image) = image_to_test(facts, update)
        && let Some(lock) = need!(facts.own_locks()).into_iter().find(sends_pods)
        && need!(are_pods_being_tested(facts, update))
        && need!(facts.peers(&Peers::Completed(image))).len() == 1
    {
        let drained = Lock {
            is_drained: true,
            ..lock.clone()
        };
        return Step::unless(
            lock.is_drained,
            Action::Call(Call::StoreLock(drained.into())),
        )
        .then(|()| wait_until_watched(facts, state, update));
    }
    Step::Finished(())
}

fn wait_while_doubted(facts: &Facts, state: &State, update: &Update) -> Step {
    match need!(doubt(facts, update)) {
        Some(message) => pause_or_give_up(facts, state, message),
        None => Step::Finished(()),
    }
}

/// Waits while an updated node has doubts about the image. This does not stop a drain that has
/// begun.
pub fn wait_for_no_doubts(facts: &Facts, update: &Update) -> Step {
    if let Some(image) = image_to_test(facts, update)
        && !(need!(room::has_live_lock(facts)) && need!(facts.node()).is_cordoned)
        && let Some(message) = need!(doubt(facts, update))
    {
        let on = vec![Subject::Peers(Peers::Doubting(image))];
        return Step::wait_watching(on, Reason::WaitingForCanary, message);
    }
    Step::Finished(())
}

/// No pod is evicted until the canary is seen to be watching.
pub fn ask_canary_first(facts: &Facts, state: &State, update: &Update) -> Step {
    match state.has_begun || need!(facts.node()).has_cordon_mark {
        true => Step::Finished(()),
        false => wait_until_watched(facts, state, update),
    }
}

/// Waits until the canary shows that it knows of this node's lock. Otherwise its slotup may be
/// down, and its lack of doubts would prove nothing.
fn wait_until_watched(facts: &Facts, state: &State, update: &Update) -> Step {
    let Some(image) = image_to_test(facts, update) else {
        return Step::Finished(());
    };
    let unaware = Peers::Unaware(image, need!(turns_tag(facts, update.request())));
    let Some(canary) = need!(facts.peers(&unaware))
        .iter()
        .find(|peer| peer.can_get_pods())
    else {
        return Step::Finished(());
    };
    let message = format!(
        "waiting for `slotup run --watch` on the canary {} to watch for this node's pods; cordon \
         the canary to go on without it",
        canary.name
    );
    pause_or_give_up(facts, state, message)
}

/// Returns a tag of the locks whose nodes are going down for the image of `record`.
pub fn turns_tag(facts: &Facts, record: &Record) -> Known<Tag> {
    let is_its_turn = |lock: &&Lock| lock.is_turn() && records::is_for(lock, record);
    let locks = facts.locks()?.iter().filter(is_its_turn);
    let turns = Vec::from_iter(locks.map(|lock| (&lock.uid, lock.is_drained)));
    Ok(Tag::of(&json!(turns).to_string()))
}

/// Returns the image of the `update`, unless it needs no test by the site's pods.
pub fn image_to_test(facts: &Facts, update: &Update) -> Option<Digest> {
    let request = &update.target()?.request;
    request
        .digest
        .filter(|_| facts.follows_cluster() && !request.is_return)
}

/// Returns the message of a wait, if a node that has completed the image has doubts about it.
fn doubt(facts: &Facts, update: &Update) -> Known<Option<String>> {
    let Some(image) = image_to_test(facts, update) else {
        return Ok(None);
    };
    let mut doubting = facts.peers(&Peers::Doubting(image))?.iter();
    Ok(doubting.find(|peer| !peer.is_set_aside()).map(|peer| format!(
        "waiting for {}, which has this image, to show that its gates pass and its new pods run",
        peer.name
    )))
}

/// A pod gets `health.minUptime` to start, and as much again to show that it stays up. After that
/// the pass fails, which releases the node's cordon and its locks.
fn pause_or_give_up(facts: &Facts, state: &State, message: String) -> Step {
    if state.waited > TIME_TO_ARRIVE + 2 * facts.pod_clock.min_uptime {
        return Step::fail(Reason::WaitingForCanary, message);
    }
    let pause = state.waited.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    Step::Do(Action::AwaitUpdatedNodes { pause, message })
}

fn is_sending(lock: &Lock, record: &Record) -> bool {
    !lock.workloads.is_empty() && lock.is_turn() && records::is_for(lock, record)
}

/// Whether this node or another is sending pods that an updated node could get. If not, the drain
/// waits for no pod to arrive.
fn are_pods_being_tested(facts: &Facts, update: &Update) -> Known<bool> {
    let Some(image) = image_to_test(facts, update) else {
        return Ok(false);
    };
    Ok(update.resolved.spec.drain.enabled
        && facts
            .locks()?
            .iter()
            .any(|lock| is_sending(lock, update.request()))
        && facts
            .peers(&Peers::Completed(image))?
            .iter()
            .any(Peer::can_get_pods))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{DOUBTED_LABEL, IMAGE_LABEL, Node};
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn one_pod_goes_first_and_the_others_stay_while_the_canary_has_doubts() {
        let (mut example, image) = (Example::worker(), Node::image_label(Digest::of("new")));
        let pod = |uid: &str| Pod {
            uid: uid.into(),
            controller: Some("web".into()),
            workload: Some(Tag::of("web")),
            is_ready: true,
            ..Pod::default()
        };
        example.pass.facts.pod_clock.min_uptime = Duration::from_secs(60);
        example.pods = ["1", "2", "3"].map(pod).into();
        example
            .other
            .labels
            .insert(IMAGE_LABEL.into(), image.clone());
        example.run_to(Phase::Draining);
        example.take();
        assert!(matches!(example.take().action, Action::Evict(pods) if pods.len() == 1));

        example.other.labels.insert(DOUBTED_LABEL.into(), image);
        for _ in 0..3 {
            assert!(matches!(
                example.take().action,
                Action::AwaitUpdatedNodes { .. }
            ));
        }
        example.other.labels.remove(DOUBTED_LABEL);
        assert!(matches!(example.take().action, Action::Evict(pods) if pods.len() == 2));
        assert!(matches!(
            example.take().action,
            Action::AwaitUpdatedNodes { .. }
        ));
        assert!(
            matches!(example.take().action, Action::Call(Call::StoreLock(lock)) if lock.is_drained)
        );
        assert_eq!(example.take().action, Action::TakeBaseline);
    }
}
