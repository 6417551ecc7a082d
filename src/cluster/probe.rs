//! Whether this node may do all that an update needs. `auth can-i` does not
//! know of admission plugins, so each write is tried as a dry run.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::connection::Answer;
use super::{Client, Lock, Node, ProgressObject, Upgrade, event, node, progress};

/// Each thing that was tried, in words, and how it went.
pub fn permissions(
    client: &Client,
    namespace: &str,
    node: &Node,
) -> Vec<(&'static str, Result<()>)> {
    const NAME: &str = "slotup-doctor";
    let (collection, me) = (progress::collection(namespace), &node.name);
    let read = |path: &str| succeeds(client.get(&format!("{path}?limit=1")));
    let watch = |path: &str| client.watch::<Upgrade>(path, "").map(drop);
    let mut lock = Lock::default();
    (lock.name, lock.spec.node_name) = (NAME.into(), me.clone());
    let create =
        |path: &str, object| succeeds(client.create(&format!("{path}?dryRun=All"), &object));
    let patch_absent =
        |path: String| is_allowed(client.patch(&format!("{path}?dryRun=All"), &json!({})));
    let cordon = json!({"metadata": {"labels": {node::VERSION_LABEL: NAME}}, "spec": {"unschedulable": true}});
    vec![
        ("list OSUpgrades", read(Upgrade::COLLECTION)),
        ("watch OSUpgrades", watch(Upgrade::COLLECTION)),
        (
            "create its progress object",
            create(&collection, progress::new_object(NAME, me)),
        ),
        (
            "read its progress object",
            is_allowed(client.get(&format!("{collection}/{NAME}"))),
        ),
        (
            "report its status",
            patch_absent(format!("{collection}/{NAME}/status")),
        ),
        (
            "watch its progress object",
            watch(&ProgressObject::only(namespace, NAME, me)),
        ),
        (
            "keep an OSUpgrade's status",
            patch_absent(format!("{}/{NAME}/status", Upgrade::COLLECTION)),
        ),
        ("list locks", read(Lock::COLLECTION)),
        (
            "take a lock",
            create(Lock::COLLECTION, lock.to_object(node, None)),
        ),
        (
            "mark a lock",
            patch_absent(format!("{}/{NAME}", Lock::COLLECTION)),
        ),
        (
            "release a lock",
            client.delete(&format!("{}/{NAME}?dryRun=All", Lock::COLLECTION), NAME),
        ),
        ("list Nodes", read(Node::COLLECTION)),
        (
            "label and cordon its Node",
            succeeds(client.patch(&format!("{}/{me}?dryRun=All", Node::COLLECTION), &cordon)),
        ),
        (
            "write Events",
            create(event::COLLECTION, event::new_object(NAME, me)),
        ),
    ]
}

/// Fails if this identity is forbidden to read the OSUpgrades, the locks, or the progress
/// objects in `namespace`. A cluster without the CRDs forbids nothing.
pub fn check_may_follow_upgrades(client: &Client, namespace: &str) -> Result<()> {
    let paths = [
        format!("{}?limit=1", Upgrade::COLLECTION),
        format!("{}?limit=1", Lock::COLLECTION),
        format!("{}/slotup-trial", progress::collection(namespace)),
    ];
    paths
        .iter()
        .try_for_each(|path| is_allowed(client.get(path)))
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
