//! Idle: the node looks for an update to make.
//!
//! It finds the OSUpgrade that applies to it, and looks that up in the catalog. If there is nothing
//! to do, or nothing may be done, the pass ends here. Otherwise the phase finishes with an
//! [`Update`], and `staging` is next.

use super::soaking;
use crate::boot::{self, Record, Situation, SlotStep};
use crate::cluster::{ProgressPhase, VERSION_LABEL};
use crate::fault::{Cause, Reason};
use crate::release::{CatalogEntry, Kubernetes, Tag, UpgradePath, Version};
use crate::rollout::action::{Action, Call, Change, Ending};
use crate::rollout::fact::{Known, Subject};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::selection::{self, Resolved};
use crate::rollout::step::{Step, need};
use crate::rollout::update::{self, Update, Work};
use crate::rollout::{control_plane, labels, records};

/// What this phase remembers in a pass.
#[derive(Clone, Default, Hash)]
pub struct State {
    /// The OSUpgrade whose progress object the node has opened, and so can report to.
    pub opened_progress: Option<Tag>,
}

impl State {
    pub fn note(&mut self, action: &Action, outcome: &Outcome) {
        if let Action::Call(Call::Read(Subject::Progress(upgrade))) = action
            && outcome.is_success()
        {
            self.opened_progress = Some(upgrade.tag);
        }
    }
}

/// Finishes with the update to make, or ends the pass.
pub fn step<'a>(facts: &'a Facts, state: &State) -> Step<Update<'a>> {
    let Some(upgrade) = need!(selection::current(facts)) else {
        return end_unselected(facts);
    };
    if facts.follows_cluster() && state.opened_progress != Some(upgrade.tag) {
        return Step::Read(Subject::Progress(upgrade.clone().into()));
    }
    let resolved = need!(selection::resolve(facts, upgrade));
    if let Some(failure) = need!(failed_soak(facts, &resolved)) {
        return Step::end(Ending::Failed(failure));
    }
    let work = match need!(unfinished_kubernetes(facts, &resolved)) {
        Some(version) => choose_kubeadm(facts, &resolved, version),
        None => labels::set_kubernetes(facts, resolved.kubernetes)
            .then(|()| choose_image(facts, &resolved)),
    };
    work.then(|work| unless_stopped(facts, Update { resolved, work }))
}

fn end_unselected<T>(facts: &Facts) -> Step<T> {
    labels::set_kubernetes(facts, None).then(|()| {
        // A node can leave a selector by finishing its update. Its last report to that OSUpgrade
        // depends on the control plane's version, so that is read here.
        if let Some(version) = control_plane::installed_by_cluster(facts) {
            need!(control_plane::blocking_version(facts, version));
        }
        skip(None, "no OSUpgrade selects this node".into())
    })
}

/// Returns the failure of the running image's soak. Only an image from another OSUpgrade takes the
/// node past that failure.
fn failed_soak(facts: &Facts, resolved: &Resolved) -> Known<Option<Cause>> {
    let failure = soaking::failure(facts)?.filter(|(lock, _)| {
        let is_same_upgrade = lock.spec.upgrade_uid == resolved.upgrade.uid;
        !lock.is_still_down && (is_same_upgrade || resolved.path == UpgradePath::Reached)
    });
    Ok(failure.map(|(_, cause)| cause))
}

/// Returns the running image's Kubernetes version, if kubeadm has work left for it that comes before
/// any new image. That happens when a node came by its image without an update, as by `install`.
fn unfinished_kubernetes(facts: &Facts, resolved: &Resolved) -> Known<Option<Kubernetes>> {
    let Some(version) = resolved.kubernetes else {
        return Ok(None);
    };
    let is_deferred = control_plane::is_kubeadm_deferred(facts);
    let leaves_minor =
        |next: &CatalogEntry| next.kubernetes().is_some_and(|it| it.minor > version.minor);
    let comes_first = match &resolved.path {
        // kubeadm cannot skip a minor, so the control plane has to reach this one before the next.
        UpgradePath::Images(path) if leaves_minor(&path[0]) => {
            is_deferred
                || control_plane::blocking_version(facts, version)?
                    .is_some_and(|it| it.minor < version.minor)
        }
        path => *path == UpgradePath::Reached,
    };
    if !comes_first
        || facts.board.is_kubeadm_due()
        || control_plane::config(facts)?.is_none() && !is_deferred
    {
        return Ok(None);
    }
    // kubeadm gives the kubelet its configuration, which an admin may have corrected since the
    // final check failed. A new `retryNonce` says so.
    let nonce = facts.board.running_record().and_then(|record| record.nonce);
    let is_retry = facts.setup.has_kubeadm
        && matches!(facts.findings.health, Some(Err(_)))
        && nonce != Some(resolved.spec.nonce());
    let is_mismatched = mismatch_to_repair(facts, version)?.is_some();
    Ok((is_mismatched || is_retry || is_deferred).then_some(version))
}

