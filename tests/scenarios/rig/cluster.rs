//! A real kube-apiserver with etcd. Boards talk to it as kubelets that hold
//! only the shipped RBAC; the test plays the admin and the kubelets.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{Board, Outcome, Reply, Request, Running, Server, eventually, tool};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/sim/cluster");

pub struct Cluster {
    directory: TempDir,
}

impl Cluster {
    /// With the manifests applied, and `board` joined as `node-1`.
    pub fn with(board: &Board) -> Self {
        let cluster = Self::bare();
        cluster
            .apply_text(&board.slotup(&["manifests"]).ok().text())
            .ok();
        cluster
            .kubectl(&["wait", "--for=condition=Established", "crd", "--all"])
            .ok();
        cluster.join(board, "node-1");
        cluster
    }

    pub fn bare() -> Self {
        let cluster = Self {
            directory: TempDir::new().unwrap(),
        };
        cluster.script("start", &[]);
        cluster
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.directory.path().display())
    }

    pub fn script(&self, action: &str, arguments: &[&str]) {
        tool(SCRIPT, &[&[action, &self.path("")], arguments].concat());
    }

    pub fn join(&self, board: &Board, node: &str) {
        self.script("join", &[node, &board.path("etc/kubernetes/kubelet.conf")]);
        self.script("ready", &[node, &board.boot_id()]);
    }

    /// Boots the board, whose kubelet then reports `node-1` Ready.
    pub fn boot(&self, board: &Board) -> String {
        let slot = board.boot();
        self.script("ready", &["node-1", &board.boot_id()]);
        slot
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Outcome {
        Running::start(Command::new(self.path("kubectl")).args(arguments)).finish()
    }

    pub fn apply_text(&self, text: &str) -> Outcome {
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        self.kubectl(&["apply", "-f", file.path().to_str().unwrap()])
    }

    pub fn apply(&self, object: &Value) {
        self.apply_text(&object.to_string()).ok();
    }

    pub fn edit_spec(&self, spec: Value) {
        let patch = json!({"spec": spec}).to_string();
        self.kubectl(&[
            "patch",
            "osupgrade",
            "december",
            "--type=merge",
            "-p",
            &patch,
        ])
        .ok();
    }

    /// `null` if there is none.
    pub fn get(&self, kind: &str, name: &str) -> Value {
        let arguments = [
            "get",
            kind,
            name,
            "-n",
            "mono-system",
            "-o",
            "json",
            "--ignore-not-found",
        ];
        serde_json::from_str(&self.kubectl(&arguments).ok().text()).unwrap_or_default()
    }

    /// Of `december` on `node-1`.
    pub fn status(&self) -> Value {
        self.get("osup", "december-node-1")["status"].take()
    }

    /// Such as `Failed/RolledBack`.
    pub fn phase(&self) -> String {
        let status = self.status();
        let words = [&status["phase"], &status["reason"]].map(Value::as_str);
        words.into_iter().flatten().collect::<Vec<_>>().join("/")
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
        let _ = Command::new(SCRIPT)
            .arg("stop")
            .arg(self.directory.path())
            .status();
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
    match agent.build().new_agent().run(forwarded.unwrap()) {
        Ok(mut response) => (
            response.status().as_u16(),
            response.body_mut().read_to_vec().unwrap(),
        ),
        Err(_) => (502, Vec::new()),
    }
}
