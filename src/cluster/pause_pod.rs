//! A pod that shows whether this node can run pods at all.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::Client;
use crate::release::Tag;
use crate::wait::{self, Deadline};

/// By this a drain knows a pod that a crash has left.
pub(super) const MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
const NAMESPACE: &str = "/api/v1/namespaces/kube-system";

/// Runs `image` on `node` until it is ready, and deletes it whatever happens.
/// A kubelet may not create pods, so this takes the admin's client.
pub fn check(admin: &Client, node: &str, image: &str, limit: Duration) -> Result<()> {
    // Always the same name, so that what a crash left is found.
    let name = format!("slotup-health-{}", Tag::of(node));
    let path = format!("{NAMESPACE}/pods/{name}");
    remove(admin, &path)?;
    let created = admin.create(
        &format!("{NAMESPACE}/pods"),
        &new_object(&name, node, image),
    );
    let outcome = created.and_then(|answer| await_ready(admin, &path, answer.json()?, limit));
    let removed = remove(admin, &path);
    outcome.and(removed.with_context(|| format!("cannot delete pod kube-system/{name}")))
}

fn await_ready(admin: &Client, path: &str, mut pod: Value, limit: Duration) -> Result<()> {
    let deadline = Deadline::after(limit);
    while !items(&pod["status"]["conditions"])
        .any(|c| c["type"] == "Ready" && c["status"] == "True")
    {
        if deadline.has_passed() || pod["status"]["phase"] == "Failed" {
            bail!(
                "the pause pod did not become ready: {}",
                evidence(admin, &pod)
            );
        }
        wait::sleep(Duration::from_millis(500))?;
        pod = admin.get(path)?.json()?;
    }
    Ok(())
}

/// The pod's phase, its containers' states and its Events.
fn evidence(admin: &Client, pod: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let account = |of: &Value| {
        format!("{} {}", text(&of["reason"]), text(&of["message"]))
            .trim()
            .to_owned()
    };
    let mut facts = vec![
        format!(
            "{} {}",
            text(&pod["status"]["phase"]),
            account(&pod["status"])
        )
        .trim()
        .to_owned(),
    ];
    for container in items(&pod["status"]["containerStatuses"]) {
        for (state, details) in container["state"].as_object().into_iter().flatten() {
            facts.push(format!(
                "container {} {state}: {}",
                text(&container["name"]),
                account(details)
            ));
        }
    }
    let query = format!(
        "{NAMESPACE}/events?fieldSelector=involvedObject.uid={}",
        text(&pod["metadata"]["uid"])
    );
    let events: Vec<Value> = admin.list(&query).unwrap_or_default();
    facts.extend(
        events
            .iter()
            .rev()
            .take(10)
            .map(|event| format!("Event {}", account(event))),
    );
    facts.join("; ")
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn remove(admin: &Client, path: &str) -> Result<()> {
    let answer = admin.get(path)?;
    if answer.status == StatusCode::NOT_FOUND {
        return Ok(());
    }
    let pod: Value = answer.json()?;
    admin.delete(path, pod["metadata"]["uid"].as_str().unwrap_or_default())
}

/// It passes the strictest pod security level, and uses the pod network.
fn new_object(name: &str, node: &str, image: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {MANAGER_LABEL: "slotup"}},
        "spec": {
            "nodeName": node,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "pause",
                "image": image,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            }],
        },
    })
}
