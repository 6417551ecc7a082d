//! All that a node can do, one small effect at a time.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::fact::Subject;
use crate::boot::{Record, State};
use crate::cluster::{Doubts, LabelChanges, Lock, Node, Pod, Profile, ProgressPhase, SoakStart};
use crate::fault::{Cause, Reason};
use crate::health::GateFailure;
use crate::image::Verified;
use crate::image::delta::DeltaOffers;
use crate::kubeadm::KubeadmUpgrade;
use crate::release::{CatalogEntry, Kubernetes, Tag};
use crate::slot::Slot;
use crate::source::Location;
use crate::text::Span;

/// One thing that the node does. The variants are in the order in which an update meets them.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Make a request, and repeat it for a while if it fails.
    Call(Call),
    /// Make a request once, and go on without it unless it succeeds within seconds.
    TryCall(Call),
    /// Make one write to the environment.
    Record(Change),
    /// Write the image to its slot, and read it back.
    Stage(Box<Target>),
    /// Pull this version's container images, from the cluster's repository if it names one.
    PullImages(Kubernetes, Option<String>),
    /// Wait, with no cordon and no lock. A change of the subjects in `on` may end the wait.
    Wait {
        cause: Cause,
        on: Vec<Subject>,
    },
    /// Ask kubeadm whether it could upgrade a node that needs no new image for that.
    Preflight(KubeadmUpgrade),
    /// Read a staged slot again, to see that it still holds the image.
    Verify(Box<Target>),
    /// Request the eviction of all of these pods at once.
    Evict(Vec<Pod>),
    /// Give the evicted pods this `pause` to end. The message `left` says what is still there.
    AwaitPods {
        pause: Duration,
        left: String,
        /// An eviction has been refused for so long that the OSUpgrade should get an Event.
        is_blocked: bool,
    },
    /// Give the updated nodes this `pause` to run the evicted pods. The `message` says so.
    AwaitUpdatedNodes {
        pause: Duration,
        message: String,
    },
    /// Note on the Node what works now, and so has to work after the update.
    TakeBaseline,
    RunHooks(Hooks),
    /// Forget all facts, so that each is read again before it counts.
    Reread,
    /// Report this ending before a reboot, and give the report a moment to arrive.
    Announce(Ending),
    Reboot,
    /// Run the gates of the image that is on trial.
    RunTrial,
    /// Run kubeadm. With `None` the node does not use kubeadm, and only the log is told so.
    Kubeadm(Option<KubeadmUpgrade>),
    /// Run the gates again, after the last change to the node.
    FinalCheck,
    /// Run the gates again and again, while the node runs pods.
    Soak(Soak),
    /// Fail the pass. It ends once the node has released what it holds.
    Fail(Cause),
    /// End the pass.
    End(Ending),
}

/// A request to the apiserver, or the read of a document.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Read(Subject),
    /// Create the lock, or rewrite it if it has a UID.
    StoreLock(Box<Lock>),
    ReleaseLock(Box<Lock>),
    Cordon,
    Uncordon,
    Label(LabelChanges),
    DropBaseline,
    /// Tell the other nodes of these doubts about the running image, or that there are none.
    Doubt(Option<Box<Doubts>>),
    /// Put the board's profile on the Node, for `slotup plan`.
    Publish(Arc<Profile>),
}

/// A transition of the slot records, which is one write to the environment.
#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Record what U-Boot or a person has done since slotup last looked, such as a fallback.
    Reconcile,
    /// Record the present `retryNonce` for a bad image, so that a change of it can be noticed.
    NoteNonce(Box<Target>),
    /// Make U-Boot boot the verified slot next, and count its boots.
    Arm(Box<Target>, Verified),
    /// End the trial, and keep the running slot.
    Confirm,
    /// End the trial, mark the running slot bad, and choose the other slot for the next boot.
    FailTrial(GateFailure),
    /// Record that kubeadm is to run now, for the running image.
    ScheduleKubeadm(Box<Record>),
    /// Record that the pending kubeadm upgrade has to wait until the node has its turn.
    DeferKubeadm,
    /// Record that the kubeadm upgrade has succeeded.
    FinishKubeadm,
    /// Leave the confirmed image, which has failed under this nonce, and boot the other slot next.
    Revert(GateFailure, Option<Tag>),
}

/// An occasion for running hooks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hooks {
    /// The `pre-reboot` hooks have refused this image before, so they are asked before the drain.
    BeforeDrain,
    PreReboot,
    /// The `pre-reboot` hooks run before a rollback too, but cannot refuse it.
    BeforeRollback,
    PostConfirm,
}

/// How a pass ends.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Ending {
    /// Nothing has gone wrong. The node reports this phase, reason and message.
    Fine(ProgressPhase, Option<Reason>, String),
    Failed(Cause),
}

/// The next image on the upgrade path, and where it comes from.
#[derive(Clone, PartialEq)]
pub struct Target {
    pub slot: Slot,
    /// The record that the slot gets.
    pub request: Record,
    pub source: Location,
    /// The location of the catalog that lists the image, unless the catalog is inline.
    pub catalog: Option<Location>,
    pub deltas: DeltaOffers,
    /// This image's entry in the catalog, and the entries of the images that follow it.
    pub path: Vec<CatalogEntry>,
    /// The slot has held this image before. It is read first, and nothing is fetched if it still
    /// does.
    pub may_be_in_slot: bool,
}

