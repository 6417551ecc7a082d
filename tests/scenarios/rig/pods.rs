//! Schedules, starts and removes pods, as a scheduler and the kubelets would. The controllers for
//! ReplicaSets and disruption budgets are the real ones.

use serde_json::{Value, json};

use super::Api;

/// Returns a ReplicaSet called `web`, and a PodDisruptionBudget of the same name for its pods.
pub fn workload(replicas: usize, min_available: usize) -> Value {
    let (metadata, labels) = (json!({"name": "web"}), json!({"app": "web"}));
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", "")["spec"]});
    json!({"apiVersion": "v1", "kind": "List", "items": [
        {
            "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata,
            "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
        },
        {
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata,
            "spec": {"minAvailable": min_available, "selector": {"matchLabels": labels}},
        },
    ]})
}

/// Returns a ReplicaSet that has no disruption budget, and whose pods run this `image`.
pub fn application(name: &str, replicas: usize, image: &str) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": image}]}});
    json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    })
}

/// Returns a pod on `node` that no controller owns.
pub fn pod(name: &str, node: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "main"}]},
    })
}

/// Returns whether `pod` belongs to the workload `web`, is Ready, and is not being deleted.
pub fn is_serving(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["labels"]["app"] == "web"
        && pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.any(|condition| condition["type"] == "Ready")
}

/// Takes each pod one step further: it is scheduled, started or, if it is being deleted, removed. A
/// pod does not start if the name of its image contains `absent`. It keeps crashing if its image is
/// `crashes`, or is `crashes-on-VERSION` and its node's kubelet has that version. The kubelet
/// refuses a pod with the image `refused-on-VERSION` there.
pub fn advance(api: &Api) -> Option<()> {
    let pods = api.list("/api/v1/pods")?;
    let mut is_idle = true;
    for pod in &pods {
        let (namespace, name) = (pod["metadata"]["namespace"].as_str()?, name_of(pod));
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            remove(api, &path);
        } else if pod["spec"]["nodeName"].is_null() {
            // The nodes' loads are counted afresh, or all new pods would go to the same node.
            schedule(api, &path, name, &api.list("/api/v1/pods")?);
        } else if pod["status"]["containerStatuses"].is_null() {
            start(api, &path, pod);
        } else {
            continue;
        }
        is_idle = false;
    }
    // There is mostly nothing to do, and listing the pods often would keep the apiserver busy.
    if is_idle {
        std::thread::sleep(std::time::Duration::from_millis(400));
    }
    Some(())
}

/// Deletes the pods whose eviction the budget `web` has allowed. If a client dies in the middle of
/// an eviction, the pod stays, and the budget counts it as disrupted for the next two minutes.
pub fn finish_evictions(api: &Api) -> Option<()> {
    let budget = "/apis/policy/v1/namespaces/default/poddisruptionbudgets/web";
    let budget = api.send("GET", budget, &Value::Null)?;
    for name in budget["status"]["disruptedPods"].as_object()?.keys() {
        remove(api, &format!("/api/v1/namespaces/default/pods/{name}"));
    }
    Some(())
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn remove(api: &Api, path: &str) {
    api.send("DELETE", path, &json!({"gracePeriodSeconds": 0}));
}

fn schedule(api: &Api, path: &str, name: &str, pods: &[Value]) -> Option<Value> {
    let nodes = api.list("/api/v1/nodes?fieldSelector=spec.unschedulable=false")?;
    let load = |node: &&str| {
        let is_there = |pod: &&Value| pod["spec"]["nodeName"] == *node;
        pods.iter().filter(is_there).count()
    };
    let node = nodes.iter().map(name_of).min_by_key(load)?;
    let binding = json!({"metadata": {"name": name}, "target": {"name": node}});
    api.send("POST", &format!("{path}/binding"), &binding)
}

fn start(api: &Api, path: &str, pod: &Value) -> Option<Value> {
    let node = format!("/api/v1/nodes/{}", pod["spec"]["nodeName"].as_str()?);
    let node = api.send("GET", &node, &Value::Null)?;
    let is_cordoned = node["spec"]["unschedulable"] == true;
    // The pod was bound just as the node was cordoned, so the drain may have missed it.
    if is_cordoned && pod["metadata"]["labels"]["app"] == "web" {
        remove(api, path);
        return None;
    }
    let container = &pod["spec"]["containers"][0];
    let status = |state| json!([{"name": container["name"], "image": container["image"], "imageID": "", "state": state}]);
    let (image, kubelet) = (
        container["image"].as_str()?,
        node["status"]["nodeInfo"]["kubeletVersion"].as_str(),
    );
    let is_on = |start| {
        image
            .strip_prefix(start)
            .is_some_and(|it| kubelet.map(str::trim) == Some(it))
    };
    let crashes = image == "crashes" || is_on("crashes-on-");
    let status = match image.contains("absent") {
        false if is_on("refused-on-") => json!({
            "phase": "Failed", "reason": "SysctlForbidden", "message": "Pod was rejected",
            "containerStatuses": status(json!({"waiting": {}})),
        }),
        false if crashes => {
            let mut statuses = status(json!({"waiting": {"reason": "CrashLoopBackOff"}}));
            statuses[0]["restartCount"] = 5.into();
            json!({"phase": "Running", "containerStatuses": statuses})
        }
        false => json!({
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": status(json!({"running": {}})),
        }),
        true => {
            let (metadata, namespace) = (&pod["metadata"], path.split("/pods/").next()?);
            let event = json!({
                "metadata": {"generateName": "pull-"}, "reason": "Failed", "message": "no such image",
                "involvedObject": {"kind": "Pod", "namespace": metadata["namespace"], "uid": metadata["uid"]},
            });
            api.send("POST", &format!("{namespace}/events"), &event);
            json!({"containerStatuses": status(json!({"waiting": {"reason": "ErrImagePull"}}))})
        }
    };
    api.send(
        "PATCH",
        &format!("{path}/status"),
        &json!({"status": status}),
    )
}
