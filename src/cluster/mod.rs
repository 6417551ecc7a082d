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

use anyhow::{Result, ensure};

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

/// Names become parts of URLs, so only those that Kubernetes allows pass.
pub fn check_name(name: &str) -> Result<()> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    ensure!(
        name.len() <= 253
            && name.starts_with(plain)
            && name.ends_with(plain)
            && name.chars().all(|c| plain(c) || "-.".contains(c)),
        "{name:?} is not a Kubernetes name (lower-case letters, digits, '-' and '.')"
    );
    Ok(())
}
