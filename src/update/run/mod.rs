//! One pass of `run`: observe, decide, act, until there is nothing to do.

mod install;
mod reboot;
mod rest;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::board::Board;
use super::decide::{Step, Wish, decide};
use super::desire::{Assignment, Course, Desire, Origin};
use super::record::{Record, Why};
use super::report::Report;
use super::stage::Staged;
use super::state::{Situation, State};
use super::trial::{self, Verdict};
use crate::cluster::{Client, Phase};
use crate::fault::{Reason, fail};
use crate::host::lock::Presence;
use crate::image::{Location, Progress};
use crate::slot::Slot;
use crate::wait::{self, Deadline};

const DEFAULT_WAIT: Duration = Duration::from_secs(2 * 60);

pub struct Options {
    pub wait: Option<Duration>,
    pub from: Option<Location>,
    pub reboot: bool,
    pub dry_run: bool,
}

/// Returns how the pass ended, in a sentence.
pub fn run(board: &Board, options: Options, meter: &mut dyn FnMut(Progress)) -> Result<String> {
    board.host.boot_id()?;
    board.layout.running()?;
    let mut pass = Pass::new(board, options, meter)?;
    let outcome = pass.work();
    if let Err(error) = &outcome {
        // A trial that is merely waiting is still `Confirming`.
        if pass.order.is_some() || !Reason::of(error).is_passing() {
            pass.report.error(error);
        }
        pass.staged = None;
        pass.report.deliver_briefly();
    }
    outcome
}

struct Pass<'a> {
    board: &'a Board,
    options: Options,
    meter: &'a mut dyn FnMut(Progress),
    presence: Option<Presence>,
    client: Arc<Client>,
    desire: Desire,
    report: Report,
    order: Option<Order>,
    staged: Option<Staged>,
    /// How a trial or a fallback ended in this pass.
    news: Option<Result<String>>,
    ready_to_reboot: bool,
}

/// The answer to [`Step::Ask`].
struct Order {
    assignment: Assignment,
    course: Option<Course>,
}

impl Order {
    fn wish(&self) -> &Wish {
        self.course
            .as_ref()
            .map_or(&Wish::Nothing, |course| &course.wish)
    }
}

impl<'a> Pass<'a> {
    fn new(board: &'a Board, options: Options, meter: &'a mut dyn FnMut(Progress)) -> Result<Self> {
        let (host, cluster) = (&board.host, &board.config.cluster);
        let presence =
            (!options.dry_run).then(|| Presence::announce(&board.runtime_file("run.lock"), "run"));
        let presence = presence.transpose()?;
        let client = Arc::new(board.client());
        let desire = Desire {
            origin: match options.from.clone() {
                Some(location) => Origin::Document {
                    location,
                    piped: Arc::default(),
                },
                None => Origin::Cluster(client.clone()),
            },
            download: board.config.download.clone(),
            board_name: board.config.compatible.clone(),
            host_name: cluster.node_name.clone().unwrap_or_else(|| host.name()),
        };
        let report = match options.dry_run || options.from.is_some() {
            true => Report::default(),
            false => Report::to_cluster(client.clone(), &cluster.namespace),
        };
        Ok(Self {
            board,
            options,
            meter,
            presence,
            client,
            desire,
            report,
            order: None,
            staged: None,
            news: None,
            ready_to_reboot: false,
        })
    }

    fn work(&mut self) -> Result<String> {
        loop {
            wait::check_signal()?;
            let mut state = self.board.observe()?;
            if self.options.dry_run {
                state.tidy();
            }
            match decide(&state, self.order.as_ref().map(Order::wish)) {
                Step::Ask => match self.news.take() {
                    // A board that has no cluster has nobody to wait for.
                    Some(news) if self.options.from.is_none() && !self.client.has_kubeconfig() => {
                        return news;
                    }
                    _ => self.ask(&state)?,
                },
                Step::Rest(rest) => return self.rest(rest, &state),
                step if self.options.dry_run => return self.preview(step, &state),
                Step::Tidy => self.tidy()?,
                Step::Judge => self.judge(&state)?,
                step @ Step::NoteNonce(slot) => {
                    let nonce = self.job(slot)?.request.nonce;
                    self.change_if(step, |state| {
                        state.note_nonce(slot, nonce);
                        Ok(())
                    })?;
                }
                step @ Step::Stage(slot) => self.stage(step, slot, &state)?,
                step @ Step::Arm(slot) => self.arm(step, slot, &state)?,
                Step::Reboot if self.options.reboot && !self.ready_to_reboot => {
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
        self.describe(&message);
        self.report.follow_record(state.running_record(), state);
        self.report.say(Phase::Confirming, None, &message);

        // Only a caller that set `--wait` is trusted to come back to an open trial.
        let wait = Deadline::after(self.options.wait.unwrap_or(Duration::MAX));
        match trial::judge(self.board, &self.client, slot, wait)? {
            Verdict::Overtaken => {}
            Verdict::Passed => {
                if self
                    .change_if(Step::Judge, |state| state.confirm(false))?
                    .is_some()
                {
                    info!("confirmed {name}");
                    self.news = Some(Ok(format!("confirmed {name}")));
                    trial::after_confirming(self.board, slot, state);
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
        self.describe("reading the OSUpgrade");
        let deadline = self.deadline();
        let assignment = wait::retry(deadline, || self.desire.assignment())?;
        self.report.follow_assignment(&assignment, state)?;
        let order = self.order.insert(Order {
            assignment,
            course: None,
        });
        if let Some(flaw) = &order.assignment.flaw {
            fail!(InvalidSpec, "{flaw}");
        }
        if let Some(spec) = &order.assignment.spec {
            let tag = order.assignment.tag();
            let course = wait::retry(deadline, || self.desire.course(spec, tag, state))?;
            self.report.set_course(&course);
            order.course = Some(course);
        }
        Ok(())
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

    /// Each wait for the cluster may take as long as `--wait`.
    fn deadline(&self) -> Deadline {
        Deadline::after(self.options.wait.unwrap_or(DEFAULT_WAIT))
    }

    fn describe(&self, activity: &str) {
        self.presence
            .iter()
            .for_each(|presence| presence.describe(activity));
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
