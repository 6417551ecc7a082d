//! One pass: its facts, and what each phase remembers in it.

use super::action::{Action, Hooks};
use super::fact::Fact;
use super::facts::{Facts, Setup};
use super::outcome::Outcome;
use super::phases::{
    armed, draining, idle, releasing, soaking, staging, trial, upgrading, waiting,
};
use super::{duties, retry, selection};
use crate::boot::{self, State};
use crate::fault::{Cause, Reason};
use crate::release::Tag;

/// All that `decide` is given. A crash loses it, so safety never depends on what it remembers.
#[derive(Clone, Hash)]
pub struct Pass {
    pub facts: Facts,
    pub(super) duties: duties::State,
    pub(super) idle: idle::State,
    pub(super) staging: staging::State,
    pub(super) waiting: waiting::State,
    pub(super) draining: draining::State,
    pub(super) armed: armed::State,
    pub(super) trial: trial::State,
    pub(super) upgrading: upgrading::State,
    pub(super) soaking: soaking::State,
    pub(super) releasing: releasing::State,
    /// An OSUpgrade has been edited since the pass ended, so its status is about an earlier spec.
    pub(super) is_outdated: bool,
}

impl Pass {
    pub fn new(setup: Setup, board: State) -> Self {
        Self::starting_from(Facts::new(setup, board))
    }

    /// Returns a pass that knows these `facts`, but remembers nothing that the node has done.
    fn starting_from(mut facts: Facts) -> Self {
        (facts.findings, facts.setbacks) = Default::default();
        Self {
            facts,
            duties: Default::default(),
            idle: Default::default(),
            staging: Default::default(),
            waiting: Default::default(),
            draining: Default::default(),
            armed: Default::default(),
            trial: Default::default(),
            upgrading: Default::default(),
            soaking: Default::default(),
            releasing: Default::default(),
            is_outdated: false,
        }
    }

    /// Notes that `action` is about to be taken.
    pub fn begin(&mut self, action: &Action) {
        let facts = &mut self.facts;
        self.waiting.begin(action);
        self.draining.begin(action);
        self.releasing.begin(action, facts);
        facts.findings.begin(action);
        // Once the board has no trial or reboot to see to, the apiserver gets its full time again.
        facts.setbacks.has_given_up &=
            facts.has_failed() || boot::required_step(&facts.board).is_some();
    }

    /// Notes the `outcome` of `action`, in the facts and in each phase's state.
    pub fn finish(&mut self, action: &Action, outcome: Outcome) {
        let outcome = match (action, outcome) {
            (_, Outcome::Failed(cause)) => Outcome::Failed(cause),
            (Action::Fail(cause), _) => Outcome::Failed(cause.clone()),
            (_, outcome) => outcome,
        };
        let facts = &mut self.facts;
        self.duties.note(action, &outcome);
        self.idle.note(action, &outcome);
        self.staging.note(action, &outcome);
        self.waiting.note(action, &outcome);
        self.draining.note(action, &outcome);
        self.armed.note(action, &outcome, facts);
        self.trial.note(action, &outcome, facts);
        self.upgrading.note(action, &outcome);
        self.soaking.note(action, &outcome);
        self.releasing.note(action, &outcome, facts);

        let (running, has_failed) = (facts.running(), facts.has_failed());
        facts.findings.note(action, &outcome, &facts.board, running);
        facts.setbacks.note(action, &outcome, &mut facts.findings);
        facts.forget(|fact| outcome.makes_stale(action, fact, has_failed));
        match (action, outcome) {
            (_, Outcome::Learnt(fact)) => facts.learn(fact),
            (_, Outcome::Recorded(board)) => facts.board = *board,
            (Action::RunHooks(Hooks::PostConfirm), _) => {}
            (Action::RunHooks(_), Outcome::Done) => facts.refused = None,
            (Action::RunHooks(_), Outcome::Failed(cause))
                if matches!(cause.reason, Reason::HookFailed | Reason::WaitingForHook) =>
            {
                facts.refused = selection::attempt(facts)
            }
            // The node has waited so long that it starts again, but pulls no container image twice.
            (Action::Wait { .. }, Outcome::Done) => {
                let staging = self.staging.clone();
                *self = Self::starting_from(self.facts.clone());
                self.staging = staging;
            }
            _ => {}
        }
    }

    /// Fails the pass because the environment cannot be read. The slot may be armed, so the node
    /// releases nothing.
    pub fn lose_board(&mut self, cause: Cause) {
        self.facts.setbacks.failure.get_or_insert(cause);
        self.facts.setbacks.has_given_up = true;
    }

    /// Takes in a new state of the `board`, and the `changes` that watches have seen during
    /// `action`.
    ///
    /// A pass that has ended forgets how it ended if another pass could end differently. That is so
    /// if the board has changed, or if a retry is due.
    pub fn observe(&mut self, action: &Action, board: Option<State>, changes: Vec<Fact>) {
        let (before, facts) = (self.facts.clone(), &mut self.facts);
        facts.board = board.unwrap_or_else(|| facts.board.clone());
        // A node on probation writes its Node whenever its pods, its hooks or the others' locks
        // change. That is no sign of a loop.
        let is_of_probation = |fact: &Fact| match fact {
            Fact::Locks(_) => action.is_a_wait(),
            _ => matches!(fact, Fact::Pods(_) | Fact::Hooks(..)),
        };
        if changes.iter().any(is_of_probation) {
            facts.setbacks.repeats.fill(0);
        }
        changes.into_iter().for_each(|fact| facts.learn(fact));
        let is_edited = facts.upgrades().ok() != before.upgrades().ok();
        if is_edited {
            facts.forget(|fact| matches!(fact, Fact::Catalog(..)));
        }
        if !matches!(action, Action::End(_)) {
            return;
        }
        if retry::is_due(&before, facts, is_edited) || facts.board != before.board {
            *self = Self::starting_from(self.facts.clone());
        }
        // A change in the cluster is no reason to ask for the same reboot again.
        self.is_outdated |= is_edited && !self.has_rebooted();
    }

    /// Whether the node has asked for its reboot.
    pub fn has_rebooted(&self) -> bool {
        self.armed.has_rebooted
    }

    /// Returns the OSUpgrade whose progress object this pass has opened last.
    pub fn opened_progress(&self) -> Option<Tag> {
        self.idle.opened_progress
    }

    /// Whether the node has asked for a lock or a cordon in this pass, or brought one from its last
    /// boot.
    pub fn may_hold_something(&self) -> bool {
        self.releasing.may_hold_something
    }

    /// Whether the apiserver went away before the node had released its cordon and its locks.
    pub fn has_left_something(&self) -> bool {
        self.releasing.has_left_something(&self.facts)
    }

    /// Clears what only feeds messages and the guard against loops. The model does this, so that it
    /// has finitely many states and a loop shows as one.
    #[cfg(test)]
    pub fn clear_counters(&mut self) {
        self.facts.setbacks.repeats.fill(0);
        self.releasing.held.clear();
    }
}
