//! The pods on this node, as a drain and the health gates see them.

use std::time::SystemTime;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::client::escape;
use super::object::{Metadata, Object, ObjectCondition, Owner};
use super::{Client, Volume};
use crate::release::{Kubernetes, Labels, Tag};

/// This label marks slotup's pause pods, so that slotup recognises one that a crash has left
/// behind.
pub(super) const MANAGER_LABEL: &str = "app.kubernetes.io/managed-by";
/// This annotation marks the mirror of a static pod. It holds the UID by which the kubelet knows
/// that pod.
pub(super) const MIRROR: &str = "kubernetes.io/config.mirror";
/// The components of the control plane whose images are tagged with the version of Kubernetes.
const CONTROL_PLANE_COMPONENTS: [&str; 3] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
];
/// A pod with one of these annotations and values asks not to be disturbed.
const DO_NOT_DISTURB: [(&str, &str); 2] = [
    ("karpenter.sh/do-not-disrupt", "true"),
    ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"),
];
const BUILT_IN_CONTROLLERS: [&str; 4] =
    ["ReplicaSet", "StatefulSet", "ReplicationController", "Job"];

/// The parts of a pod that a drain and the health gates use.
#[derive(Clone, Debug, Default, PartialEq, Hash, Deserialize)]
#[serde(from = "StoredPod")]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The name of the pod's node, which is empty until the pod has been scheduled.
    pub node: String,
    pub labels: Labels,
    /// The UID of the controller that would replace the pod.
    pub controller: Option<String>,
    /// A tag that this pod shares with the pods that would replace it, and with no pod of another
    /// version of its application. Only a pod that a drain would move has one.
    pub workload: Option<Tag>,
    /// The key of the annotation by which the pod asks not to be disturbed, if it has one.
    pub do_not_disturb: Option<String>,
    /// Whether the pod's controller is one of Kubernetes' own, and not an operator.
    pub has_built_in_controller: bool,
    /// Whether this is a mirror pod, or a pod that its DaemonSet would start on this node again.
    pub is_node_bound: bool,
    /// Whether the pod has not ended, and has no controller to replace it. slotup's pause pods do
    /// not count.
    pub is_unmanaged: bool,
    /// Whether the pod has not ended, and has an `emptyDir` whose data an eviction would lose.
    pub has_local_data: bool,
    /// The pod's volumes that may be attached to the node.
    pub volumes: Vec<Volume>,
    pub is_ready: bool,
    /// The time at which `is_ready` last changed, by the clock of the pod's node.
    pub ready_since: Option<SystemTime>,
    /// The time at which the kubelet took the pod on, by the clock of the pod's node.
    pub started: Option<SystemTime>,
    /// The greatest number of times that any one of the pod's containers has been restarted.
    pub restart_count: u64,
    /// The start of the last run of a container that has ended, and is not running again.
    pub crashed_run: Option<SystemTime>,
    /// Whether the kubelet has refused to run the pod, for a cause that may lie in the node's
    /// image.
    pub is_refused: bool,
    pub is_terminating: bool,
    /// Whether the pod's phase is `Succeeded` or `Failed`.
    pub has_ended: bool,
    pub is_pending: bool,
    /// A name that the pod's replacement will have too, such as `DaemonSet kube-system/kube-proxy`.
    /// Only a DaemonSet's pod and a static pod have a role.
    pub role: Option<String>,
    /// A text that changes whenever one of the pod's containers starts, or the pod becomes Ready
    /// again. It is only good for comparing.
    pub run: String,
    /// The last restart of each container that has ended and is running again.
    pub restarts: Vec<Restart>,
    /// The pod's phase and the states of its containers, in words.
    pub state: String,
    /// The UID by which the kubelet's Events refer to the pod. For a mirror pod it differs from
    /// `uid`.
    pub kubelet_uid: String,
    /// The Kubernetes version of the pod's image, if the pod is a static apiserver, controller
    /// manager or scheduler.
    pub control_plane_version: Option<Kubernetes>,
}

/// A pod whose `status.reason` begins with one of these words could have failed on any image.
const CIRCUMSTANCES: [&str; 7] = [
    "DeadlineExceeded",
    "Evicted",
    "NodeAffinity",
    "NodeShutdown",
    "OutOf",
    "Preempting",
    "Terminated",
];

