//! The status of an OSUpgrade: what all its nodes amount to.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::object::Object;
use super::{Client, Upgrade, upgrade};

/// Serializes as a merge patch: `None` clears a field.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    pub observed_generation: i64,
    pub nodes: Counts,
    pub conditions: Vec<Condition>,
    /// The node that watches the others, and keeps this summary current.
    #[serde(rename = "keeper")]
    pub leader: Option<String>,
    pub absent: Option<Absence>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub selected: usize,
    pub updated: usize,
    pub failed: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    /// `kubectl wait` goes by this.
    pub observed_generation: i64,
    pub last_transition_time: String,
}

/// A node that the rollout waits for, and since when by the apiserver's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Absence {
    pub node: String,
    pub since: String,
}

/// Each is the one condition that is true.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RolloutState {
    Ready,
    Reconciling,
    Stalled,
}

impl RolloutState {
    pub const ALL: [Self; 3] = [Self::Ready, Self::Reconciling, Self::Stalled];
}

impl Summary {
    pub fn condition(&self, which: RolloutState) -> Option<&Condition> {
        let name = format!("{which:?}");
        self.conditions.iter().find(|one| one.r#type == name)
    }

    pub fn state(&self) -> Option<RolloutState> {
        let is_true =
            |which: &RolloutState| self.condition(*which).is_some_and(|it| it.status == "True");
        RolloutState::ALL.into_iter().find(is_true)
    }
}

/// An OSUpgrade with its status, which is no part of any decision.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(from = "upgrade::Stored")]
pub struct UpgradeWithSummary {
    pub upgrade: Upgrade,
    pub resource_version: String,
    /// `None` under a CRD that has no status.
    pub summary: Option<Summary>,
}

impl From<upgrade::Stored> for UpgradeWithSummary {
    fn from(stored: upgrade::Stored) -> Self {
        let read = |status: &Value| Summary::deserialize(status).unwrap_or_default();
        Self {
            resource_version: stored.metadata.resource_version.clone(),
            summary: stored.status.as_ref().map(read),
            upgrade: stored.into(),
        }
    }
}

impl Object for UpgradeWithSummary {
    fn name(&self) -> &str {
        &self.upgrade.name
    }
}

impl UpgradeWithSummary {
    /// `None` if the object has gone or changed since it was read, so that an older view
    /// never overwrites a newer one.
    pub fn store(&self, client: &Client, summary: &Summary) -> Result<Option<Self>> {
        let path = format!("{}/{}/status", Upgrade::COLLECTION, self.upgrade.name);
        let patch =
            json!({"metadata": {"resourceVersion": self.resource_version}, "status": summary});
        let stored: Option<Self> = match client.patch(&path, &patch)? {
            answer if answer.status == StatusCode::NOT_FOUND => None,
            answer => answer.unless_conflict()?,
        };
        ensure!(
            stored
                .as_ref()
                .is_none_or(|stored| stored.summary.as_ref() == Some(summary)),
            "the apiserver dropped part of the status; apply `slotup manifests` again"
        );
        Ok(stored)
    }
}
