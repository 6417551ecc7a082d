//! The Lease that a kubelet renews for as long as it lives.

use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use ureq::http::StatusCode;

use super::Client;

const COLLECTION: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

#[derive(PartialEq)]
pub struct Lease {
    /// Only ever compared with another, so that no clock has to be right.
    renewed: Value,
    /// A kubelet renews it four times in this time.
    pub duration: Duration,
}

impl Lease {
    pub fn get(client: &Client, node: &str) -> Result<Option<Self>> {
        let answer = client.get(&format!("{COLLECTION}/{node}"))?;
        if answer.status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let spec = &answer.json::<Value>()?["spec"];
        Ok(Some(Self {
            renewed: spec["renewTime"].clone(),
            duration: Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(40)),
        }))
    }
}
