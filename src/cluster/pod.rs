//! The pods on this node, as a drain sees them.

use anyhow::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use ureq::http::StatusCode;

use super::Client;
use super::object::{Condition, Metadata, Object, is_ready};
use super::pause_pod::MANAGER_LABEL;

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The UID of what would replace it.
    pub controller: Option<String>,
    /// A mirror pod, or one that its DaemonSet would start here again.
    pub belongs_here: bool,
    /// It runs, and nothing would replace it.
    pub is_unmanaged: bool,
    pub has_local_data: bool,
    /// How many of its volumes may be attached to the node.
    pub claims: usize,
    pub is_ready: bool,
    pub is_leaving: bool,
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    volumes: Vec<Volume>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    empty_dir: Option<IgnoredAny>,
    #[serde(alias = "ephemeral", alias = "iscsi", alias = "fc")]
    persistent_volume_claim: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

impl From<Stored> for Pod {
    fn from(pod: Stored) -> Self {
        let (metadata, volumes) = (pod.metadata, pod.spec.volumes.iter());
        let is_live = !matches!(pod.status.phase.as_str(), "Succeeded" | "Failed");
        let mut owners = metadata.owner_references.iter();
        let controller = owners.find(|owner| owner.controller == Some(true));
        let is_ours = metadata.labels.get(MANAGER_LABEL).map(String::as_str) == Some("slotup");
        Self {
            controller: controller.map(|owner| owner.uid.clone()),
            belongs_here: metadata
                .annotations
                .contains_key("kubernetes.io/config.mirror")
                || is_live && controller.is_some_and(|owner| owner.kind == "DaemonSet"),
            is_unmanaged: is_live && controller.is_none() && !is_ours,
            has_local_data: is_live && volumes.clone().any(|v| v.empty_dir.is_some()),
            claims: volumes.flat_map(|v| v.persistent_volume_claim).count(),
            is_ready: is_ready(&pod.status.conditions),
            is_leaving: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
        }
    }
}

impl Object for Pod {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Pod {
    pub fn on(node: &str) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName={node}")
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Returns why it was refused, if it was. A kubelet is refused a pod that is
    /// gone, so only the next list says what a refusal meant.
    pub fn evict(&self, client: &Client, is_dry_run: bool) -> Result<Option<String>> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "deleteOptions": {
                "preconditions": {"uid": self.uid},
                "dryRun": is_dry_run.then_some(["All"]),
            },
        });
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/eviction",
            self.namespace, self.name
        );
        let answer = client.create_once(&path, &eviction)?;
        let is_refused = !answer.status.is_success() && answer.status != StatusCode::NOT_FOUND;
        Ok(is_refused.then(|| answer.message()))
    }
}
