//! What the node says while it takes an action.

use super::action::{Action, Call, Rest};
use super::{Facts, come_up, holdings, kubeadm, soak, target};
use crate::boot::{self, Record, Requester, Situation, SlotState};
use crate::cluster::{
    Mode, OWN_LABELS, PlanFields, ProgressPhase, ProgressStatus, Report, Upgrade,
};
use crate::fault::{Cause, Reason};
use crate::release::{Kubernetes, Labels, Tag, UpgradePath, Version, VersionRef};

/// `None` for an action that is too brief to mention.
pub fn of(facts: &Facts, action: &Action) -> Option<ProgressStatus> {
    let running = || facts.board.name_of(facts.running());
    let draining = || {
        let image = facts.board.records[facts.spare()].as_ref()?.name();
        Some(format!("draining {} for {image}", facts.node().ok()?.name))
    };
    let (phase, reason, message) = match action {
        Action::Stage(target) => (
            ProgressPhase::Downloading,
            None,
            format!("installing {target:?}"),
        ),
        Action::Verify(target) => (
            ProgressPhase::Verifying,
            None,
            format!("reading {target:?} again"),
        ),
        Action::Wait { cause, .. } => explain(cause),
        Action::Call(Call::Cordon) => (ProgressPhase::Draining, None, draining()?),
        Action::AwaitPods(left) => (
            ProgressPhase::Draining,
            None,
            format!("{}: {left}", draining()?),
        ),
        Action::Judge => (
            ProgressPhase::Confirming,
            None,
            format!("checking the health of {}", running()),
        ),
        Action::Check => (
            ProgressPhase::Confirming,
            None,
            format!("checking that {} works", running()),
        ),
        Action::Soak(soak) => {
            let role = if soak.start.is_canary {
                " as the canary"
            } else {
                ""
            };
            (
                ProgressPhase::Soaking,
                None,
                format!("soaking {} for {}{role}", running(), soak.length),
            )
        }
        Action::Preflight(upgrade) => (
            ProgressPhase::Pending,
            None,
            format!(
                "asking kubeadm whether it can upgrade to {}",
                upgrade.version
            ),
        ),
        Action::Kubeadm(upgrade) => (
            ProgressPhase::Upgrading,
            None,
            format!("upgrading Kubernetes to {}", (*upgrade)?.version),
        ),
        Action::Announce(rest) | Action::Rest(rest) => match rest {
            Rest::Fine(phase, reason, message) => (*phase, *reason, message.clone()),
            // The next boot's report begins alike, and so keeps what the environment had no room for.
            Rest::Failed(cause) if facts.board.situation() == Situation::RollingBack => {
                let mut message = come_up::condemned(&facts.board, facts.running()).message;
                if message != cause.message && facts.board.failure_of(facts.running()).is_none() {
                    message = format!("{message}. {cause}");
                }
                (ProgressPhase::Failed, Some(Reason::RolledBack), message)
            }
            Rest::Failed(cause) => explain(cause),
        },
        _ => return None,
    };
    Some(status(facts, phase, reason, message))
}

/// A passing fault leaves the update pending; any other fails it.
fn explain(cause: &Cause) -> (ProgressPhase, Option<Reason>, String) {
    let phase = match cause.reason {
        Reason::Soaking => return (ProgressPhase::Soaking, None, cause.message.clone()),
        reason if reason.is_transient() => ProgressPhase::Pending,
        _ => ProgressPhase::Failed,
    };
    (phase, Some(cause.reason), cause.message.clone())
}

fn status(
    facts: &Facts,
    phase: ProgressPhase,
    reason: Option<Reason>,
    message: String,
) -> ProgressStatus {
    ProgressStatus {
        phase,
        reason,
        message,
        current_version: facts.board.running_version(),
        percent: (phase == ProgressPhase::Completed).then_some(100),
        planned: None,
    }
}

