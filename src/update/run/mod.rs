//! One pass of `run`: observe, decide, act, until there is nothing to do.
//!
//! A node's way through an update: `install`, `go_down` (waiting in `queue`),
//! `reboot`, the trial, `come_up`, `rest`. `resident` repeats the passes.

mod come_up;
mod go_down;
mod install;
mod queue;
mod reboot;
mod resident;
mod rest;
mod runner;

use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

pub use self::runner::Options;
use self::runner::Runner;
use super::board::Board;
use super::desire::{Assignment, Course};
use super::report::Report;
use super::stage::Staged;
use super::trial::{self, Verdict};
use crate::boot::{Record, Requester, Situation, State, Step, Why, Wish, decide};
use crate::cluster::{Holdings, Phase};
use crate::fault::{Reason, fail};
use crate::image::Progress;
use crate::release::Kubernetes;
use crate::slot::Slot;
use crate::wait::{self, Deadline};

/// Returns how it ended, in a sentence.
pub fn run(board: &Board, options: Options, meter: &mut dyn FnMut(Progress)) -> Result<String> {
    board.host.boot_id()?;
    board.layout.running()?;
    let mut runner = Runner::new(board, options)?;
    match runner.options.watch {
        true => resident::stay(board, &mut runner, meter),
        false => Pass::new(board, &runner, meter).complete(),
    }
}

struct Pass<'a> {
    board: &'a Board,
    runner: &'a Runner,
    meter: &'a mut dyn FnMut(Progress),
    report: Report,
    holdings: Holdings,
    order: Option<Order>,
    staged: Option<Staged>,
    /// How a trial or a fallback ended in this pass.
    news: Option<Result<String>>,
    kubeadm_failure: Option<anyhow::Error>,
    /// The version whose images kubeadm was asked to pull.
    pulled: Option<Kubernetes>,
    /// What is left of `--wait` for this node's turn.
    patience: Option<Deadline>,
    ready_to_reboot: bool,
    // How it ended.
    last_seen: Option<State>,
    is_rebooting: bool,
    has_left_nothing: bool,
}

/// The answer to [`Step::Ask`].
struct Order {
    assignment: Assignment,
    course: Option<Course>,
    /// The lookout's, from before the assignment was read.
    revision: u64,
}

impl Order {
    fn wish(&self) -> &Wish {
        self.course
            .as_ref()
            .map_or(&Wish::Nothing, |course| &course.wish)
    }
}

impl<'a> Pass<'a> {
    fn new(board: &'a Board, runner: &'a Runner, meter: &'a mut dyn FnMut(Progress)) -> Self {
        let report = match runner.options.dry_run || runner.options.from.is_some() {
            true => Report::default(),
            false => Report::to_cluster(runner.client.clone(), &board.config.cluster.namespace),
        };
        Self {
            board,
            runner,
            meter,
            report,
            holdings: Holdings::new(runner.client.clone()),
            order: None,
            staged: None,
            news: None,
            kubeadm_failure: None,
            pulled: None,
            patience: None,
            ready_to_reboot: false,
            last_seen: None,
            is_rebooting: false,
            has_left_nothing: true,
        }
    }

    /// A pass that fails gives back what it took, and says why.
    fn complete(&mut self) -> Result<String> {
        self.work().map_err(|error| {
            self.staged = None;
            let error = match self.give_back_unless_down() {
                Ok(()) => error,
                Err(left) => Reason::of(&error).error(format!("{error:#}; {left:#}")),
            };
            if self.is_underway(&error) {
                self.report.error(&error);
            }
            self.report.deliver_briefly();
            error
        })
    }

    /// Whether `error` says anything about the update. A trial that is merely
    /// waiting is still `Confirming`, and a finished node still `Completed`.
    fn is_underway(&self, error: &anyhow::Error) -> bool {
        let has_work = |order: &Order| order.course.is_none() || *order.wish() != Wish::Nothing;
        !Reason::of(error).is_passing() || self.order.as_ref().is_some_and(has_work)
    }

    fn work(&mut self) -> Result<String> {
        loop {
            wait::check_signal()?;
            let mut state = self.board.observe()?;
            if self.runner.options.dry_run {
                state.tidy();
            }
            self.last_seen = Some(state.clone());
            match decide(&state, self.order.as_ref().map(Order::wish)) {
                Step::Ask => match self.news.take() {
                    // A board that has no cluster has nobody to wait for.
                    Some(news)
                        if self.runner.options.from.is_none()
                            && !self.runner.client.has_kubeconfig() =>
                    {
                        return news;
                    }
                    _ => self.ask(&state)?,
                },
                Step::Rest(rest) => return self.rest(rest, &state),
                step if self.runner.options.dry_run => return self.preview(step, &state),
                Step::Tidy => self.tidy()?,
                Step::Judge => self.judge(&state)?,
                Step::Kubeadm => match self.upgrade_kubernetes(&state) {
                    // A corrected image may be on offer.
                    Err(error) if Reason::of(&error) == Reason::KubeadmFailed => {
                        let error = self.kubeadm_failure.insert(error);
                        let again = Reason::KubeadmFailed.error(error);
                        self.ask(&state).or(Err(again))?;
                    }
                    outcome => outcome?,
                },
                step @ Step::NoteNonce(slot) => {
                    let request = self.job(slot)?.request;
                    self.change_if(step, |state| {
                        state.note_nonce(slot, &request);
                        Ok(())
                    })?;
                }
                step @ Step::Stage(slot) => self.stage(step, slot, &state)?,
                step @ Step::Arm(slot) => self.go_down(step, slot, &state)?,
                Step::Reboot if self.runner.options.reboot && !self.ready_to_reboot => {
                    self.prepare_reboot(&state)?
                }
                Step::Reboot => return self.reboot(&state),
            }
        }
    }

