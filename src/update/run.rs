//! The `run` command: one pass or, with `--watch`, a pass whenever there may be
//! something to do.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use log::{error, info, warn};

use super::calls::Remote;
use super::keeper::Keeper;
use super::report::Reports;
use super::timeout::{BRIEFLY, Timeouts};
use super::view::{Links, View};
use super::{Board, pass, preview};
use crate::boot::{self, Situation};
use crate::fault::Reason;
use crate::image::Progress;
use crate::rollout::{self, Action, Origin, Rest, Setup};
use crate::source::Location;
use crate::wait::{self, Backoff, Deadline};

/// A catalog behind a URL can change unseen.
const LONGEST_REST: Duration = Duration::from_secs(70 * 60);
/// An apiserver that refuses the status of an OSUpgrade must not hold up an exit for long.
const LAST_SUMMARY: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub struct Options {
    pub watch: bool,
    pub wait: Option<Duration>,
    pub from: Option<Location>,
    pub reboot: bool,
    pub dry_run: bool,
}

/// Returns how it ended, in a sentence.
pub fn run(board: &Board, options: Options, meter: &mut dyn FnMut(Progress)) -> Result<String> {
    board.host.boot_id()?;
    board.layout.running()?;
    let links = &mut link(board, &options);
    if options.dry_run {
        return preview::preview(&mut open(board, links, &options)?);
    }
    links.reports.claim_board(board)?;
    if options.watch {
        return stay(board, links, &options, meter);
    }
    let view = &mut open(board, links, &options)?;
    let rest = pass(view, meter);
    // Nothing else would send the last status of a node that has finished.
    if !view.facts.has_failed() && boot::due(&view.facts.board).is_none() {
        let (remote, timeout) = (&view.links.remote, view.timeout.for_server().max(BRIEFLY));
        remote.reporter.flush(timeout)?;
        remote
            .keeper
            .leave(Deadline::after(timeout.min(LAST_SUMMARY)));
    } else if !view.facts.has_rebooted() {
        view.deliver_briefly();
    }
    rest.into_result()
}

/// After `slotup rollback`: halts the image at once, if the apiserver answers
/// within seconds. Otherwise the next `run` does.
pub fn tell_cluster(board: &Board) {
    let options = Options::default();
    let links = &mut link(board, &options);
    if let Ok(view) = &mut open(board, links, &options) {
        while let Some(call) = rollout::halt_call(&view.facts) {
            let action = Action::TryCall(call.clone());
            let outcome = view.call(&action, &call);
            view.finish(&action, outcome);
        }
    }
}

fn link(board: &Board, options: &Options) -> Links {
    let client = board.client();
    let keeper = match options.dry_run || options.from.is_some() {
        true => Keeper::none(),
        false => Keeper::spawn(&client, &board.config, options.watch),
    };
    let remote = Remote::new(client, board, keeper, options.from.clone(), options.wait);
    Links {
        reports: Reports::new(remote.reporter.clone()),
        watches: Default::default(),
        throttle: Default::default(),
        remote,
    }
}

/// The board is opened anew for each pass, since devices come and go.
fn open<'a>(board: &Board, links: &'a mut Links, options: &Options) -> Result<View<'a>> {
    let (board, config) = (Rc::new(board.reopen()), &board.config);
    board.layout.running()?;
    let host_name = || {
        config
            .cluster
            .node_name
            .clone()
            .unwrap_or_else(|| board.host.name())
    };
    let setup = Setup {
        origin: match &options.from {
            None => Origin::Cluster,
            Some(from) => Origin::of_document(from, host_name()),
        },
        board_names: board.names(),
        has_kubeadm: board.kubeadm().is_some(),
        was_joined_by_kubeadm: board.kubelet().was_joined_by_kubeadm(),
        may_reboot: options.reboot,
    };
    View::new(
        board,
        links,
        setup,
        Timeouts::new(options.wait, options.watch),
    )
}

/// Ends on a signal, or when a trial could not be seen through; the init script
/// then reboots.
fn stay(
    board: &Board,
    links: &mut Links,
    options: &Options,
    meter: &mut dyn FnMut(Progress),
) -> Result<String> {
    let mut pauses = Pauses::new();
    let mut last_rest = None;
    while wait::check_signal().is_ok() {
        let view = &mut match open(board, links, options) {
            Err(error) if Reason::of(&error).is_transient() => {
                warn!("{error:#}");
                _ = wait::sleep(pauses.after(Some(Reason::Busy)));
                continue;
            }
            view => view?,
        };
        let rest = pass(view, meter);
        let (reason, said) = match &rest {
            Rest::Fine(.., message) => (None, message),
            Rest::Failed(cause) => (Some(cause.reason), &cause.message),
        };
        let reason = reason.filter(|_| !view.facts.has_rebooted());
        let is_stopping = wait::check_signal().is_err();
        let is_stuck =
            reason.is_some_and(|reason| !reason.is_transient()) && cannot_go_on(&view.board);
        if (is_stuck || is_stopping) && !view.facts.has_rebooted() {
            view.deliver_briefly();
        }
        if is_stuck || is_stopping && view.facts.has_left_something() {
            return rest.into_result();
        }
        match &rest {
            _ if last_rest.as_ref() == Some(&rest) => {}
            Rest::Fine(..) => info!("{said}"),
            Rest::Failed(cause) if cause.reason.is_transient() => warn!("{said}"),
            Rest::Failed(_) => error!("{said}"),
        }
        view.links.reports.describe(&format!("watching; {said}"));

        let is_cut_off = view.facts.has_given_up() && !view.facts.has_rebooted();
        let pause = pauses.after(reason.or(is_cut_off.then_some(Reason::ApiserverUnavailable)));
        last_rest = Some(rest.clone());
        _ = view.idle(&Action::Rest(rest), Deadline::after(pause));
        if view.board.has_rebooted() {
            view.links.reports.claim_board(&view.board)?;
        }
    }
    links.remote.keeper.leave(Deadline::after(BRIEFLY));
    Ok("stopped by a signal".into())
}

fn cannot_go_on(board: &Board) -> bool {
    use Situation::{Rescue, RollingBack, Trial};
    board.observe().map_or(true, |state| {
        matches!(state.situation(), Rescue | RollingBack | Trial)
    })
}

/// How long to rest after a pass, if nothing happens.
struct Pauses {
    /// For what costs the apiserver nothing, and holds up a rollout.
    short: Backoff,
    long: Backoff,
}

impl Pauses {
    fn new() -> Self {
        Self {
            short: Backoff::new(),
            long: Backoff::between(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    fn after(&mut self, reason: Option<Reason>) -> Duration {
        use Reason::*;
        match reason {
            Some(ApiserverUnavailable | Busy | ClockWrong | Interrupted | InvalidConfig) => {
                self.short.next_pause()
            }
            Some(reason) if !reason.marks_image_bad() => self.long.next_pause(),
            _ => {
                *self = Self::new();
                wait::jittered(LONGEST_REST)
            }
        }
    }
}
