//! All that a node can do, one small effect at a time.

use std::sync::Arc;

use anyhow::Result;

use super::{Soak, Target};
use crate::boot::{Record, State, Why};
use crate::cluster::{
    Claim, LabelChanges, Lock, Node, Peers, Pod, Profile, ProgressPhase, Upgrade,
};
use crate::fault::{Cause, Reason};
use crate::host::kubeadm;
use crate::image::Verified;
use crate::release::{CatalogSource, Kubernetes};

/// A rule's answer: nothing is left to do for it, or this is to be done first.
pub type Next<T> = Result<T, Action>;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Call(Call),
    /// The same, but it is dropped unless it succeeds within seconds.
    TryCall(Call),
    Record(Change),
    Stage(Box<Target>),
    /// From the repository that the cluster names, if it names one.
    PullImages(Kubernetes, Option<String>),
    /// Holds nothing meanwhile. `on` are the nodes that may end it.
    Wait {
        cause: Cause,
        on: Vec<Peers>,
    },
    /// Reads a staged slot again.
    Verify(Box<Target>),
    /// Requests the eviction of all of these pods at once.
    Evict(Vec<Pod>),
    /// Gives the pods a moment; the text says what is still there.
    AwaitPods(String),
    /// Notes on the Node what works now, and so has to work afterwards.
    TakeBaseline,
    RunHooks(Hooks),
    /// Forgets all that was read, so that it is read again.
    Recheck,
    /// Gives the last status before a reboot a moment to arrive.
    Announce(Rest),
    Reboot,
    /// Runs the health gates of a trial.
    Judge,
    /// Runs them again, after the last change to the node.
    Check,
    /// Keeps running them, while the node serves.
    Soak(Soak),
    /// Finds out whether kubeadm could upgrade a node that needs no reboot for it.
    Preflight(kubeadm::Upgrade),
    /// With `None` the node has nothing to do with kubeadm, and the pending upgrade is dropped.
    Kubeadm(Option<kubeadm::Upgrade>),
    /// Ends the pass, once the node has given back what it holds.
    Fail(Cause),
    Rest(Rest),
}

/// A request to the apiserver, or for a document.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Read(Subject),
    StoreLock(Box<Lock>),
    ReleaseLock(Box<Lock>),
    Cordon,
    Uncordon,
    Label(LabelChanges),
    DropBaseline,
    Publish(Arc<Profile>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Node,
    Locks,
    Upgrades,
    Catalog(CatalogSource),
    Peers(Peers),
    Pods,
    /// The volume that a claim is bound to.
    Volume(Claim),
    KubeadmConfig,
    /// A time zone, by its name.
    Zone(String),
    /// This node's progress object, which is made if it is missing.
    Progress(Box<Upgrade>),
}

/// One write to the environment.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Reconcile,
    NoteNonce(Box<Target>),
    Arm(Box<Target>, Verified),
    Confirm,
    /// With what the gate said.
    FailTrial(Why, String),
    ScheduleKubeadm(Box<Record>),
    /// The pending kubeadm upgrade has to wait until the node has taken a turn.
    DeferKubeadm,
    FinishKubeadm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hooks {
    /// The `pre-reboot` hooks, which have refused before, are asked first.
    BeforeDrain,
    PreReboot,
    /// The `pre-reboot` hooks, which cannot refuse a rollback.
    GoingBack,
    PostConfirm,
}

/// How a pass ends.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Rest {
    Fine(ProgressPhase, Option<Reason>, String),
    Failed(Cause),
}

impl Action {
    pub(super) fn read(subject: Subject) -> Self {
        Self::Call(Call::Read(subject))
    }

    pub(super) fn store(lock: Lock) -> Self {
        Self::Call(Call::StoreLock(lock.into()))
    }

    pub(super) fn fail(error: impl Into<Cause>) -> Self {
        Self::Fail(error.into())
    }

    /// Whether the node may keep its cordon and its locks for this.
    pub(super) fn needs_turn(&self) -> bool {
        !matches!(
            self,
            Self::Stage(_)
                | Self::Preflight(_)
                | Self::Wait { .. }
                | Self::Record(Change::NoteNonce(_))
        )
    }

