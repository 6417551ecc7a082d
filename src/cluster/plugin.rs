//! A kubeconfig's `exec`: a program that prints credentials.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::kubeconfig::Cluster;
use crate::host::process;
use crate::text::or_default;

/// A person may have to log in with a browser.
const TIMEOUT: Duration = Duration::from_secs(2 * 60);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plugin {
    api_version: String,
    command: String,
    #[serde(deserialize_with = "or_default")]
    args: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    env: Vec<Variable>,
    provide_cluster_info: bool,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

/// They are used until the apiserver refuses them.
pub struct Issued {
    pub token: Option<String>,
    /// A certificate and its key, in PEM.
    pub pair: Option<(String, String)>,
}

impl Plugin {
    pub fn run(&self, folder: &Path, cluster: &Cluster, ca: Option<&[u8]>) -> Result<Issued> {
        let mut spec = json!({"interactive": false});
        if self.provide_cluster_info {
            spec["cluster"] = json!({
                "server": cluster.server,
                "certificate-authority-data": ca.map(|pem| BASE64_STANDARD.encode(pem)),
                "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
                "proxy-url": cluster.proxy_url,
                "tls-server-name": cluster.tls_server_name,
            });
        }
        let request =
            json!({"apiVersion": self.api_version, "kind": "ExecCredential", "spec": spec});
        let mut command = match self.command.contains('/') {
            true => Command::new(folder.join(&self.command)),
            false => Command::new(&self.command),
        };
        command
            .args(&self.args)
            .envs(self.env.iter().map(|it| (&it.name, &it.value)))
            .env("KUBERNETES_EXEC_INFO", request.to_string());

        let name = format!("the exec plugin {:?}", self.command);
        let output = process::secret_output(&name, command, TIMEOUT)?;
        let answer: Value = serde_json::from_str(&output).unwrap_or_default();
        let field = |key| answer["status"][key].as_str().filter(|it| !it.is_empty());
        let field = |key| field(key).map(String::from);
        let issued = Issued {
            token: field("token"),
            pair: field("clientCertificateData").zip(field("clientKeyData")),
        };
        Some(issued)
            .filter(|issued| issued.token.is_some() || issued.pair.is_some())
            .with_context(|| format!("{name} printed no ExecCredential with a token or a key"))
    }
}
