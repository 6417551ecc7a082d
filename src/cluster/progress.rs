//! The OSUpgradeProgress: one node's account of one OSUpgrade.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::connection::Answer;
use super::object::{Metadata, Object};
use super::{Client, Upgrade};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::release::{API_VERSION, Tag, Version};
use crate::text;

const MAX_MESSAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub enum ProgressPhase {
    Pending,
    Downloading,
    Writing,
    Verifying,
    Draining,
    Rebooting,
    Confirming,
    Upgrading,
    Soaking,
    Completed,
    Skipped,
    Failed,
}

impl ProgressPhase {
    pub const ALL: [Self; 12] = {
        use ProgressPhase::*;
        [
            Pending,
            Downloading,
            Writing,
            Verifying,
            Draining,
            Rebooting,
            Confirming,
            Upgrading,
            Soaking,
            Completed,
            Skipped,
            Failed,
        ]
    };

    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Skipped | Self::Failed)
    }
}

/// Serializes as a merge patch: `None` clears a field.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgressStatus {
    pub phase: ProgressPhase,
    pub reason: Option<Reason>,
    pub message: String,
    pub current_version: Option<Version>,
    pub percent: Option<u8>,
    /// `None` leaves these fields as they are: during a trial the node knows
    /// only its own record.
    #[serde(flatten)]
    pub planned: Option<PlanFields>,
}

impl ProgressStatus {
    /// Comparable with [`ProgressObject::stage`].
    pub fn stage(&self) -> Value {
        json!([self.phase, self.reason])
    }

