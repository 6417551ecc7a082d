//! The pods on this node, as a drain and the health gates see them.

use std::time::SystemTime;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::client::escape;
use super::object::{Condition, Metadata, Object};
use super::{Client, Volume};
use crate::release::{Kubernetes, Labels};

/// This label marks slotup's pause pods, so that one which a crash has left is known as such.
pub(super) const MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
/// Holds the UID by which the kubelet knows a static pod.
pub(super) const MIRROR: &str = "kubernetes.io/config.mirror";
/// Those whose images are tagged with the version of Kubernetes.
const COMPONENTS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];
const BUILT_IN_CONTROLLERS: [&str; 4] =
    ["ReplicaSet", "StatefulSet", "ReplicationController", "Job"];

#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "Stored")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    /// The UID of what would replace it.
    pub controller: Option<String>,
    /// Its controller is one of Kubernetes' own, and not an operator.
    pub has_built_in_controller: bool,
    /// A mirror pod, or one that its DaemonSet would start here again.
    pub is_node_bound: bool,
    /// It runs, and nothing would replace it.
    pub is_unmanaged: bool,
    pub has_local_data: bool,
    /// Those of its volumes that may be attached to the node.
    pub volumes: Vec<Volume>,
    pub is_ready: bool,
    pub is_terminating: bool,
    pub has_ended: bool,
    pub is_pending: bool,
    /// Of a DaemonSet's or a static pod: a name that its successor has too.
    pub role: Option<String>,
    /// It changes whenever a container starts, or the pod becomes Ready again.
    pub run: String,
    pub restarts: Vec<Restart>,
    /// Its phase and its containers' states, in words.
    pub state: String,
    /// The UID in its Events.
    pub kubelet_uid: String,
    pub control_plane_version: Option<Kubernetes>,
}

/// Of a container that runs again, by its node's clock.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Restart {
    pub last_began: SystemTime,
    pub last_ended: SystemTime,
    pub runs_since: SystemTime,
}

impl Restart {
    fn of(container: &Value) -> Option<Self> {
        let time = |path| humantime::parse_rfc3339(container.pointer(path)?.as_str()?).ok();
        Some(Self {
            last_began: time("/lastState/terminated/startedAt")?,
            last_ended: time("/lastState/terminated/finishedAt")?,
            runs_since: time("/state/running/startedAt")?,
        })
    }
}

#[derive(Deserialize)]
struct Stored {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    volumes: Vec<Value>,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    image: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    message: String,
    conditions: Vec<Condition>,
    init_container_statuses: Vec<Value>,
    container_statuses: Vec<Value>,
}

impl Status {
    fn in_words(&self) -> String {
        let mut parts = vec![format!("{} {}", self.phase, self.message).trim().to_owned()];
        let all = self
            .init_container_statuses
            .iter()
            .chain(&self.container_statuses);
        for container in all.filter(|container| container["ready"] != true) {
            let name = container["name"].as_str().unwrap_or_default();
            for (key, tense) in [("state", ""), ("lastState", "last ")] {
                let states = container[key].as_object().into_iter().flatten();
                parts.extend(states.map(|(state, why)| {
                    explain(&format!("container {name} {tense}{state}:"), why)
                }));
            }
        }
        parts.join("; ")
    }
}

/// Of a container's state, or an Event.
fn explain(subject: &str, why: &Value) -> String {
    let code = why["exitCode"].as_i64().map(|code| format!("({code})"));
    let parts = [
        Some(subject),
        why["reason"].as_str(),
        code.as_deref(),
        why["message"].as_str(),
    ];
    let text = parts.into_iter().flatten().collect::<Vec<_>>().join(" ");
    text.trim_end_matches(':').into()
}

