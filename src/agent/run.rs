//! The `run` command. It makes one pass or, with `--watch`, a pass whenever there may be something
//! to do.

use std::time::Duration;

use anyhow::Result;
use log::{error, info, warn};

use super::calls::Remote;
use super::driver::drive;
use super::preview;
use super::running::Running;
use super::timeouts::{BRIEFLY, Timeouts};
use super::view::{Session, View};
use super::worker::Worker;
use crate::board::Board;
use crate::boot::{self, Situation};
use crate::fault::Reason;
use crate::health;
use crate::image::Observer;
use crate::kubeadm::flag_changes;
use crate::rollout::{self, Ending, Setup};
use crate::source::{Location, UpgradeOrigin};
use crate::status::{Reports, SummaryWriter};
use crate::wait::{self, Backoff, Deadline};

/// An idle node makes a pass at least this often, in case a watch has missed a change.
const LONGEST_PAUSE: Duration = Duration::from_secs(70 * 60);
/// An apiserver that refuses the status of an OSUpgrade holds up an exit for at most this long.
const LAST_SUMMARY: Duration = Duration::from_secs(10);
/// After a failed pass, the pause before the next doubles from the first of these to the second.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(15 * 60);

/// The options of `slotup run`.
#[derive(Default)]
pub struct Options {
    pub watch: bool,
    pub wait: Option<Duration>,
    pub from: Option<Location>,
    pub reboot: bool,
    pub dry_run: bool,
}

/// Runs the command, and returns a sentence that says how it has ended.
pub fn run(board: &Board, options: Options, meter: Observer) -> Result<String> {
    board.host.boot_id()?;
    board.layout.running()?;
    Worker::serve(|worker| {
        let session = &mut start_session(board, &options, worker);
        if options.dry_run {
            return preview::preview(&mut open(board, session, &options)?);
        }
        session.reports.claim_board(board)?;
        match options.watch {
            true => watch(board, session, &options, meter),
            false => run_once(&mut open(board, session, &options)?, meter),
        }
    })
}

/// Makes a single pass, and delivers the reports that it has left unsent.
fn run_once(view: &mut View, meter: Observer) -> Result<String> {
    let (ending, facts) = (make_pass(view, meter), &view.pass.facts);
    if !facts.has_failed() && boot::required_step(&facts.board).is_none() {
        // No later pass may come to send the last status of a node that has finished.
        let (remote, timeout) = (
            &view.session.remote,
            view.timeouts.for_server().max(BRIEFLY),
        );
        remote.reporter.flush(timeout)?;
        remote
            .writer
            .leave(Deadline::after(timeout.min(LAST_SUMMARY)));
    } else if !view.pass.has_rebooted() {
        view.deliver_briefly();
    }
    ending.into_result()
}

/// Halts the image that `slotup rollback` has just left, if the apiserver answers within seconds.
/// Otherwise the next `run` does that.
pub fn tell_cluster(board: &Board) {
    Worker::serve(|worker| {
        let options = Options::default();
        let session = &mut start_session(board, &options, worker);
        if let Ok(view) = &mut open(board, session, &options) {
            while let Some(call) = rollout::halt_call(&view.pass.facts)
                && let Some(outcome) = view.take_briefly(&call)
            {
                view.finish(&call, outcome);
            }
        }
    })
}

fn start_session(board: &Board, options: &Options, worker: Worker) -> Session {
    let client = board.clients.apiserver();
    let writer = match options.dry_run || options.from.is_some() {
        true => SummaryWriter::none(),
        false => SummaryWriter::spawn(&client, &board.config, options.watch),
    };
    let remote = Remote::new(client, board, writer, options.from.clone(), options.wait);
    Session {
        reports: Reports::new(remote.reporter.clone()),
        watches: Default::default(),
        worker,
        throttle: Default::default(),
        remote,
    }
}

