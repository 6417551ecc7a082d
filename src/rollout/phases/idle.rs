//! Idle: the node looks for an update to make.
//!
//! It finds the OSUpgrade that applies to it, and looks that up in the catalog. If there is nothing
//! to do, or nothing may be done, the pass ends here. Otherwise the phase finishes with an
//! [`Update`], and `staging` is next.
//!
//! Nearly every update installs an image. `catch_up` has the rare one that only runs kubeadm.

use super::{reverting, soaking};
use crate::boot::{self, Record, Situation, SlotStep};
use crate::cluster::{ProgressPhase, TESTER_LABEL, Upgrade, VERSION_LABEL};
use crate::fault::{Cause, Reason};
use crate::release::{Tag, UpgradePath, Version};
use crate::rollout::action::{Action, Call, Change, Ending};
use crate::rollout::fact::{Known, Subject};
use crate::rollout::facts::Facts;
use crate::rollout::outcome::Outcome;
use crate::rollout::selection::{self, Resolved};
use crate::rollout::step::{Step, need};
use crate::rollout::update::{self, Update, Work};
use crate::rollout::{catch_up, control_plane, labels, probation, records, testers};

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
    testers::withdraw_from_others(facts, upgrade).then(|()| follow(facts, state, upgrade))
}

/// Works out the update that `upgrade` asks of this node, or ends the pass if there is none to
/// make.
fn follow<'a>(facts: &'a Facts, state: &State, upgrade: &'a Upgrade) -> Step<Update<'a>> {
    if facts.follows_cluster() && state.opened_progress != Some(upgrade.tag) {
        return Step::Read(Subject::Progress(upgrade.clone().into()));
    }
    let resolved = need!(selection::resolve(facts, upgrade));
    if let Some(failure) = need!(failed_soak(facts, &resolved)) {
        return Step::end(Ending::Failed(failure));
    }
    let work = match need!(catch_up::pending_version(facts, &resolved)) {
        Some(version) => catch_up::step(facts, &resolved, version),
        None => labels::set_kubernetes(facts, resolved.kubernetes)
            .then(|()| soaking::resume(facts, upgrade))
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
        Step::skip(None, "no OSUpgrade selects this node".into())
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
        return Step::skip(Some(Reason::Superseded), message);
    }
    let mut target = match update::first_image(facts, resolved, path) {
        Ok(target) => Box::new(target),
        Err(error) => return Step::Do(Action::Fail(error.into())),
    };
    need!(update::note_going_back(facts, &mut target.request));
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
    Step::skip(Some(Reason::AlreadyNewer), message)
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
/// problem, since no corrected image is on offer. Any other node updates its labels, and
/// looks after the image that it has completed, as it also does while it waits.
pub fn conclude(facts: &Facts, action: Action) -> Action {
    let problem = reverting::failure(facts).or(facts.findings.problem().cloned());
    let first = match (&action, problem) {
        (Action::End(_) | Action::Fail(_), Some(problem)) => return Action::Fail(problem),
        (Action::End(ending), None) => {
            label_as_idle(facts, ending).then(|()| probation::step(facts))
        }
        (Action::Wait { .. }, None) => probation::step(facts),
        _ => Step::Finished(()),
    };
    first.action().unwrap_or(action)
}

/// Labels a node that has finished, and corrects the labels that are no longer true. A node in the
/// middle of its upgrade path keeps its old version, or a selector on that label would lose it.
fn label_as_idle(facts: &Facts, ending: &Ending) -> Step {
    let is_due = match ending {
        Ending::Fine(ProgressPhase::Completed, ..) => true,
        Ending::Fine(ProgressPhase::Pending, ..) => false,
        _ => facts
            .node()
            .is_ok_and(|node| node.labels.contains_key(VERSION_LABEL)),
    };
    let version = facts.board.running_version().filter(|_| is_due);
    // After a pause all nodes start at once, so a tester has to be known as one already.
    let is_paused = matches!(ending, Ending::Fine(_, Some(Reason::Paused), _));
    let mut changes = Vec::from_iter((!is_paused).then_some((TESTER_LABEL, None)));
    changes.extend(version.map(|version| (VERSION_LABEL, Some(version.as_label()))));
    labels::set(facts, changes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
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
}