/// Returns the control plane's version if it does not fit `version`, unless this node does not work.
fn mismatch_to_repair(facts: &Facts, version: Kubernetes) -> Known<Option<Kubernetes>> {
    let runs = control_plane::blocking_version(facts, version)?;
    Ok(runs.filter(|_| facts.findings.problem().is_none()))
}

/// Chooses to run kubeadm for the running image, unless that is not this node's job or cannot help.
fn choose_kubeadm(facts: &Facts, resolved: &Resolved, version: Kubernetes) -> Step<Work> {
    let request = update::record_of_running_image(facts, resolved).into();
    let run_kubeadm = Step::Finished(Work::Kubeadm { request, version });
    let Some(runs) = need!(mismatch_to_repair(facts, version)) else {
        return run_kubeadm;
    };
    let name = facts.board.name_of(facts.running());
    let message = format!("{name} holds Kubernetes {version}, but the control plane runs {runs}");
    if !need!(facts.node()).is_control_plane() {
        return control_plane::wait_for_upgrade(message);
    }
    let may_downgrade = resolved.spec.allow_downgrade && runs.minor == version.minor;
    labels::set_kubernetes(facts, Some(runs)).then(|()| {
        if runs > version && !may_downgrade {
            let rule = "; it goes back only within a minor, and with allowDowngrade";
            skip(Some(Reason::AlreadyNewer), message + rule)
        } else if !facts.setup.has_kubeadm {
            let lack = ", and this node has no kubeadm (cluster.kubeadm)";
            control_plane::wait_for_upgrade(message + lack)
        } else if facts.findings.kubeadm.is_some() {
            let hint = ", though kubeadm has succeeded; see cluster.kubeadmArgs";
            Step::fail(Reason::KubeadmFailed, message + hint)
        } else {
            run_kubeadm
        }
    })
}

/// Chooses the next image on the upgrade path, or ends the pass if there is none to install.
fn choose_image(facts: &Facts, resolved: &Resolved) -> Step<Work> {
    let running = facts.board.running_version().map(|it| it.to_string());
    let (running, version) = (running.unwrap_or_default(), &resolved.version);
    let path = match &resolved.path {
        UpgradePath::Images(path) => path,
        UpgradePath::AlreadyNewer => return end_already_newer(facts, &running, version),
        UpgradePath::Reached => {
            let message = format!("up to date: running {running}");
            return Step::end(Ending::Fine(ProgressPhase::Completed, None, message));
        }
    };
    if let Some(rival) = need!(selection::rival(facts, resolved, path)) {
        let message = format!(
            "staying on {running}: at {version} OSUpgrade {} would select this node, and undo that",
            rival.name
        );
        return skip(Some(Reason::Superseded), message);
    }
    let target = match update::first_image(facts, resolved, path) {
        Ok(target) => Box::new(target),
        Err(error) => return Step::Do(Action::Fail(error.into())),
    };
    // kubeadm cannot skip a minor, so an image whose kubeadm has failed is replaced only within it.
    let minor = |record: &Record| record.kubernetes_inside().map(|version| version.minor);
    if let Some(Err(failure)) = &facts.findings.kubeadm
        && facts.board.running_record().map(minor) != Some(minor(&target.request))
    {
        return Step::Do(Action::Fail(failure.clone()));
    }
    match boot::next_step_towards(&target.request, &facts.board, target.slot) {
        SlotStep::NoteNonce => Step::Do(Action::Record(Change::NoteNonce(target))),
        SlotStep::KnownBad => Step::end(Ending::Failed(records::bad_image(
            &facts.board,
            target.slot,
        ))),
        _ => Step::Finished(Work::Install(target)),
    }
}