    /// What must have changed if this is needed again and again in one pass, and
    /// how often is too often.
    pub(super) fn repetition(&self) -> Option<(&'static str, u8)> {
        match self {
            Self::Stage(_) => Some(("the image that the catalog names", 3)),
            Self::Recheck => Some(("the cluster", 24)),
            Self::Call(call) | Self::TryCall(call) => match call {
                Call::Cordon => Some(("the node's cordon", 4)),
                Call::Uncordon | Call::DropBaseline => Some(("the Node", 8)),
                Call::Label(_) => Some(("a label of the node", 8)),
                Call::StoreLock(_) | Call::ReleaseLock(_) => Some(("the set of locks", 24)),
                Call::Read(_) | Call::Publish(_) => None,
            },
            _ => None,
        }
    }

    /// Whether to go on with one is to do the other.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stage(a), Self::Stage(b)) | (Self::Verify(a), Self::Verify(b)) => {
                (a.request.digest, &a.source) == (b.request.digest, &b.source)
            }
            // That one holder follows another is no news.
            (Self::Wait { cause: a, .. }, Self::Wait { cause: b, .. })
                if matches!(a.reason, Reason::WaitingForLock | Reason::WaitingForCanary) =>
            {
                a.reason == b.reason
            }
            _ => self == other,
        }
    }
}

impl Call {
    /// What the apiserver would make of the locks, which are in the order of their names.
    pub fn apply_to_locks(&self, locks: &mut Vec<Lock>) {
        let (Self::StoreLock(lock) | Self::ReleaseLock(lock)) = self else {
            return;
        };
        locks.retain(|old| old.name != lock.name);
        if let Self::StoreLock(_) = self {
            let at = locks.partition_point(|old| old.name < lock.name);
            let uid = Some(lock.name.clone());
            locks.insert(
                at,
                Lock {
                    uid,
                    ..Lock::clone(lock)
                },
            );
        }
    }

    /// What the apiserver would make of the caller's Node.
    pub fn apply_to(&self, node: &mut Node) {
        match self {
            Self::Cordon | Self::Uncordon => {
                let on = *self == Self::Cordon;
                (node.is_cordoned, node.has_cordon_mark) = (on, on);
            }
            Self::Label(changes) => {
                for &(key, ref value) in changes {
                    node.labels.remove(key);
                    node.labels
                        .extend(value.clone().map(|value| (key.into(), value)));
                }
            }
            Self::DropBaseline => node.baseline = None,
            Self::Publish(profile) => node.profile = Some(profile.clone()),
            Self::Read(_) | Self::StoreLock(_) | Self::ReleaseLock(_) => {}
        }
    }
}

impl Change {
    pub fn apply(&self, state: &mut State) -> Result<()> {
        match self {
            Self::Reconcile => state.reconcile(),
            Self::NoteNonce(target) => state.note_nonce(target.slot, &target.request),
            Self::Arm(target, image) => state.arm(target.slot, &target.request, image)?,
            Self::Confirm => _ = state.confirm(false)?,
            Self::FailTrial(why, said) => {
                state.fail_trial(why.clone())?;
                if let Some(running) = state.boot.running {
                    state.note_failure(running, said);
                }
            }
            Self::ScheduleKubeadm(request) => state.schedule_kubeadm(request),
            Self::DeferKubeadm => state.defer_kubeadm(),
            Self::FinishKubeadm => state.finish_kubeadm(),
        }
        Ok(())
    }
}

impl Rest {
    pub(super) fn held() -> Self {
        let message = "on hold until `slotup hold off`".into();
        Self::Fine(ProgressPhase::Pending, Some(Reason::Held), message)
    }

    pub(super) fn paused() -> Self {
        let message = "the OSUpgrade is paused".into();
        Self::Fine(ProgressPhase::Pending, Some(Reason::Paused), message)
    }

    pub fn into_result(self) -> Result<String> {
        match self {
            Self::Fine(.., message) => Ok(message),
            Self::Failed(cause) => Err(cause.into()),
        }
    }
}
