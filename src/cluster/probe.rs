//! Whether this node may do all that an update needs. `auth can-i` does not
//! know of admission plugins, so each write is tried as a dry run.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::client::Answer;
use super::{Client, Node, Purpose, event, lock, node, progress, upgrade};
use crate::wait;

/// Each thing that was tried, in words, and how it went.
pub fn permissions(
    client: &Client,
    namespace: &str,
    node: &Node,
) -> Vec<(&'static str, Result<()>)> {
    const NAME: &str = "slotup-doctor";
    let (collection, me) = (progress::collection(namespace), &node.name);
    let read = |path: &str| succeeds(client.get(&format!("{path}?limit=1")));
    // Just after its CRD was applied, a resource refuses watches for a moment.
    let watch = |path: &str| {
        let attempt = || client.watch(path, "").map(drop);
        attempt().or_else(|_| wait::sleep(Duration::from_secs(3)).and_then(|()| attempt()))
    };
    let create =
        |path: &str, object| succeeds(client.create(&format!("{path}?dryRun=All"), &object));
    let patch_absent =
        |path: String| is_allowed(client.patch(&format!("{path}?dryRun=All"), &json!({})));
    let cordon = json!({"metadata": {"labels": {node::VERSION_LABEL: NAME}}, "spec": {"unschedulable": true}});
    vec![
        ("list OSUpgrades", read(upgrade::COLLECTION)),
        ("watch OSUpgrades", watch(upgrade::COLLECTION)),
        (
            "create its progress object",
            create(
                &collection,
                progress::new_object(&progress::object_name(NAME, me), NAME, me),
            ),
        ),
        (
            "read its progress object",
            is_allowed(client.get(&format!("{collection}/{NAME}"))),
        ),
        (
            "report its status",
            patch_absent(format!("{collection}/{NAME}/status")),
        ),
        ("list locks", read(lock::COLLECTION)),
        (
            "take a lock",
            create(
                lock::COLLECTION,
                lock::new_object(NAME, node, &Purpose::default()),
            ),
        ),
        (
            "mark a lock",
            patch_absent(format!("{}/{NAME}", lock::COLLECTION)),
        ),
        (
            "release a lock",
            client.delete(&format!("{}/{NAME}?dryRun=All", lock::COLLECTION), NAME),
        ),
        ("list Nodes", read(node::ALL)),
        (
            "label and cordon its Node",
            succeeds(client.patch(&format!("{}/{me}?dryRun=All", node::ALL), &cordon)),
        ),
        (
            "write Events",
            create(event::COLLECTION, event::new_object(NAME, me)),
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
