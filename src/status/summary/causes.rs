//! Chooses the one node that the status of an OSUpgrade names, and what it says of that node.

use std::time::Duration;

use super::members::{Census, Member, Standing};
use crate::cluster::{
    Absence, Counts, Lock, PeerStatus, ProgressPhase, RolloutState, Summary, Upgrade,
};
use crate::fault::Reason;
use crate::release::Version;
use crate::text::Span;

/// A node gets this long for its reboot, however short `health.timeout` is.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The state of a rollout, with the reason and the message that its conditions carry.
pub struct Explanation {
    pub state: RolloutState,
    pub reason: String,
    pub message: String,
}

impl Explanation {
    fn new(state: RolloutState, reason: &str, message: String) -> Self {
        let reason = reason.into();
        Self {
            state,
            reason,
            message,
        }
    }

    pub fn stalled(reason: Reason, message: String) -> Self {
        Self::new(RolloutState::Stalled, &format!("{reason:?}"), message)
    }

    /// Passes on the reason and the message of one node, if it has reported on the present spec.
    fn quoting(member: &Member, state: RolloutState) -> Option<Self> {
        let status = member.status?;
        let reason = Some(status.reason.as_str()).filter(|reason| !reason.is_empty());
        let message = format!("{}: {}", status.node, status.message);
        Some(Self::new(state, reason.unwrap_or("Progressing"), message))
    }
}

/// Returns the failed lock that halts `upgrade`. Only the nodes read the catalog, so a failed lock
/// counts once a node has shown that it still halts the present spec. That node is the lock's
/// holder, or one that waits for the halt.
pub fn halting_lock<'a>(
    upgrade: &Upgrade,
    census: &Census<'a>,
    members: &[Member],
) -> Option<&'a Lock> {
    use ProgressPhase::{Completed, Confirming, Failed, Rebooting, Soaking};
    let failed = || census.locks.iter().filter(|lock| lock.spec.failed);
    let is_of_this_attempt =
        |lock: &Lock| upgrade.is_same_attempt(&lock.spec.upgrade_uid, lock.nonce);
    let is_confirmed_by_holder = |lock: &&Lock| {
        let holder = members
            .iter()
            .find(|one| one.peer.name == lock.spec.node_name);
        // A control plane that is going back holds the `control-plane` lock, which then names no
        // OSUpgrade.
        let is_updating = |one: &Member| one.lock.is_some_and(|it| !it.spec.upgrade_uid.is_empty());
        let holder = holder.filter(|one| !is_updating(one) || one.standing == Standing::Failed);
        is_of_this_attempt(lock)
            && match holder.and_then(|one| one.status?.phase) {
                Some(Failed | Rebooting | Confirming | Soaking) => true,
                // The lock names no boot if the node had completed the image before it halted it.
                Some(Completed) => lock.boot.is_none(),
                _ => false,
            }
    };
    failed().find(is_confirmed_by_holder).or_else(|| {
        let waiting = members
            .iter()
            .find(|one| one.reports(&[Reason::RolloutHalted]))?;
        let status = waiting.status?;
        let is_for = |lock: &Lock, version: &Option<Version>| {
            version.is_some() && lock.spec.version.parse().ok() == *version
        };
        // The node waits to install its next image, or else to run kubeadm for its running one. A
        // halt goes by the checksum, so the lock may name another version if the image was renamed.
        // A lock of an earlier attempt stays for as long as its holder is switched off.
        failed().max_by_key(|lock| {
            (
                is_for(lock, &status.next),
                is_of_this_attempt(lock),
                is_for(lock, &status.current),
            )
        })
    })
}

