//! Tells the log, a second `run`, the metrics and the cluster what the node is doing.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use log::info;

use super::Board;
use super::metrics::Recorder;
use crate::cluster::{Mode, ProgressStatus, Report, Reporter, Upgrade};
use crate::host::lock::Presence;
use crate::rollout::{Action, Facts, status};

pub struct Reports {
    reporter: Arc<Reporter>,
    presence: Option<Presence>,
    last_message: String,
    /// Of the action that is under way.
    current: Option<Report>,
    status: Option<ProgressStatus>,
    pub metrics: Rc<RefCell<Recorder>>,
}

impl Reports {
    pub fn new(reporter: Arc<Reporter>) -> Self {
        Self {
            reporter,
            presence: None,
            last_message: String::new(),
            current: None,
            status: None,
            metrics: Rc::default(),
        }
    }

    /// Keeps a second `run` out, for this boot.
    pub fn claim_board(&mut self, board: &Board) -> Result<()> {
        self.presence = None;
        self.presence = Some(Presence::announce(&board.runtime_file("run.lock"), "run")?);
        Ok(())
    }

    /// What a second `run` is told.
    pub fn describe(&self, activity: &str) {
        self.presence
            .iter()
            .for_each(|presence| presence.describe(activity));
    }

    pub fn announce(&mut self, board: &Board, facts: &Facts, action: &Action) {
        let Some(status) = status::of(facts, action) else {
            return;
        };
        let last = std::mem::replace(&mut self.last_message, status.message.clone());
        // How a pass ends is its result, which is shown by itself.
        if last != status.message && !matches!(action, Action::Rest(_) | Action::Announce(_)) {
            info!("{}", status.message);
            self.describe(&status.message);
        }
        let reports = status::reports(facts, action, status.clone());
        let mut metrics = self.metrics.borrow_mut();
        metrics.target = status::target_version(facts);
        metrics.note(board, self.status.insert(status));
        self.current = reports
            .last()
            .filter(|last| last.mode == Mode::Always)
            .cloned();
        reports
            .into_iter()
            .for_each(|report| self.reporter.post(report));
    }

    /// For use during an action: reports its status again, with a change.
    pub fn amender(&self, board: &Rc<Board>) -> impl Fn(&dyn Fn(&mut ProgressStatus)) + use<> {
        let (reporter, current) = (self.reporter.clone(), self.current.clone());
        let (board, metrics, status) = (board.clone(), self.metrics.clone(), self.status.clone());
        move |change| {
            if let Some(mut report) = current.clone() {
                change(&mut report.status);
                reporter.post(report);
            }
            if let Some(mut status) = status.clone() {
                change(&mut status);
                metrics.borrow_mut().note(&board, &status);
            }
        }
    }

    /// The OSUpgrade that was last reported to.
    pub fn upgrade<'a>(&self, facts: &'a Facts) -> Option<&'a Upgrade> {
        let tag = self.current.as_ref()?.upgrade;
        facts
            .upgrades()
            .ok()?
            .iter()
            .find(|upgrade| upgrade.tag == tag)
    }
}
