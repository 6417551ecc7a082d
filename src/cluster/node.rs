//! This board's own Node, and the labels and annotations that slotup puts on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Client;
use super::object::{Metadata, Object, ObjectCondition};
use crate::release::{Digest, Kubernetes, Labels, Tag, Version};

/// This label holds the version that the node ran when it last became idle.
pub const VERSION_LABEL: &str = "monok8s.io/version";
/// This label names the image that the node has completed. Other nodes may then boot that image
/// too.
pub const IMAGE_LABEL: &str = "monok8s.io/image";
/// This label names the image that the node has completed, if it has also passed a soak with it.
pub const SOAKED_LABEL: &str = "monok8s.io/soaked";
/// This label holds the last Kubernetes version to which the node has been fully upgraded,
/// including `kubeadm upgrade`.
pub const KUBERNETES_LABEL: &str = "monok8s.io/kubernetes";
/// This label names the image whose canary the node is, until the node has passed its soak.
pub const CANARY_LABEL: &str = "monok8s.io/canary";
/// This label names the image that the node has completed, while the node has [`Doubts`] about it.
pub const DOUBTED_LABEL: &str = "monok8s.io/doubted";
/// A canary on probation has this label. It holds the tag of the turns that the canary knows of.
pub const WATCHING_LABEL: &str = "monok8s.io/watching";
/// This label names the image that the node has yet to boot, if the node has pods to test it with.
pub const TESTER_LABEL: &str = "monok8s.io/can-test";
/// All labels that slotup sets on a Node.
pub const OWN_LABELS: [&str; 8] = [
    VERSION_LABEL,
    IMAGE_LABEL,
    SOAKED_LABEL,
    KUBERNETES_LABEL,
    CANARY_LABEL,
    DOUBTED_LABEL,
    WATCHING_LABEL,
    TESTER_LABEL,
];
/// The annotation that marks a cordon as slotup's own, and not an admin's.
const CORDON_MARK: &str = "monok8s.io/cordoned";
/// The annotation that holds a [`Baseline`].
const BASELINE: &str = "monok8s.io/baseline";
/// The annotation that holds a [`Profile`].
const PROFILE: &str = "monok8s.io/board";
/// The annotation that holds [`Doubts`].
const DOUBTS: &str = "monok8s.io/doubts";
/// The annotation that says which gates the node's last update had to go without, and why.
const SKIPPED_GATES: &str = "monok8s.io/skipped-gates";

/// A label that begins with this prefix gives the node the role that follows the prefix.
pub const ROLE_PREFIX: &str = "node-role.kubernetes.io/";
/// Nodes with one of these roles may hold a vote in etcd.
pub(super) const QUORUM_ROLES: [&str; 3] = ["control-plane", "master", "etcd"];

/// Labels to change on a Node, each with its new value. A value of `None` removes the label.
pub type LabelChanges = Vec<(&'static str, Option<String>)>;

/// The parts of a Node that slotup uses.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "StoredNode")]
pub struct Node {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
    pub is_ready: bool,
    /// A tag of the time at which the `Ready` condition last changed.
    pub ready_since: Tag,
    /// The message that says why the Node is not Ready. It is empty while the Node is Ready.
    pub not_ready_message: String,
    /// The boot in which the kubelet last reported the Node's status.
    pub boot: Option<Tag>,
    /// The version that the kubelet reports.
    pub kubelet: Option<Kubernetes>,
    pub is_cordoned: bool,
    /// Whether the Node has the annotation which says that slotup has cordoned it.
    pub has_cordon_mark: bool,
    /// The names of the attachable volumes that the kubelet is still using.
    pub volumes_in_use: Vec<String>,
    /// The name of a pause image that the node's container runtime has.
    pub pause_image: Option<String>,
    pub baseline: Option<Box<Baseline>>,
    pub profile: Option<Arc<Profile>>,
    pub doubts: Option<Box<Doubts>>,
    /// The gates that the node's last update had to go without, each with the cause.
    pub skipped_gates: Option<String>,
}

/// What a node on probation has seen of the image that it has completed.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Doubts {
    /// The image, as a label names it.
    pub image: String,
    /// A tag of the OSUpgrade and its `retryNonce`. Another attempt begins with no doubts.
    pub attempt: Tag,
    /// The tag of the boot to which the uptimes below belong.
    pub boot: Tag,
    /// The uptime in seconds since which each thing has not worked. A thing is `node`, `hooks`, or
    /// the tag of a workload. There is no uptime while another node's turn may be the cause.
    pub since: BTreeMap<String, Option<u64>>,
    /// About when the node last had a pod of a doubted workload, as an uptime in seconds.
    pub pod_seen: Option<u64>,
    /// The message about each workload whose pod the kubelet has refused.
    pub refusals: BTreeMap<Tag, String>,
    /// The workloads whose pods began to work here only after the sender's turn. The sender's drain
    /// may have been the cause, so they are not doubted again.
    pub cleared: BTreeSet<Tag>,
    /// The value of [`WATCHING_LABEL`], if the node is the canary.
    pub turns: Option<Tag>,
    /// The workloads that other nodes were sending when the canary last looked. With these, it can
    /// check their pods even if its slotup was down for the rest of the turn.
    pub sent: BTreeSet<Tag>,
}

