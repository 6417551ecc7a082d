//! The health gates that a slot on trial has to pass.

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
use crate::wait::{self, Backoff, Deadline};

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A hook that starts as time runs out still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(5);

/// How often a trial that only waits looks whether a person has ended it.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

const PAUSE_POD_TRY: Duration = Duration::from_secs(60);

pub enum Verdict {
    Passed,
    Failed(Failure),
    /// A person ended the trial.
    Overtaken,
}

pub struct Failure {
    pub why: Why,
    pub message: String,
}

/// Tries the gates until they all pass or `health.timeout` is over. If they pass
/// before `health.minUptime`, they have to pass again then. Waiting for the
/// cluster also ends at `wait`, with the trial still open.
pub fn judge(
    board: &Board,
    client: &Client,
    slot: Slot,
    wait: Deadline,
    tell: &mut dyn FnMut(&str),
) -> Result<Verdict> {
    let (deadline, remembered) = deadline(board)?;
    let min_uptime = board.config.health.min_uptime.0;
    let mut backoff = Backoff::new();
    let mut last_said = String::new();
    let mut say = |message: String| {
        if message != last_said {
            info!("{message}");
            tell(&message);
            last_said = message;
        }
    };
    hooks::warn_of_skipped(&board.host, Point::Health);
    let mut passed_early = false;
    loop {
        let state = board.observe()?;
        if state.situation() != Situation::Trial {
            return Ok(Verdict::Overtaken);
        }
        let until_min_uptime = min_uptime.saturating_sub(clock::uptime());
        if passed_early && !until_min_uptime.is_zero() {
            wait::sleep(until_min_uptime.min(LOOK_INTERVAL))?;
            continue;
        }
        // The second round may come after the deadline, which must not cut it short.
        let limit = match std::mem::take(&mut passed_early) {
            true => Deadline::after(Duration::MAX),
            false => deadline,
        };
        let failure = match gates(board, client, &state, slot, limit) {
            Ok(()) if until_min_uptime.is_zero() => return Ok(Verdict::Passed),
            Ok(()) => {
                let uptime = humantime::format_duration(min_uptime);
                say(format!(
                    "healthy so far; checking again at an uptime of {uptime} (health.minUptime)"
                ));
                passed_early = true;
                continue;
            }
            Err(failure) => failure,
        };
        wait::check_signal()?;
        if deadline.has_passed() {
            return Ok(Verdict::Failed(failure));
        }
        let mut pause = backoff.next_pause().min(LONGEST_PAUSE).min(deadline.left());
        if remembered && !matches!(failure.why, Why::Hook(_)) {
            if wait.has_passed() {
                let left = deadline.left().as_secs();
                fail!(
                    ApiserverUnavailable,
                    "{}; the trial has {left}s left",
                    failure.message
                );
            }
            pause = pause.min(wait.left());
        }
        say(format!("not healthy yet: {}", failure.message));
        wait::sleep(pause)?;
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

fn gates(
    board: &Board,
    client: &Client,
    state: &State,
    slot: Slot,
    deadline: Deadline,
) -> Result<(), Failure> {
    hook_gates(board, state, slot, deadline)?;
    match state.requester_of(slot) {
        Some(Requester::Cluster) => pod_gate(board, state, &cluster_gate(board, client)?, deadline),
        _ => Ok(()),
    }
}

fn hook_gates(board: &Board, state: &State, slot: Slot, deadline: Deadline) -> Result<(), Failure> {
    let failure = |name: &str, error: anyhow::Error| Failure {
        why: Why::hook(name),
        message: format!("{error:#}"),
    };
    let hooks =
        hooks::enabled(&board.host, Point::Health).map_err(|error| failure("health.d", error))?;
    hooks.iter().try_for_each(|hook| {
        let limit = board
            .config
            .hooks
            .timeout
            .0
            .min(deadline.left().max(LAST_CHANCE));
        let ran = board.run_hook(hook, slot, state.running_record(), limit, &mut || Ok(()));
        ran.map_err(|error| failure(&hook.name, error))
    })
}

/// In a trial any fault counts, even a broken kubeconfig: the image may be
/// its cause.
fn cluster_gate(board: &Board, client: &Client) -> Result<Node, Failure> {
    let node = Node::get(client).map_err(|error| Failure {
        why: Why::Apiserver,
        message: match Reason::of(&error) {
            Reason::InvalidConfig => format!("cannot ask the apiserver: {error:#}"),
            _ => format!("{error:#}"),
        },
    })?;
    match node.is_ready_in(&board.host.boot_id().unwrap_or_default()) {
        true => Ok(node),
        false => Err(Failure {
            why: Why::NodeNotReady,
            message: format!("Node {} is not Ready in this boot", node.name),
        }),
    }
}

/// `kubeadm upgrade` replaces a control plane's pods and cannot be undone, so
/// the image first has to show that it can start one.
fn pod_gate(board: &Board, state: &State, node: &Node, deadline: Deadline) -> Result<(), Failure> {
    let version = state.running_record().and_then(Record::kubernetes_inside);
    let is_needed = state.owes_kubeadm() && node.is_control_plane();
    let Some((kubeadm, version)) = board.kubeadm().zip(version).filter(|_| is_needed) else {
        return Ok(());
    };
    let limit = PAUSE_POD_TRY.min(deadline.left().max(LAST_CHANCE));
    let image = kubeadm.pause_image(version, limit);
    image
        .and_then(|image| pause_pod::check(&board.admin_client(), &node.name, &image, limit))
        .map_err(|error| Failure {
            why: Why::PausePod,
            message: format!("{error:#}"),
        })
}

/// `health.timeout` counts from the first pass of this boot, on a clock that
/// nobody sets. Also returns whether a later pass will know that moment: if
/// not, this one has to see the trial through.
fn deadline(board: &Board) -> Result<(Deadline, bool)> {
    let path = board.runtime_file("trial");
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
