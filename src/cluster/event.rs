//! Records the node's statuses as Events about its Node.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::{Client, ProgressStatus};
use crate::fault::Reason;
use crate::host::clock;
use crate::release::Tag;
use crate::text;

/// The Events about objects that have no namespace, such as Nodes, are kept at this path.
pub const COLLECTION: &str = "/api/v1/namespaces/default/events";

/// Records `status` as an Event. The Event's name is derived from the OSUpgrade, the node, the
/// reason or phase, and the running version. A repeat therefore finds the same Event and raises its
/// count, even after a reboot.
pub fn record(client: &Client, upgrade: Tag, status: &ProgressStatus) -> Result<()> {
    let node = client.node_name()?;
    let reason = status
        .reason
        .map_or(json!(status.phase), |reason| json!(reason));
    let subject = Tag::of(&format!("{node} {reason} {:?}", status.current_version));
    let name = format!("slotup.{upgrade}{subject}");
    let latest = json!({
        "message": text::excerpt(&status.message, 1024),
        "lastTimestamp": clock::timestamp(),
    });

    let mut event = new_object(&name, &node);
    let is_warning = status.is_failed_attempt() || status.reason == Some(Reason::RolloutHalted);
    event["type"] = if is_warning { "Warning" } else { "Normal" }.into();
    (event["reason"], event["message"]) = (reason, latest["message"].clone());
    let mut answer = client.create(COLLECTION, &event)?;
    if answer.status == StatusCode::CONFLICT {
        // A kubelet may patch Events but not read them, so the count is taken from the answer to a
        // patch.
        let path = format!("{COLLECTION}/{name}");
        let stored: Value = client.patch(&path, &latest)?.json()?;
        answer = client.patch(
            &path,
            &json!({"count": stored["count"].as_u64().unwrap_or(1) + 1}),
        )?;
    }
    answer.json::<Value>().map(drop)
}

/// Returns a new Event about `node`, which has no type, reason or message yet.
pub fn new_object(name: &str, node: &str) -> Value {
    let now = clock::timestamp();
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name},
        // The kubelet also gives the Node's name in place of its UID.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "source": {"component": "slotup", "host": node},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    })
}
