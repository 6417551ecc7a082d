//! Works out the status of an OSUpgrade from what its nodes report and hold. This does no I/O.
//!
//! `members` finds out where each node stands, and `causes` chooses the one node that the status
//! names.

mod causes;
mod members;

use self::causes::{
    Explanation, absent_member, explain_absence, explain_failure, explain_halt, explain_progress,
    halting_lock,
};
pub use self::members::Census;
use self::members::{Member, Standing, members};
use crate::cluster::{Absence, Condition, Counts, RolloutState, Summary, Upgrade};
use crate::fault::Reason;
use crate::text;

/// The CRD allows a condition's message to be this long.
const MAX_MESSAGE: usize = 1024;

/// Returns the status of `upgrade`. The leader, and the times of all that has not changed, are
/// taken over from the `last` status.
pub fn of(upgrade: &Upgrade, census: &Census, last: &Summary) -> Summary {
    let members = members(upgrade, census);
    let halt = halting_lock(upgrade, census, &members);
    let count = |is_so: &dyn Fn(&Member) -> bool| members.iter().filter(|one| is_so(one)).count();
    let has_halted = |one: &Member| halt.is_some_and(|lock| lock.spec.node_name == one.peer.name);
    let nodes = Counts {
        selected: members.len(),
        updated: count(&|one| one.standing == Standing::Updated && !has_halted(one)),
        failed: count(&|one| one.standing == Standing::Failed || has_halted(one)),
    };
    let now = text::timestamp(census.now);
    let absent = absent_member(&members, last).filter(|_| halt.is_none());
    let absence = absent.map(|one| {
        let old = last.absent.clone().filter(|old| old.node == one.peer.name);
        let (node, since) = (one.peer.name.clone(), now.clone());
        old.unwrap_or(Absence { node, since })
    });
    let missing = absent.zip(absence.as_ref());
    let missing = missing.map(|(one, absence)| explain_absence(one, absence, census));

    let explanation = match (upgrade.selector_problem(), halt, missing) {
        (Some(problem), ..) => Explanation::stalled(Reason::InvalidSpec, problem),
        (_, Some(lock), _) => explain_halt(lock, &members),
        (.., Some(lost)) if lost.state == RolloutState::Stalled => lost,
        (.., missing) => explain_failure(&members)
            .or(missing)
            .unwrap_or_else(|| explain_progress(&members, nodes)),
    };
    let condition = |state: RolloutState| {
        let status = if state == explanation.state {
            "True"
        } else {
            "False"
        };
        let old = last.condition(state).filter(|old| old.status == status);
        let since = old.map(|old| old.last_transition_time.clone());
        Condition {
            r#type: format!("{state:?}"),
            status: status.into(),
            reason: explanation.reason.clone(),
            message: text::excerpt(&explanation.message, MAX_MESSAGE),
            observed_generation: upgrade.generation,
            last_transition_time: since.filter(|time| !time.is_empty()).unwrap_or(now.clone()),
        }
    };
    Summary {
        observed_generation: upgrade.generation,
        nodes,
        conditions: RolloutState::ALL.map(condition).into(),
        leader: last.leader.clone(),
        absent: absence,
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use serde_json::json;

    use super::*;
    use crate::cluster::{Lock, Node, Peer, PeerStatus, ProgressPhase};

    #[test]
    fn a_control_plane_that_goes_back_halts_the_rollout_even_if_its_last_report_is_completed() {
        let upgrade = json!({"metadata": {"name": "december", "uid": "december"}});
        let mut locks = [Lock::default(), Lock::default()];
        locks[0].name = Lock::CONTROL_PLANE.into();
        (locks[1].spec.upgrade_uid, locks[1].spec.failed) = ("december".into(), true);
        let completed = PeerStatus {
            upgrade_uid: "december".into(),
            phase: Some(ProgressPhase::Completed),
            ..PeerStatus::default()
        };
        let census = Census {
            selected: &[Peer::from(&Node::default())],
            concerned: &[],
            locks: &locks,
            statuses: &[completed],
            now: SystemTime::UNIX_EPOCH,
            timeout: Duration::ZERO,
        };
        let upgrade = serde_json::from_value(upgrade).unwrap();
        let summary = of(&upgrade, &census, &Summary::default());
        assert_eq!(summary.state(), Some(RolloutState::Stalled));
    }

    #[test]
    fn the_halting_node_is_the_one_whose_failed_lock_is_for_the_next_image() {
        let failed = |node: &str, version: &str| {
            let mut lock = Lock::default();
            (lock.spec.node_name, lock.spec.version) = (node.into(), version.into());
            lock.spec.failed = true;
            lock
        };
        let upgrade = json!({"metadata": {"name": "december", "uid": "december"}});
        let waiting = PeerStatus {
            upgrade_uid: "december".into(),
            phase: Some(ProgressPhase::Pending),
            reason: "RolloutHalted".into(),
            next: "v1.34.3".parse().ok(),
            ..PeerStatus::default()
        };
        let census = Census {
            selected: &[Peer::from(&Node::default())],
            concerned: &[],
            locks: &[failed("first", "v1.33.4"), failed("second", "v1.34.3")],
            statuses: &[waiting],
            now: SystemTime::UNIX_EPOCH,
            timeout: Duration::ZERO,
        };
        let summary = of(
            &serde_json::from_value(upgrade).unwrap(),
            &census,
            &Summary::default(),
        );
        assert_eq!(summary.state(), Some(RolloutState::Stalled));
        assert!(
            summary.conditions[0]
                .message
                .starts_with("halted by second:")
        );
    }
}
