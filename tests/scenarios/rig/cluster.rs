//! A real kube-apiserver with etcd. Boards talk to it as kubelets that hold
//! only the shipped RBAC; the test plays the admin and the kubelets.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::control_plane::ControlPlane;
use super::{Api, Board, Outcome, Reply, Request, Running, Server, eventually};

pub const UPGRADES: &str = "/apis/monok8s.io/v1alpha1/osupgrades";
pub const LOCKS: &str = "/apis/monok8s.io/v1alpha1/osupgradelocks";
pub const PROGRESS: &str = "/apis/monok8s.io/v1alpha1/namespaces/mono-system/osupgradeprogresses";

/// A later `kubectl apply` removes the keys that are in this annotation and not in its own file.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub struct Cluster {
    /// This is `None` only while it is being given back.
    servers: Option<ControlPlane>,
    pub api: Api,
}

impl Cluster {
    /// Returns a cluster that has the manifests, and `board` as its `node-1`.
    pub fn with(board: &Board) -> Self {
        let cluster = Self::of(ControlPlane::borrow(false));
        cluster.join(board, "node-1");
        cluster
    }

    /// Returns a cluster that has the manifests, and the controllers for garbage, budgets and ReplicaSets.
    pub fn with_controllers() -> Self {
        Self::of(ControlPlane::borrow(true))
    }

    pub fn bare() -> Self {
        Self::of(ControlPlane::start(None))
    }

