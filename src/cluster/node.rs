//! This board's own Node.

use anyhow::Result;
use serde_json::{Value, json};

use super::Client;
use super::selector::Labels;
use crate::release::Version;

pub const VERSION_LABEL: &str = "monok8s.io/version";

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    ready: bool,
    boot_id: String,
}

impl Node {
    pub fn get(client: &Client) -> Result<Self> {
        let name = client.node_name()?;
        let node: Value = client.get(&format!("/api/v1/nodes/{name}"))?.json()?;
        let status = &node["status"];
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        Ok(Self {
            name,
            labels: serde_json::from_value(node["metadata"]["labels"].clone()).unwrap_or_default(),
            ready: conditions.any(|c| c["type"] == "Ready" && c["status"] == "True"),
            boot_id: status["nodeInfo"]["bootID"]
                .as_str()
                .unwrap_or_default()
                .into(),
        })
    }

    /// A Node stays Ready for a while after its kubelet has gone, so the
    /// condition counts only if the kubelet of this very boot wrote it.
    pub fn is_ready_in(&self, boot_id: &str) -> bool {
        self.ready && self.boot_id == boot_id
    }

    pub fn has_version_label(&self) -> bool {
        self.labels.contains_key(VERSION_LABEL)
    }

    pub fn label_version(&self, client: &Client, version: &Version) -> Result<()> {
        // A label may not hold the `+` of build metadata.
        let value = version.to_string().replace('+', "_");
        if self.labels.get(VERSION_LABEL) != Some(&value) {
            let patch = json!({"metadata": {"labels": {VERSION_LABEL: value}}});
            client
                .patch(&format!("/api/v1/nodes/{}", self.name), &patch)?
                .json::<Value>()?;
        }
        Ok(())
    }
}