/// The reports that `status` makes. The one that says `status` itself comes last.
pub fn reports(facts: &Facts, action: &Action, mut status: ProgressStatus) -> Vec<Report> {
    if !facts.takes_turns() {
        return Vec::new();
    }
    let is_coming_up = boot::due(&facts.board).is_some()
        || matches!(action, Action::Kubeadm(_) | Action::Check)
        || soak::is_under_way(facts);
    let labels = target::labels(facts).ok().filter(|_| !is_coming_up);
    let counting = labels
        .as_ref()
        .and_then(|labels| target::newest_selecting(facts, labels).ok());
    let mut reports = Vec::new();
    if let Some((labels, counting)) = labels.zip(counting).filter(|_| !holdings::is_down(facts)) {
        let others = facts
            .upgrades()
            .unwrap_or_default()
            .iter()
            .filter(|&u| Some(u) != counting);
        reports.extend(others.map(|other| last_word(facts, &labels, other, counting)));
    }

    let is_transient = facts
        .memory
        .failure
        .as_ref()
        .is_some_and(|f| f.reason.is_transient());
    let upgrade = match counting {
        Some(Some(upgrade)) => {
            let planned = target::plan(facts, upgrade).ok();
            let path = planned.as_ref().map(|planned| match &planned.plan {
                UpgradePath::Images(path) => {
                    Some(path.iter().map(|image| image.version.clone()).collect())
                }
                _ => None,
            });
            // A passing fault does not undo that the node has finished.
            let has_finished = matches!(path, Some(None))
                && !holdings::is_down(facts)
                && !planned
                    .as_ref()
                    .and_then(|planned| planned.kubernetes)
                    .is_some_and(|inside| has_mismatch(facts, inside));
            status.planned = Some(PlanFields {
                target_version: planned.map(|planned| planned.version),
                planned_path: path.flatten(),
                source_generation: upgrade.generation,
            });
            Some(upgrade.tag).filter(|_| !(is_transient && has_finished))
        }
        Some(None) if !holdings::is_down(facts) => None,
        // A trial that is merely waiting is still `Confirming`.
        _ if is_transient => facts
            .memory
            .progress
            .filter(|_| facts.memory.may_hold && !is_coming_up),
        _ if is_coming_up || holdings::is_down(facts) => asker(facts),
        _ => facts.memory.progress,
    };
    reports.extend(upgrade.map(|upgrade| Report {
        upgrade,
        status,
        mode: Mode::Always,
    }));
    reports
}

/// The version that is asked for, as far as the node knows.
pub fn target_version(facts: &Facts) -> Option<Version> {
    let upgrade = target::newest_selecting(facts, &target::labels(facts).ok()?).ok()??;
    Some(target::plan(facts, upgrade).ok()?.version)
}

fn has_mismatch(facts: &Facts, version: Kubernetes) -> bool {
    kubeadm::is_deferred(facts) || matches!(kubeadm::mismatch(facts, version), Ok(Some(_)))
}

/// The OSUpgrade whose image the board is busy with. This needs no apiserver.
fn asker(facts: &Facts) -> Option<Tag> {
    let board = &facts.board;
    let is_busy_with_running = |record: &&Record| {
        record.why.is_some() || matches!(board.situation(), Situation::Settled | Situation::Trial)
    };
    let armed = board.records[facts.spare()]
        .as_ref()
        .filter(|record| record.state == SlotState::Trial);
    let record = armed.or(board.running_record().filter(is_busy_with_running))?;
    record
        .upgrade
        .filter(|_| record.by != Some(Requester::Rollback))
}

/// Gives an end to the status of an OSUpgrade that does not count for this node.
fn last_word(
    facts: &Facts,
    labels: &Labels,
    upgrade: &Upgrade,
    counting: Option<&Upgrade>,
) -> Report {
    let selector = upgrade.selector.as_ref().ok();
    let is_selected = selector.is_some_and(|selector| selector.matches(labels));
    let is_its = |record: &&Record| record.upgrade == Some(upgrade.tag);
    let record = facts.board.records.0.iter().flatten().find(is_its);
    // To finish may be what took the node out of the selector.
    let has_finished = facts
        .board
        .running_record()
        .filter(is_its)
        .is_some_and(|record| {
            selector.is_some_and(|selector| selector.without(&OWN_LABELS).matches(labels))
                && !record
                    .kubernetes_inside()
                    .is_some_and(|version| has_mismatch(facts, version))
                && upgrade.spec.as_ref().is_ok_and(|spec| match &spec.version {
                    VersionRef::Exactly(version) => record.version.as_ref() == Some(version),
                    VersionRef::Stable => !is_selected,
                })
        });
    let (phase, reason, message) = match (record.and_then(|record| record.why.as_ref()), counting) {
        _ if has_finished => (
            ProgressPhase::Completed,
            None,
            format!("installed {}", facts.board.name_of(facts.running())),
        ),
        (Some(why), _) => (ProgressPhase::Failed, Some(why.reason()), why.explain()),
        (None, Some(newer)) if is_selected => (
            ProgressPhase::Skipped,
            Some(Reason::Superseded),
            format!("OSUpgrade {} is newer", newer.name),
        ),
        (None, _) => {
            let message = "the OSUpgrade no longer selects this node".into();
            (ProgressPhase::Skipped, Some(Reason::NotSelected), message)
        }
    };
    let mut status = status(facts, phase, reason, message);
    status.planned = Some(PlanFields {
        target_version: status.current_version.clone().filter(|_| has_finished),
        planned_path: None,
        source_generation: upgrade.generation,
    });
    Report {
        upgrade: upgrade.tag,
        status,
        mode: match is_selected {
            true => Mode::UnlessEnded(upgrade.clone()),
            false => Mode::IfBegun(upgrade.clone()),
        },
    }
}
