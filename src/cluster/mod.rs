//! The apiserver's objects, and the requests that read and write them. `rollout` decides what to do
//! with the objects.

mod awaited;
mod client;
mod connection;
mod credentials;
mod endpoints;
mod event;
mod kubeconfig;
mod lease;
mod lock;
mod node;
pub mod object;
pub mod pause_pod;
mod peer;
mod peer_status;
mod permissions;
mod plugin;
mod pod;
mod progress;
mod reporter;
mod summary;
mod upgrade;
mod volume;
pub mod watch;

pub use awaited::Resource;
pub use client::Client;
pub use endpoints::Endpoint;
pub use event::UpgradeEvent;
pub use lease::Lease;
pub use lock::{Lock, LockSpec, SoakStart};
#[cfg(test)]
pub use node::DOUBTED_LABEL;
pub use node::{
    Baseline, CANARY_LABEL, Doubts, IMAGE_LABEL, KUBERNETES_LABEL, LabelChanges, Node, OWN_LABELS,
    Profile, SOAKED_LABEL, TESTER_LABEL, VERSION_LABEL, WATCHING_LABEL, is_pause_image,
};
pub use object::{Listing, Object};
pub use peer::{Peer, Peers};
pub use peer_status::PeerStatus;
pub use permissions::{check_may_follow_upgrades, try_permissions};
pub use pod::{Pod, Restart};
pub use progress::{PlanFields, ProgressObject, ProgressPhase, ProgressStatus};
pub use reporter::{Report, ReportMode, Reporter};
pub use summary::{Absence, Condition, Counts, RolloutState, Summary, UpgradeWithSummary};
pub use upgrade::Upgrade;
pub use volume::{Claim, Volume};

/// Returns the CRDs, the namespace, the RBAC and the admission policy, as YAML for `kubectl apply`.
pub fn manifests(namespace: &str) -> String {
    let all = concat!(
        include_str!("manifests/crds.yaml"),
        include_str!("manifests/rbac.yaml"),
        include_str!("manifests/policy.yaml")
    );
    all.replace("$NAMESPACE", namespace)
}
