//! What a node reports while it takes an action. This does no I/O.

use crate::boot::{self, Record, Requester, Situation, SlotState};
use crate::cluster::{
    Lock, Node, OWN_LABELS, PlanFields, ProgressPhase, ProgressStatus, Report, ReportMode, Upgrade,
    UpgradeEvent, VERSION_LABEL,
};
use crate::fault::{Cause, Reason};
use crate::release::{Kubernetes, Labels, Tag, UpgradePath, Version, VersionRef};
use crate::rollout::{
    Action, Call, Ending, Facts, Pass, control_plane, is_soaking, records, reverting, selection,
};

/// Returns the node's status during `action`, or `None` if the action is too brief to mention.
pub fn of(facts: &Facts, action: &Action) -> Option<ProgressStatus> {
    use ProgressPhase::{
        Confirming, Downloading, Draining, Pending, Soaking, Upgrading, Verifying,
    };
    let running = || facts.board.name_of(facts.running());
    let draining = || {
        let image = facts.board.records[facts.spare()].as_ref()?.name();
        Some(format!("draining {} for {image}", facts.node().ok()?.name))
    };
    // A node that leaves its image goes on reporting why, whatever it has to wait for.
    if reverting::is_reverting(facts)
        && let Some(mut failure) = reverting::failure(facts)
    {
        let detail = match action {
            Action::Wait { cause, .. } => Some(&cause.message),
            Action::AwaitPods { left, .. } => Some(left),
            Action::End(Ending::Failed(cause)) if cause.reason == Reason::DrainBlocked => {
                Some(&cause.message)
            }
            _ => None,
        };
        if detail.is_some() || *action == Action::Call(Call::Cordon) {
            failure
                .message
                .extend(detail.map(|detail| format!("; {detail}")));
            return Some(of_cause(facts, &failure));
        }
    }
    let (phase, message) = match action {
        Action::Stage(target) => (Downloading, format!("installing {target:?}")),
        Action::Wait { cause, .. } => return Some(of_cause(facts, cause)),
        Action::Preflight(upgrade) => {
            let version = upgrade.version;
            (
                Pending,
                format!("asking kubeadm whether it can upgrade to {version}"),
            )
        }
        Action::Verify(target) => (Verifying, format!("reading {target:?} again")),
        Action::Call(Call::Cordon) => (Draining, draining()?),
        Action::AwaitPods { left: message, .. } | Action::AwaitUpdatedNodes { message, .. } => {
            (Draining, format!("{}: {message}", draining()?))
        }
        Action::RunTrial => (Confirming, format!("checking the health of {}", running())),
        Action::Kubeadm(Some(upgrade)) => (
            Upgrading,
            format!("upgrading Kubernetes to {}", upgrade.version),
        ),
        Action::FinalCheck => (Confirming, format!("checking that {} works", running())),
        Action::Soak(soak) => {
            let mut message = format!("soaking {} for {}", running(), soak.length);
            message.extend(soak.start.is_canary.then_some(" as the canary"));
            (Soaking, message)
        }
        Action::Announce(ending) | Action::End(ending) => return Some(of_ending(facts, ending)),
        _ => return None,
    };
    Some(status(facts, phase, None, message))
}

fn of_ending(facts: &Facts, ending: &Ending) -> ProgressStatus {
    match ending {
        Ending::Fine(phase, reason, message) => status(facts, *phase, *reason, message.clone()),
        // The next boot reports the first part of this message again. The progress object then
        // keeps the whole, and with it what the environment had no room for.
        Ending::Failed(cause) if facts.board.situation() == Situation::RollingBack => {
            let Cause {
                reason,
                mut message,
                ..
            } = records::bad_image(&facts.board, facts.running());
            if message != cause.message && facts.board.failure_of(facts.running()).is_none() {
                message = format!("{message}. {cause}");
            }
            status(facts, ProgressPhase::Failed, Some(reason), message)
        }
        Ending::Failed(cause) => of_cause(facts, cause),
    }
}

/// A transient cause leaves the update pending, and any other fails it.
fn of_cause(facts: &Facts, cause: &Cause) -> ProgressStatus {
    let (phase, reason) = match cause.reason {
        Reason::Soaking => (ProgressPhase::Soaking, None),
        reason if reason.is_transient() => (ProgressPhase::Pending, Some(reason)),
        reason => (ProgressPhase::Failed, Some(reason)),
    };
    status(facts, phase, reason, cause.message.clone())
}