/// The times of a container's last restart, by the clock of its node.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Restart {
    /// The time at which the container's previous run began.
    pub last_began: SystemTime,
    /// The time at which the container's previous run ended.
    pub last_ended: SystemTime,
    /// The time at which the container's present run began.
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

/// A pod in the form in which the apiserver sends it.
#[derive(Deserialize)]
struct StoredPod {
    metadata: Metadata,
    spec: PodSpec,
    #[serde(default)]
    status: PodStatus,
}

#[derive(Deserialize)]
struct PodSpec {
    #[serde(default, rename = "nodeName")]
    node_name: String,
    #[serde(default)]
    volumes: Vec<Value>,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    image: Option<String>,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    reason: String,
    message: String,
    start_time: Option<String>,
    conditions: Vec<ObjectCondition>,
    init_container_statuses: Vec<Value>,
    container_statuses: Vec<Value>,
}

impl PodStatus {
    /// Whether the kubelet has failed the pod, other than for lack of room or of time.
    fn is_refused(&self) -> bool {
        let is_circumstance = |start: &&str| self.reason.starts_with(start);
        self.phase == "Failed"
            && !self.reason.is_empty()
            && !CIRCUMSTANCES.iter().any(is_circumstance)
    }

    fn crashed_run(&self) -> Option<SystemTime> {
        let all = self
            .container_statuses
            .iter()
            .chain(&self.init_container_statuses);
        let down = all.filter(|it| it["ready"] != true && it["state"]["running"].is_null());
        let runs = down.flat_map(|it| [&it["state"], &it["lastState"]]);
        let starts = runs.filter_map(|run| run["terminated"]["startedAt"].as_str());
        starts.flat_map(humantime::parse_rfc3339).max()
    }

