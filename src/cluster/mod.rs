//! The apiserver: what it wants of this node, and what the node tells it.

mod client;
pub mod drain;
mod event;
mod holdings;
mod kubeconfig;
mod lock;
pub mod mirror;
mod node;
pub mod pause_pod;
mod probe;
mod progress;
mod reporter;
mod selector;
mod turn;
mod upgrade;
mod window;

pub use client::Client;
pub use holdings::Holdings;
pub use lock::{Lock, Purpose};
pub use mirror::Mirror;
pub use node::{IMAGE_LABEL, KUBERNETES_LABEL, Node, NodeLabels, VERSION_LABEL};
pub use probe::permissions;
pub use progress::{Phase, ProgressObject, Route, Status};
pub use reporter::Reporter;
pub use turn::{Obstacle, Turn};
pub use upgrade::{Spec, Upgrade};
pub use window::Window;

const API_VERSION: &str = "monok8s.io/v1alpha1";

/// The CRDs, the namespace, the RBAC and the admission policy, for `kubectl apply`.
pub fn manifests(namespace: &str) -> String {
    let all = concat!(
        include_str!("manifests/crds.yaml"),
        include_str!("manifests/rbac.yaml"),
        include_str!("manifests/policy.yaml")
    );
    all.replace("$NAMESPACE", namespace)
}
