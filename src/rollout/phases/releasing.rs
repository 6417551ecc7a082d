//! Releasing: the node releases its cordon and its locks.
//!
//! A node takes its lock before its cordon, and releases it after the cordon. So a crash never
//! leaves more nodes cordoned than there are locks. This phase ends every update, and the node is
//! `idle` again. A node also passes through here whenever it has to stop before the arming.
//!
//! [`release`] has the order: the final check, the labels, the cordon, and last the locks.

use super::soaking;
use crate::boot::{Record, Requester, Situation, SlotState};
use crate::cluster::{CANARY_LABEL, IMAGE_LABEL, Lock, Node, SOAKED_LABEL, WATCHING_LABEL};
use crate::fault::Cause;
use crate::release::Tag;
use crate::rollout::action::{Action, Call, Change, Ending};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, need};
use crate::rollout::{control_plane, halt, labels, records};

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The node has asked for a lock or a cordon, whatever the answer was, or took one before its
    /// reboot.
    pub may_hold_something: bool,
    /// The cordon and the locks that the node was last known to hold, in words for a message.
    pub held: Vec<String>,
}

impl State {
    pub fn begin(&mut self, action: &Action, facts: &Facts) {
        self.may_hold_something |=
            matches!(action, Action::Call(Call::StoreLock(_) | Call::Cordon));
        if let (Ok(node), Ok(own)) = (facts.node(), facts.own_locks()) {
            let cordon = (node.has_cordon_mark && node.is_cordoned).then(|| "the cordon".into());
            let is_to_release = |lock: &&Lock| lock.counts_as_down() && !soaking::is_soaking(facts);
            let locks = own.into_iter().filter(is_to_release);
            let locks = locks.map(|lock| format!("the lock {}", lock.name));
            self.held = cordon.into_iter().chain(locks).collect();
        }
    }

    pub fn note(&mut self, action: &Action, outcome: &Outcome, facts: &Facts) {
        if let (Action::Record(Change::Confirm), Outcome::Recorded(board)) = (action, outcome) {
            self.may_hold_something =
                board.requester_of(facts.running()) == Some(Requester::Cluster);
        }
    }

    /// Whether the apiserver went away before the node had released everything.
    pub fn has_left_something(&self, facts: &Facts) -> bool {
        facts.has_failed()
            && facts.setbacks.has_given_up
            && !self.held.is_empty()
            && !facts.board.is_down_for_update()
    }
}

pub fn step(facts: &Facts, soaking: &soaking::State) -> Step {
    // A node that has staged an image, or is about to run kubeadm, may hold its locks for that next
    // update. It keeps them here. If it turns out to have to wait, `by_phase` releases them.
    let may_be_going_down = facts.board.state_of(facts.spare()) == Some(SlotState::Staged)
        || facts.findings.is_about_to_run_kubeadm();
    match may_be_going_down {
        true => halt::lift(facts),
        false => release(facts, soaking).then(|()| halt::lift(facts)),
    }
}

/// Returns the next action of a pass that has had this `failure`. The node halts what has failed,
/// releases what it may, and ends the pass.
pub fn after_failure(
    facts: &Facts,
    state: &State,
    soaking: &soaking::State,
    failure: &Cause,
) -> Action {
    let may_hold_something = state.may_hold_something || facts.own_locks().is_ok();
    if may_hold_something
        && !facts.setbacks.has_given_up
        && let Some(action) = halt::raise(facts)
            .then(|()| release(facts, soaking))
            .action()
    {
        return action;
    }
    let mut failure = failure.clone();
    if state.has_left_something(facts) {
        let held = state.held.join(" and ");
        failure.message += &format!("; could not release {held}; the next pass will");
    }
    Action::End(Ending::Failed(failure))
}

/// Releases all that the node holds, except its halts. A node that is still down keeps everything,
/// and a node that is to soak keeps its locks.
pub fn release(facts: &Facts, soaking: &soaking::State) -> Step {
    if !facts.follows_cluster() || facts.is_down() || need!(facts.condemning_lock()).is_some() {
        return Step::Finished(());
    }
    soaking::prepare(facts, soaking).then(|soak| match soak {
        Some(_) => Step::Finished(()),
        None => check_running_image(facts)
            .then(|()| label_image(facts, soaking))
            .then(|()| match need!(facts.node()).has_cordon_mark {
                true => uncordon(facts),
                false => release_locks(facts).then(|()| drop_baseline(facts)),
            }),
    })
}

