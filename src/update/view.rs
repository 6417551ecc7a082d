//! The facts of a pass, kept current. Whatever changes, on the board or in the
//! cluster, is noticed in one way: it goes into the facts, and the decision is made
//! again. An action that is no longer the decision is cancelled.

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, bail};
use log::warn;

use super::Board;
use super::calls::Remote;
use super::console::INSTALL_LOCK;
use super::report::Reports;
use super::stage::Staged;
use super::timeout::{BRIEFLY, Timeouts};
use super::watches::Watches;
use crate::fault::fail;
use crate::host::lock::Presence;
use crate::host::{clock, memory};
use crate::rollout::outcome::{self, Outcome};
use crate::rollout::{self, Action, Call, Facts, Setup};
use crate::wait::{self, Deadline, Throttle};

/// How often the board is read during an action, and while the node is idle.
const BUSY_INTERVAL: Duration = Duration::from_millis(500);
const IDLE_INTERVAL: Duration = Duration::from_secs(5);
const IDLE_STEP: Duration = Duration::from_millis(100);

/// It names the attempt that the `pre-reboot` hooks have refused in this boot.
const REFUSED_FILE: &str = "refused";

/// What outlasts a pass.
pub struct Links {
    pub remote: Remote,
    pub watches: Watches,
    pub reports: Reports,
    pub throttle: Throttle,
}

pub struct View<'a> {
    pub board: Rc<Board>,
    pub links: &'a mut Links,
    pub facts: Facts,
    pub timeout: Timeouts,
    /// Keeps other writers off the verified slot.
    pub claim: Option<Staged>,
    next_look: Deadline,
    is_cancelled: bool,
}

impl<'a> View<'a> {
    pub fn new(
        board: Rc<Board>,
        links: &'a mut Links,
        setup: Setup,
        timeout: Timeouts,
    ) -> Result<Self> {
        let mut facts = Facts::new(setup, board.observe()?);
        let refused = fs::read_to_string(board.runtime_file(REFUSED_FILE));
        facts.refused = refused.ok().and_then(|tag| tag.parse().ok());
        let next_look = Deadline::after(Duration::ZERO);
        links.remote.keeper.stay();
        let mut view = Self {
            board,
            links,
            facts,
            timeout,
            claim: None,
            next_look,
            is_cancelled: false,
        };
        view.look_around(BUSY_INTERVAL);
        Ok(view)
    }

    pub fn begin(&mut self, action: &Action) {
        outcome::begin(&mut self.facts, action);
        self.claim.take_if(|_| !self.facts.is_verified());
        self.links
            .reports
            .announce(&self.board, &self.facts, action);
        if let Action::Wait { .. } | Action::Rest(_) = action {
            let counting = self.links.reports.upgrade(&self.facts);
            self.links
                .remote
                .keeper
                .note_counting(counting.map(|upgrade| upgrade.tag));
        }
    }

    pub fn finish(&mut self, action: &Action, outcome: Result<Outcome>) {
        let outcome = match outcome {
            _ if std::mem::take(&mut self.is_cancelled) => Outcome::Cancelled,
            Ok(outcome) => outcome,
            Err(error) => Outcome::Failed(error.into()),
        };
        let may_have_changed = match (action, &outcome) {
            (_, Outcome::Failed(_)) => true,
            (Action::Reboot, _) | (_, Outcome::Recorded(_)) => false,
            (Action::Call(_), _) => self.next_look.has_passed(),
            _ => true,
        };
        if !matches!(outcome, Outcome::Unknown) {
            self.timeout.note_success(action);
        }
        let refused = self.facts.refused;
        outcome::finish(&mut self.facts, action, outcome);
        if self.facts.refused != refused {
            let tag = self.facts.refused.map(|tag| tag.to_string());
            _ = fs::write(
                self.board.runtime_file(REFUSED_FILE),
                tag.unwrap_or_default(),
            );
        }
        if may_have_changed {
            match wait::despite_signal(|| self.board.observe()) {
                Ok(board) => self.facts.board = board,
                Err(error) => outcome::lose_board(&mut self.facts, error.into()),
            }
            self.look_around(BUSY_INTERVAL);
        }
    }

    pub fn call(&mut self, action: &Action, call: &Call) -> Result<Outcome> {
        let limit = self.timeout.for_action(&self.facts, action);
        let Some(dated) = self.links.remote.call(call, &self.facts, limit)? else {
            return Ok(Outcome::Done);
        };
        self.links.watches.note_read(&dated);
        Ok(Outcome::Learnt(dated.0))
    }

