//! The status of an OSUpgrade, from what its nodes say and hold.
//!
//! - `members`: where each node stands; `causes`: which of them the status names, and how

mod causes;
mod members;

use std::time::{Duration, SystemTime};

use self::causes::{
    absent, explain_absence, explain_failure, explain_halt, explain_progress, halt,
};
use self::members::{Member, Standing, members};
use super::turn;
use crate::cluster::{
    Absence, Condition, Counts, Lock, OWN_LABELS, Peer, PeerStatus, Peers, RolloutState, Summary,
    Upgrade,
};
use crate::fault::Reason;
use crate::text;

const MAX_MESSAGE: usize = 1024;

/// All that a summary rests on.
pub struct Census<'a> {
    /// The two lists that [`peers`] names.
    pub selected: &'a [Peer],
    pub concerned: &'a [Peer],
    pub locks: &'a [Lock],
    pub accounts: &'a [PeerStatus],
    /// By the apiserver's clock.
    pub now: SystemTime,
    /// How long a node may be absent before the rollout has stalled.
    pub timeout: Duration,
}

/// The nodes that `upgrade` selects, and those that it would but for slotup's own
/// labels, by which a node may leave it in finishing.
pub fn peers(upgrade: &Upgrade) -> [Peers; 2] {
    let selector = upgrade.selector.clone().unwrap_or_default();
    [selector.clone(), selector.without(&OWN_LABELS)].map(Peers::selected_by)
}

/// A verdict, its reason and its message.
type Finding = (RolloutState, String, String);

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
        (Err(flaw), ..) => (
            RolloutState::Stalled,
            word(Reason::InvalidSpec),
            flaw.clone(),
        ),
        (_, Some(lock), _) => explain_halt(lock, &members),
        (.., Some(lost @ (RolloutState::Stalled, ..))) => lost,
        (.., missing) => explain_failure(&members)
            .or(missing)
            .unwrap_or_else(|| explain_progress(&members, nodes)),
    };
    let condition = |which: RolloutState| {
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
        conditions: RolloutState::ALL.map(condition).into(),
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
