//! What happens to a long action when the facts change while it runs.

use super::action::{Action, Call, Hooks};
use super::fact::{Fact, Subject};
use super::facts::Facts;
use super::pass::Pass;
use super::{decide, probation, testers};
use crate::fault::Reason;

/// What to do about the action that is running, now that the facts may have changed.
#[derive(Debug, PartialEq)]
pub enum Revision {
    /// The action is still the decision.
    GoOn,
    /// This call has to be made while the action goes on. A download is not begun again only to
    /// read a catalog or to set a label.
    Meanwhile(Action),
    /// Another action has become the decision.
    Cancel,
}

/// Decides again while `running` is being taken.
pub fn revise(pass: &Pass, running: &Action) -> Revision {
    // These hooks may have changed the board already, so only a person's install cuts them short.
    if let Action::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot) = running {
        return match pass.facts.is_installing {
            true => Revision::Cancel,
            false => Revision::GoOn,
        };
    }
    let next = decide(pass).action;
    match (running, &next) {
        _ if !pass.is_outdated && running.is_like(&next) => Revision::GoOn,
        (
            Action::Stage(_),
            Action::Call(Call::Read(_) | Call::Label(_)) | Action::TryCall(Call::Publish(_)),
        ) => Revision::Meanwhile(next),
        // Another node may be about to boot the image, so it has to hear of a doubt at once.
        (Action::End(_) | Action::Wait { .. }, Action::Call(Call::Doubt(_))) => {
            Revision::Meanwhile(next)
        }
        _ => Revision::Cancel,
    }
}

/// Whether `action` is still the one to take. kubeadm and the hooks that follow a change of the
/// slots always are.
pub fn still_holds(pass: &Pass, action: &Action) -> bool {
    let is_unconditional = matches!(
        action,
        Action::Kubeadm(_) | Action::RunHooks(Hooks::BeforeRollback | Hooks::PostConfirm)
    );
    is_unconditional || revise(pass, action) == Revision::GoOn
}

/// Returns the subjects that have to be watched to notice that `action` is no longer the decision.
pub fn watched(facts: &Facts, action: &Action) -> Vec<Subject> {
    let mut subjects = vec![Subject::Node, Subject::Locks, Subject::Upgrades];
    // A pass that has failed before it read the OSUpgrades is still tried again when they change.
    subjects.retain(|it| facts.is_cached(it) || *it == Subject::Upgrades && facts.has_failed());
    if let Action::Wait { cause, on } = action {
        subjects.extend(on.iter().cloned());
        if cause.reason == Reason::VersionSkew && matches!(facts.kubeadm_config(), Ok(Some(_))) {
            subjects.push(Subject::KubeadmConfig);
        }
    }
    if action.is_a_wait() {
        subjects.extend(
            probation::watched(facts)
                .filter(|it| !subjects.contains(it))
                .collect::<Vec<_>>(),
        );
    }
    if testers::watches_for_pods(facts, action) && !subjects.contains(&Subject::Pods) {
        subjects.push(Subject::Pods);
    }
    // A catalog behind a URL can name another image at any time. That starts an update on an idle
    // node, and ends a halt or a soak.
    if matches!(
        action,
        Action::Wait { .. } | Action::End(_) | Action::Soak(_)
    ) {
        subjects.extend(facts.remote_catalogs().map(Fact::subject));
    }
    subjects
}
