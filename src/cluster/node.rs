//! This board's own Node.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Client;
use super::object::{Condition, Metadata, Object};
use crate::release::{Digest, Kubernetes, Labels, Tag, Version};

/// The version at which the node has come to rest.
pub const VERSION_LABEL: &str = "monok8s.io/version";
/// The image that the node has completed, which others may then boot too.
pub const IMAGE_LABEL: &str = "monok8s.io/image";
/// The same, if the node has lasted a soak with it.
pub const SOAKED_LABEL: &str = "monok8s.io/soaked";
/// The last Kubernetes version that the node has finished, kubeadm and all.
pub const KUBERNETES_LABEL: &str = "monok8s.io/kubernetes";
pub const OWN_LABELS: [&str; 4] = [VERSION_LABEL, IMAGE_LABEL, SOAKED_LABEL, KUBERNETES_LABEL];
/// The annotation that makes a cordon ours.
const CORDON_MARK: &str = "monok8s.io/cordoned";
/// The annotation that holds a [`Baseline`].
const BASELINE: &str = "monok8s.io/baseline";
/// The annotation that holds a [`Profile`].
const PROFILE: &str = "monok8s.io/board";

pub const ROLE_PREFIX: &str = "node-role.kubernetes.io/";
/// Nodes with one of these roles may hold a vote in etcd.
pub(super) const QUORUM_ROLES: [&str; 3] = ["control-plane", "master", "etcd"];

/// `None` removes a label.
pub type LabelChanges = Vec<(&'static str, Option<String>)>;

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
    pub is_ready: bool,
    /// Of the date at which that last changed.
    pub ready_since: Tag,
    /// Why it is not.
    pub not_ready_message: String,
    /// The boot whose kubelet last reported.
    pub boot: Option<Tag>,
    pub kubelet: Option<Kubernetes>,
    pub is_cordoned: bool,
    pub has_cordon_mark: bool,
    pub volumes_in_use: Vec<String>,
    /// One that the container runtime has.
    pub pause_image: Option<String>,
    pub baseline: Option<Box<Baseline>>,
    pub profile: Option<Arc<Profile>>,
}

/// What `plan` has to know of a board.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    pub version: Option<Version>,
    pub compatible: Option<String>,
    pub device_tree: Vec<String>,
    pub kubeadm: bool,
    pub hold: bool,
    /// The slot records; the spare's only if it is bad.
    pub running: Option<String>,
    pub spare: Option<String>,
}

/// What worked just before the node went down. It is kept until the node serves again.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    pub boot: String,
    pub starts_pods: bool,
    /// The role of each DaemonSet or static pod that was Ready, and a tag of its run.
    pub pods: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    node_info: Info,
    volumes_in_use: Vec<String>,
    images: Vec<Image>,
}

#[derive(Deserialize)]
struct Image {
    names: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Info {
    #[serde(rename = "bootID")]
    boot_id: Option<String>,
    kubelet_version: Option<String>,
}

impl From<Stored> for Node {
    fn from(node: Stored) -> Self {
        let (metadata, info) = (node.metadata, node.status.node_info);
        let ready = Condition::ready_of(node.status.conditions);
        let mut images = node
            .status
            .images
            .into_iter()
            .flat_map(|image| image.names)
            .flatten();
        let [baseline, profile] = [BASELINE, PROFILE].map(|key| metadata.annotations.get(key));
        Self {
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            is_ready: ready.is_true(),
            ready_since: Tag::of(ready.last_transition_time.as_deref().unwrap_or_default()),
            not_ready_message: if ready.is_true() {
                String::new()
            } else {
                ready.message
            },
            pause_image: images.find(|name| is_pause_image(name)),
            baseline: baseline.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()),
            profile: profile
                .and_then(|text| serde_json::from_slice(text.as_bytes()).ok().map(Arc::new)),
            boot: info.boot_id.as_deref().map(Tag::of),
            kubelet: info.kubelet_version.and_then(|text| text.parse().ok()),
            is_cordoned: node.spec.unschedulable,
            has_cordon_mark: metadata.annotations.contains_key(CORDON_MARK),
            volumes_in_use: node.status.volumes_in_use,
        }
    }
}

/// Whether the name is that of the pause image, such as `registry.k8s.io/pause:3.10`.
pub fn is_pause_image(image: &str) -> bool {
    let name = image.rsplit('/').next().unwrap_or_default();
    name.starts_with("pause:") && !image.contains(' ')
}

impl Object for Node {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Node {
    pub const COLLECTION: &str = "/api/v1/nodes";

    pub fn get(client: &Client) -> Result<Self> {
        let path = format!("{}/{}", Self::COLLECTION, client.node_name()?);
        client.get(&path)?.json()
    }

    /// The query for a watch of this node alone.
    pub fn only(name: &str) -> String {
        format!("{}?fieldSelector=metadata.name={name}", Self::COLLECTION)
    }

    /// A label holds less than a whole digest.
    pub fn image_label(image: Digest) -> String {
        format!("{:.32}", image.to_string())
    }

    /// A Node stays Ready for a while after its kubelet has gone, so the
    /// condition counts only if the kubelet of this very boot wrote it.
    pub fn is_ready_in(&self, boot: Tag) -> bool {
        self.is_ready && self.boot == Some(boot)
    }

    pub fn is_control_plane(&self) -> bool {
        self.has_role("control-plane")
    }

    pub fn is_in_quorum(&self) -> bool {
        QUORUM_ROLES.iter().any(|role| self.has_role(role))
    }

    fn has_role(&self, role: &str) -> bool {
        let mut keys = self.labels.keys();
        keys.any(|key| key.strip_prefix(ROLE_PREFIX) == Some(role))
            || self.labels.get("kubernetes.io/role").map(String::as_str) == Some(role)
    }

    pub fn label(&self, client: &Client, changes: &LabelChanges) -> Result<Self> {
        let mut patch = json!({});
        for (key, value) in changes {
            patch["metadata"]["labels"][key] = json!(value);
        }
        client.patch(&self.path(), &patch)?.json()
    }

    pub fn set_baseline(&self, client: &Client, baseline: Option<&Baseline>) -> Result<Self> {
        self.annotate(client, BASELINE, baseline.map(|baseline| json!(baseline)))
    }

    pub fn publish(&self, client: &Client, profile: &Profile) -> Result<Self> {
        self.annotate(client, PROFILE, Some(json!(profile)))
    }

    fn annotate(&self, client: &Client, key: &str, value: Option<Value>) -> Result<Self> {
        let text = value.map(|value| value.to_string());
        let patch = json!({"metadata": {"annotations": {key: text}}});
        client.patch(&self.path(), &patch)?.json()
    }

    /// Sets or lifts the cordon with its mark. `None` if the Node has changed
    /// since it was read, since an admin may have acted.
    pub fn set_cordon(&self, client: &Client, on: bool) -> Result<Option<Self>> {
        let mark: Value = on.then_some("slotup").into();
        let patch = json!({
            "metadata": {"resourceVersion": self.resource_version, "annotations": {CORDON_MARK: mark}},
            "spec": {"unschedulable": on.then_some(true)},
        });
        client.patch(&self.path(), &patch)?.unless_conflict()
    }

    fn path(&self) -> String {
        format!("{}/{}", Self::COLLECTION, self.name)
    }
}
