//! The progress object (OSUpgradeProgress), which holds one node's status for one OSUpgrade.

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
/// The CRD of an earlier release drops these fields, and a rollout can do without them.
const OPTIONAL_FIELDS: [&str; 2] = ["skippedGates", "targetImages"];

/// The `phase` of a progress object. docs/osupgrade.md explains each value.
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

    /// Whether a node in this phase has nothing more to do for the OSUpgrade.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Skipped | Self::Failed)
    }
}

/// The status that a node writes to its progress object. It serializes as a merge patch, in which
/// `None` clears a field.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ProgressStatus {
    pub phase: ProgressPhase,
    pub reason: Option<Reason>,
    pub message: String,
    /// The version that the node runs now.
    pub current_version: Option<Version>,
    /// How much of the present phase is done.
    pub percent: Option<u8>,
    /// The gates that the node's update has to go without. The message names them too.
    pub skipped_gates: Option<String>,
    /// The node's plan. `None` leaves the stored plan as it is, which is needed during a trial,
    /// when the node knows only its own slot record.
    #[serde(flatten)]
    pub planned: Option<PlanFields>,
}

impl ProgressStatus {
    /// Returns the phase and the reason, in the form of [`ProgressObject::phase_and_reason`].
    pub fn phase_and_reason(&self) -> Value {
        json!([self.phase, self.reason])
    }

    /// Whether the status reports that an attempt has gone wrong. Such a status is worth an Event
    /// even if the previous attempt went wrong in the same way.
    pub fn is_failed_attempt(&self) -> bool {
        let is_fault = |reason: Reason| reason.is_transient() && !reason.is_waiting();
        self.phase == ProgressPhase::Failed || self.reason.is_some_and(is_fault)
    }
}

/// The fields of a progress object's status that say what the node plans to install.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanFields {
    /// The version at the end of the upgrade path.
    pub target_version: Option<Version>,
    /// That version, followed by a tag of the checksums that the catalog has for it.
    pub target_images: Option<String>,
    /// The versions that the node has yet to install, in order.
    pub planned_path: Option<Vec<Version>>,
    /// The generation of the OSUpgrade's spec that the status is about.
    pub source_generation: i64,
}

/// This node's progress object for one OSUpgrade, as it was last read or written.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ProgressObject {
    metadata: Metadata,
    spec: ProgressSpec,
    /// The status exactly as it is stored, so that it can be compared with a merge patch.
    status: Value,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProgressSpec {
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
    /// Returns the path with which to watch only the progress object of `node` for `upgrade`.
    pub fn watch_path(namespace: &str, upgrade: &str, node: &str) -> String {
        let (collection, name) = (collection(namespace), object_name(upgrade, node));
        format!("{collection}?fieldSelector=metadata.name={name}")
    }

    /// Returns this node's progress object for `upgrade`. The object is created if it does not
    /// exist, and is made to belong to `upgrade` if it does.
    pub fn open(client: &Client, namespace: &str, upgrade: &Upgrade) -> Result<Self> {
        if let Some(object) = Self::find(client, namespace, upgrade)? {
            return Ok(object.set_owner(client, upgrade));
        }
        let mut object = new_object(&upgrade.name, &client.node_name()?);
        object["metadata"]["ownerReferences"] = json!([upgrade.as_owner()]);
        client.create(&collection(namespace), &object)?.json()
    }

    /// Reads this node's progress object for `upgrade`, or returns `None` if there is none. Fails
    /// if the object of that name belongs to another node or another OSUpgrade.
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

    /// Makes `upgrade` the owner of an existing object, so that the object is deleted with it. A
    /// failure is ignored, because the next pass tries again.
    fn set_owner(mut self, client: &Client, upgrade: &Upgrade) -> Self {
        let (owner, mut owners) = (upgrade.as_owner(), self.metadata.owner_references.clone());
        if owners.iter().any(|present| present.uid == owner.uid) {
            return self;
        }
        // The stored status is about another OSUpgrade, whose generation may have the same number
        // as this one's.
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

    /// Writes `status`, unless the object has that status already. The patch names the object's
    /// `resourceVersion`, so it cannot change an object that has been replaced.
    pub fn update(mut self, client: &Client, status: &ProgressStatus) -> Result<Self> {
        let mut wanted = serde_json::to_value(status)?;
        wanted["message"] = text::excerpt(&status.message, MAX_MESSAGE).into();
        // The stored message may have details of the failed trial that the board has lost in the
        // reboot, so that message is kept.
        let stored = self.status["message"].as_str().unwrap_or_default();
        if status.reason == Some(Reason::RolledBack) && stored.starts_with(&status.message) {
            wanted["message"] = stored.into();
        }
        if self.has_fields(&wanted) {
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
        for key in OPTIONAL_FIELDS {
            wanted[key] = self.status[key].clone();
        }
        ensure!(
            self.has_fields(&wanted),
            "the apiserver dropped part of the status; apply `slotup manifests` again"
        );
        Ok(self)
    }

    /// Returns the stored phase and reason.
    pub fn phase_and_reason(&self) -> Value {
        json!([self.status["phase"], self.status["reason"]])
    }

    /// Returns the generation of the OSUpgrade's spec that the stored status is about.
    pub fn generation(&self) -> Option<i64> {
        self.status["sourceGeneration"].as_i64()
    }

    /// Whether the stored phase is a final one.
    pub fn has_ended(&self) -> bool {
        ProgressPhase::deserialize(&self.status["phase"]).is_ok_and(ProgressPhase::is_final)
    }

    /// Whether the object has the phase, the reason and the running version of `status`. Only these
    /// are compared, because every version of the CRD stores them as they are sent.
    pub fn agrees_with(&self, status: &ProgressStatus) -> bool {
        self.phase_and_reason() == status.phase_and_reason()
            && self.status["currentVersion"] == json!(status.current_version)
    }

    /// Whether each field of `status` has the same value in the stored status.
    fn has_fields(&self, status: &Value) -> bool {
        let mut fields = status.as_object().into_iter().flatten();
        fields.all(|(key, value)| self.status[key] == *value)
    }
}

/// Returns the path of the progress objects in `namespace`.
pub fn collection(namespace: &str) -> String {
    format!("/apis/{API_VERSION}/namespaces/{namespace}/osupgradeprogresses")
}

/// Returns a new progress object of `node` for `upgrade`, with no owner and no status.
pub fn new_object(upgrade: &str, node: &str) -> Value {
    json!({
        "apiVersion": API_VERSION,
        "kind": "OSUpgradeProgress",
        "metadata": {"name": object_name(upgrade, node)},
        "spec": {"nodeName": node, "sourceRef": {"name": upgrade}},
    })
}

/// Returns `<upgrade>-<node>`. If that is too long for a name, its end is replaced by a hash.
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