impl From<Stored> for Pod {
    fn from(pod: Stored) -> Self {
        let (metadata, volumes) = (pod.metadata, pod.spec.volumes.iter());
        let is_live = !matches!(pod.status.phase.as_str(), "Succeeded" | "Failed");
        let mut owners = metadata.owner_references.iter();
        let controller = owners.find(|owner| owner.controller == Some(true));
        let is_ours = metadata.labels.get(MANAGER_LABEL).map(String::as_str) == Some("slotup");
        let mirror = metadata.annotations.get(MIRROR);
        let set = controller.filter(|owner| owner.kind == "DaemonSet");
        let role = match (mirror, set) {
            (Some(_), _) if !is_ours => Some((Self::STATIC, &metadata.name)),
            (_, set) => set.map(|set| ("DaemonSet", &set.name)),
        };
        let component = metadata.labels.get("component");
        let image = pod
            .spec
            .containers
            .first()
            .and_then(|first| first.image.as_deref());
        let image = image.filter(|_| {
            mirror.is_some()
                && metadata.namespace == "kube-system"
                && component.is_some_and(|name| COMPONENTS.contains(&name.as_str()))
        });
        let state = pod.status.in_words();
        let ready = Condition::ready_of(pod.status.conditions);
        let containers = pod.status.container_statuses.iter();
        let starts = containers
            .clone()
            .map(|container| format!("{}{}", container["containerID"], container["state"]));
        Self {
            role: role.map(|(kind, name)| format!("{kind} {}/{name}", metadata.namespace)),
            run: starts.chain(ready.last_transition_time.clone()).collect(),
            restarts: containers.filter_map(Restart::of).collect(),
            state,
            kubelet_uid: mirror.unwrap_or(&metadata.uid).clone(),
            control_plane_version: image.and_then(version_in),
            has_ended: !is_live,
            is_pending: pod.status.phase == "Pending",
            controller: controller.map(|owner| owner.uid.clone()),
            has_built_in_controller: controller
                .is_some_and(|owner| BUILT_IN_CONTROLLERS.contains(&owner.kind.as_str())),
            is_node_bound: mirror.is_some() || is_live && set.is_some(),
            is_unmanaged: is_live && controller.is_none() && !is_ours,
            has_local_data: is_live && volumes.clone().any(|item| item["emptyDir"].is_object()),
            volumes: volumes
                .filter_map(|item| Volume::of(item, &metadata.namespace, &metadata.name))
                .collect(),
            is_ready: ready.is_true(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            namespace: metadata.namespace,
            name: metadata.name,
            uid: metadata.uid,
            labels: metadata.labels,
        }
    }
}

/// A tag has `_` for the `+` of a version, and a digest may follow it.
fn version_in(image: &str) -> Option<Kubernetes> {
    let (_, tag) = image.split('@').next()?.rsplit_once(':')?;
    tag.replace('_', "+").parse().ok()
}

impl Object for Pod {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Pod {
    /// The role of a static pod begins with this. A baseline stores roles, so it must not change.
    const STATIC: &str = "static pod";

    /// Whether `role` is that of a static pod, and not that of a DaemonSet's pod.
    pub fn is_static_role(role: &str) -> bool {
        role.starts_with(Self::STATIC)
    }

    pub fn on(node: &str) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName={node}")
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Its state and, if the client may read them, its last warning. Only an Event
    /// says why a pod's network could not be set up.
    pub fn explain(&self, client: &Client) -> String {
        let events = Self::warnings(client, &self.namespace, &self.kubelet_uid).unwrap_or_default();
        match events["items"].as_array().and_then(|all| all.last()) {
            Some(event) => format!("{}; {}", self.state, explain("Event", event)),
            None => self.state.clone(),
        }
    }

    pub fn warnings(client: &Client, namespace: &str, uid: &str) -> Result<Value> {
        let query = format!(
            "fieldSelector=type!=Normal,involvedObject.uid={}",
            escape(uid)
        );
        client
            .get(&format!("/api/v1/namespaces/{namespace}/events?{query}"))?
            .json()
    }

    /// Returns why it was refused, if it was. A kubelet is refused a pod that is
    /// gone, so only the next list says what a refusal meant.
    pub fn evict(&self, client: &Client) -> Result<Option<String>> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name, "namespace": self.namespace},
            "deleteOptions": {"preconditions": {"uid": self.uid}},
        });
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/eviction",
            self.namespace, self.name
        );
        let answer = client.create_once(&path, &eviction)?;
        let is_refused = !answer.status.is_success() && answer.status != StatusCode::NOT_FOUND;
        Ok(is_refused.then(|| answer.message()))
    }
}