    /// Returns a cluster without manifests that logs what the nodes ask, for [`Self::requests`].
    pub fn audited() -> Self {
        Self::of(ControlPlane::start(Some(json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy",
            "omitStages": ["ResponseStarted", "ResponseComplete"],
            "rules": [{"level": "Metadata", "userGroups": ["system:nodes"]}],
        }))))
    }

    fn of(servers: ControlPlane) -> Self {
        Self {
            api: Api::of(&servers.directory),
            servers: Some(servers),
        }
    }

    pub(super) fn servers(&self) -> &ControlPlane {
        self.servers.as_ref().unwrap()
    }

    pub fn apply_manifests(&self, board: &Board) {
        self.servers().apply_manifests(board);
    }

    /// Such as `create osupgradelocks`, for each request of any node so far.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.path("audit.log")).unwrap_or_default();
        let entries = log.lines().flat_map(serde_json::from_str::<Value>);
        let words = |entry: Value| format!("{} {}", entry["verb"], entry["objectRef"]["resource"]);
        entries.map(|entry| words(entry).replace('"', "")).collect()
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.servers().directory)
    }

    pub fn script(&self, action: &str, arguments: &[&str]) {
        self.servers().script(action, arguments);
    }

    /// Gives the board a kubeconfig, and registers its Node as Ready.
    pub fn join(&self, board: &Board, node: &str) {
        let kubeconfig = self.path(&format!("{node}.conf"));
        if !fs::exists(&kubeconfig).unwrap() {
            self.script("enrol", &[node, &kubeconfig]);
        }
        board.write("etc/kubernetes/kubelet.conf", fs::read(kubeconfig).unwrap());
        let object = json!({"metadata": {"name": node}});
        self.api.send("POST", "/api/v1/nodes", &object).unwrap();
        self.report_ready(node, &board.boot_id());
    }

    /// Reports the Node as Ready, as its kubelet would in the boot with this ID.
    pub fn report_ready(&self, node: &str, boot_id: &str) {
        let ready = json!({"type": "Ready", "status": "True"});
        let status = json!({"status": {"nodeInfo": {"bootID": boot_id}, "conditions": [ready]}});
        let path = format!("/api/v1/nodes/{node}/status");
        self.api.send("PATCH", &path, &status).unwrap();
    }

    /// Boots the board, whose kubelet then reports `node-1` Ready.
    pub fn boot(&self, board: &Board) -> String {
        let slot = board.boot();
        self.report_ready("node-1", &board.boot_id());
        slot
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Outcome {
        Running::start(Command::new(self.path("kubectl")).args(arguments)).finish()
    }

    /// A `kubectl` command, which has to succeed.
    #[track_caller]
    pub fn admin(&self, words: &str) {
        self.kubectl(&words.split(' ').collect::<Vec<_>>()).ok();
    }

    pub fn apply_text(&self, text: &str) -> Outcome {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        self.kubectl(&["apply", "-f", file.path().to_str().unwrap()])
    }

    pub fn apply(&self, object: &Value) {
        // This is what nearly every scenario begins with, and kubectl is slow to start.
        let is_upgrade = object["kind"] == "OSUpgrade";
        let mut annotated = object.clone();
        annotated["metadata"]["annotations"][LAST_APPLIED] = object.to_string().into();
        let path = format!("{UPGRADES}?fieldValidation=Strict");
        if is_upgrade && self.api.send("POST", &path, &annotated).is_some() {
            return;
        }
        self.apply_text(&object.to_string()).ok();
    }

    pub fn edit_spec(&self, spec: Value) {
        let (path, patch) = (format!("{UPGRADES}/december"), json!({"spec": spec}));
        self.api
            .send("PATCH", &path, &patch)
            .expect("the apiserver refuses the edit");
    }

    /// A `node`, or an `osup`; `null` if there is none.
    pub fn get(&self, kind: &str, name: &str) -> Value {
        let collection = match kind {
            "node" => "/api/v1/nodes",
            _ => PROGRESS,
        };
        self.api.get(&format!("{collection}/{name}"))
    }

    /// Of `december` on `node-1`.
    pub fn status(&self) -> Value {
        self.status_of("node-1")
    }

    pub fn status_of(&self, node: &str) -> Value {
        self.get("osup", &format!("december-{node}"))["status"].take()
    }

    /// The status of `december` itself.
    pub fn summary(&self) -> Value {
        self.api.get(&format!("{UPGRADES}/december"))["status"].take()
    }

    /// Its true condition, such as `Stalled/RolledBack: halted by ...`. It is empty while
    /// the status is about another spec.
    pub fn verdict(&self) -> String {
        Self::verdict_in(&self.api.get(&format!("{UPGRADES}/december")))
    }

    pub fn verdict_in(upgrade: &Value) -> String {
        let conditions = upgrade["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        let holds = |one: &&Value| {
            one["status"] == "True"
                && one["observedGeneration"] == upgrade["metadata"]["generation"]
        };
        let words = |one: &Value| {
            format!("{}/{}: {}", one["type"], one["reason"], one["message"]).replace('"', "")
        };
        conditions.filter(holds).map(words).collect()
    }

    /// Such as `Failed/RolledBack`.
    pub fn phase(&self) -> String {
        self.phase_of("node-1")
    }

    pub fn phase_of(&self, node: &str) -> String {
        Self::phase_in(&self.status_of(node))
    }

    pub fn phase_in(status: &Value) -> String {
        let words = [&status["phase"], &status["reason"]].map(Value::as_str);
        words.into_iter().flatten().collect::<Vec<_>>().join("/")
    }

    /// Every cordon and lock, such as `node-1 cordoned, node-1 reboot-0 failed`.
    pub fn holdings(&self) -> String {
        let cordoned = "/api/v1/nodes?fieldSelector=spec.unschedulable=true";
        let cordons = self.api.list(cordoned).unwrap().into_iter();
        let cordons = cordons.map(|node| format!("{} cordoned", node["metadata"]["name"]));
        let locks = self.api.list(LOCKS).unwrap().into_iter().map(|lock| {
            let (name, spec) = (&lock["metadata"]["name"], &lock["spec"]);
            let failed = if spec["failed"] == true {
                " failed"
            } else {
                ""
            };
            format!("{} {name}{failed}", spec["nodeName"])
        });
        let all: Vec<_> = cordons.chain(locks).collect();
        all.join(", ").replace('"', "")
    }

    /// Puts `kubectl proxy`, with the board's identity, between the board and
    /// the apiserver. Each request first meets `fault`, which may pass it on.
    pub fn proxy(
        &self,
        board: &Board,
        fault: impl Fn(&Request, &mut Reply, &dyn Fn() -> (u16, Vec<u8>)) + Send + Sync + 'static,
    ) -> Proxy {
        let kubeconfig = board.write("proxy.conf", board.read("etc/kubernetes/kubelet.conf"));
        let arguments = ["--kubeconfig", &kubeconfig, "proxy", "--port=0"];
        let kubectl = Running::start(Command::new(self.path("bin/kubectl")).args(arguments));
        eventually("kubectl proxy listens", || {
            kubectl.printed().ends_with('\n')
        });
        let upstream = format!(
            "http://{}",
            kubectl.printed().split_whitespace().last().unwrap()
        );
        let front = Server::new(move |request, reply| {
            fault(request, reply, &|| forward(&upstream, request))
        });
        let kubeconfig = json!({
            "clusters": [{"name": "proxy", "cluster": {"server": front.url("")}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": ""}}],
            "current-context": "proxy",
            "users": null,
        });
        board.write("etc/kubernetes/kubelet.conf", kubeconfig.to_string());
        board.write("proc/sys/kernel/hostname", "Node-1\n");
        Proxy {
            front,
            _kubectl: kubectl,
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.servers.take().unwrap().give_back();
    }
}

pub struct Proxy {
    pub front: Server,
    _kubectl: Running,
}

fn forward(upstream: &str, request: &Request) -> (u16, Vec<u8>) {
    let kind = request
        .headers
        .lines()
        .find_map(|line| line.strip_prefix("content-type: "));
    let forwarded = ureq::http::Request::builder()
        .method(request.method.as_str())
        .uri(format!("{upstream}{}", request.path))
        .header("Content-Type", kind.unwrap_or("application/json"))
        .body(&request.body);
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None);
    let response = agent.build().new_agent().run(forwarded.unwrap());
    let answer = response.and_then(|mut response| {
        Ok((
            response.status().as_u16(),
            response.body_mut().read_to_vec()?,
        ))
    });
    answer.unwrap_or((502, Vec::new()))
}