/// Begins a pass. The board is opened anew for each, since devices come and go.
fn open<'a>(board: &Board, session: &'a mut Session, options: &Options) -> Result<View<'a>> {
    let board = board.reopen();
    board.layout.running()?;
    let node_name = board.config.cluster.node_name.clone();
    let setup = Setup {
        origin: match &options.from {
            None => UpgradeOrigin::Cluster,
            Some(from) => {
                UpgradeOrigin::of_document(from, node_name.unwrap_or_else(|| board.host.name()))
            }
        },
        board_names: board.names(),
        has_kubeadm: board.clients.kubeadm().is_some(),
        has_kubernetes: board.clients.has_kubernetes(),
        was_joined_by_kubeadm: board.clients.kubelet().was_joined_by_kubeadm(),
        may_reboot: options.reboot,
    };
    View::new(
        board,
        session,
        setup,
        Timeouts::new(options.wait, options.watch),
    )
}

fn make_pass(view: &mut View, meter: Observer) -> Ending {
    // A crash or a power cut may have left either of these undone.
    flag_changes::sync_with_state(&view.board.clients.kubelet(), &view.pass.facts.board);
    health::remove_pause_pod(&view.board);
    let ending = drive(view, None, meter);
    view.session.reports.metrics.record(&view.board);
    ending
}

/// Makes one pass after another. It returns at a signal, and when a trial cannot be seen through,
/// in which case slotup-service reboots the board.
fn watch(
    board: &Board,
    session: &mut Session,
    options: &Options,
    meter: Observer,
) -> Result<String> {
    let (mut pauses, mut last_ending) = (Pauses::new(), None);
    while !wait::is_cancelled() {
        let view = &mut match open(board, session, options) {
            Err(error) if Reason::of(&error).is_transient() => {
                warn!("{error:#}");
                _ = wait::sleep(pauses.after(Some(Reason::Busy)));
                continue;
            }
            view => view?,
        };
        let ending = make_pass(view, meter);
        let (reason, message) = match &ending {
            Ending::Fine(.., message) => (None, message),
            Ending::Failed(cause) => (Some(cause.reason), &cause.message),
        };
        let (has_rebooted, is_stopping) = (view.pass.has_rebooted(), wait::is_cancelled());
        let reason = reason.filter(|_| !has_rebooted);
        let is_stuck = reason.is_some_and(|it| !it.is_transient()) && cannot_go_on(&view.board);
        if (is_stuck || is_stopping) && !has_rebooted {
            view.deliver_briefly();
        }
        if is_stuck || is_stopping && view.pass.has_left_something() {
            return ending.into_result();
        }
        match &ending {
            _ if last_ending.as_ref() == Some(&ending) => {}
            Ending::Fine(..) => info!("{message}"),
            Ending::Failed(cause) if cause.reason.is_transient() => warn!("{message}"),
            Ending::Failed(_) => error!("{message}"),
        }
        view.session
            .reports
            .describe(&format!("watching; {message}"));

        let is_cut_off = view.pass.facts.setbacks.has_given_up && !has_rebooted;
        let pause = pauses.after(reason.or(is_cut_off.then_some(Reason::ApiserverUnavailable)));
        let idling = Running::between_passes(view, ending, pause);
        last_ending = Some(drive(view, Some(idling), meter));
        if view.board.has_rebooted() {
            view.session.reports.claim_board(&view.board)?;
        }
    }
    session.remote.writer.leave(Deadline::after(BRIEFLY));
    Ok("stopped by a signal".into())
}

/// Whether the board is in a state that only a reboot or a person can end.
fn cannot_go_on(board: &Board) -> bool {
    use Situation::{Rescue, RollingBack, Trial};
    let situation = board.store.read().map(|state| state.situation());
    matches!(situation, Err(_) | Ok(Rescue | RollingBack | Trial))
}

/// How long to pause after a pass, if nothing changes meanwhile.
struct Pauses {
    /// These follow a fault that holds up a rollout, and whose retry costs the apiserver little.
    short: Backoff,
    /// These follow any other failure, except that of a bad image.
    long: Backoff,
}

impl Pauses {
    fn new() -> Self {
        Self {
            short: Backoff::new(),
            long: Backoff::between(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    /// Returns the pause after a pass that has failed for this `reason`, or has not failed.
    fn after(&mut self, reason: Option<Reason>) -> Duration {
        use Reason::*;
        match reason {
            Some(ApiserverUnavailable | Busy | ClockWrong | Interrupted | InvalidConfig) => {
                self.short.next_pause()
            }
            Some(reason) if !reason.marks_image_bad() => self.long.next_pause(),
            _ => {
                *self = Self::new();
                wait::jittered(LONGEST_PAUSE)
            }
        }
    }
}
