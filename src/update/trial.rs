//! The health gates.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use log::{info, warn};

use super::board::Board;
use crate::boot::{Record, Requester, Situation, State, Why};
use crate::cluster::{Client, Node, pause_pod};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::host::hooks::{self, Point};
use crate::slot::Slot;
use crate::wait::{self, Backoff, Deadline, KeepGoing};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A hook that starts as time runs out still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(5);

const PAUSE_POD_TRY: Duration = Duration::from_secs(60);

/// Which gate has failed, and how.
type Failure = (Why, String);

/// The gates of the running slot: in its trial, or once it is confirmed and the
/// node has to show that it still works.
pub struct Gates<'a> {
    pub board: &'a Board,
    pub client: &'a Client,
    pub state: State,
    pub slot: Slot,
}

impl Gates<'_> {
    /// Tries the gates until they all pass or `health.timeout` is over. If they pass
    /// before `health.minUptime` in a trial, they have to pass again then. Waiting
    /// for the cluster also ends at `wait`, with no verdict.
    pub fn judge(
        &self,
        wait: Deadline,
        tell: &dyn Fn(&str),
        keep_going: KeepGoing,
    ) -> Result<Result<(), Failure>> {
        let (name, min_uptime) = match self.is_trial() {
            true => ("trial", self.board.config.health.min_uptime.0),
            false => ("check", Duration::ZERO),
        };
        let (deadline, remembered) = deadline(self.board, name)?;
        let mut backoff = Backoff::new();
        let mut last_said = String::new();
        let mut say = |message: String| {
            if message != last_said {
                info!("{message}");
                tell(&message);
                last_said = message;
            }
        };
        hooks::warn_of_skipped(&self.board.host, Point::Health);
        let mut limit = deadline;
        loop {
            let until_min_uptime = Deadline::after(min_uptime.saturating_sub(clock::uptime()));
            let is_early = !until_min_uptime.has_passed();
            let outcome = self.try_once(limit, keep_going);
            keep_going()?;
            let (why, message) = match outcome {
                Ok(()) if !is_early => {
                    self.restart_clock();
                    return Ok(Ok(()));
                }
                Ok(()) => {
                    let uptime = humantime::format_duration(min_uptime);
                    say(format!(
                        "healthy so far; checking again at an uptime of {uptime} (health.minUptime)"
                    ));
                    wait::sleep_while(until_min_uptime.left(), keep_going)?;
                    // The second round may come after the deadline, which must not cut it short.
                    limit = Deadline::after(Duration::MAX);
                    continue;
                }
                Err(failure) => failure,
            };
            limit = deadline;
            if deadline.has_passed() {
                return match why {
                    // Only in a trial may the image be the cause of that.
                    Why::Apiserver if !self.is_trial() => {
                        self.restart_clock();
                        fail!(ApiserverUnavailable, "{message}")
                    }
                    _ => Ok(Err((why, message))),
                };
            }
            let mut pause = backoff.next_pause().min(LONGEST_PAUSE).min(deadline.left());
            if remembered && !matches!(why, Why::Hook(_)) {
                if wait.has_passed() {
                    let left = deadline.left().as_secs();
                    fail!(
                        ApiserverUnavailable,
                        "{message}; the {name} has {left}s left"
                    );
                }
                pause = pause.min(wait.left());
            }
            say(format!("not healthy yet: {message}"));
            wait::sleep_while(pause, keep_going)?;
        }
    }

    /// The next check gets a whole `health.timeout` again.
    fn restart_clock(&self) {
        _ = fs::remove_file(self.board.runtime_file("check"));
    }

    fn is_trial(&self) -> bool {
        self.state.situation() == Situation::Trial
    }

    fn try_once(&self, deadline: Deadline, keep_going: KeepGoing) -> Result<(), Failure> {
        self.hooks(deadline, keep_going)?;
        if self.is_trial() && self.state.requester_of(self.slot) != Some(Requester::Cluster) {
            return Ok(());
        }
        self.pod(&self.node()?, deadline)
    }

    fn hooks(&self, deadline: Deadline, keep_going: KeepGoing) -> Result<(), Failure> {
        let (board, image) = (self.board, self.state.running_record());
        let failure = |name: &str, error: anyhow::Error| (Why::hook(name), format!("{error:#}"));
        let hooks = hooks::enabled(&board.host, Point::Health);
        hooks
            .map_err(|error| failure("health.d", error))?
            .iter()
            .try_for_each(|hook| {
                let limit = deadline
                    .left()
                    .max(LAST_CHANCE)
                    .min(board.config.hooks.timeout.0);
                let ran = board.run_hook(hook, self.slot, image, limit, keep_going);
                ran.map_err(|error| failure(&hook.name, error))
            })
    }

    /// Any fault counts, even a broken kubeconfig: the image may be its cause.
    fn node(&self) -> Result<Node, Failure> {
        let node = Node::get(self.client).map_err(|error| match Reason::of(&error) {
            Reason::InvalidConfig => (
                Why::Apiserver,
                format!("cannot ask the apiserver: {error:#}"),
            ),
            _ => (Why::Apiserver, format!("{error:#}")),
        })?;
        match node.is_ready_in(self.state.boot.id) {
            true => Ok(node),
            false => Err((
                Why::NodeNotReady,
                format!("Node {} is not Ready in this boot", node.name),
            )),
        }
    }

    /// `kubeadm upgrade` replaces a control plane's pods and cannot be undone, so
    /// the image first has to show that it can start one.
    fn pod(&self, node: &Node, deadline: Deadline) -> Result<(), Failure> {
        let version = self
            .state
            .running_record()
            .and_then(Record::kubernetes_inside);
        let is_needed = self.state.owes_kubeadm() && node.is_control_plane();
        let Some((kubeadm, version)) = self.board.kubeadm().zip(version).filter(|_| is_needed)
        else {
            return Ok(());
        };
        let limit = PAUSE_POD_TRY.min(deadline.left().max(LAST_CHANCE));
        let image = kubeadm.pause_image(version, limit);
        image
            .and_then(|image| {
                pause_pod::check(&self.board.admin_client(), &node.name, &image, limit)
            })
            .map_err(|error| (Why::PausePod, format!("{error:#}")))
    }
}

/// What follows a confirmation, whoever made it. Nothing here can undo it.
pub fn after_confirming(board: &Board, slot: Slot, state: &State) {
    if let Err(error) = board.run_hooks(
        Point::PostConfirm,
        slot,
        state.running_record(),
        &mut || Ok(()),
    ) {
        warn!("{error:#}; slot {slot} stays confirmed");
    }
}

/// `health.timeout` counts from the first pass of this boot, on a clock that
/// nobody sets. Also returns whether a later pass will know that moment: if
/// not, this one has to see the trial through.
fn deadline(board: &Board, name: &str) -> Result<(Deadline, bool)> {
    let path = board.runtime_file(name);
    let boot = board.host.boot_id()?;
    let now = clock::uptime();
    let noted = fs::read_to_string(&path).ok().and_then(|text| {
        let millis = text.strip_prefix(&boot)?.strip_prefix(' ')?.trim().parse();
        millis.ok().map(Duration::from_millis)
    });
    let remembered = noted.is_some()
        || fs::write(&path, format!("{boot} {}\n", now.as_millis()))
            .inspect_err(|error| warn!("cannot write {}: {error}", path.display()))
            .is_ok();
    let used = now.saturating_sub(noted.unwrap_or(now));
    Ok((
        Deadline::after(board.config.health.timeout.0.saturating_sub(used)),
        remembered,
    ))
}