pub fn explain_halt(lock: &Lock, members: &[Member]) -> Explanation {
    let node = &lock.spec.node_name;
    let why = lock
        .spec
        .message
        .as_deref()
        .unwrap_or("the image has failed");
    let halt = Explanation::stalled(Reason::RolloutHalted, format!("halted by {node}: {why}"));
    let mut failed = members
        .iter()
        .filter(|one| one.standing == Standing::Failed);
    let holder = failed.find(|one| one.peer.name == *node);
    match holder.and_then(|one| Explanation::quoting(one, RolloutState::Stalled)) {
        // A node that still runs the image says more than its lock: what happens next, or what to
        // do.
        Some(quote)
            if lock.is_still_down
                && holder
                    .is_some_and(|one| one.reports(&[Reason::SoakFailed, Reason::Unhealthy])) =>
        {
            Explanation {
                message: format!("halted by {}", quote.message),
                ..quote
            }
        }
        Some(Explanation { reason, .. }) => Explanation { reason, ..halt },
        None => halt,
    }
}

/// Quotes the first node that has failed, if one has.
pub fn explain_failure(members: &[Member]) -> Option<Explanation> {
    let failed = members.iter().find(|one| one.standing == Standing::Failed);
    Explanation::quoting(failed?, RolloutState::Stalled)
}

/// Returns the node whose absence holds the rollout up. That is a node which has its turn and is
/// not there, or any absent node if no other can go on. It stays the same node for as long as it
/// can, so that its time runs out.
pub fn absent_member<'a>(members: &'a [Member<'a>], last: &Summary) -> Option<&'a Member<'a>> {
    use Reason::{ControlPlaneNotReady, NodesNotReady, VersionSkew, WaitingForOtherNodes};
    let unfinished = || members.iter().filter(|one| !one.is_finished());
    let is_away = |one: &Member| !one.peer.is_ready || one.standing == Standing::Silent;
    let nobody_moves = unfinished().all(|one| {
        is_away(one)
            || one.reports(&[
                NodesNotReady,
                ControlPlaneNotReady,
                VersionSkew,
                WaitingForOtherNodes,
            ])
    });
    let is_any_blocked =
        unfinished().any(|one| one.reports(&[NodesNotReady, ControlPlaneNotReady]));
    let is_absent = |one: &&Member| match one.standing {
        Standing::HasTurn => {
            !one.peer.is_ready || one.last_phase() == Some(ProgressPhase::Rebooting)
        }
        _ if one.is_finished() => {
            // A rollout has not finished well while a node that it has updated is down.
            let is_missed =
                is_any_blocked || one.standing == Standing::Updated && unfinished().count() == 0;
            nobody_moves && is_missed && is_away(one) && !one.peer.is_set_aside()
        }
        _ => nobody_moves && is_away(one),
    };
    let was_absent = |one: &Member| {
        last.absent
            .as_ref()
            .is_some_and(|old| old.node == one.peer.name)
    };
    // `false` sorts first: a soaking node, then a lock's holder, then a NotReady node.
    let rank = |one: &&Member| {
        let is_only_silent = one.peer.is_ready && one.lock.is_none();
        (
            !one.is_soaking(),
            one.lock.is_none(),
            is_only_silent,
            !was_absent(one),
        )
    };
    members.iter().filter(is_absent).min_by_key(rank)
}

pub fn explain_absence(member: &Member, absence: &Absence, census: &Census) -> Explanation {
    use RolloutState::{Reconciling, Stalled};
    let version = member.lock.map_or("", |lock| &lock.spec.version);
    let since = humantime::parse_rfc3339(&absence.since).ok();
    let waited = since.and_then(|since| census.now.duration_since(since).ok());
    let timeout = census.timeout.max(SHORTEST_TIMEOUT);
    let is_overdue = waited.is_some_and(|waited| waited >= timeout);
    let what = match member.lock {
        Some(_) if member.is_soaking() => {
            format!("has stopped being Ready in its soak of {version}")
        }
        Some(_) if is_overdue => format!("went down for {version} and has not come back"),
        Some(_) => match (member.last_phase(), activity_of(member)) {
            (Some(ProgressPhase::Rebooting), _) => format!("is rebooting into {version}"),
            (_, activity) => {
                format!("is being updated to {version}, and is not Ready yet{activity}")
            }
        },
        None if member.standing == Standing::Updated => "is updated, but is NotReady".into(),
        None if !member.peer.is_ready => "is NotReady".into(),
        None => "has not reported on this spec".into(),
    };
    let message = format!("waiting for {}, which {what}", absence.node);
    if member.is_soaking() {
        Explanation::new(Stalled, "NodeLost", message)
    } else if is_overdue {
        Explanation::new(
            Stalled,
            "NodeLost",
            format!("{message}, for over {}", Span(timeout)),
        )
    } else {
        Explanation::new(Reconciling, "WaitingForNode", message)
    }
}