    /// Describes the pod's phase, and the state of each container that is not ready.
    fn describe(&self) -> String {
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

/// Returns `subject`, followed by the reason, the exit code and the message in `why`, which is a
/// container's state or an Event.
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

impl From<StoredPod> for Pod {
    fn from(pod: StoredPod) -> Self {
        let (metadata, volumes) = (pod.metadata, pod.spec.volumes.iter());
        let is_live = !matches!(pod.status.phase.as_str(), "Succeeded" | "Failed");
        let mut owners = metadata.owner_references.iter();
        let controller = owners.find(|owner| owner.controller == Some(true));
        let is_ours = metadata.labels.get(MANAGER_LABEL).map(String::as_str) == Some("slotup");
        let mirror = metadata.annotations.get(MIRROR);
        let daemon_set = controller.filter(|owner| owner.kind == "DaemonSet");
        let role = match (mirror, daemon_set) {
            (Some(_), _) if !is_ours => Some((Self::STATIC, &metadata.name)),
            _ => daemon_set.map(|set| ("DaemonSet", &set.name)),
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
                && component.is_some_and(|name| CONTROL_PLANE_COMPONENTS.contains(&name.as_str()))
        });
        let movable = controller.filter(|_| mirror.is_none() && daemon_set.is_none());
        let is_marked = |(key, value): &(&str, &str)| {
            metadata
                .annotations
                .get(*key)
                .is_some_and(|it| it.eq_ignore_ascii_case(value))
        };
        let time = |text: &Option<String>| humantime::parse_rfc3339(text.as_ref()?).ok();
        let state = pod.status.describe();
        let (crashed_run, is_refused) = (pod.status.crashed_run(), pod.status.is_refused());
        let ready = ObjectCondition::find_ready(pod.status.conditions);
        let containers = pod.status.container_statuses.iter();
        let starts = containers
            .clone()
            .map(|container| format!("{}{}", container["containerID"], container["state"]));
        let all_containers = containers
            .clone()
            .chain(&pod.status.init_container_statuses);
        let restart_counts = all_containers.filter_map(|it| it["restartCount"].as_u64());
        Self {
            workload: movable.map(|owner| workload_of(owner, &metadata, &pod.spec)),
            do_not_disturb: DO_NOT_DISTURB
                .into_iter()
                .find(is_marked)
                .map(|(key, _)| key.into()),
            ready_since: time(&ready.last_transition_time),
            started: time(&pod.status.start_time),
            restart_count: restart_counts.max().unwrap_or(0),
            role: role.map(|(kind, name)| format!("{kind} {}/{name}", metadata.namespace)),
            run: starts.chain(ready.last_transition_time.clone()).collect(),
            restarts: containers.filter_map(Restart::of).collect(),
            crashed_run,
            is_refused,
            state,
            kubelet_uid: mirror.unwrap_or(&metadata.uid).clone(),
            control_plane_version: image.and_then(version_in),
            has_ended: !is_live,
            is_pending: pod.status.phase == "Pending",
            controller: controller.map(|owner| owner.uid.clone()),
            has_built_in_controller: controller
                .is_some_and(|owner| BUILT_IN_CONTROLLERS.contains(&owner.kind.as_str())),
            is_node_bound: mirror.is_some() || is_live && daemon_set.is_some(),
            is_unmanaged: is_live && controller.is_none() && !is_ours,
            has_local_data: is_live && volumes.clone().any(|item| item["emptyDir"].is_object()),
            node: pod.spec.node_name.clone(),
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

/// Returns the tag of a pod's workload. Nodes compare these tags, so all releases have to agree on
/// them. The pods of a StatefulSet cannot stand in for one another, so each is a workload of its
/// own.
fn workload_of(controller: &Owner, metadata: &Metadata, spec: &PodSpec) -> Tag {
    let mut words = vec![&controller.uid];
    words.extend(metadata.labels.get("controller-revision-hash"));
    words.extend((controller.kind == "StatefulSet").then_some(&metadata.name));
    for it in &spec.containers {
        words.extend(it.image.iter().chain(&it.command).chain(&it.args));
    }
    Tag::of(&json!(words).to_string())
}

/// Returns the version in the tag of `image`. A tag has `_` in place of a version's `+`, and a
/// digest may follow it.
fn version_in(image: &str) -> Option<Kubernetes> {
    let (_, tag) = image.split('@').next()?.rsplit_once(':')?;
    tag.replace('_', "+").parse().ok()
}

impl Object for Pod {
    fn name(&self) -> &str {
        &self.name
    }

    /// Pods in different namespaces may have the same name.
    fn key(&self) -> &str {
        &self.uid
    }
}

impl Pod {
    /// The role of a static pod begins with this text. A baseline stores roles, so the text must
    /// not change.
    const STATIC: &str = "static pod";

    /// Whether `role` is that of a static pod, and not that of a DaemonSet's pod.
    pub fn is_static_role(role: &str) -> bool {
        role.starts_with(Self::STATIC)
    }

    /// Whether the pod has neither ended nor been told to end.
    pub fn is_live(&self) -> bool {
        !self.has_ended && !self.is_terminating
    }

    /// Returns the path with which to list or watch the pods on `node`.
    pub fn path_on_node(node: &str) -> String {
        format!("/api/v1/pods?fieldSelector=spec.nodeName={node}")
    }

    /// Returns the pod's name in the form `NAMESPACE/NAME`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// Describes the pod's state, and adds its last warning if the client may read Events. Only an
    /// Event says why a pod's network could not be set up.
    pub fn explain(&self, client: &Client) -> String {
        let events = Self::warnings(client, &self.namespace, &self.kubelet_uid).unwrap_or_default();
        match events["items"].as_array().and_then(|all| all.last()) {
            Some(event) => format!("{}; {}", self.state, explain("Event", event)),
            None => self.state.clone(),
        }
    }

    /// Lists the Events about the object with this `uid`, except those of the type `Normal`.
    pub fn warnings(client: &Client, namespace: &str, uid: &str) -> Result<Value> {
        let query = format!(
            "fieldSelector=type!=Normal,involvedObject.uid={}",
            escape(uid)
        );
        client
            .get(&format!("/api/v1/namespaces/{namespace}/events?{query}"))?
            .json()
    }

    /// Asks the apiserver to evict the pod. If the apiserver refuses, this returns its message. A
    /// kubelet is also refused the eviction of a pod that is gone, so only the next list of pods
    /// shows what a refusal meant.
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
        let answer = client.create_without_retry(&path, &eviction)?;
        let is_refused = !answer.status.is_success() && answer.status != StatusCode::NOT_FOUND;
        Ok(is_refused.then(|| answer.message()))
    }
}