    pub fn call_patiently(&mut self, action: &Action, call: &Call) -> Result<Outcome> {
        self.call(action, call).or_else(|error| {
            self.timeout.outlast(&self.facts, call, error)?;
            Ok(Outcome::Unknown)
        })
    }

    /// Gives the last status a moment to arrive, before a reboot or an exit.
    pub fn deliver_briefly(&self) {
        let (remote, limit) = (&self.links.remote, Deadline::after(BRIEFLY));
        match remote.reporter.flush(BRIEFLY) {
            Ok(()) => remote.keeper.leave(limit),
            Err(error) => warn!("{error:#}"),
        }
    }

    /// For a long action to call often. It fails at a signal, and once the
    /// `action` is no longer the one to take.
    pub fn keep_going(&mut self, action: &Action) -> Result<()> {
        wait::check_signal()?;
        if self.timeout.for_action(&self.facts, action).has_passed() {
            fail!(Interrupted, "there is no time left");
        }
        if !self.is_cancelled && self.refresh(action, BUSY_INTERVAL) {
            self.is_cancelled = !self.holds_after_small_calls(action);
        }
        match self.is_cancelled {
            true => bail!("another action has become the right one"),
            false => Ok(()),
        }
    }

    /// A download is not begun again just to read a catalog, or to set a label.
    fn holds_after_small_calls(&mut self, action: &Action) -> bool {
        while !rollout::still_holds(&self.facts, action) {
            let next = rollout::decide(&self.facts);
            let (
                Action::Stage(_),
                Action::Call(call @ (Call::Read(_) | Call::Label(_)))
                | Action::TryCall(call @ Call::Publish(_)),
            ) = (action, &next)
            else {
                return false;
            };
            match self.call(&next, call) {
                Ok(outcome) => outcome::finish(&mut self.facts, &next, outcome),
                Err(error) if matches!(call, Call::Publish(_)) => {
                    outcome::finish(&mut self.facts, &next, Outcome::Failed(error.into()))
                }
                Err(_) => return false,
            }
        }
        true
    }

    /// Sleeps while `action` holds, up to `limit`. Returns whether it still does.
    pub fn idle(&mut self, action: &Action, limit: Deadline) -> Result<bool> {
        memory::trim();
        let before = self.facts.clone();
        let mut my_moment: Option<Deadline> = None;
        while !limit.has_passed() {
            if self.refresh(action, IDLE_INTERVAL) {
                let throttle = &mut self.links.throttle;
                let mut pause = || match action {
                    _ if !self.facts.has_same_board_and_upgrades(&before) => Duration::ZERO,
                    // Whatever undoes the node's cordon or labels may do so again.
                    Action::Rest(_) => throttle.next_pause(),
                    _ => wait::hesitation(),
                };
                my_moment = match my_moment {
                    _ if rollout::still_holds(&self.facts, action) => None,
                    Some(moment) if self.facts.has_same_board_and_upgrades(&before) => Some(moment),
                    _ => Some(Deadline::after(pause())),
                };
            }
            if my_moment.is_some_and(Deadline::has_passed) || self.board.has_rebooted() {
                return Ok(false);
            }
            let Links {
                remote,
                watches,
                reports,
                ..
            } = self.links;
            watches.guard_progress(reports.upgrade(&self.facts), remote);
            wait::sleep(IDLE_STEP.min(limit.left()))?;
        }
        wait::check_signal().map(|()| true)
    }

    /// Takes in what has changed. Returns whether that may be anything.
    fn refresh(&mut self, action: &Action, interval: Duration) -> bool {
        let is_due = self.next_look.has_passed();
        // What is wrong with the environment shows when the action ends.
        let board = is_due.then(|| self.board.observe().ok()).flatten();
        if is_due {
            self.look_around(interval);
            self.links
                .reports
                .metrics
                .borrow_mut()
                .record_if_due(&self.board);
        }
        let Links {
            remote, watches, ..
        } = self.links;
        let subjects = rollout::watched(&self.facts, action);
        let news = watches.news(subjects, remote, &self.facts.setup.origin);
        let has_changed = is_due || !news.is_empty();
        if has_changed {
            self.facts.notice(action, board, news);
        }
        has_changed
    }

    fn look_around(&mut self, until_next: Duration) {
        self.facts.now = clock::now();
        self.facts.uptime = clock::uptime();
        self.facts.is_starting = self.facts.uptime < self.board.config.health.timeout.0;
        self.facts.has_kubeconfig = self.links.remote.client.has_kubeconfig();
        self.facts.is_installing = Presence::is_announced(&self.board.runtime_file(INSTALL_LOCK));
        self.next_look = Deadline::after(until_next);
    }
}