/// Returns the end of a message that quotes a node with a turn, if it is in a phase that can hang.
fn activity_of(member: &Member) -> String {
    use ProgressPhase::{Confirming, Draining, Upgrading};
    let last = member
        .last
        .filter(|last| matches!(last.phase, Some(Draining | Confirming | Upgrading)));
    last.map(|last| format!(": {}", last.message))
        .unwrap_or_default()
}

/// Returns the end of a message that names the gates which could not run on one of these `members`.
fn skipped_gates<'a>(members: impl IntoIterator<Item = &'a Member<'a>>) -> String {
    let mut statuses = members.into_iter().flat_map(|one| one.status);
    let status = statuses.find(|status| !status.skipped_gates.is_empty());
    let explain = |it: &PeerStatus| {
        format!(
            "; these gates could not run on {}: {}",
            it.node, it.skipped_gates
        )
    };
    status.map(explain).unwrap_or_default()
}

/// Explains a rollout in which no node has failed or is absent, by the node that says the most.
pub fn explain_progress(members: &[Member], nodes: Counts) -> Explanation {
    use Reason::{WaitingForCanary, WaitingForLock, WaitingForOtherNodes};
    let rank = |one: &&Member| match one.standing {
        Standing::HasTurn => 0,
        Standing::Silent => 5,
        // A wait for a lock says little about the rollout. It may also be the last report of a node
        // whose slotup has stopped.
        _ if one.reports(&[WaitingForLock]) => 4,
        _ if one.reports(&[WaitingForCanary, WaitingForOtherNodes]) => 3,
        _ if one.status.is_some_and(|status| status.reason.is_empty()) => 2,
        _ => 1,
    };
    let unfinished = members.iter().filter(|one| !one.is_finished());
    let Some(next) = unfinished.min_by_key(rank) else {
        return explain_end(members, nodes);
    };
    let node = &next.peer.name;
    let (reason, message) = match (next.lock, next.status.and_then(|status| status.phase)) {
        (Some(lock), _) if next.is_soaking() => (
            "Soaking",
            format!(
                "{node} is soaking {}{}",
                lock.spec.version,
                skipped_gates([next])
            ),
        ),
        (Some(lock), _) => (
            "Progressing",
            format!(
                "{node} is being updated to {}{}",
                lock.spec.version,
                activity_of(next)
            ),
        ),
        (_, Some(ProgressPhase::Completed)) => (
            "Progressing",
            format!("{node} has yet to read the catalog again"),
        ),
        _ => match Explanation::quoting(next, RolloutState::Reconciling) {
            Some(quote) => return quote,
            None => (
                "Progressing",
                format!("{node} has not reported on this spec"),
            ),
        },
    };
    Explanation::new(RolloutState::Reconciling, reason, message)
}

/// Explains a rollout in which every node has finished.
fn explain_end(members: &[Member], nodes: Counts) -> Explanation {
    // A misspelt selector must not look like success.
    if members.is_empty() {
        let message = "the nodeSelector matches no node".into();
        return Explanation::new(RolloutState::Reconciling, "NoNodes", message);
    }
    let mut message = format!("{} of {} nodes updated", nodes.updated, nodes.selected);
    let skipped = members.iter().find(|one| one.standing == Standing::Skipped);
    let why = skipped.and_then(|one| Explanation::quoting(one, RolloutState::Ready));
    message.extend(why.map(|why| format!("; the rest skipped, such as {}", why.message)));
    Explanation::new(
        RolloutState::Ready,
        "Finished",
        message + &skipped_gates(members),
    )
}
