//! What the other nodes say in their progress objects.

use serde::Deserialize;
use serde_json::Value;

use super::object::{Metadata, Object};
use super::{ProgressPhase, progress};
use crate::release::Version;

/// A later release may use words that this one does not know, so they stay text.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Stored")]
pub struct PeerStatus {
    pub name: String,
    pub node: String,
    /// By its owner, since an earlier OSUpgrade may have had the same name.
    pub upgrade_uid: String,
    pub generation: i64,
    pub phase: Option<ProgressPhase>,
    pub reason: String,
    pub message: String,
    pub target: Option<Version>,
    /// Greater for one that was written later.
    pub date: u64,
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
    spec: Value,
    #[serde(default)]
    status: Value,
}

impl From<Stored> for PeerStatus {
    fn from(
        Stored {
            metadata,
            spec,
            status,
        }: Stored,
    ) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut owners = metadata.owner_references.into_iter();
        let owner = owners.find(|owner| owner.kind == "OSUpgrade");
        Self {
            name: metadata.name,
            node: text(&spec["nodeName"]),
            upgrade_uid: owner.map(|owner| owner.uid).unwrap_or_default(),
            generation: status["sourceGeneration"].as_i64().unwrap_or(-1),
            phase: ProgressPhase::deserialize(&status["phase"]).ok(),
            reason: text(&status["reason"]),
            message: text(&status["message"]),
            target: text(&status["targetVersion"]).parse().ok(),
            date: metadata.resource_version.parse().unwrap_or_default(),
        }
    }
}

impl Object for PeerStatus {
    const PAGE_SIZE: usize = 100;

    fn name(&self) -> &str {
        &self.name
    }
}

impl PeerStatus {
    pub fn all_in(namespace: &str) -> String {
        progress::collection(namespace)
    }
}
