//! A running kube-apiserver with its etcd. Starting one takes seconds of CPU time, so one that a
//! scenario is done with is emptied and lent to the next.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Api, Board, eventually, tool};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/board/sim/cluster");

/// The apiserver keeps renewing this object of its own.
const OWN_LEASE: &str = "/registry/leases/kube-system/apiserver-";

static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

pub struct ControlPlane {
    pub directory: String,
    has_controllers: bool,
    /// This is etcd's content when it was first lent, and `None` if it is never lent again.
    original: Option<Vec<StoredKey>>,
    /// A scenario has stopped the apiserver, or replaced its certificates.
    is_spoiled: AtomicBool,
    /// It stops the servers when its standard input closes, so also if the tests are killed.
    janitor: Child,
}

/// A key in etcd, and the revision that last changed it.
type StoredKey = (String, String);

impl ControlPlane {
    /// Starts a control plane that has no manifests and is not shared.
    /// It logs requests by an `audit_policy`.
    pub fn start(audit_policy: Option<Value>) -> Self {
        let directory = TempDir::new().unwrap().keep().display().to_string();
        if let Some(policy) = audit_policy {
            fs::write(format!("{directory}/audit.yaml"), policy.to_string()).unwrap();
        }
        let mut janitor = Command::new("sh");
        janitor.args([
            "-c",
            r#"trap '' INT TERM; read -r _; "$0" stop "$1"; rm -rf "$1""#,
            SCRIPT,
            &directory,
        ]);
        janitor
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let started = Self {
            directory,
            has_controllers: false,
            original: None,
            is_spoiled: false.into(),
            janitor: janitor.spawn().unwrap(),
        };
        started.script("start", &[]);
        started
    }

    /// Lends a control plane that has the manifests and nothing else.
    pub fn borrow(needs_controllers: bool) -> Self {
        // A scenario with a network of its own could reach no other's apiserver.
        let network = |process| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
        let is_shared = network("thread-self") == network("self");
        let mut idle = IDLE.lock().unwrap();
        let fits = |it: &Self| is_shared && it.has_controllers == needs_controllers;
        let found = idle.iter().position(fits).map(|index| idle.remove(index));
        drop(idle);
        if let Some(found) = found.filter(Self::restore) {
            return found;
        }
        let mut new = Self::start(None);
        new.apply_manifests(&Board::new());
        if needs_controllers {
            new.start_controllers();
        }
        new.has_controllers = needs_controllers;
        new.original = is_shared.then(|| new.stored_keys());
        new
    }

    pub fn give_back(self) {
        if !std::thread::panicking() && !self.is_spoiled.load(Relaxed) && self.restore() {
            IDLE.lock().unwrap().push(self);
        }
    }

    pub fn script(&self, action: &str, arguments: &[&str]) {
        self.is_spoiled
            .fetch_or(["stop-apiserver", "rotate"].contains(&action), Relaxed);
        tool(SCRIPT, &[&[action, &self.directory], arguments].concat());
    }

    pub fn apply_manifests(&self, board: &Board) {
        let file = board.write("manifests.yaml", board.slotup(&["manifests"]).ok().text());
        let kubectl = format!("{}/kubectl", self.directory);
        tool(&kubectl, &["apply", "-f", &file]);
        tool(
            &kubectl,
            &["wait", "--for=condition=Established", "crd", "--all"],
        );
    }

    /// Returns once pods can be made in every namespace.
    pub fn start_controllers(&self) {
        self.script("start-controllers", &[]);
        let api = Api::of(&self.directory);
        let count = |path| api.list(path).unwrap().len();
        eventually("each namespace has its account", || {
            count("/api/v1/serviceaccounts") == count("/api/v1/namespaces")
        });
    }

    /// Deletes all that has been added. It does so in etcd, where no finalizer stands in the way.
    /// Returns `false` if something of the original content has changed, or the API itself has.
    fn restore(&self) -> bool {
        let Some(original) = &self.original else {
            return false;
        };
        // A controller may make a last pod while its ReplicaSet goes.
        loop {
            let (kept, added): (Vec<_>, Vec<_>) = self
                .stored_keys()
                .into_iter()
                .partition(|it| original.contains(it));
            let is_api = |(key, _): &StoredKey| key.starts_with("/registry/apiextensions");
            if kept != *original || added.iter().any(is_api) {
                return false;
            }
            if added.is_empty() {
                return true;
            }
            for (key, _) in added {
                self.ask_etcd("deleterange", json!({"key": BASE64_STANDARD.encode(key)}));
            }
        }
    }

    fn stored_keys(&self) -> Vec<StoredKey> {
        let [first, end] = ["/registry/", "/registry0"].map(|key| BASE64_STANDARD.encode(key));
        let all = self.ask_etcd(
            "range",
            json!({"key": first, "range_end": end, "keys_only": true}),
        );
        let read = |entry: &Value| {
            let key = BASE64_STANDARD
                .decode(entry["key"].as_str().unwrap())
                .unwrap();
            (
                String::from_utf8(key).unwrap(),
                entry["mod_revision"].to_string(),
            )
        };
        let keys = all["kvs"].as_array().unwrap().iter().map(read);
        keys.filter(|(key, _)| !key.starts_with(OWN_LEASE))
            .collect()
    }

    fn ask_etcd(&self, call: &str, request: Value) -> Value {
        let port = fs::read_to_string(format!("{}/etcd-port", self.directory)).unwrap();
        let agent = ureq::Agent::config_builder()
            .proxy(None)
            .build()
            .new_agent();
        let url = format!("http://127.0.0.1:{}/v3/kv/{call}", port.trim());
        let answer = agent.post(url).send(request.to_string());
        serde_json::from_slice(&answer.unwrap().body_mut().read_to_vec().unwrap()).unwrap()
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        // This closes its standard input first.
        _ = self.janitor.wait();
    }
}