fn end_already_newer<T>(facts: &Facts, running: &str, wanted: &Version) -> Step<T> {
    let mut message = format!("{running} is newer than {wanted}, and allowDowngrade is not set");
    let (os, record) = (&facts.board.boot.os, facts.board.running_record());
    let is_from_version_id = os.lacks_image_version && record.is_none_or(|it| it.digest.is_none());
    if let Some(version_id) = os.version.as_ref().filter(|_| is_from_version_id) {
        message += "; that is VERSION_ID of /etc/os-release, so if it is the distribution's, give \
                    the image an IMAGE_VERSION there";
        // Buildroot's own 2026.02 is such a version. To skip the node would count it as finished.
        if !version_id.is_semantic() && wanted.kubernetes().is_some() {
            return Step::end(Ending::Failed(Reason::UnknownVersion.cause(message)));
        }
    }
    skip(Some(Reason::AlreadyNewer), message)
}

/// Ends the pass if the OSUpgrade is paused or the board is on hold.
fn unless_stopped<'a>(facts: &Facts, update: Update<'a>) -> Step<Update<'a>> {
    if update.resolved.spec.paused {
        let message = "the OSUpgrade is paused".into();
        Step::end(Ending::Fine(
            ProgressPhase::Pending,
            Some(Reason::Paused),
            message,
        ))
    } else if facts.board.hold {
        Step::end(Ending::held())
    } else {
        Step::Finished(update)
    }
}

fn skip<T>(reason: Option<Reason>, message: String) -> Step<T> {
    Step::end(Ending::Fine(ProgressPhase::Skipped, reason, message))
}

/// Ends the pass on a board that a person has armed, rolled back, or booted in some other way.
pub fn leave_to_the_console(facts: &Facts) -> Action {
    let situation = facts.board.describe();
    Action::End(match facts.board.situation() {
        Situation::Rescue | Situation::Unconfirmed => {
            Ending::Failed(Reason::Error.cause(situation))
        }
        _ => Ending::Fine(
            ProgressPhase::Pending,
            None,
            format!("changing nothing: {situation}"),
        ),
    })
}

/// Adds what has to happen before a pass ends with `action`. A node that does not work reports that
/// problem, since no corrected image is on offer. Any other node updates its version label.
pub fn conclude(facts: &Facts, action: Action) -> Action {
    match (&action, facts.findings.problem()) {
        (Action::End(_) | Action::Fail(_), Some(problem)) => Action::Fail(problem.clone()),
        (Action::End(ending), None) => label_version(facts, ending).action().unwrap_or(action),
        _ => action,
    }
}

/// Labels a node that has finished, and corrects a label that is no longer true. A node in the
/// middle of its upgrade path keeps its old label, or a selector on that label would lose it.
fn label_version(facts: &Facts, ending: &Ending) -> Step {
    let is_due = match ending {
        Ending::Fine(ProgressPhase::Completed, ..) => true,
        Ending::Fine(ProgressPhase::Pending, ..) => false,
        _ => facts
            .node()
            .is_ok_and(|node| node.labels.contains_key(VERSION_LABEL)),
    };
    match facts.board.running_version().filter(|_| is_due) {
        Some(version) => labels::set(facts, vec![(VERSION_LABEL, Some(version.as_label()))]),
        None => Step::Finished(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::rollout::Phase;
    use crate::rollout::examples::Example;

    #[test]
    fn a_node_that_runs_the_wanted_version_labels_itself_and_is_completed() {
        let mut example = Example::worker().with_spec(json!({"version": "v1.32.0"}));
        assert!(matches!(
            example.run_to_end(),
            Ending::Fine(ProgressPhase::Completed, ..)
        ));
        assert_eq!(example.node.labels[VERSION_LABEL], "v1.32.0");
    }

    #[test]
    fn a_pause_or_a_hold_ends_the_pass_before_anything_is_staged() {
        let mut paused = Example::worker().with_spec(json!({"paused": true}));
        assert!(matches!(
            paused.run_to_end(),
            Ending::Fine(_, Some(Reason::Paused), _)
        ));
        let mut held = Example::worker();
        held.pass.facts.board.hold = true;
        assert_eq!(held.run_to_end(), Ending::held());
        assert_eq!(held.pass.facts.board.records[held.pass.facts.spare()], None);
    }

    #[test]
    fn a_control_plane_that_is_behind_its_own_image_runs_kubeadm_with_no_reboot() {
        let mut example = Example::control_plane().with_spec(json!({"version": "v1.32.0"}));
        example.kubeadm.version = "v1.31.9".parse().ok();
        example.run_to(Phase::Upgrading);
        assert_eq!(example.boots, 0);
        assert!(matches!(example.next().action, Action::Kubeadm(Some(it)) if it.is_apply));
    }
}