/// A soak that is under way.
#[derive(Clone, Debug, PartialEq)]
pub struct Soak {
    pub start: SoakStart,
    pub length: Span,
    /// The workloads that ran on the node before its update.
    pub workloads: Vec<Tag>,
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} in slot {}", self.request.name(), self.slot)
    }
}

impl Action {
    pub(super) fn read(subject: Subject) -> Self {
        Self::Call(Call::Read(subject))
    }

    /// Whether the node may keep its cordon and its locks while it takes this action.
    pub(super) fn may_keep_turn(&self) -> bool {
        !matches!(
            self,
            Self::Stage(_)
                | Self::Preflight(_)
                | Self::Wait { .. }
                | Self::Record(Change::NoteNonce(_))
                | Self::End(_)
        )
    }

    /// Whether the node only waits during this action, either for its turn or for the next pass.
    pub fn is_a_wait(&self) -> bool {
        matches!(self, Self::Wait { .. } | Self::End(_))
    }

    /// Whether the node has to verify its slot and drain again after this action, even if it has
    /// done so before.
    pub(super) fn restarts_the_way_down(&self) -> bool {
        self.is_a_wait() || matches!(self, Self::Stage(_) | Self::Verify(_))
    }

    /// Whether going on with this action is the same as taking the `other`. A wait that has another
    /// message is begun anew, which reports that message and changes nothing else.
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Stage(a), Self::Stage(b)) | (Self::Verify(a), Self::Verify(b)) => {
                (a.request.digest, &a.source) == (b.request.digest, &b.source)
            }
            // A lock that passes from one node to another does not end a third node's wait.
            (Self::Wait { cause: a, on: on_a }, Self::Wait { cause: b, on: on_b })
                if matches!(a.reason, Reason::WaitingForLock | Reason::WaitingForCanary) =>
            {
                (a.reason, on_a) == (b.reason, on_b)
            }
            _ => self == other,
        }
    }

    /// Whether the action is cancelled once it is no longer the decision. The others are short, or
    /// would do harm if they were cut short.
    pub fn is_cancellable(&self) -> bool {
        match self {
            Self::Stage(_)
            | Self::PullImages(..)
            | Self::Wait { .. }
            | Self::Preflight(_)
            | Self::Verify(_)
            | Self::Evict(_)
            | Self::AwaitPods { .. }
            | Self::AwaitUpdatedNodes { .. }
            | Self::TakeBaseline
            | Self::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot)
            | Self::RunTrial
            | Self::FinalCheck
            | Self::Soak(_)
            | Self::End(_) => true,
            Self::Call(_)
            | Self::TryCall(_)
            | Self::Record(_)
            | Self::RunHooks(Hooks::BeforeRollback | Hooks::PostConfirm)
            | Self::Reread
            | Self::Announce(_)
            | Self::Reboot
            | Self::Kubeadm(_)
            | Self::Fail(_) => false,
        }
    }
}

impl Call {
    /// Changes a copy of the `locks`, which are sorted by name, as the apiserver would change them.
    pub fn apply_to_locks(&self, locks: &mut Vec<Lock>) {
        let (Self::StoreLock(lock) | Self::ReleaseLock(lock)) = self else {
            return;
        };
        locks.retain(|old| old.name != lock.name);
        if let Self::StoreLock(_) = self {
            let at = locks.partition_point(|old| old.name < lock.name);
            locks.insert(at, Lock::clone(lock));
            locks[at].uid = Some(lock.name.clone());
        }
    }

    /// Changes a copy of the caller's Node as the apiserver would change it.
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
            Self::Doubt(doubts) => {
                Self::Label(Doubts::labels(doubts.as_deref())).apply_to(node);
                node.doubts = doubts.clone();
            }
            Self::Publish(profile) => node.profile = Some(profile.clone()),
            Self::Read(_) | Self::StoreLock(_) | Self::ReleaseLock(_) => {}
        }
    }
}

impl Change {
    /// Makes the transition in `state`. This writes nothing, and fails if the transition is not
    /// safe in that state.
    pub fn apply(&self, state: &mut State) -> Result<()> {
        match self {
            Self::Reconcile => state.reconcile(),
            Self::NoteNonce(target) => state.note_nonce(target.slot, &target.request),
            Self::Arm(target, image) => state.arm(target.slot, &target.request, image)?,
            Self::Confirm => _ = state.confirm(false)?,
            Self::FailTrial(failure) => _ = state.fail_trial(failure.why.clone())?,
            Self::Revert(failure, nonce) => state.revert(failure.why.clone(), *nonce)?,
            Self::ScheduleKubeadm(request) => state.schedule_kubeadm(request),
            Self::DeferKubeadm => state.defer_kubeadm(),
            Self::FinishKubeadm => state.finish_kubeadm(),
        }
        if let (Self::FailTrial(failure) | Self::Revert(failure, _), Some(running)) =
            (self, state.boot.running)
        {
            state.note_failure(running, &failure.message);
        }
        Ok(())
    }
}

impl Ending {
    /// Returns the ending of a pass on a board whose hold is on.
    pub(super) fn held() -> Self {
        let message = "on hold until `slotup hold off`".into();
        Self::Fine(ProgressPhase::Pending, Some(Reason::Held), message)
    }

    /// Returns the message for the console, or the error that `run` exits with.
    pub fn into_result(self) -> Result<String> {
        match self {
            Self::Fine(.., message) => Ok(message),
            Self::Failed(cause) => Err(cause.into()),
        }
    }
}