fn status(
    facts: &Facts,
    phase: ProgressPhase,
    reason: Option<Reason>,
    mut message: String,
) -> ProgressStatus {
    // The Node names the gates of its last update, which is the one that brought the running image
    // unless a person has changed that since.
    let is_of_update = matches!(phase, ProgressPhase::Soaking | ProgressPhase::Completed)
        && facts.board.requester_of(facts.running()) == Some(Requester::Cluster);
    let node = facts.node().ok().filter(|_| is_of_update);
    let skipped_gates = node.and_then(|node| node.skipped_gates.clone());
    message.extend(
        skipped_gates
            .iter()
            .map(|gates| format!("; these gates could not run: {gates}")),
    );
    ProgressStatus {
        skipped_gates,
        phase,
        reason,
        message,
        current_version: facts.board.running_version(),
        percent: (phase == ProgressPhase::Completed).then_some(100),
        planned: None,
    }
}

/// Returns the reports that the node sends with this `status`. Each OSUpgrade that does not apply
/// to the node gets a final report, and the report that carries `status` itself comes last.
pub fn reports(pass: &Pass, action: &Action, mut status: ProgressStatus) -> Vec<Report> {
    let facts = &pass.facts;
    if !facts.follows_cluster() {
        return Vec::new();
    }
    // From the arming on, the node reports to the OSUpgrade that it went down for.
    let is_coming_up = boot::required_step(&facts.board).is_some()
        || matches!(action, Action::Kubeadm(_) | Action::FinalCheck)
        || is_soaking(facts);
    let current = selection::current(facts).ok().filter(|_| !is_coming_up);
    let mut reports = Vec::new();
    if let (Some(current), Ok(labels), false) = (current, facts.labels(), facts.is_down()) {
        let all = facts.upgrades().unwrap_or_default().iter();
        let others = all.filter(|&upgrade| Some(upgrade) != current);
        reports.extend(others.map(|other| final_report(facts, &labels, other, current)));
    }

    let failure = facts.setbacks.failure.as_ref();
    let has_transient_fault = failure.is_some_and(|cause| cause.reason.is_transient());
    let mut mode = ReportMode::Always;
    let recipient = match current {
        Some(Some(upgrade)) => {
            let (plan, has_finished) = plan_fields(facts, upgrade);
            // Without its catalog the node cannot tell whether it has finished, but its last report
            // can.
            if has_transient_fault
                && plan.target_version.is_none()
                && was_idle_on_this_version(facts)
            {
                mode = ReportMode::UnlessEnded(upgrade.clone());
            }
            status.planned = Some(plan);
            // A transient fault does not undo that the node has finished.
            Some(upgrade.tag).filter(|_| !(has_transient_fault && has_finished))
        }
        Some(None) if !facts.is_down() => None,
        // A trial that only waits for the apiserver is still `Confirming`.
        _ if has_transient_fault => {
            let was_going_down = pass.may_hold_something() && !is_coming_up;
            pass.opened_progress().filter(|_| was_going_down)
        }
        _ if is_coming_up || facts.is_down() => upgrade_on_record(facts),
        _ => pass.opened_progress(),
    };
    reports.extend(recipient.map(|upgrade| Report {
        upgrade,
        status,
        mode,
    }));
    reports
}

/// Whether the node has ended an earlier pass on the version that it runs, and still works.
fn was_idle_on_this_version(facts: &Facts) -> bool {
    let label = facts.board.running_version().map(|it| it.as_label());
    let is_labelled =
        |node: &Node| label.is_some() && node.labels.get(VERSION_LABEL) == label.as_ref();
    !facts.is_down() && facts.node().is_ok_and(is_labelled)
}

/// Returns the Event that the OSUpgrade gets as the node takes `action`, if that is about a halt or
/// a blocked drain.
pub fn upgrade_event(facts: &Facts, action: &Action) -> Option<UpgradeEvent> {
    let name = &facts.node().ok()?.name;
    let blocked =
        |why: &str| Reason::DrainBlocked.cause(format!("the drain of {name} is blocked: {why}"));
    let current = || selection::current(facts).ok()?;
    let (upgrade, cause) = match action {
        Action::Call(Call::StoreLock(lock)) | Action::TryCall(Call::StoreLock(lock)) => {
            let is_halt_already = |old: &Lock| old.name == lock.name && old.spec.failed;
            if !lock.spec.failed || facts.locks().ok()?.iter().any(is_halt_already) {
                return None;
            }
            let upgrade = facts
                .upgrades()
                .ok()?
                .iter()
                .find(|it| it.uid == lock.spec.upgrade_uid);
            let why = lock.spec.message.as_deref()?;
            (
                upgrade?,
                Reason::RolloutHalted.cause(format!("halted by {name}: {why}")),
            )
        }
        Action::AwaitPods {
            left,
            is_blocked: true,
            ..
        } => (current()?, blocked(left)),
        Action::Fail(cause) if cause.reason == Reason::DrainBlocked => {
            (current()?, blocked(&cause.message))
        }
        _ => return None,
    };
    Some(UpgradeEvent {
        upgrade: upgrade.as_owner(),
        cause,
    })
}