    fn tidy(&mut self) -> Result<()> {
        let (before, after) = self.board.change(|state| {
            let before = state.clone();
            state.tidy();
            Ok((before, state.clone()))
        })?;
        if let Situation::FellBack | Situation::BootloaderIgnored = before.situation() {
            warn!("{}", before.describe());
            self.news = after
                .boot
                .running
                .map(|running| Err(condemned(&after, running.other())));
        }
        Ok(())
    }

    fn judge(&mut self, state: &State) -> Result<()> {
        let slot = state.boot.running.context("no slot is running")?;
        let name = state.name_of(slot);
        let message = format!("checking the health of {name}");
        info!("{message}");
        self.runner.describe(&message);
        self.report.follow_record(state.running_record(), state);
        self.report.say(Phase::Confirming, None, &message);

        // Only a caller that set `--wait` is trusted to come back to an open trial.
        let options = &self.runner.options;
        let wait = Deadline::after(
            options
                .wait
                .filter(|_| !options.watch)
                .unwrap_or(Duration::MAX),
        );
        let tell = &mut |message: &str| self.report.say(Phase::Confirming, None, message);
        match trial::judge(self.board, &self.runner.client, slot, wait, tell)? {
            Verdict::Overtaken => {}
            Verdict::Passed => {
                if self
                    .change_if(Step::Judge, |state| state.confirm(false))?
                    .is_some()
                {
                    info!("confirmed {name}");
                    self.news = Some(Ok(format!("confirmed {name}")));
                    if !state.owes_kubeadm() {
                        if state.requester_of(slot) == Some(Requester::Cluster) {
                            self.holdings.inherit();
                        }
                        trial::after_confirming(self.board, slot, state);
                    }
                }
            }
            Verdict::Failed(failure) => {
                let message = format!("{name} failed its trial: {}", failure.message);
                match self.change_if(Step::Judge, |state| state.fail_trial(failure.why))? {
                    Some(true) => self.news = Some(Err(Reason::RolledBack.error(message))),
                    Some(false) => {
                        warn!("{message}; keeping it, as there is no slot to go back to")
                    }
                    None => {}
                }
            }
        }
        Ok(())
    }

    fn ask(&mut self, state: &State) -> Result<()> {
        self.runner.describe("reading the OSUpgrade");
        // A resident process tries again between its passes.
        let (runner, desire) = (self.runner, &self.runner.desire);
        let deadline = if runner.options.watch {
            Deadline::after(Duration::ZERO)
        } else {
            runner.deadline()
        };
        let revision = desire.revision();
        let (assignment, failed) = wait::retry(deadline, || {
            let mut assignment = desire.assignment()?;
            let failed = self.clear_up(&mut assignment, state)?;
            Ok((assignment, failed))
        })?;
        self.report.follow_assignment(&assignment, state)?;
        let order = self.order.insert(Order {
            assignment,
            course: None,
            revision,
        });
        if let Some(flaw) = &order.assignment.flaw {
            fail!(InvalidSpec, "{flaw}");
        }
        if let Some(spec) = &order.assignment.spec {
            let tag = order.assignment.tag();
            let course = wait::retry(deadline, || desire.course(spec, tag, state))?;
            self.report.set_course(&course);
            order.course = Some(course);
        }
        wait::retry(deadline, || self.label_other_image(state))?;
        failed.map_or(Ok(()), |lock| self.reconsider(&lock, state))
    }

    /// Makes a transition only if `step` is still the next one: a person may
    /// have acted since it was decided.
    fn change_if<T>(
        &self,
        step: Step,
        transition: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<Option<T>> {
        let wish = self.order.as_ref().map(Order::wish);
        self.board.change(|state| {
            (decide(state, wish) == step)
                .then(|| transition(state))
                .transpose()
        })
    }

    fn course(&self) -> Result<(&Order, &Course)> {
        let order = self
            .order
            .as_ref()
            .and_then(|order| Some((order, order.course.as_ref()?)));
        order.context("no OSUpgrade applies")
    }
}

fn condemned(state: &State, slot: Slot) -> anyhow::Error {
    let record = state.records[slot].as_ref();
    let reason = record
        .and_then(|record| record.why.as_ref())
        .map_or(Reason::RolledBack, Why::reason);
    reason.error(format!(
        "{} is bad: {}; it is tried again only with a new checksum or retryNonce",
        state.name_of(slot),
        record.map(Record::explain_why).unwrap_or_default()
    ))
}
