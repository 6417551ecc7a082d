//! Finds out whether this node may do all that an update needs. `kubectl auth can-i` does not take
//! admission plugins into account, so each write is tried as a dry run instead.

use anyhow::Result;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::connection::Answer;
use super::{Client, Lock, Node, ProgressObject, Upgrade, event, node, progress};

/// Tries each kind of request that an update makes. Returns the outcome of each, with words that
/// complete the sentence "the node cannot ...".
pub fn try_permissions(
    client: &Client,
    namespace: &str,
    node: &Node,
) -> Vec<(&'static str, Result<()>)> {
    const NAME: &str = "slotup-doctor";
    let (collection, node_name) = (progress::collection(namespace), &node.name);
    let read = |path: &str| succeeds(client.get(&format!("{path}?limit=1")));
    let watch = |path: &str| client.watch::<Upgrade>(path, "").map(drop);
    let mut lock = Lock::default();
    (lock.name, lock.spec.node_name) = (NAME.into(), node_name.clone());
    let create =
        |path: &str, object| succeeds(client.create(&format!("{path}?dryRun=All"), &object));
    let patch_absent =
        |path: String| is_allowed(client.patch(&format!("{path}?dryRun=All"), &json!({})));
    let cordon = json!({
        "metadata": {"labels": {node::VERSION_LABEL: NAME}},
        "spec": {"unschedulable": true},
    });
    vec![
        ("list OSUpgrades", read(Upgrade::COLLECTION)),
        ("watch OSUpgrades", watch(Upgrade::COLLECTION)),
        (
            "create its progress object",
            create(&collection, progress::new_object(NAME, node_name)),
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
            watch(&ProgressObject::watch_path(namespace, NAME, node_name)),
        ),
        (
            "write an OSUpgrade's status",
            patch_absent(format!("{}/{NAME}/status", Upgrade::COLLECTION)),
        ),
        ("list locks", read(Lock::COLLECTION)),
        (
            "take a lock",
            create(Lock::COLLECTION, lock.to_object(node, None)),
        ),
        (
            "change a lock",
            patch_absent(format!("{}/{NAME}", Lock::COLLECTION)),
        ),
        (
            "release a lock",
            client.delete(&format!("{}/{NAME}?dryRun=All", Lock::COLLECTION), NAME),
        ),
        ("list Nodes", read(Node::COLLECTION)),
        (
            "label and cordon its Node",
            succeeds(client.patch(
                &format!("{}/{node_name}?dryRun=All", Node::COLLECTION),
                &cordon,
            )),
        ),
        (
            "write Events",
            create(event::COLLECTION, event::new_object(NAME, node_name)),
        ),
    ]
}

/// Fails if the `client` is forbidden to read the OSUpgrades, the locks, or the progress objects in
/// `namespace`. A cluster that lacks the CRDs passes this check.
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

/// Checks that a request was allowed. A 404 counts, because the apiserver says that an object does
/// not exist only to a client that is allowed to ask.
fn is_allowed(answer: Result<Answer>) -> Result<()> {
    match answer {
        Ok(answer) if answer.status == StatusCode::NOT_FOUND => Ok(()),
        answer => succeeds(answer),
    }
}
