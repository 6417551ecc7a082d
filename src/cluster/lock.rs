//! The OSUpgradeLock: the right to go down. It is taken by creating it and
//! released by deleting it, so no clock is involved.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::{API_VERSION, Client, Node};
use crate::text;

pub const COLLECTION: &str = "/apis/monok8s.io/v1alpha1/osupgradelocks";
pub const CONTROL_PLANE: &str = "control-plane";

pub fn reboot(number: u32) -> String {
    format!("reboot-{number}")
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Value")]
pub struct Lock {
    pub name: String,
    pub uid: String,
    pub holder: String,
    pub purpose: Purpose,
    /// The holder has rolled back, and nobody may take a lock.
    pub failed: bool,
}

/// What the holder goes down for.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Purpose {
    pub upgrade: String,
    pub upgrade_uid: String,
    pub version: String,
    pub checksum: String,
}

impl From<Value> for Lock {
    fn from(lock: Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Self {
            name: text(&lock["metadata"]["name"]),
            uid: text(&lock["metadata"]["uid"]),
            holder: text(&lock["spec"]["nodeName"]),
            purpose: Purpose::deserialize(&lock["spec"]).unwrap_or_default(),
            failed: lock["spec"]["failed"] == true,
        }
    }
}

impl Lock {
    pub fn list(client: &Client) -> Result<Vec<Self>> {
        client.list(COLLECTION)
    }

    /// The one lock under which an image gets its first try.
    pub fn canary(all: &[Self]) -> Option<&Self> {
        all.iter().find(|lock| lock.name == reboot(0))
    }

    /// `None` if it exists already.
    pub(super) fn take(
        client: &Client,
        name: &str,
        node: &Node,
        purpose: &Purpose,
    ) -> Result<Option<Self>> {
        let answer = client.create(COLLECTION, &new_object(name, node, purpose))?;
        (answer.status != StatusCode::CONFLICT)
            .then(|| answer.json())
            .transpose()
    }

    pub(super) fn release(&self, client: &Client) -> Result<()> {
        client.delete(&format!("{COLLECTION}/{}", self.name), &self.uid)
    }

    /// For a holder that goes down again, for a corrected image.
    pub(super) fn repurpose(&mut self, client: &Client, purpose: &Purpose) -> Result<()> {
        if self.purpose != *purpose {
            *self = self.patch(client, json!(purpose))?;
        }
        Ok(())
    }

    /// The UID keeps this off a successor of the same name.
    fn patch(&self, client: &Client, spec: Value) -> Result<Self> {
        let patch = json!({"metadata": {"uid": self.uid}, "spec": spec});
        let path = format!("{COLLECTION}/{}", self.name);
        client.patch(&path, &patch)?.json()
    }

    pub(super) fn mark_failed(&self, client: &Client, message: &str) -> Result<()> {
        let spec = json!({"failed": true, "message": text::excerpt(message, 1024)});
        let lock = self.patch(client, spec)?;
        anyhow::ensure!(
            lock.failed,
            "the apiserver did not store that {} has failed",
            self.name
        );
        Ok(())
    }
}

/// Owned by the Node alone, so that the garbage collector frees it with the
/// Node, and not with an OSUpgrade whose node is still down.
pub fn new_object(name: &str, node: &Node, purpose: &Purpose) -> Value {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid});
    let mut spec = json!(purpose);
    spec["nodeName"] = node.name.clone().into();
    json!({
        "apiVersion": API_VERSION,
        "kind": "OSUpgradeLock",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": spec,
    })
}
