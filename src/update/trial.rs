//! The health gates.

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use log::{info, warn};

use super::board::Board;
use super::evidence::Evidence;
use super::next_update::{self, UpdateSource};
use super::view::View;
use crate::boot::{Record, Requester, Situation, State, Why};
use crate::cluster::{Client, Node};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::host::hooks::{self, Point};
use crate::rollout;
use crate::slot::Slot;
use crate::source::Location;
use crate::wait::{self, Backoff, Deadline, KeepGoing};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A hook that starts as time runs out still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// The preflight may have images to pull.
const SHORTEST_PREFLIGHT: Duration = Duration::from_secs(2 * 60);
const LONGEST_PREFLIGHT: Duration = Duration::from_secs(10 * 60);

pub const NO_KUBEADM: &str =
    "the node needs `kubeadm upgrade`, and this image has no kubeadm (cluster.kubeadm)";

/// Which gate has failed, and how.
pub type Failure = (Why, String);

/// The gates of the running slot: in its trial, or once it is confirmed and the
/// node has to show that it still works.
pub struct Gates {
    pub board: Rc<Board>,
    client: Client,
    /// This is set if `run` was given `--from`.
    from: Option<Location>,
    state: State,
    slot: Slot,
}

impl Gates {
    pub fn of(view: &View) -> Self {
        Self {
            board: view.board.clone(),
            client: view.links.remote.client.clone(),
            from: view.links.remote.from.clone(),
            state: view.facts.board.clone(),
            slot: view.facts.running(),
        }
    }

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
        let (deadline, remembered) = deadline(&self.board, name)?;
        let mut backoff = Backoff::new();
        let mut last_said = String::new();
        let mut say = |message: String| {
            if message != last_said {
                info!("{message}");
                tell(&message);
                last_said = message;
            }
        };
        let mut limit = deadline;
        loop {
            let until_min_uptime = Deadline::after(min_uptime.saturating_sub(clock::uptime()));
            let is_early = !until_min_uptime.has_passed();
            let outcome = self.try_once(limit, keep_going);
            keep_going()?;
            let (why, message) = match outcome {
                Ok(()) if !is_early => {
                    restart_check(&self.board);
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
                        restart_check(&self.board);
                        fail!(ApiserverUnavailable, "{message}")
                    }
                    _ => Ok(Err((why, message))),
                };
            }
            let mut pause = backoff.next_pause().min(LONGEST_PAUSE).min(deadline.left());
            if remembered && !matches!(why, Why::Hook(_) | Why::CannotUpdate) {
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

    fn is_trial(&self) -> bool {
        self.state.situation() == Situation::Trial
    }

    fn try_once(&self, deadline: Deadline, keep_going: KeepGoing) -> Result<(), Failure> {
        self.hooks(deadline, keep_going)?;
        let is_by_cluster = self.state.requester_of(self.slot) == Some(Requester::Cluster);
        let node = (is_by_cluster || !self.is_trial()).then(|| self.node());
        let node = node.transpose()?;
        if let Some(record) = self.state.running_record().filter(|_| self.is_trial()) {
            let source = UpdateSource {
                cluster: node.as_ref().map(|node| (&self.client, node)),
                from: self.from.as_ref(),
            };
            next_update::check(&self.board, record, source)
                .map_err(|error| (Why::CannotUpdate, next_update::complaint(&error)))?;
        }
        let Some(node) = &node else {
            return Ok(());
        };
        let (board, client) = (&self.board, &self.client);
        let evidence = self.evidence(node);
        let record = self.state.running_record();
        let owed = record
            .filter(|record| record.is_kubeadm_due)
            .and_then(Record::kubernetes_inside);
        if owed.is_some() && board.kubeadm().is_none() && board.kubelet().was_joined_by_kubeadm() {
            return Err((Why::Preflight, NO_KUBEADM.into()));
        }
        let owed = board.kubeadm().zip(owed);
        let is_real = self.kubelet(node, Some(deadline), keep_going)?;
        if !is_real && owed.is_some() && node.is_control_plane() {
            evidence
                .start_pod_as_admin(deadline.left(), keep_going)
                .map_err(blame(Why::PausePod))?;
        }
        // `kubeadm upgrade` cannot be undone, so it is asked while there is a way back.
        let Some((kubeadm, version)) = owed else {
            return Ok(());
        };
        let mut preflight = || {
            let Some(config) = board.kubeadm_config(client)? else {
                return Ok(());
            };
            let upgrade = rollout::choose_upgrade(node, &evidence.pods()?, &config, version);
            let limit = deadline.left().clamp(SHORTEST_PREFLIGHT, LONGEST_PREFLIGHT);
            kubeadm.preflight(upgrade, limit, keep_going)
        };
        preflight().map_err(blame(Why::Preflight))
    }

    /// The gates of a real kubelet; returns whether there is one. It is asked to
    /// start a pod only if there is a deadline for that.
    pub fn kubelet(
        &self,
        node: &Node,
        for_pod: Option<Deadline>,
        keep_going: KeepGoing,
    ) -> Result<bool, Failure> {
        let evidence = self.evidence(node);
        if !evidence.has_real_kubelet().map_err(blame(Why::Apiserver))? {
            return Ok(false);
        }
        let earlier = evidence.pods().map_err(blame(Why::Apiserver))?;
        evidence
            .await_renewal(keep_going)
            .map_err(blame(Why::NodeNotReady))?;
        if let Some(deadline) = for_pod {
            evidence
                .starts_pods(deadline.left(), keep_going)
                .map_err(blame(Why::PausePod))?;
        }
        evidence.has_its_pods(&earlier).map_err(blame(Why::Pods))?;
        Ok(true)
    }

    fn evidence<'a>(&'a self, node: &'a Node) -> Evidence<'a> {
        Evidence {
            board: &self.board,
            client: &self.client,
            node,
        }
    }

    pub fn hooks(&self, deadline: Deadline, keep_going: KeepGoing) -> Result<(), Failure> {
        let (board, image) = (&self.board, self.state.running_record());
        let failure = |name: &str, error: anyhow::Error| (Why::hook(name), format!("{error:#}"));
        let hooks = hooks::list(&board.host, Point::Health);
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
    pub fn node(&self) -> Result<Node, Failure> {
        let node = Node::get(&self.client).map_err(|error| match Reason::of(&error) {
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
                format!(
                    "Node {} is not Ready in this boot: {}",
                    node.name, node.complaint
                )
                .trim_end_matches([':', ' '])
                .into(),
            )),
        }
    }
}

/// A gate that could not reach the apiserver has not failed for its own reason.
fn blame(why: Why) -> impl FnOnce(anyhow::Error) -> Failure {
    |error| match Reason::of(&error).is_transient() {
        true => (Why::Apiserver, format!("{error:#}")),
        false => (why, format!("{error:#}")),
    }
}

/// What follows a confirmation, whoever made it. Nothing here can undo it. Returns
/// whether there were hooks, which may have changed the node. It fails only if the
/// kubelet was not restarted after kubeadm.
pub fn after_confirming(board: &Board, slot: Slot, state: &State) -> Result<bool> {
    let image = state.running_record();
    match board.run_hooks(Point::PostConfirm, slot, image, &mut wait::check_signal) {
        Err(error) if Reason::of(&error) != Reason::KubeadmFailed => {
            warn!("{error:#}; slot {slot} stays confirmed");
            Ok(true)
        }
        ran => ran,
    }
}

/// The next check gets a whole `health.timeout` again.
pub fn restart_check(board: &Board) {
    _ = fs::remove_file(board.runtime_file("check"));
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
