//! A simulated kubelet, with only what the gates look at: its configuration, its Lease, and the
//! mirror pods of its static pods. It lets a scenario stay in states that a real kubelet passes
//! through too quickly.

use serde_json::{Value, json};

use super::{Api, Fleet, Member, pods, tool};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// The API path of the pods in `kube-system`.
pub const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// Returns the path of the real kubelet, for scenarios that need its checks of flags and feature
/// gates.
pub fn real() -> String {
    real_program("kubelet")
}

/// Returns the path of a real Kubernetes program, such as `kubeadm`.
pub fn real_program(name: &str) -> String {
    let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/board/sim/kubernetes-tools");
    format!("{}/{name}", tool(tools, &[name]))
}

/// Starts a simulated kubelet for `member`. The kubelet does nothing while the board has a file
/// called `dead`. While the board has a file called `no-cni`, the pause pod does not start.
pub fn start(fleet: &Fleet, member: &std::sync::Arc<Member>) {
    let (api, name) = (&fleet.cluster.api, &member.name);
    let config = "staticPodPath: /etc/kubernetes/manifests\n";
    member.board.write("var/lib/kubelet/config.yaml", config);
    let lease = json!({"metadata": {"name": name}, "spec": {"leaseDurationSeconds": 8}});
    api.send("POST", LEASES, &lease).unwrap();
    let images = json!({"status": {"images": [{"names": ["site.test/pause:3.10"]}]}});
    api.send("PATCH", &format!("/api/v1/nodes/{name}/status"), &images)
        .unwrap();
    let member = member.clone();
    fleet.repeat(move |api| {
        tick(api, &member);
        // Each tick writes to etcd, which takes CPU time from the other scenarios.
        std::thread::sleep(std::time::Duration::from_millis(400));
    });
}

/// Renews the node's Lease, and creates the mirror of the pause pod if its manifest exists.
fn tick(api: &Api, member: &Member) -> Option<Value> {
    let (board, node) = (&member.board, &member.name);
    let has = |name| std::path::Path::new(&board.path(name)).exists();
    (!has("dead")).then_some(())?;
    let now = humantime::format_rfc3339_micros(std::time::SystemTime::now()).to_string();
    api.send(
        "PATCH",
        &format!("{LEASES}/{node}"),
        &json!({"spec": {"renewTime": now}}),
    )?;

    let manifest = std::fs::read(board.path("etc/kubernetes/manifests/slotup-probe.yaml")).ok()?;
    let mut pod: Value = serde_json::from_slice(&manifest).ok()?;
    let name = format!("{}-{node}", pod["metadata"]["name"].as_str()?);
    pod["metadata"]["name"] = name.into();
    if has("no-cni") {
        pod["spec"]["containers"][0]["image"] = "absent".into();
    }
    api.send("POST", SYSTEM_PODS, &pod)
}

/// Returns the mirror pod of a static pod in `kube-system`. Once a scenario has created it, the
/// fleet starts it as it does any other pod.
pub fn mirror(name: &str, node: &str) -> Value {
    let mut pod = pods::pod(name, node);
    pod["metadata"]["namespace"] = "kube-system".into();
    pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": name});
    pod
}
