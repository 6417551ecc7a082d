//! The apiserver: what it wants of this node, and what the node tells it.

mod client;
mod kubeconfig;
mod node;
mod probe;
mod progress;
mod reporter;
mod selector;
mod upgrade;

use anyhow::{Result, ensure};

pub use client::Client;
pub use node::Node;
pub use probe::permissions;
pub use progress::{Phase, ProgressObject, Route, Status};
pub use reporter::Reporter;
pub use upgrade::{Spec, Upgrade};

const API_VERSION: &str = "monok8s.io/v1alpha1";

/// The CRDs, the namespace and the RBAC, for `kubectl apply`.
pub fn manifests(namespace: &str) -> String {
    let all = concat!(
        include_str!("manifests/crds.yaml"),
        include_str!("manifests/rbac.yaml")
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