impl Doubts {
    /// Whether something does not work just now.
    pub fn has_any(&self) -> bool {
        !self.since.is_empty()
    }

    /// Returns the labels by which other nodes learn of these `doubts`.
    pub fn labels(doubts: Option<&Self>) -> LabelChanges {
        let doubted = doubts.filter(|it| it.has_any()).map(|it| it.image.clone());
        let turns = doubts.and_then(|it| it.turns).map(|tag| tag.to_string());
        vec![(DOUBTED_LABEL, doubted), (WATCHING_LABEL, turns)]
    }
}

/// What `slotup plan` has to know about a board. Each node publishes this in an annotation.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Profile {
    /// The version of the running image.
    pub version: Option<Version>,
    /// The board's name, if the configuration sets one.
    pub compatible: Option<String>,
    /// The names that the device tree gives the board.
    pub device_tree: Vec<String>,
    /// Whether the running image has kubeadm.
    pub kubeadm: bool,
    /// Whether the hold is on.
    pub hold: bool,
    /// Whether the node's slotup knows `waitFor` and `drain.waitForPods`.
    pub waits: bool,
    /// The slot record of the running slot.
    pub running: Option<String>,
    /// The slot record of the spare slot, if that slot is `bad`.
    pub spare: Option<String>,
}

/// A note of what worked just before the node went down. It stays on the Node until the node is
/// back in service.
#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    /// The tag of the boot in which the note was made.
    pub boot: String,
    /// Whether the node could start a pause pod.
    pub starts_pods: bool,
    /// Whether that pod could connect to the Service of the apiserver.
    #[serde(default)]
    pub reaches_service: bool,
    /// A Service, as `NAMESPACE/NAME`, to whose pod on another node that pod could connect.
    pub reaches_pod_of: Option<String>,
    /// The role of each DaemonSet or static pod that was Ready, with a tag of its `Pod::run`.
    pub pods: BTreeMap<String, String>,
}

/// A Node in the form in which the apiserver sends it.
#[derive(Deserialize)]
struct StoredNode {
    metadata: Metadata,
    #[serde(default)]
    spec: NodeSpec,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<ObjectCondition>,
    node_info: NodeInfo,
    volumes_in_use: Vec<String>,
    images: Vec<ContainerImage>,
}

#[derive(Deserialize)]
struct ContainerImage {
    names: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeInfo {
    #[serde(rename = "bootID")]
    boot_id: Option<String>,
    kubelet_version: Option<String>,
}

impl From<StoredNode> for Node {
    fn from(node: StoredNode) -> Self {
        let (metadata, info) = (node.metadata, node.status.node_info);
        let ready = ObjectCondition::find_ready(node.status.conditions);
        let mut images = node
            .status
            .images
            .into_iter()
            .flat_map(|image| image.names)
            .flatten();
        let [baseline, profile, doubts, skipped_gates] =
            [BASELINE, PROFILE, DOUBTS, SKIPPED_GATES].map(|key| metadata.annotations.get(key));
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
            doubts: doubts.and_then(|text| serde_json::from_slice(text.as_bytes()).ok()),
            skipped_gates: skipped_gates.cloned(),
            boot: info.boot_id.as_deref().map(Tag::of),
            kubelet: info.kubelet_version.and_then(|text| text.parse().ok()),
            is_cordoned: node.spec.unschedulable,
            has_cordon_mark: metadata.annotations.contains_key(CORDON_MARK),
            volumes_in_use: node.status.volumes_in_use,
        }
    }
}

/// Whether `image` is the name of a pause image, such as `registry.k8s.io/pause:3.10`.
pub fn is_pause_image(image: &str) -> bool {
    let name = image.rsplit('/').next().unwrap_or_default();
    // k3s and RKE2 call their copy `mirrored-pause`.
    name.trim_start_matches("mirrored-").starts_with("pause:") && !image.contains(' ')
}

impl Object for Node {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Node {
    pub const COLLECTION: &str = "/api/v1/nodes";

