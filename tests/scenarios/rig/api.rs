//! An HTTP client for the apiserver, with the admin's credentials. The rig uses it for frequent
//! requests, because `kubectl` is slow to start.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use serde_json::Value;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

/// A client with which a scenario talks to the apiserver as the admin.
#[derive(Clone)]
pub struct Api {
    agent: ureq::Agent,
    server: String,
}

impl Api {
    /// Returns a client for the cluster whose files `board/sim/cluster` keeps in `directory`.
    pub fn of(directory: &str) -> Self {
        let read = |name| fs::read(format!("{directory}/{name}")).unwrap();
        let chain = |name| [Certificate::from_pem(&read(name)).unwrap()];
        let key = PrivateKey::from_pem(&read("admin.key")).unwrap();
        #[allow(deprecated)]
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .root_certs(RootCerts::new_with_certs(&chain("ca.crt")))
            .client_cert(Some(ClientCert::new_with_certs(&chain("admin.crt"), key)));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false);
        let port = String::from_utf8(read("port")).unwrap();
        Self {
            agent: config.proxy(None).build().new_agent(),
            server: format!("https://127.0.0.1:{}", port.trim()),
        }
    }

    /// Sends a request and returns the answer, or `None` if the request fails for any reason. A
    /// `PATCH` is sent as a JSON merge patch.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Option<Value> {
        serde_json::from_reader(self.open(method, path, body)?).ok()
    }

    /// Returns the object at `path`, or `null` if it does not exist or the request fails.
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, &Value::Null).unwrap_or_default()
    }

    /// Returns the items of the collection at `path`, or `None` if the request fails.
    pub fn list(&self, path: &str) -> Option<Vec<Value>> {
        serde_json::from_value(self.get(path)["items"].take()).ok()
    }

    /// Watches the collection at `path` until the watch ends. `see` is called with all the items,
    /// once at the start and again after each change.
    pub fn follow(&self, path: &str, mut see: impl FnMut(Vec<&Value>)) -> Option<()> {
        let list = self.get(path);
        let entry = |item: &Value| (item["metadata"]["uid"].to_string(), item.clone());
        let mut items: BTreeMap<_, _> = list["items"].as_array()?.iter().map(entry).collect();
        see(items.values().collect());
        let version = list["metadata"]["resourceVersion"].as_str()?;
        let watch = format!("{path}?watch=1&resourceVersion={version}");
        for line in self.open("GET", &watch, &Value::Null)?.lines() {
            let event: Value = serde_json::from_str(&line.ok()?).ok()?;
            let (uid, item) = entry(&event["object"]);
            match event["type"].as_str()? {
                "ADDED" | "MODIFIED" => items.insert(uid, item),
                "DELETED" => items.remove(&uid),
                _ => break,
            };
            see(items.values().collect());
        }
        None
    }

    fn open(&self, method: &str, path: &str, body: &Value) -> Option<impl BufRead + use<>> {
        let kind = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = (!body.is_null()).then(|| body.to_string());
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.server))
            .header("Content-Type", kind)
            .body(body.unwrap_or_default());
        let mut response = self.agent.run(request.unwrap()).ok()?;
        if !response.status().is_success() {
            // The client reuses a connection only if the answer has been read to its end.
            _ = response.body_mut().read_to_vec();
            return None;
        }
        Some(BufReader::new(response.into_body().into_reader()))
    }
}
