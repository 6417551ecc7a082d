//! How an action has gone, and which facts it has made stale.

use std::collections::BTreeMap;
use std::time::Duration;

use super::action::{Action, Call, Hooks};
use super::fact::Fact;
use crate::boot::State;
use crate::cluster::Peers;
use crate::fault::{Cause, Reason};
use crate::health::GateFailure;
use crate::image::Verified;

/// The result of an [`Action`].
#[expect(clippy::large_enum_variant, reason = "an outcome is never stored")]
pub enum Outcome {
    /// The action has succeeded, and there is no more to say.
    Done,
    /// The action was cut short, because it was no longer the decision.
    Cancelled,
    /// A call has failed and may or may not have taken effect. It is made again if it is still
    /// needed.
    Uncertain,
    Failed(Cause),
    /// The answer to a call is this fact.
    Learnt(Fact),
    /// The slot has been read. The proof is `None` if it no longer holds the image.
    Verified(Option<Verified>),
    /// The environment has been written, and this is the board's new state.
    Recorded(Box<State>),
    /// The evictions have been requested, which took this `time`.
    Evicted {
        time: Duration,
        /// The apiserver's message for each pod whose eviction was refused, by the pod's UID.
        refusals: BTreeMap<String, String>,
    },
    /// The node has paused for this long in its drain.
    Slept(Duration),
    /// There were no `post-confirm` hooks, so nothing has changed the node.
    NoHooks,
    /// The gates have passed, or one of them has failed.
    Verdict(Result<(), GateFailure>),
}

impl Outcome {
    /// Whether the action has been seen to run to its end.
    pub(super) fn is_success(&self) -> bool {
        !matches!(self, Self::Cancelled | Self::Uncertain | Self::Failed(_))
    }

    /// Returns the cause if `action` was a part of a kubeadm upgrade, and that upgrade has failed.
    /// The pass goes on after that, since a corrected image may be on offer.
    pub(super) fn kubeadm_failure(&self, action: &Action) -> Option<&Cause> {
        match (action, self) {
            (Action::Kubeadm(_) | Action::RunHooks(Hooks::PostConfirm), Self::Failed(cause)) => {
                Some(cause).filter(|cause| cause.reason == Reason::KubeadmFailed)
            }
            _ => None,
        }
    }

    /// Whether `fact` has to be read again after `action` has had this outcome. The order of all
    /// reads follows from this table, and the model checks that order.
    pub(super) fn makes_stale(&self, action: &Action, fact: &Fact, has_pass_failed: bool) -> bool {
        use Fact::{
            Catalog, KubeadmConfig, Locks, Node, Objects, Pods, Statuses, Upgrades, Volume,
        };
        match (action, self) {
            (Action::TryCall(Call::Publish(_)), Self::Failed(_)) => false,
            (Action::Call(call) | Action::TryCall(call), _) => match (call, self) {
                (Call::Read(_), _) => false,
                (Call::Cordon, Self::Learnt(_)) => matches!(fact, Pods(_)),
                (_, Self::Learnt(_)) => false,
                // Only what is read while the lock is held can say that it is this node's turn.
                (Call::StoreLock(lock), _) if !lock.spec.failed && !has_pass_failed => true,
                (Call::StoreLock(_) | Call::ReleaseLock(_), _) => matches!(fact, Locks(_)),
                _ => matches!(fact, Node(_) | Pods(_)),
            },
            (_, Self::Failed(_)) => self.kubeadm_failure(action).is_some(),
            // The other facts were watched during the wait.
            (Action::Wait { .. }, Self::Cancelled) => {
                matches!(
                    fact,
                    Catalog(..)
                        | Pods(_)
                        | KubeadmConfig(_)
                        | Statuses(_)
                        | Objects(..)
                        | Fact::Hooks(..)
                        | Fact::Peers(
                            Peers::Completed(_) | Peers::Doubting(_) | Peers::Testers(..),
                            _
                        )
                )
            }
            // The document of `--from` may have been seen while it was being saved.
            (_, Self::Cancelled) => matches!(fact, Upgrades(..)),
            (Action::Evict(_), _) => matches!(fact, Pods(_)),
            // A pause of the OSUpgrade has to end a drain even if a watch has silently died.
            (Action::AwaitPods { .. }, _) => {
                matches!(fact, Pods(_) | Volume(..) | Node(_) | Upgrades(..))
            }
            (Action::AwaitUpdatedNodes { .. }, _) => {
                matches!(
                    fact,
                    Fact::Peers(Peers::Doubting(_) | Peers::Unaware(..), _) | Upgrades(..)
                )
            }
            // These may take minutes, or exist to have everything read again.
            _ => matches!(
                action,
                Action::Stage(_)
                    | Action::Wait { .. }
                    | Action::Preflight(_)
                    | Action::Verify(_)
                    | Action::RunHooks(Hooks::BeforeDrain)
                    | Action::Reread
                    | Action::Kubeadm(_)
                    | Action::FinalCheck
                    | Action::Soak(_)
            ),
        }
    }
}
