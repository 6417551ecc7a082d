//! The apiserver's objects, and the calls that read and write them. What to do
//! with them is decided in `rollout`.

mod client;
mod connection;
mod credentials;
mod event;
mod kubeconfig;
mod lease;
mod lock;
mod node;
pub mod object;
pub mod pause_pod;
mod peer;
mod peer_status;
mod plugin;
mod pod;
mod probe;
mod progress;
mod reporter;
mod summary;
mod upgrade;
mod volume;
pub mod watch;

pub use client::Client;
pub use lease::Lease;
pub use lock::{Lock, LockSpec, SoakStart};
pub use node::{
    Baseline, IMAGE_LABEL, KUBERNETES_LABEL, LabelChanges, Node, OWN_LABELS, Profile, SOAKED_LABEL,
    VERSION_LABEL, is_pause_image,
};
pub use object::{Listing, Object};
pub use peer::{Peer, Peers};
pub use peer_status::PeerStatus;
pub use pod::{Pod, Restart};
pub use probe::{check_may_follow_upgrades, permissions};
pub use progress::{PlanFields, ProgressObject, ProgressPhase, ProgressStatus};
pub use reporter::{Mode, Report, Reporter};
pub use summary::{Absence, Condition, Counts, RolloutState, Summary, UpgradeWithSummary};
pub use upgrade::Upgrade;
pub use volume::{Claim, Volume};

/// The CRDs, the namespace, the RBAC and the admission policy, for `kubectl apply`.
pub fn manifests(namespace: &str) -> String {
    let all = concat!(
        include_str!("manifests/crds.yaml"),
        include_str!("manifests/rbac.yaml"),
        include_str!("manifests/policy.yaml")
    );
    all.replace("$NAMESPACE", namespace)
}
