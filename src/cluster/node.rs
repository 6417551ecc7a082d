//! Nodes: this board's own, and what it needs to know of the others.

use anyhow::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::Client;
use super::selector::Labels;
use crate::release::{Digest, Kubernetes};

/// The version at which the node has come to rest.
pub const VERSION_LABEL: &str = "monok8s.io/version";
/// The image that the node has completed, which others may then boot too.
pub const IMAGE_LABEL: &str = "monok8s.io/image";
/// The last Kubernetes version that the node has finished, kubeadm and all.
pub const KUBERNETES_LABEL: &str = "monok8s.io/kubernetes";
/// The annotation that makes a cordon ours.
const CORDON_MARK: &str = "monok8s.io/cordoned";
const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

pub const ALL: &str = "/api/v1/nodes";
pub const CONTROL_PLANES: &str =
    "/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane";

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub(super) uid: String,
    pub(super) ready: bool,
    pub(super) kubelet: Option<Kubernetes>,
    boot_id: String,
    unschedulable: bool,
    marked: bool,
    resource_version: String,
}

/// A Node, of which only a change in the labels matters.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(from = "Node")]
pub struct NodeLabels(pub(super) String, Labels);

impl From<Node> for NodeLabels {
    fn from(node: Node) -> Self {
        Self(node.name, node.labels)
    }
}

impl From<Value> for Node {
    fn from(node: Value) -> Self {
        let text = |path| {
            node.pointer(path)
                .and_then(Value::as_str)
                .unwrap_or_default()
                .to_owned()
        };
        let mut conditions = node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        Self {
            name: text("/metadata/name"),
            labels: Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default(),
            uid: text("/metadata/uid"),
            ready: conditions.any(|c| c["type"] == "Ready" && c["status"] == "True"),
            kubelet: text("/status/nodeInfo/kubeletVersion").parse().ok(),
            boot_id: text("/status/nodeInfo/bootID"),
            unschedulable: node["spec"]["unschedulable"] == true,
            marked: !node["metadata"]["annotations"][CORDON_MARK].is_null(),
            resource_version: text("/metadata/resourceVersion"),
        }
    }
}

impl Node {
    pub fn get(client: &Client) -> Result<Self> {
        client
            .get(&format!("{ALL}/{}", client.node_name()?))?
            .json()
    }

    pub fn control_planes(client: &Client) -> Result<Vec<Self>> {
        client.list(CONTROL_PLANES)
    }

    /// The query for a list or a watch of this node alone.
    pub fn only(name: &str) -> String {
        format!("{ALL}?fieldSelector=metadata.name={name}")
    }

    pub fn is_alone(client: &Client) -> Result<bool> {
        Ok(count(client, "limit=2")? < 2)
    }

    pub fn has_any_completed(client: &Client, image: Digest) -> Result<bool> {
        let query = format!(
            "limit=1&labelSelector={IMAGE_LABEL}={}",
            Self::image_label(image)
        );
        Ok(count(client, &query)? > 0)
    }

    /// A label holds less than a whole digest.
    pub fn image_label(image: Digest) -> String {
        format!("{:.32}", image.to_string())
    }

    /// A Node stays Ready for a while after its kubelet has gone, so the
    /// condition counts only if the kubelet of this very boot wrote it.
    pub fn is_ready_in(&self, boot_id: &str) -> bool {
        self.ready && self.boot_id == boot_id
    }

    pub fn is_control_plane(&self) -> bool {
        self.labels.contains_key(CONTROL_PLANE_LABEL)
    }

    /// A kubelet says its new version before kubeadm has run, so its word
    /// counts only for a node that slotup has not labelled.
    pub fn finished(&self) -> Option<Kubernetes> {
        let labelled = self.labels.get(KUBERNETES_LABEL);
        labelled
            .and_then(|label| label.parse().ok())
            .or(self.kubelet)
    }

    /// Sets these labels, or removes them, unless they are so already.
    pub fn label(&mut self, client: &Client, labels: &[(&str, Option<String>)]) -> Result<()> {
        let changes = labels
            .iter()
            .filter(|(key, value)| self.labels.get(*key) != value.as_ref());
        let changes: Map<_, _> = changes
            .map(|(key, value)| (key.to_string(), json!(value)))
            .collect();
        match changes.is_empty() {
            true => Ok(()),
            false => self.patch(client, &json!({"metadata": {"labels": changes}})),
        }
    }

    pub fn has_our_mark(&self) -> bool {
        self.marked
    }

    pub(super) fn has_our_cordon(&self) -> bool {
        self.marked && self.unschedulable
    }

    /// A cordon that is there already stays its owner's.
    pub(super) fn cordon(&mut self, client: &Client) -> Result<()> {
        match self.unschedulable {
            true => Ok(()),
            false => self.set_cordon(client, json!(true), json!("slotup")),
        }
    }

    pub(super) fn uncordon(&mut self, client: &Client) -> Result<()> {
        match self.marked {
            true => self.set_cordon(client, Value::Null, Value::Null),
            false => Ok(()),
        }
    }

    /// Conditional, since an admin may have acted after the Node was read.
    fn set_cordon(&mut self, client: &Client, unschedulable: Value, mark: Value) -> Result<()> {
        let metadata =
            json!({"resourceVersion": self.resource_version, "annotations": {CORDON_MARK: mark}});
        self.patch(
            client,
            &json!({"metadata": metadata, "spec": {"unschedulable": unschedulable}}),
        )
    }

    fn patch(&mut self, client: &Client, patch: &Value) -> Result<()> {
        *self = client
            .patch(&format!("{ALL}/{}", self.name), patch)?
            .json()?;
        Ok(())
    }
}

/// Of one page. A page that is cut short counts as too few, which is the safe
/// side for the image; the apiserver fills a page when no label is asked for.
fn count(client: &Client, query: &str) -> Result<usize> {
    #[derive(Deserialize)]
    struct Page {
        items: Vec<IgnoredAny>,
    }
    Ok(client
        .get(&format!("{ALL}?{query}"))?
        .json::<Page>()?
        .items
        .len())
}