/// Returns the status fields about the node's upgrade path, and whether the node is at its end.
fn plan_fields(facts: &Facts, upgrade: &Upgrade) -> (PlanFields, bool) {
    let mut fields = PlanFields {
        source_generation: upgrade.generation,
        ..PlanFields::default()
    };
    let Ok(resolved) = selection::resolve(facts, upgrade) else {
        return (fields, false);
    };
    if let UpgradePath::Images(path) = &resolved.path {
        fields.planned_path = Some(path.iter().map(|image| image.version.clone()).collect());
    }
    let has_finished = fields.planned_path.is_none()
        && !facts.is_down()
        && !resolved
            .kubernetes
            .is_some_and(|it| awaits_kubeadm(facts, it));
    fields.target_images = Some(format!("{} {}", resolved.version, resolved.images));
    fields.target_version = Some(resolved.version);
    (fields, has_finished)
}

/// Returns the version that the node is asked to run, as far as it knows.
pub fn target_version(facts: &Facts) -> Option<Version> {
    let upgrade = selection::current(facts).ok()??;
    Some(selection::resolve(facts, upgrade).ok()?.version)
}

/// Whether kubeadm has yet to run, here or on the control plane, for an image of this `version`.
fn awaits_kubeadm(facts: &Facts, version: Kubernetes) -> bool {
    control_plane::is_kubeadm_deferred(facts)
        || matches!(control_plane::blocking_version(facts, version), Ok(Some(_)))
}

/// Returns the OSUpgrade whose image the board is busy with, as the slot records name it. A soak
/// may be for a later OSUpgrade than the one that brought the image, and its lock names that.
fn upgrade_on_record(facts: &Facts) -> Option<Tag> {
    let board = &facts.board;
    let is_its_soak = |lock: &&Lock| {
        lock.soak.is_some()
            && board
                .running_record()
                .is_some_and(|it| records::is_for(lock, it))
    };
    if board.situation() == Situation::Settled
        && let Some(lock) = facts.own_locks().into_iter().flatten().find(is_its_soak)
    {
        return Some(Tag::of(&lock.spec.upgrade_uid));
    }
    let is_busy_with_running = |record: &&Record| {
        record.why.is_some() || matches!(board.situation(), Situation::Settled | Situation::Trial)
    };
    let spare = board.records[facts.spare()].as_ref();
    let armed = spare.filter(|record| record.state == SlotState::Trial);
    let armed = armed.filter(|_| board.situation() != Situation::RollingBack);
    let record = armed.or(board.running_record().filter(is_busy_with_running))?;
    record
        .upgrade
        .filter(|_| record.by != Some(Requester::Rollback))
}

/// Returns the final report to an `upgrade` that does not apply to this node, or no longer does.
fn final_report(
    facts: &Facts,
    labels: &Labels,
    upgrade: &Upgrade,
    current: Option<&Upgrade>,
) -> Report {
    use ProgressPhase::{Completed, Failed, Skipped};
    let selector = upgrade.selector.as_ref().ok();
    let is_selected = selector.is_some_and(|selector| selector.matches(labels));
    let is_from_upgrade = |record: &&Record| record.upgrade == Some(upgrade.tag);
    let is_the_wanted_version = |record: &Record| {
        upgrade.spec.as_ref().is_ok_and(|spec| match &spec.version {
            VersionRef::Exactly(version) => record.version.as_ref() == Some(version),
            VersionRef::Stable => !is_selected,
        })
    };
    // Finishing the update may be what took the node out of the selector, through slotup's labels.
    let running = facts.board.running_record().filter(is_from_upgrade);
    let has_finished = running.is_some_and(|record| {
        selector.is_some_and(|selector| selector.without(&OWN_LABELS).matches(labels))
            && !record
                .kubernetes_inside()
                .is_some_and(|it| awaits_kubeadm(facts, it))
            && is_the_wanted_version(record)
    });
    let record = facts.board.records.0.iter().flatten().find(is_from_upgrade);
    let (phase, reason, message) = match (record.and_then(|record| record.why.as_ref()), current) {
        _ if has_finished => {
            let name = facts.board.name_of(facts.running());
            (Completed, None, format!("installed {name}"))
        }
        (Some(why), _) => (Failed, Some(why.reason()), why.explain()),
        (None, Some(newer)) if is_selected => {
            let message = format!("OSUpgrade {} is newer", newer.name);
            (Skipped, Some(Reason::Superseded), message)
        }
        (None, _) => {
            let message = "the OSUpgrade no longer selects this node".into();
            (Skipped, Some(Reason::NotSelected), message)
        }
    };
    let mut status = status(facts, phase, reason, message);
    status.planned = Some(PlanFields {
        target_version: status.current_version.clone().filter(|_| has_finished),
        target_images: None,
        planned_path: None,
        source_generation: upgrade.generation,
    });
    Report {
        upgrade: upgrade.tag,
        status,
        mode: match is_selected {
            true => ReportMode::UnlessEnded(upgrade.clone()),
            false => ReportMode::IfBegun(upgrade.clone()),
        },
    }
}
