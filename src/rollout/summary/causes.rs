//! The one node that a status names, and what it says of it.

use std::time::Duration;

use super::members::{Member, Standing};
use super::{Census, Finding, word};
use crate::cluster::{Absence, Counts, Lock, ProgressPhase, RolloutState, Summary, Upgrade};
use crate::config::Span;
use crate::fault::Reason;

/// A reboot gets this long, however short `health.timeout` is.
const LEAST_TIMEOUT: Duration = Duration::from_secs(30);

/// Only the nodes read the catalog, so a failed lock counts once one of them has
/// shown that it still halts the present spec.
pub fn halt<'a>(upgrade: &Upgrade, census: &Census<'a>, members: &[Member]) -> Option<&'a Lock> {
    let nonce = upgrade.spec.as_ref().ok().map(|spec| spec.nonce());
    let failed = || census.locks.iter().filter(|lock| lock.spec.failed);
    let is_confirmed_by_holder = |lock: &&Lock| {
        let holder = members
            .iter()
            .find(|one| one.peer.name == lock.spec.node_name);
        let account = holder.filter(|one| one.lock.is_none() || one.standing == Standing::Failed);
        lock.spec.upgrade_uid == upgrade.uid
            && lock.nonce.zip(nonce).is_none_or(|(a, b)| a == b)
            && match account.and_then(|one| one.account?.phase) {
                Some(
                    ProgressPhase::Failed
                    | ProgressPhase::Rebooting
                    | ProgressPhase::Confirming
                    | ProgressPhase::Soaking,
                ) => true,
                // It names no boot if a person has left an image that was completed.
                Some(ProgressPhase::Completed) => lock.boot.is_none(),
                _ => false,
            }
    };
    failed().find(is_confirmed_by_holder).or_else(|| {
        let halted = members
            .iter()
            .find(|one| one.says(&[Reason::RolloutHalted]));
        // Every release names the holder so.
        let message = &halted?.account?.message;
        failed().find(|lock| message.contains(&format!("for {},", lock.spec.node_name)))
    })
}

pub fn explain_halt(lock: &Lock, members: &[Member]) -> Finding {
    let node = &lock.spec.node_name;
    let holder = members
        .iter()
        .find(|one| one.peer.name == *node && one.standing == Standing::Failed);
    let reason = holder
        .and_then(|one| one.quote(RolloutState::Stalled))
        .map(|(_, reason, _)| reason);
    let why = lock
        .spec
        .message
        .as_deref()
        .unwrap_or("the image has failed");
    let reason = reason.unwrap_or(word(Reason::RolloutHalted));
    (
        RolloutState::Stalled,
        reason,
        format!("halted by {node}: {why}"),
    )
}

pub fn explain_failure(members: &[Member]) -> Option<Finding> {
    let failed = members.iter().find(|one| one.standing == Standing::Failed);
    failed?.quote(RolloutState::Stalled)
}

/// A node that has a turn and is not there, or the only kind that anyone still waits
/// for. It stays the same one while it can, so that its time runs out.
pub fn absent<'a>(members: &'a [Member<'a>], last: &Summary) -> Option<&'a Member<'a>> {
    use Reason::{ControlPlaneNotReady, NodesNotReady, VersionSkew};
    let open = || members.iter().filter(|one| !one.is_finished());
    let is_away = |one: &Member| !one.peer.is_ready || one.standing == Standing::Unheard;
    let nobody_moves = open()
        .all(|one| is_away(one) || one.says(&[NodesNotReady, ControlPlaneNotReady, VersionSkew]));
    let is_any_in_the_way = open().any(|one| one.says(&[NodesNotReady, ControlPlaneNotReady]));
    let is_absent = |one: &&Member| match one.standing {
        Standing::HasTurn => !one.peer.is_ready || one.phase == Some(ProgressPhase::Rebooting),
        _ if one.is_finished() => {
            let counts = !one.peer.is_cordoned || one.peer.is_in_quorum;
            nobody_moves && is_any_in_the_way && is_away(one) && counts
        }
        _ => nobody_moves && is_away(one),
    };
    let was_absent = |one: &Member| {
        last.absent
            .as_ref()
            .is_some_and(|old| old.node == one.peer.name)
    };
    let rank = |one: &&Member| {
        (
            !one.is_soaking(),
            one.lock.is_none(),
            one.peer.is_ready && one.lock.is_none(),
            !was_absent(one),
        )
    };
    members.iter().filter(is_absent).min_by_key(rank)
}

pub fn explain_absence(one: &Member, absence: &Absence, census: &Census) -> Finding {
    let (node, timeout) = (&absence.node, census.timeout.max(LEAST_TIMEOUT));
    let version = one.lock.map_or("", |lock| &lock.spec.version);
    let what = match one.lock {
        Some(_) if one.is_soaking() => format!("has stopped being Ready in its soak of {version}"),
        Some(_) => format!("went down for {version} and has not come back"),
        None if !one.peer.is_ready => "is NotReady".into(),
        None => "has not reported on this spec".into(),
    };
    let message = format!("waiting for {node}, which {what}");
    let since = humantime::parse_rfc3339(&absence.since).ok();
    let waited = since.and_then(|since| census.now.duration_since(since).ok());
    match waited.is_some_and(|waited| waited >= timeout) {
        _ if one.is_soaking() => (RolloutState::Stalled, "NodeLost".into(), message),
        true => (
            RolloutState::Stalled,
            "NodeLost".into(),
            format!("{message}, for over {}", Span(timeout)),
        ),
        false => (RolloutState::Reconciling, "WaitingForNode".into(), message),
    }
}

pub fn explain_progress(members: &[Member], nodes: Counts) -> Finding {
    let going = |reason: &str, message| (RolloutState::Reconciling, reason.into(), message);
    // The most telling comes first. That a node waits for another's lock says least.
    let rank = |one: &&Member| match one.standing {
        Standing::HasTurn => 0,
        Standing::Unheard => 4,
        _ if one.says(&[Reason::WaitingForLock, Reason::WaitingForCanary]) => 3,
        _ if one.account.is_some_and(|account| account.reason.is_empty()) => 2,
        _ => 1,
    };
    let Some(next) = members
        .iter()
        .filter(|one| !one.is_finished())
        .min_by_key(rank)
    else {
        let skipped = members.iter().find(|one| one.standing == Standing::Skipped);
        let why = skipped.and_then(|one| one.quote(RolloutState::Ready));
        let why = why.map(|(.., why)| format!("; the rest skipped, such as {why}"));
        let message = format!("{} of {} nodes updated", nodes.updated, nodes.selected);
        // A misspelt selector must not pass for success.
        return match members.is_empty() {
            true => going("NoNodes", "the nodeSelector matches no node".into()),
            false => (
                RolloutState::Ready,
                "Finished".into(),
                message + &why.unwrap_or_default(),
            ),
        };
    };
    let node = &next.peer.name;
    match (next.lock, next.account.and_then(|account| account.phase)) {
        (Some(lock), _) if next.is_soaking() => going(
            "Soaking",
            format!("{node} is soaking {}", lock.spec.version),
        ),
        (Some(lock), _) => going(
            "Progressing",
            format!("{node} is being updated to {}", lock.spec.version),
        ),
        (_, Some(ProgressPhase::Completed)) => going(
            "Progressing",
            format!("{node} has yet to read the catalog again"),
        ),
        _ => (next.quote(RolloutState::Reconciling)).unwrap_or_else(|| {
            going(
                "Progressing",
                format!("{node} has not reported on this spec"),
            )
        }),
    }
}
