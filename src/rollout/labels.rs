//! Writes the labels that slotup itself puts on its Node, and keeps them true. docs/osupgrade.md
//! lists those labels.

use super::action::Call;
use super::control_plane;
use super::facts::Facts;
use super::step::{Step, need};
use crate::boot::Record;
use crate::cluster::{
    CANARY_LABEL, IMAGE_LABEL, KUBERNETES_LABEL, LabelChanges, Node, SOAKED_LABEL,
};
use crate::release::Kubernetes;

/// Sets or removes those of these `labels` that differ on the Node.
pub fn set(facts: &Facts, mut labels: LabelChanges) -> Step {
    if !facts.follows_cluster() {
        return Step::Finished(());
    }
    let node = need!(facts.node());
    labels.retain(|(key, value)| node.labels.get(*key) != value.as_ref());
    match labels.is_empty() {
        true => Step::Finished(()),
        false => Step::call(Call::Label(labels)),
    }
}

/// Removes the labels by which the node tells the others that its image works.
pub fn withdraw_image(facts: &Facts) -> Step {
    withdraw_image_for_soak(facts, None)
}

/// Removes those labels, and says for which image the node soaks as the `canary`, if for any.
pub fn withdraw_image_for_soak(facts: &Facts, canary: Option<String>) -> Step {
    set(
        facts,
        vec![
            (IMAGE_LABEL, None),
            (SOAKED_LABEL, None),
            (CANARY_LABEL, canary),
        ],
    )
}

/// Whether the label `key` of the `node` names the image of `record`.
pub fn names_image(node: &Node, key: &str, record: &Record) -> bool {
    let image = record.digest.map(Node::image_label);
    image.is_some() && node.labels.get(key) == image.as_ref()
}

/// Sets the Kubernetes label of a node whose image the cluster did not install. Only a catalog can
/// say which `version` such an image holds. Without one the label is removed, and the other nodes
/// go by the kubelet's version.
pub fn set_kubernetes(facts: &Facts, version: Option<Kubernetes>) -> Step {
    if facts.is_down()
        || control_plane::is_kubeadm_deferred(facts)
        || control_plane::installed_by_cluster(facts).is_some()
    {
        return Step::Finished(());
    }
    set(facts, vec![kubernetes(facts, version)])
}

/// Returns the Kubernetes label for this `version`. A node without kubeadm has no such label.
pub fn kubernetes(facts: &Facts, version: Option<Kubernetes>) -> (&'static str, Option<String>) {
    let version = version.filter(|_| facts.setup.has_kubeadm);
    (KUBERNETES_LABEL, version.map(|version| version.to_string()))
}