    /// Whether an attempt went wrong, and so is news even if the last did too.
    pub fn is_setback(&self) -> bool {
        let is_fault = |reason: Reason| reason.is_transient() && !reason.is_waiting();
        self.phase == ProgressPhase::Failed || self.reason.is_some_and(is_fault)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanFields {
    pub target_version: Option<Version>,
    pub planned_path: Option<Vec<Version>>,
    pub source_generation: i64,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ProgressObject {
    metadata: Metadata,
    spec: Spec,
    /// As it is stored, to compare with a merge patch.
    status: Value,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    node_name: String,
    source_ref: SourceRef,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
struct SourceRef {
    name: String,
}

impl Object for ProgressObject {
    fn name(&self) -> &str {
        &self.metadata.name
    }
}

impl ProgressObject {
    /// The query for a watch of one node's object.
    pub fn only(namespace: &str, upgrade: &str, node: &str) -> String {
        let (collection, name) = (collection(namespace), object_name(upgrade, node));
        format!("{collection}?fieldSelector=metadata.name={name}")
    }

    /// Adopts this node's object, or creates it.
    pub fn open(client: &Client, namespace: &str, upgrade: &Upgrade) -> Result<Self> {
        if let Some(object) = Self::find(client, namespace, upgrade)? {
            return Ok(object.owned_by(client, upgrade));
        }
        let mut object = new_object(&upgrade.name, &client.node_name()?);
        object["metadata"]["ownerReferences"] = json!([upgrade.as_owner()]);
        client.create(&collection(namespace), &object)?.json()
    }

    /// Fails if the name is taken by someone else's.
    pub fn find(client: &Client, namespace: &str, upgrade: &Upgrade) -> Result<Option<Self>> {
        let (source, node) = (&upgrade.name, client.node_name()?);
        let name = object_name(source, &node);
        let answer = client.get(&format!("{}/{name}", collection(namespace)))?;
        if answer.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let object: Self = answer.json()?;
        let (its_node, its_source) = (&object.spec.node_name, &object.spec.source_ref.name);
        if (its_node, its_source) != (&node, source) {
            fail!(
                ProgressConflict,
                "OSUpgradeProgress {namespace}/{name} belongs to node {its_node:?} and OSUpgrade \
                 {its_source:?}, not to {node:?} and {source:?}; delete it, or rename the OSUpgrade"
            );
        }
        Ok(Some(object))
    }

    /// An adopted object, too, should go away with its OSUpgrade. If this
    /// fails, the next pass tries again.
    fn owned_by(mut self, client: &Client, upgrade: &Upgrade) -> Self {
        let (owner, mut owners) = (upgrade.as_owner(), self.metadata.owner_references.clone());
        if owners.iter().any(|present| present.uid == owner.uid) {
            return self;
        }
        // What it says is about another OSUpgrade, whose generation may have the same number.
        if self.generation().is_some() {
            let patch = json!({"status": {"sourceGeneration": null}});
            let path = format!("{}/status", self.path());
            match client.patch(&path, &patch).and_then(Answer::json) {
                Ok(cleared) => self = cleared,
                Err(_) => return self,
            }
        }
        owners.retain(|present| present.kind != owner.kind);
        owners.push(owner);
        let version = &self.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version, "ownerReferences": owners}});
        let patched = client.patch(&self.path(), &patch).and_then(Answer::json);
        patched.unwrap_or(self)
    }

    fn path(&self) -> String {
        format!(
            "{}/{}",
            collection(&self.metadata.namespace),
            self.metadata.name
        )
    }

    /// Writes `status`, unless the object says so already. The patch is
    /// conditional, so it cannot land on an object that has been replaced.
    pub fn update(mut self, client: &Client, status: &ProgressStatus) -> Result<Self> {
        let mut wanted = serde_json::to_value(status)?;
        wanted["message"] = text::excerpt(&status.message, MAX_MESSAGE).into();
        // What a trial saw is lost at the reboot, except from here.
        let stored = self.status["message"].as_str().unwrap_or_default();
        if status.reason == Some(Reason::RolledBack) && stored.starts_with(&status.message) {
            wanted["message"] = stored.into();
        }
        if self.says(&wanted) {
            return Ok(self);
        }
        let now = clock::timestamp();
        let mut fields = wanted.clone();
        let stored = &self.status;
        if status.phase != ProgressPhase::Completed {
            fields["completedAt"] = Value::Null;
        } else if stored["completedAt"].is_null()
            || stored["currentVersion"] != wanted["currentVersion"]
        {
            fields["completedAt"] = now.clone().into();
        }
        fields["lastUpdatedAt"] = now.into();

        let version = &self.metadata.resource_version;
        let patch = json!({"metadata": {"resourceVersion": version}, "status": fields});
        self = client
            .patch(&format!("{}/status", self.path()), &patch)?
            .json()?;
        ensure!(
            self.says(&wanted),
            "the apiserver dropped part of the status; apply `slotup manifests` again"
        );
        Ok(self)
    }

    /// The stored phase and reason.
    pub fn stage(&self) -> Value {
        json!([self.status["phase"], self.status["reason"]])
    }

    pub fn generation(&self) -> Option<i64> {
        self.status["sourceGeneration"].as_i64()
    }

    pub fn has_ended(&self) -> bool {
        ProgressPhase::deserialize(&self.status["phase"]).is_ok_and(ProgressPhase::is_final)
    }

    /// By the fields that every CRD stores as they are sent.
    pub fn says_in_short(&self, status: &ProgressStatus) -> bool {
        self.stage() == status.stage()
            && self.status["currentVersion"] == json!(status.current_version)
    }

    fn says(&self, status: &Value) -> bool {
        let mut fields = status.as_object().into_iter().flatten();
        fields.all(|(key, value)| self.status[key] == *value)
    }
}

pub fn collection(namespace: &str) -> String {
    format!("/apis/{API_VERSION}/namespaces/{namespace}/osupgradeprogresses")
}

pub fn new_object(upgrade: &str, node: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "OSUpgradeProgress",
        "metadata": {"name": object_name(upgrade, node)},
        "spec": {"nodeName": node, "sourceRef": {"name": upgrade}},
    })
}

/// `<upgrade>-<node>`, ending in a hash where that would be too long.
fn object_name(upgrade: &str, node: &str) -> String {
    let name = format!("{upgrade}-{node}");
    match name.get(..244).filter(|_| name.len() > 253) {
        Some(start) => format!("{}-{}", start.trim_end_matches(['-', '.']), Tag::of(&name)),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlong_names_stay_valid_and_distinct() {
        assert_eq!(object_name("december", "node-1"), "december-node-1");
        let long = "x".repeat(243) + ".yyyyyy";
        let names = ["node-1", "node-2"].map(|node| object_name(&long, node));
        assert_ne!(names[0], names[1]);
        assert!(
            names
                .iter()
                .all(|n| crate::config::check_object_name(n).is_ok() && !n.contains(".-"))
        );
    }
}