/// Runs the final check if the node has yet to show that it works with the running image.
fn check_running_image(facts: &Facts) -> Step {
    let (node, mut turns) = (need!(facts.node()), need!(facts.own_locks()));
    turns.retain(|lock| lock.counts_as_down());
    // A node that has failed its soak and runs pods again is not checked until it soaks anew.
    let is_past_failed_soak = need!(soaking::failure(facts)).is_some() && turns.is_empty();
    match records::kept_record(&facts.board) {
        Some(running) if needs_final_check(running, node, &turns) && !is_past_failed_soak => {
            soaking::final_check(facts)
        }
        _ => Step::Finished(()),
    }
}

/// Whether the `running` image has yet to pass a final check on this node. A node that has passed
/// one labels itself with the image, and that label outlasts a crash. But if a labelled node holds
/// a lock for that same image, kubeadm may have changed the node since.
fn needs_final_check(running: &Record, node: &Node, turns: &[&Lock]) -> bool {
    let is_labelled = |digest| node.labels.get(IMAGE_LABEL) == Some(&Node::image_label(digest));
    match running.digest.is_none_or(is_labelled) {
        true => turns.iter().any(|lock| records::is_for(lock, running)),
        false => running.by == Some(Requester::Cluster) || !turns.is_empty(),
    }
}

/// Tells the other nodes which image works here. This comes before the lock is released, so that
/// the next holder of the lock sees the labels.
fn label_image(facts: &Facts, soaking: &soaking::State) -> Step {
    let (node, has_failed_soak) = (
        need!(facts.node()),
        need!(soaking::failure(facts)).is_some(),
    );
    let digest = records::kept_record(&facts.board).and_then(|record| record.digest);
    let image = digest.filter(|_| !has_failed_soak).map(Node::image_label);
    let has_soaked =
        |image: &String| soaking.has_soaked || node.labels.get(SOAKED_LABEL) == Some(image);
    // A canary whose soak was cut short stays the canary, in case another OSUpgrade wants the
    // image.
    let is_still_canary =
        |image: &String| !has_soaked(image) && node.labels.get(CANARY_LABEL) == Some(image);
    // From here on, other nodes expect the canary to show that it watches the pods that they send.
    let is_to_watch =
        facts.is_resident && soaking.has_soaked && node.labels.contains_key(CANARY_LABEL);
    let watching = is_to_watch.then(|| (WATCHING_LABEL, Some(Tag::default().to_string())));
    let mut changes = vec![
        (IMAGE_LABEL, image.clone()),
        (CANARY_LABEL, image.clone().filter(is_still_canary)),
        (SOAKED_LABEL, image.filter(has_soaked)),
    ];
    changes.extend(watching);
    let version = control_plane::installed_by_cluster(facts);
    changes.extend(version.map(|version| labels::kubernetes(facts, Some(version))));
    labels::set(facts, changes)
}

/// Releases slotup's cordon, unless a person is just rolling back from a confirmed image that still
/// has that cordon. Such an image has not passed its final check, so the node keeps its cordon, and
/// with it its locks, until it has rebooted.
fn uncordon(facts: &Facts) -> Step {
    let is_being_left =
        records::kept_record(&facts.board).is_none() && facts.board.situation() == Situation::Armed;
    Step::unless(is_being_left, Action::Call(Call::Uncordon))
}

/// Releases the locks, `control-plane` last. A halt stays, but no longer counts the node as down.
fn release_locks(facts: &Facts) -> Step {
    for lock in need!(facts.own_locks()).into_iter().rev() {
        if !lock.spec.failed || !lock.is_reboot_lock() {
            return Step::call(Call::ReleaseLock(lock.clone().into()));
        }
        if lock.is_still_down {
            let mut halt = Box::new(lock.clone());
            halt.is_still_down = false;
            return Step::call(Call::StoreLock(halt));
        }
    }
    Step::Finished(())
}

fn drop_baseline(facts: &Facts) -> Step {
    let is_dropped = need!(facts.node()).baseline.is_none();
    Step::unless(is_dropped, Action::Call(Call::DropBaseline))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Reason;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_is_checked_labelled_and_uncordoned_before_it_releases_its_lock() {
        let mut example = Example::worker().at(Phase::Releasing);
        assert_eq!(example.take().action, Action::FinalCheck);
        assert!(matches!(
            example.take().action,
            Action::Call(Call::Label(_))
        ));
        assert_eq!(example.take().action, Action::Call(Call::Uncordon));
        assert!(matches!(
            example.take().action,
            Action::Call(Call::ReleaseLock(_))
        ));
    }

    #[test]
    fn a_pass_that_fails_in_mid_drain_releases_what_the_node_holds() {
        let mut example = Example::worker().at(Phase::Draining);
        example.take();
        example.take_with(Outcome::Failed(
            Reason::Interrupted.cause("stopped by a signal"),
        ));
        assert_eq!(example.next().phase, Phase::Releasing);
        example.run_to_end();
        assert!(!example.node.is_cordoned && example.locks.is_empty());
    }
}
