//! A pod that shows whether this node can run pods at all.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::Client;
use super::object::{Condition, Metadata, is_ready};
use crate::release::Tag;
use crate::wait::{self, Deadline};

/// By this a drain knows a pod that a crash has left.
pub(super) const MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
const NAMESPACE: &str = "/api/v1/namespaces/kube-system";

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    #[serde(flatten)]
    why: Explanation,
    conditions: Vec<Condition>,
    container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    #[serde(default)]
    state: BTreeMap<String, Explanation>,
}

#[derive(Deserialize)]
struct Events {
    items: Vec<Explanation>,
}

#[derive(Default, Deserialize)]
struct Explanation {
    reason: Option<String>,
    message: Option<String>,
}

impl Explanation {
    fn after(&self, subject: &str) -> String {
        let parts = [
            Some(subject),
            self.reason.as_deref(),
            self.message.as_deref(),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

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

fn await_ready(admin: &Client, path: &str, mut pod: Pod, limit: Duration) -> Result<()> {
    let deadline = Deadline::after(limit);
    while !is_ready(&pod.status.conditions) {
        if deadline.has_passed() || pod.status.phase == "Failed" {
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
fn evidence(admin: &Client, Pod { metadata, status }: &Pod) -> String {
    let mut facts = vec![status.why.after(&status.phase)];
    for Container { name, state } in &status.container_statuses {
        let states = state.iter();
        facts.extend(states.map(|(state, why)| why.after(&format!("container {name} {state}:"))));
    }
    let query = format!("limit=10&fieldSelector=involvedObject.uid={}", metadata.uid);
    let answer = admin.get(&format!("{NAMESPACE}/events?{query}"));
    if let Ok(Events { items }) = answer.and_then(|answer| answer.json()) {
        facts.extend(items.iter().rev().map(|event| event.after("Event")));
    }
    facts.join("; ")
}

fn remove(admin: &Client, path: &str) -> Result<()> {
    let answer = admin.get(path)?;
    if answer.status == StatusCode::NOT_FOUND {
        return Ok(());
    }
    admin.delete(path, &answer.json::<Pod>()?.metadata.uid)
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