    /// Reads this board's own Node.
    pub fn get(client: &Client) -> Result<Self> {
        let path = format!("{}/{}", Self::COLLECTION, client.node_name()?);
        client.get(&path)?.json()
    }

    /// Returns the path with which to list or watch only the Node of this `name`.
    pub fn watch_path(name: &str) -> String {
        format!("{}?fieldSelector=metadata.name={name}", Self::COLLECTION)
    }

    /// Returns the value of [`TESTER_LABEL`] for this `image`, under the OSUpgrade with this tag.
    pub fn tester_label(image: Digest, upgrade: Tag) -> String {
        format!("{}-{upgrade}", Self::image_label(image))
    }

    /// Returns the label value that stands for `image`. It is the first half of the checksum,
    /// because a whole one is too long for a label.
    pub fn image_label(image: Digest) -> String {
        format!("{:.32}", image.to_string())
    }

    /// Whether the kubelet has reported the Node as Ready in this `boot`. A Node stays Ready for a
    /// while after its kubelet has gone, so a condition from an earlier boot does not count.
    pub fn is_ready_in(&self, boot: Tag) -> bool {
        self.is_ready && self.boot == Some(boot)
    }

    pub fn is_control_plane(&self) -> bool {
        self.has_role("control-plane")
    }

    /// Whether the node has a role with which it may hold a vote in etcd.
    pub fn is_in_quorum(&self) -> bool {
        QUORUM_ROLES.iter().any(|role| self.has_role(role))
    }

    fn has_role(&self, role: &str) -> bool {
        let mut keys = self.labels.keys();
        keys.any(|key| key.strip_prefix(ROLE_PREFIX) == Some(role))
            || self.labels.get("kubernetes.io/role").map(String::as_str) == Some(role)
    }

    /// Applies `changes` to the Node's labels, and returns the Node as it is afterwards.
    pub fn label(&self, client: &Client, changes: &LabelChanges) -> Result<Self> {
        let mut patch = json!({});
        for (key, value) in changes {
            patch["metadata"]["labels"][key] = json!(value);
        }
        client.patch(&self.path(), &patch)?.json()
    }

    /// Stores the `baseline` of an update, and the gates that the update has to go without. Returns
    /// the Node as it is afterwards.
    pub fn set_baseline(
        &self,
        client: &Client,
        baseline: Option<&Baseline>,
        skipped_gates: &[String],
    ) -> Result<Self> {
        let baseline = baseline.map(|baseline| json!(baseline).to_string());
        let skipped = (!skipped_gates.is_empty()).then(|| skipped_gates.join("; "));
        let annotations = json!({BASELINE: baseline, SKIPPED_GATES: skipped});
        self.change(client, json!({"annotations": annotations}))
    }

    /// Removes the baseline, and returns the Node as it is afterwards.
    pub fn drop_baseline(&self, client: &Client) -> Result<Self> {
        self.change(client, json!({"annotations": {BASELINE: null}}))
    }

    /// Stores or removes the node's `doubts` together with the label that shows them to other
    /// nodes. Returns the Node as it is afterwards.
    pub fn set_doubts(&self, client: &Client, doubts: Option<&Doubts>) -> Result<Self> {
        let metadata = json!({
            "labels": BTreeMap::from_iter(Doubts::labels(doubts)),
            "annotations": {DOUBTS: doubts.map(|doubts| json!(doubts).to_string())},
        });
        self.change(client, metadata)
    }

    /// Stores `profile` on the Node, and returns the Node as it is afterwards.
    pub fn publish(&self, client: &Client, profile: &Profile) -> Result<Self> {
        let annotations = json!({PROFILE: json!(profile).to_string()});
        self.change(client, json!({"annotations": annotations}))
    }

    fn change(&self, client: &Client, metadata: Value) -> Result<Self> {
        client
            .patch(&self.path(), &json!({"metadata": metadata}))?
            .json()
    }

    /// Sets or releases the cordon together with slotup's mark, and returns the Node as it is
    /// afterwards. If the Node has changed since it was read, an admin may have acted, so this
    /// changes nothing and returns `None`.
    pub fn set_cordon(&self, client: &Client, on: bool) -> Result<Option<Self>> {
        let mark: Value = on.then_some("slotup").into();
        let patch = json!({
            "metadata": {
                "resourceVersion": self.resource_version,
                "annotations": {CORDON_MARK: mark},
            },
            "spec": {"unschedulable": on.then_some(true)},
        });
        client.patch(&self.path(), &patch)?.unless_conflict()
    }

    fn path(&self) -> String {
        format!("{}/{}", Self::COLLECTION, self.name)
    }
}
