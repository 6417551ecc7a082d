//! Draining: the node evicts its pods, and makes its last checks before the slot is armed.
//!
//! `drain` has the evictions, and `handover` the waits for the nodes that get the pods. The phase
//! is finished once the node is empty, no updated node has doubts, the hooks have agreed, and every
//! fact has been read one more time. `armed` is next.

use crate::rollout::action::{Action, Call, Change, Hooks};
use crate::rollout::drain::{self, Draining};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::step::{Step, first_unfinished, need};
use crate::rollout::update::Update;
use crate::rollout::{handover, selection};

/// How far the current attempt to make this node ready for its reboot has got.
#[derive(Clone, Default, Hash)]
pub struct State {
    pub drain: drain::State,
    handover: handover::State,
    has_taken_baseline: bool,
    /// The node has forgotten all facts, and has done nothing since but read them again.
    has_reread: bool,
}

impl State {
    pub fn begin(&mut self, action: &Action) {
        self.has_reread &= matches!(
            action,
            Action::Call(Call::Read(_))
                | Action::TryCall(Call::Read(_) | Call::Publish(_))
                | Action::Record(Change::Arm(..) | Change::ScheduleKubeadm(_))
        );
        if action.restarts_the_way_down() {
            *self = Self::default();
        }
    }

    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        self.drain.note(action, outcome);
        self.handover.note(action, outcome);
        match (action, outcome) {
            (Action::TakeBaseline, _) => self.has_taken_baseline |= outcome.is_success(),
            (Action::Reread, Outcome::Done) => self.has_reread = true,
            // A read that has to be repeated may take long, and the others are then no longer
            // fresh.
            (Action::Call(Call::Read(_)), _) => self.has_reread &= outcome.is_success(),
            _ => {}
        }
    }
}

pub fn step(facts: &Facts, state: &State, update: &Update) -> Step {
    drain(facts, state, update)
        .then(|()| handover::finish(facts, &state.handover, update))
        .then(|()| take_baseline(facts, state))
        .then(|()| run_pre_reboot_hooks(facts, update))
        // All phases so far are asked again on fresh facts, so all of their rules hold at the
        // arming.
        .then(|()| Step::unless(state.has_reread, Action::Reread))
}

/// Cordons the node and empties it, unless it is not to be drained.
fn drain(facts: &Facts, state: &State, update: &Update) -> Step {
    let spec = update.resolved.spec;
    if update.target().is_none() || !need!(drain::is_needed(facts, spec)) {
        return Step::Finished(());
    }
    let draining = Draining {
        facts,
        state: &state.drain,
        settings: &spec.drain,
        // A node that has become NotReady only since it took its lock may still be running its
        // pods.
        is_node_down: need!(facts.own_locks())
            .iter()
            .any(|lock| lock.was_not_ready),
        leaves_bad_image: update.goes_back(facts),
    };
    draining
        .check()
        .then(|()| ask_hooks_that_refused_before(facts, update))
        .then(|()| handover::ask_canary_first(facts, &state.handover, update))
        .then(|()| draining.cordon())
        .then(|()| handover::send_samples(&draining, &state.handover, update))
        .then(|()| draining.empty())
}

/// If the `pre-reboot` hooks have refused this image after an earlier drain, they are asked first.
/// That keeps the node from evicting its pods again and again for nothing.
fn ask_hooks_that_refused_before(facts: &Facts, update: &Update) -> Step {
    let have_refused = facts.refused.is_some() && facts.refused == selection::attempt(facts);
    match facts.setup.may_reboot && have_refused && !need!(update.is_rescue(facts)) {
        true => Step::Do(Action::RunHooks(Hooks::BeforeDrain)),
        false => Step::Finished(()),
    }
}

/// The baseline is taken after the drain, which may itself take away something that a DaemonSet's
/// pod needs. A node that has not run pods since its last baseline keeps that one.
fn take_baseline(facts: &Facts, state: &State) -> Step {
    let is_done = !facts.follows_cluster()
        || state.has_taken_baseline
        || need!(facts.node()).baseline.is_some();
    Step::unless(is_done, Action::TakeBaseline)
}

/// The hooks run before the arming, so that their refusal leaves a board that boots the old slot.
fn run_pre_reboot_hooks(facts: &Facts, update: &Update) -> Step {
    let will_reboot = update.target().is_some() && facts.setup.may_reboot;
    let is_done = !will_reboot || facts.findings.have_pre_reboot_hooks_passed;
    match need!(update.is_rescue(facts)) {
        true => Step::unless(is_done, Action::RunHooks(Hooks::BeforeRollback)),
        false => Step::unless(is_done, Action::RunHooks(Hooks::PreReboot)),
    }
}

/// For a dry run: returns the failure that the drain would meet at once, or a read that is needed
/// to know whether it would.
pub fn foresee_drain(facts: &Facts) -> Option<Action> {
    let check_pods = || {
        if let Some(upgrade) = need!(selection::current(facts))
            && let Ok(spec) = &upgrade.spec
            && need!(drain::is_needed(facts, spec))
        {
            let going = need!(facts.pods()).iter().filter(|pod| !pod.is_node_bound);
            return first_unfinished(going.map(|pod| drain::check_may_evict(pod, &spec.drain)));
        }
        Step::Finished(())
    };
    check_pods().action()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::Pod;
    use crate::fault::Reason;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_is_cordoned_emptied_and_checked_once_more_before_it_is_armed() {
        let mut example = Example::worker().at(Phase::Draining);
        assert_eq!(example.take().action, Action::Call(Call::Cordon));
        assert!(matches!(example.take().action, Action::Evict(pods) if pods.len() == 1));
        assert_eq!(example.take().action, Action::TakeBaseline);
        assert_eq!(example.take().action, Action::RunHooks(Hooks::PreReboot));
        assert_eq!(example.take().action, Action::Reread);
        assert_eq!(example.next().phase, Phase::Armed);
    }

    #[test]
    fn a_pod_without_a_controller_fails_the_pass_before_the_cordon() {
        let mut example = Example::worker().at(Phase::Draining);
        example.pods[0].is_unmanaged = true;
        assert_eq!(example.fails_for(), Some(Reason::DrainBlocked));
    }

    #[test]
    fn a_refused_eviction_is_repeated_after_a_pause_until_the_timeout() {
        let mut example = Example::worker().at(Phase::Draining);
        let refused = |pod: &Pod| Outcome::Evicted {
            time: Duration::ZERO,
            refusals: [(pod.uid.clone(), "the budget is spent".into())].into(),
        };
        example.take();
        for minutes in [1, 60] {
            let evict = example.take_with(refused(&example.pods[0]));
            assert!(matches!(evict.action, Action::Evict(_)));
            let pause = example.take_with(Outcome::Slept(Duration::from_secs(60 * minutes)));
            assert!(matches!(pause.action, Action::AwaitPods { .. }));
        }
        assert_eq!(example.fails_for(), Some(Reason::DrainBlocked));
    }
}
