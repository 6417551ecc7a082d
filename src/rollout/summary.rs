//! The status of an OSUpgrade, from what its nodes say and hold.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use super::turn;
use crate::cluster::{
    Absence, Account, Condition, Counts, Lock, OWN_LABELS, Peer, Peers, Phase, Summary, Upgrade,
    Verdict,
};
use crate::config::Span;
use crate::fault::Reason;
use crate::release::VersionRef;
use crate::text;

/// A reboot gets this long, however short `health.timeout` is.
const LEAST_PATIENCE: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 1024;

/// All that a summary rests on.
pub struct Census<'a> {
    /// The two lists that [`peers`] names.
    pub selected: &'a [Peer],
    pub concerned: &'a [Peer],
    pub locks: &'a [Lock],
    pub accounts: &'a [Account],
    /// By the apiserver's clock.
    pub now: SystemTime,
    /// How long a node may be absent before the rollout has stalled.
    pub patience: Duration,
}

/// The nodes that `upgrade` selects, and those that it would but for slotup's own
/// labels, by which a node may leave it in finishing.
pub fn peers(upgrade: &Upgrade) -> [Peers; 2] {
    let selector = upgrade.selector.clone().unwrap_or_default();
    [selector.clone(), selector.without(&OWN_LABELS)].map(Peers::selected_by)
}

/// One node of the rollout.
struct Member<'a> {
    peer: &'a Peer,
    /// If it is about the present spec.
    account: Option<&'a Account>,
    /// Its last, which in a trial is about the spec that it went down for.
    phase: Option<Phase>,
    lock: Option<&'a Lock>,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Updated,
    Skipped,
    Failed,
    HasTurn,
    Waiting,
    Unheard,
}

/// A verdict, its reason and its message.
type Finding = (Verdict, String, String);

/// `last` gives the times of what has not changed. The keeper stays as it is.
pub fn of(upgrade: &Upgrade, census: &Census, last: &Summary) -> Summary {
    let members = members(upgrade, census);
    let halt = halt(upgrade, census, &members);
    let count = |is_so: &dyn Fn(&Member) -> bool| members.iter().filter(|one| is_so(one)).count();
    let has_halted = |one: &Member| halt.is_some_and(|lock| lock.spec.node_name == one.peer.name);
    let nodes = Counts {
        selected: members.len(),
        updated: count(&|one| one.standing == Standing::Updated && !has_halted(one)),
        failed: count(&|one| one.standing == Standing::Failed || has_halted(one)),
    };
    let now = text::timestamp(census.now);
    let absent = absent(&members, last).filter(|_| halt.is_none());
    let absence = absent.map(|one| {
        let old = last.absent.clone().filter(|old| old.node == one.peer.name);
        let (node, since) = (one.peer.name.clone(), now.clone());
        old.unwrap_or(Absence { node, since })
    });
    let missing = absent.zip(absence.as_ref());
    let missing = missing.map(|(one, absence)| explain_absence(one, absence, census));

    let (verdict, reason, message) = match (&upgrade.selector, halt, missing) {
        (Err(flaw), ..) => (Verdict::Stalled, word(Reason::InvalidSpec), flaw.clone()),
        (_, Some(lock), _) => explain_halt(lock, &members),
        (.., Some(lost @ (Verdict::Stalled, ..))) => lost,
        (.., missing) => explain_failure(&members)
            .or(missing)
            .unwrap_or_else(|| explain_progress(&members, nodes)),
    };
    let condition = |which: Verdict| {
        let status = if which == verdict { "True" } else { "False" };
        let old = last.condition(which).filter(|old| old.status == status);
        let since = old.map(|old| old.last_transition_time.clone());
        Condition {
            r#type: format!("{which:?}"),
            status: status.into(),
            reason: reason.clone(),
            message: text::excerpt(&message, MAX_MESSAGE),
            observed_generation: upgrade.generation,
            last_transition_time: since.filter(|time| !time.is_empty()).unwrap_or(now.clone()),
        }
    };
    Summary {
        observed_generation: upgrade.generation,
        nodes,
        conditions: Verdict::ALL.map(condition).into(),
        keeper: last.keeper.clone(),
        absent: absence,
    }
}

/// A node with a turn may never come back, and then somebody has to say so.
pub fn may_keep(node: &str, census: &Census) -> bool {
    let is_its = |lock: &Lock| lock.spec.node_name == node && turn::takes_room(lock);
    !census.locks.iter().any(is_its)
}

fn word(reason: Reason) -> String {
    format!("{reason:?}")
}

/// In the order of their names.
fn members<'a>(upgrade: &Upgrade, census: &Census<'a>) -> Vec<Member<'a>> {
    let accounts = census
        .accounts
        .iter()
        .filter(|one| one.upgrade_uid == upgrade.uid);
    let is_current = |one: &&Account| one.generation == upgrade.generation;
    // What `stable` means may change with no new generation.
    let target = match upgrade.spec.as_ref().map(|spec| &spec.version) {
        Ok(VersionRef::Exactly(version)) => Some(version.to_string()),
        _ => (accounts.clone().filter(is_current))
            .filter(|one| !one.target.is_empty())
            .max_by_key(|one| one.date)
            .map(|one| one.target.clone()),
    };
    let accounts: HashMap<_, _> = accounts.map(|one| (&one.node, one)).collect();
    let concerned = census.concerned.iter().map(|peer| (peer, false));
    let all = concerned.chain(census.selected.iter().map(|peer| (peer, true)));
    let mut by_name = BTreeMap::new();
    by_name.extend(all.map(|entry| (&entry.0.name, entry)));

    let member = |(peer, is_selected): (&'a Peer, bool)| {
        let last = accounts.get(&peer.name).copied();
        let has_left = |one: &&Account| one.reason == word(Reason::NotSelected);
        let account = last.filter(is_current).filter(|one| !has_left(one));
        let lock = turn_of(&peer.name, census);
        let is_for_this = lock.is_some_and(|lock| lock.spec.upgrade_uid == upgrade.uid);
        let standing = match account.and_then(|one| one.phase) {
            Some(Phase::Failed) => Standing::Failed,
            _ if is_for_this => Standing::HasTurn,
            Some(Phase::Completed) if account.map(|one| &one.target) == target.as_ref() => {
                Standing::Updated
            }
            Some(Phase::Skipped) => Standing::Skipped,
            _ if lock.is_some() => Standing::HasTurn,
            _ if account.is_some() => Standing::Waiting,
            _ => Standing::Unheard,
        };
        (is_selected || is_for_this || account.is_some()).then_some(Member {
            peer,
            account,
            phase: last.and_then(|one| one.phase),
            lock,
            standing,
        })
    };
    by_name.into_values().filter_map(member).collect()
}

