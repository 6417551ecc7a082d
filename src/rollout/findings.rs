//! The results of long actions that more than one phase depends on.

use super::action::{Action, Change, Hooks};
use super::outcome::Outcome;
use crate::boot::State;
use crate::fault::{Cause, Reason};
use crate::health::GateFailure;
use crate::image::Verified;
use crate::slot::Slot;

/// What this pass has found out by acting. A crash loses it, and the node then finds it out again.
#[derive(Clone, Default, Hash)]
pub struct Findings {
    /// Proof that the spare slot holds an image. While there is one, `agent` keeps other processes
    /// from writing that slot.
    pub verified: Option<Verified>,
    /// kubeadm has said that it could upgrade the node to the running image's Kubernetes.
    pub has_passed_preflight: bool,
    /// The `pre-reboot` hooks have agreed to the reboot.
    pub have_pre_reboot_hooks_passed: bool,
    /// The result of `kubeadm upgrade`, if it has run.
    pub kubeadm: Option<Result<(), Cause>>,
    /// The verdict of the gates, if they have run since slotup last changed the node.
    pub health: Option<Result<(), Cause>>,
}

impl Findings {
    /// Returns what keeps the node from working on its confirmed image, if anything does.
    pub fn problem(&self) -> Option<&Cause> {
        let mut results = [&self.kubeadm, &self.health].into_iter().flatten();
        results.find_map(|result| result.as_ref().err())
    }

    /// Whether the node is on its way down for an update that only runs kubeadm. Only such an
    /// update runs the preflight before the node takes its lock.
    pub fn is_about_to_run_kubeadm(&self) -> bool {
        self.has_passed_preflight
    }

    /// Drops the findings that do not outlast `action`, which is about to be taken.
    pub(super) fn begin(&mut self, action: &Action) {
        // A slot that has been left alone is read again, and `slotup install` may want it
        // meanwhile.
        if action.restarts_the_way_down() {
            self.verified = None;
            self.have_pre_reboot_hooks_passed &= matches!(action, Action::End(_));
        }
    }

    /// Notes the outcome of an action, on a `board` whose `running` slot this is.
    pub(super) fn note(
        &mut self,
        action: &Action,
        outcome: &Outcome,
        board: &State,
        running: Slot,
    ) {
        let health = |verdict: &Result<(), GateFailure>, reason: Reason, what| {
            let name = board.name_of(running);
            let explain = |failure: GateFailure| format!("{name} {what}: {}", failure.message);
            Some(verdict.clone().map_err(|it| reason.cause(explain(it))))
        };
        if let Some(cause) = outcome.kubeadm_failure(action) {
            self.kubeadm = Some(Err(cause.clone()));
        }
        match (action, outcome) {
            _ if !outcome.is_success() => {}
            (_, Outcome::Verified(image)) => self.verified = *image,
            (Action::Preflight(_), _) => self.has_passed_preflight = true,
            (Action::RunHooks(Hooks::PostConfirm), Outcome::NoHooks) => {}
            (Action::RunHooks(Hooks::PostConfirm), _) => self.health = None,
            (Action::RunHooks(hooks), _) => {
                self.have_pre_reboot_hooks_passed = *hooks != Hooks::BeforeDrain
            }
            (Action::Record(Change::Arm(..)), _) => self.verified = None,
            (Action::Record(Change::Confirm), _) => self.health = Some(Ok(())),
            (Action::Record(Change::ScheduleKubeadm(_)), _) => {
                (self.has_passed_preflight, self.kubeadm, self.health) = (false, None, None)
            }
            (Action::Kubeadm(_), _) => (self.kubeadm, self.health) = (Some(Ok(())), None),
            (Action::FinalCheck, Outcome::Verdict(verdict)) => {
                self.health = health(
                    verdict,
                    Reason::Unhealthy,
                    "is confirmed, but does not work",
                )
            }
            (Action::Soak(_), Outcome::Verdict(verdict)) => {
                self.health = health(verdict, Reason::SoakFailed, "has failed in its soak")
            }
            _ => {}
        }
    }
}
