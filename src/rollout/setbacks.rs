//! What has gone wrong in this pass, and the guard against doing the same thing for ever.

use super::action::{Action, Call};
use super::fact::Subject;
use super::findings::Findings;
use super::outcome::Outcome;
use crate::fault::{Cause, Reason};
use crate::release::CatalogSource;

/// What has gone wrong in this pass.
#[derive(Clone, Default, Hash)]
pub struct Setbacks {
    /// The cause for which the pass has failed, if it has.
    pub failure: Option<Cause>,
    /// The apiserver did not answer in time, so the node does not wait for it again for now.
    pub has_given_up: bool,
    /// The catalogs that a halt depends on, and that could not be read.
    pub unreadable: Vec<CatalogSource>,
    /// How often the pass has reacted to each [`Changing`] thing.
    pub repeats: [u8; Changing::Locks as usize + 1],
}

/// Something that must have changed if one pass needs the same kind of action again and again.
#[derive(Clone, Copy)]
enum Changing {
    Image,
    Cluster,
    Cordon,
    Node,
    Label,
    Locks,
}

impl Changing {
    fn behind(action: &Action) -> Option<Self> {
        match action {
            Action::Stage(_) => Some(Self::Image),
            Action::Reread => Some(Self::Cluster),
            Action::Call(call) | Action::TryCall(call) => match call {
                Call::Cordon => Some(Self::Cordon),
                Call::Uncordon | Call::DropBaseline => Some(Self::Node),
                Call::Label(_) | Call::Doubt(_) => Some(Self::Label),
                Call::StoreLock(_) | Call::ReleaseLock(_) => Some(Self::Locks),
                Call::Read(_) | Call::Publish(_) => None,
            },
            _ => None,
        }
    }

    /// Returns how often one pass may react to this thing, and its name in a message.
    fn limit_and_name(self) -> (u8, &'static str) {
        match self {
            Self::Image => (3, "the image that the catalog names"),
            Self::Cluster => (24, "the cluster"),
            Self::Cordon => (4, "the node's cordon"),
            Self::Node => (8, "the Node"),
            Self::Label => (8, "a label of the node"),
            Self::Locks => (24, "the set of locks"),
        }
    }
}

impl Setbacks {
    pub(super) fn is_repeated_too_often(&self, action: &Action) -> bool {
        Changing::behind(action)
            .is_some_and(|it| self.repeats[it as usize] >= it.limit_and_name().0)
    }

    /// Returns `action`, or the failure `KeepsChanging` if the pass has taken too many of its kind.
    pub(super) fn unless_repeated_too_often(&self, action: Action) -> Action {
        match Changing::behind(&action).filter(|_| self.is_repeated_too_often(&action)) {
            Some(thing) => {
                let (_, name) = thing.limit_and_name();
                Action::Fail(Reason::KeepsChanging.cause(format!("{name} keeps changing")))
            }
            None => action,
        }
    }

    /// Notes the outcome of an action. If that fails the pass, the `findings` lose the verified
    /// slot.
    pub(super) fn note(&mut self, action: &Action, outcome: &Outcome, findings: &mut Findings) {
        if let Some(thing) = Changing::behind(action)
            && !matches!(outcome, Outcome::Cancelled | Outcome::Uncertain)
        {
            self.repeats[thing as usize] += 1;
        }
        let cause = match (action, outcome) {
            (Action::Wait { .. }, Outcome::Cancelled) => return self.repeats.fill(0),
            (Action::TryCall(Call::Read(Subject::Catalog(source))), Outcome::Failed(_)) => {
                return self.unreadable.push(source.clone());
            }
            (Action::TryCall(Call::Publish(_)), _) => return,
            _ if outcome.kubeadm_failure(action).is_some() => return,
            // A node that does not work has a better cause to report than the request that failed.
            (Action::Call(_), Outcome::Failed(cause)) => findings.problem().unwrap_or(cause),
            (_, Outcome::Failed(cause)) => cause,
            _ => return,
        };
        self.has_given_up |=
            self.failure.is_some() || matches!(action, Action::TryCall(_) | Action::FinalCheck);
        if !matches!(action, Action::TryCall(_)) {
            self.failure.get_or_insert(cause.clone());
        }
        findings.verified = None;
    }
}