fn turn_of<'a>(node: &str, census: &Census<'a>) -> Option<&'a Lock> {
    let own = census
        .locks
        .iter()
        .filter(|lock| lock.spec.node_name == node && !lock.spec.failed);
    own.min_by_key(|lock| lock.name == turn::CONTROL_PLANE)
}

impl Member<'_> {
    fn says(&self, reasons: &[Reason]) -> bool {
        let said = self.account.map(|account| &account.reason);
        reasons.iter().any(|reason| said == Some(&word(*reason)))
    }

    fn is_finished(&self) -> bool {
        matches!(self.standing, Standing::Updated | Standing::Skipped)
    }

    fn is_soaking(&self) -> bool {
        self.lock.is_some_and(|lock| lock.soak.is_some())
    }

    fn quote(&self, verdict: Verdict) -> Option<Finding> {
        let account = self.account?;
        let reason = Some(account.reason.as_str()).filter(|reason| !reason.is_empty());
        let message = format!("{}: {}", account.node, account.message);
        Some((verdict, reason.unwrap_or("Progressing").into(), message))
    }
}

/// Only the nodes read the catalog, so a failed lock counts once one of them has
/// shown that it still halts the present spec.
fn halt<'a>(upgrade: &Upgrade, census: &Census<'a>, members: &[Member]) -> Option<&'a Lock> {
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
                Some(Phase::Failed | Phase::Rebooting | Phase::Confirming | Phase::Soaking) => true,
                // It names no boot if a person has left an image that was completed.
                Some(Phase::Completed) => lock.boot.is_none(),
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

fn explain_halt(lock: &Lock, members: &[Member]) -> Finding {
    let node = &lock.spec.node_name;
    let holder = members
        .iter()
        .find(|one| one.peer.name == *node && one.standing == Standing::Failed);
    let reason = holder
        .and_then(|one| one.quote(Verdict::Stalled))
        .map(|(_, reason, _)| reason);
    let why = lock
        .spec
        .message
        .as_deref()
        .unwrap_or("the image has failed");
    let reason = reason.unwrap_or(word(Reason::RolloutHalted));
    (Verdict::Stalled, reason, format!("halted by {node}: {why}"))
}

fn explain_failure(members: &[Member]) -> Option<Finding> {
    let failed = members.iter().find(|one| one.standing == Standing::Failed);
    failed?.quote(Verdict::Stalled)
}

/// A node that has a turn and is not there, or the only kind that anyone still waits
/// for. It stays the same one while it can, so that its time runs out.
fn absent<'a>(members: &'a [Member<'a>], last: &Summary) -> Option<&'a Member<'a>> {
    use Reason::{ControlPlaneNotReady, NodesNotReady, VersionSkew};
    let open = || members.iter().filter(|one| !one.is_finished());
    let is_away = |one: &Member| !one.peer.is_ready || one.standing == Standing::Unheard;
    let nobody_moves = open()
        .all(|one| is_away(one) || one.says(&[NodesNotReady, ControlPlaneNotReady, VersionSkew]));
    let is_any_in_the_way = open().any(|one| one.says(&[NodesNotReady, ControlPlaneNotReady]));
    let is_absent = |one: &&Member| match one.standing {
        Standing::HasTurn => !one.peer.is_ready || one.phase == Some(Phase::Rebooting),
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

fn explain_absence(one: &Member, absence: &Absence, census: &Census) -> Finding {
    let (node, patience) = (&absence.node, census.patience.max(LEAST_PATIENCE));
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
    match waited.is_some_and(|waited| waited >= patience) {
        _ if one.is_soaking() => (Verdict::Stalled, "NodeLost".into(), message),
        true => (
            Verdict::Stalled,
            "NodeLost".into(),
            format!("{message}, for over {}", Span(patience)),
        ),
        false => (Verdict::Reconciling, "WaitingForNode".into(), message),
    }
}

fn explain_progress(members: &[Member], nodes: Counts) -> Finding {
    let going = |reason: &str, message| (Verdict::Reconciling, reason.into(), message);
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
        let why = skipped.and_then(|one| one.quote(Verdict::Ready));
        let why = why.map(|(.., why)| format!("; the rest skipped, such as {why}"));
        let message = format!("{} of {} nodes updated", nodes.updated, nodes.selected);
        // A misspelt selector must not pass for success.
        return match members.is_empty() {
            true => going("NoNodes", "the nodeSelector matches no node".into()),
            false => (
                Verdict::Ready,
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
        (_, Some(Phase::Completed)) => going(
            "Progressing",
            format!("{node} has yet to read the catalog again"),
        ),
        _ => (next.quote(Verdict::Reconciling)).unwrap_or_else(|| {
            going(
                "Progressing",
                format!("{node} has not reported on this spec"),
            )
        }),
    }
}
