//! Whether this node may do all that an update needs. `auth can-i` does not
//! know of admission plugins, so each write is tried as a dry run.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::client::Answer;
use super::{API_VERSION, Client, progress};

/// Each thing that was tried, in words, and how it went.
pub fn permissions(
    client: &Client,
    namespace: &str,
    node: &str,
) -> Vec<(&'static str, Result<()>)> {
    let collection = progress::collection(namespace);
    let absent = format!("{collection}/slotup-doctor");
    let object = progress::new_object("slotup-doctor", "slotup-doctor", node);
    let label = json!({"metadata": {"labels": {super::node::VERSION_LABEL: "dry-run"}}});
    vec![
        (
            "list OSUpgrades",
            succeeds(client.get(&format!("/apis/{API_VERSION}/osupgrades?limit=1"))),
        ),
        (
            "create its progress object",
            succeeds(client.create(&format!("{collection}?dryRun=All"), &object)),
        ),
        ("read its progress object", is_allowed(client.get(&absent))),
        (
            "report its status",
            is_allowed(client.patch(&format!("{absent}/status?dryRun=All"), &json!({}))),
        ),
        (
            "label its Node",
            succeeds(client.patch(&format!("/api/v1/nodes/{node}?dryRun=All"), &label)),
        ),
    ]
}

fn succeeds(answer: Result<Answer>) -> Result<()> {
    answer?.json::<Value>().map(drop)
}

/// Only a request that is allowed learns that its object does not exist.
fn is_allowed(answer: Result<Answer>) -> Result<()> {
    match answer {
        Ok(answer) if answer.status == StatusCode::NOT_FOUND => Ok(()),
        answer => succeeds(answer),
    }
}
