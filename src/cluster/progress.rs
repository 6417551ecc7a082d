//! The OSUpgradeProgress: one node's account of one OSUpgrade.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::client::Answer;
use super::{API_VERSION, Client, Upgrade};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::release::{Tag, Version};
use crate::text;

const MAX_MESSAGE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Phase {
    Pending,
    Downloading,
    Writing,
    Verifying,
    Draining,
    Rebooting,
    Confirming,
    Upgrading,
    Completed,
    Skipped,
    Failed,
}

/// Serializes as a merge patch: `None` clears a field.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    pub reason: Option<Reason>,
    pub message: String,
    pub current_version: Option<Version>,
    pub percent: Option<u8>,
    /// `None` leaves these fields as they are: during a trial the node knows
    /// only its own record.
    #[serde(flatten)]
    pub route: Option<Route>,
}

impl Status {
    /// Comparable with [`ProgressObject::stage`].
    pub fn stage(&self) -> Value {
        json!([self.phase, self.reason])
    }

    /// Whether an attempt went wrong, and so is news even if the last did too.
    pub fn is_setback(&self) -> bool {
        let is_fault = |reason: Reason| reason.is_passing() && !reason.is_waiting();
        self.phase == Phase::Failed || self.reason.is_some_and(is_fault)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub target_version: Option<Version>,
    pub planned_path: Option<Vec<Version>>,
    pub source_generation: i64,
}

/// An object that is known to be this node's, as it was last seen.
pub struct ProgressObject {
    path: String,
    object: Value,
}

impl ProgressObject {
    /// Adopts the object, or creates it.
    pub fn open(client: &Client, namespace: &str, upgrade: &Upgrade) -> Result<Self> {
        let (source, node) = (&upgrade.metadata.name, client.node_name()?);
        let name = object_name(source, &node);
        let collection = collection(namespace);
        let path = format!("{collection}/{name}");

        let owner = json!({
            "apiVersion": API_VERSION,
            "kind": "OSUpgrade",
            "name": source,
            "uid": upgrade.metadata.uid,
        });

        let mut answer = client.get(&path)?;
        if answer.status == StatusCode::NOT_FOUND {
            let mut object = new_object(&name, source, &node);
            object["metadata"]["ownerReferences"] = json!([owner]);
            answer = client.create(&collection, &object)?;
        }
        if answer.status == StatusCode::CONFLICT {
            answer = client.get(&path)?;
        }

        let object: Value = answer.json()?;
        let (its_node, its_source) = (
            &object["spec"]["nodeName"],
            &object["spec"]["sourceRef"]["name"],
        );
        if *its_node != node || its_source != source {
            fail!(
                ProgressConflict,
                "OSUpgradeProgress {namespace}/{name} belongs to node {its_node} and OSUpgrade \
                 {its_source}, not to {node:?} and {source:?}; delete it, or rename the OSUpgrade"
            );
        }
        Ok(Self { path, object }.owned_by(client, owner))
    }

    /// An adopted object, too, should go away with its OSUpgrade. If this
    /// fails, the next pass tries again.
    fn owned_by(mut self, client: &Client, owner: Value) -> Self {
        let metadata = &self.object["metadata"];
        let mut owners = metadata["ownerReferences"]
            .as_array()
            .cloned()
            .unwrap_or_default();
        if owners.iter().all(|present| present["uid"] != owner["uid"]) {
            owners.retain(|present| present["kind"] != owner["kind"]);
            owners.push(owner);
            let patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "ownerReferences": owners}});
            if let Ok(object) = client.patch(&self.path, &patch).and_then(Answer::json) {
                self.object = object;
            }
        }
        self
    }

    /// Writes `status`, unless the object says so already. The patch is
    /// conditional, so it cannot land on an object that has been replaced.
    pub fn update(mut self, client: &Client, status: &Status) -> Result<Self> {
        let mut wanted = serde_json::to_value(status)?;
        wanted["message"] = text::excerpt(&status.message, MAX_MESSAGE).into();
        // What a trial saw is lost at the reboot, except from here.
        let stored = self.object["status"]["message"]
            .as_str()
            .unwrap_or_default();
        if status.reason == Some(Reason::RolledBack) && stored.starts_with(&status.message) {
            wanted["message"] = stored.into();
        }
        if self.says(&wanted) {
            return Ok(self);
        }
        let now = clock::timestamp();
        let mut fields = wanted.clone();
        let stored = &self.object["status"];
        if status.phase != Phase::Completed {
            fields["completedAt"] = Value::Null;
        } else if stored["completedAt"].is_null()
            || stored["currentVersion"] != wanted["currentVersion"]
        {
            fields["completedAt"] = now.clone().into();
        }
        fields["lastUpdatedAt"] = now.into();

        let version = &self.object["metadata"]["resourceVersion"];
        let patch = json!({"metadata": {"resourceVersion": version}, "status": fields});
        self.object = client
            .patch(&format!("{}/status", self.path), &patch)?
            .json()?;
        ensure!(
            self.says(&wanted),
            "the apiserver dropped part of the status; apply `slotup manifests` again"
        );
        Ok(self)
    }

    /// The stored phase and reason.
    pub fn stage(&self) -> Value {
        json!([
            self.object["status"]["phase"],
            self.object["status"]["reason"]
        ])
    }

    pub fn has_ended(&self) -> bool {
        matches!(
            self.object["status"]["phase"].as_str(),
            Some("Completed" | "Skipped" | "Failed")
        )
    }

    fn says(&self, status: &Value) -> bool {
        let mut fields = status.as_object().into_iter().flatten();
        fields.all(|(key, value)| self.object["status"][key] == *value)
    }
}

pub fn collection(namespace: &str) -> String {
    format!("/apis/{API_VERSION}/namespaces/{namespace}/osupgradeprogresses")
}

pub fn new_object(name: &str, source: &str, node: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "OSUpgradeProgress",
        "metadata": {"name": name},
        "spec": {"nodeName": node, "sourceRef": {"name": source}},
    })
}

/// `<upgrade>-<node>`, ending in a hash where that would be too long.
pub fn object_name(upgrade: &str, node: &str) -> String {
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
