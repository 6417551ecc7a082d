//! Runs the `exec` plugin of a kubeconfig, which is a program that prints credentials.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::kubeconfig::KubeconfigEntry;
use crate::fault::{Because, Reason};
use crate::host::process;
use crate::net::Identity;

/// The time that the plugin may take. It is long, because a person may have to log in with a
/// browser.
const TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// Runs the plugin of `user`, and returns a client certificate, a token or both. They are used
/// until the apiserver refuses them. `authority` is the cluster's CA certificate in PEM.
pub fn run(
    user: &KubeconfigEntry,
    cluster: &KubeconfigEntry,
    authority: Option<&[u8]>,
) -> Result<(Option<Identity>, Option<String>)> {
    let exec = user.keys.get("exec");
    let program: String = exec.get("command").required()?;
    let mut command = match program.contains('/') {
        true => Command::new(user.folder.join(&program)),
        false => Command::new(&program),
    };
    for argument in exec.get("args").items()? {
        command.arg(argument.verbatim()?);
    }
    for variable in exec.get("env").items()? {
        let (name, value) = (variable.get("name"), variable.get("value"));
        command.env(name.verbatim()?, value.verbatim()?);
    }
    let mut spec = json!({"interactive": false});
    if exec.get("provideClusterInfo").flag()? {
        spec["cluster"] = json!({
            "server": cluster.text("server")?,
            "certificate-authority-data": authority.map(|pem| BASE64_STANDARD.encode(pem)),
            "insecure-skip-tls-verify": cluster.flag("insecure-skip-tls-verify")?,
            "proxy-url": cluster.text("proxy-url")?,
            "tls-server-name": cluster.text("tls-server-name")?,
        });
    }
    let version = exec.get("apiVersion").verbatim()?.to_owned();
    let request = json!({"apiVersion": version, "kind": "ExecCredential", "spec": spec});
    command.env("KUBERNETES_EXEC_INFO", request.to_string());

    let name = format!("the exec plugin {program:?}");
    let output = process::secret_output(&name, command, TIMEOUT);
    let output = output.because(Reason::ApiserverUnavailable)?;
    let answer = crate::text::json_value(output.as_bytes()).unwrap_or_default();
    let field = |key| answer["status"][key].as_str().filter(|it| !it.is_empty());
    let pair = field("clientCertificateData").zip(field("clientKeyData"));
    let identity = pair.map(|(pem, key)| Identity::parse(pem.as_bytes(), key.as_bytes()));
    Some((identity.transpose()?, field("token").map(String::from)))
        .filter(|(identity, token)| identity.is_some() || token.is_some())
        .with_context(|| format!("{name} printed no ExecCredential with a token or a key"))
}
