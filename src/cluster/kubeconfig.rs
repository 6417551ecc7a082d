//! A kubeconfig, as kubeadm and kubectl write it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::IgnoredAny;
use ureq::Proxy;
use ureq::tls::TlsConfig;

use crate::fault::{Because, Reason, fail};
use crate::net::{Url, tls};
use crate::text::{self, or_default};

pub struct Credentials {
    pub server: Url,
    pub tls: TlsConfig,
    pub proxy: Option<Proxy>,
    pub token: Option<String>,
    /// From a client certificate for `system:node:NAME`.
    pub node_name: Option<String>,
    /// Those that the kubeconfig refers to.
    pub files: Vec<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Kubeconfig {
    #[serde(deserialize_with = "or_default")]
    current_context: String,
    #[serde(deserialize_with = "or_default")]
    contexts: Vec<Entry>,
    #[serde(deserialize_with = "or_default")]
    clusters: Vec<Entry>,
    #[serde(deserialize_with = "or_default")]
    users: Vec<Entry>,
}

/// An item of any of the three lists, which has the one key that goes with its list.
#[derive(Deserialize)]
struct Entry {
    name: String,
    context: Option<ContextEntry>,
    cluster: Option<Cluster>,
    user: Option<User>,
}

#[derive(Deserialize)]
struct ContextEntry {
    cluster: String,
    #[serde(default, deserialize_with = "or_default")]
    user: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Cluster {
    server: String,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    insecure_skip_tls_verify: bool,
    proxy_url: Option<String>,
    tls_server_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct User {
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
    exec: Option<IgnoredAny>,
    auth_provider: Option<IgnoredAny>,
}

impl Credentials {
    pub fn load(path: &Path) -> Result<Self> {
        if !path.exists() {
            fail!(
                ApiserverUnavailable,
                "there is no kubeconfig at {}: this node has not joined a cluster (without \
                 one, use --from)",
                path.display()
            );
        }
        let directory = path.parent().unwrap_or(Path::new(""));
        text::read_file(path)
            .and_then(|text| Self::parse(&text, directory))
            .with_context(|| format!("kubeconfig {}", path.display()))
            .because(Reason::InvalidConfig)
    }

    fn parse(text: &str, directory: &Path) -> Result<Self> {
        let Some(mut file) = text::yaml::<Kubeconfig>(text)? else {
            fail!(ApiserverUnavailable, "it is still empty");
        };
        let context = match (file.current_context.as_str(), file.contexts.len()) {
            ("", 1) => file.contexts.remove(0),
            ("", _) => bail!("current-context is not set"),
            (name, _) => take(file.contexts, "context", name)?,
        };
        let context = context.context.context("its context is empty")?;
        let cluster = take(file.clusters, "cluster", &context.cluster)?.cluster;
        let cluster = cluster.unwrap_or_default();
        let user = match context.user.as_str() {
            "" => User::default(),
            name => take(file.users, "user", name)?.user.unwrap_or_default(),
        };
        let server: Url = cluster.server.parse().context("server")?;
        ensure!(
            user.exec.is_none() && user.auth_provider.is_none(),
            "exec and auth-provider credentials are not supported; use a client certificate or \
             a token"
        );
        ensure!(
            cluster
                .tls_server_name
                .is_none_or(|name| Some(&*name) == server.uri().host()),
            "tls-server-name is not supported; put that name in `server`"
        );

        let mut files = Vec::new();
        let mut load = |key, data, file: Option<PathBuf>| {
            let file = file.filter(|file| !file.as_os_str().is_empty());
            let path = file.map(|file| directory.join(file));
            files.extend(path.clone().filter(|path| !files.contains(path)));
            data_or_file(key, data, path)
        };
        let authority = load(
            "certificate-authority",
            cluster.certificate_authority_data,
            cluster.certificate_authority,
        )?;
        let roots = authority.map(|pem| tls::roots(&pem).context("certificate-authority"));
        let certificate = load(
            "client-certificate",
            user.client_certificate_data,
            user.client_certificate,
        )?;
        let key = load("client-key", user.client_key_data, user.client_key)?;
        let client = match (certificate, key) {
            (Some(certificate), Some(key)) => Some(tls::client(&certificate, &key)?),
            (None, None) => None,
            _ => bail!("client-certificate and client-key go together"),
        };
        let token = match load("tokenFile", None, user.token_file)? {
            Some(bytes) => Some(text::read(&bytes[..])?),
            None => user.token,
        };
        let token = token
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty());
        let proxy = cluster
            .proxy_url
            .map(|url| Proxy::new(&url).context("proxy-url"));
        let name = client.as_ref().and_then(tls::common_name);
        Ok(Self {
            node_name: name.and_then(|name| Some(name.strip_prefix("system:node:")?.into())),
            tls: tls::config(roots.transpose()?, client, cluster.insecure_skip_tls_verify),
            proxy: proxy.transpose()?,
            // A token never crosses a network in the clear.
            token: token.filter(|_| server.is_https() || server.is_loopback()),
            server,
            files,
        })
    }
}

fn take(list: Vec<Entry>, kind: &str, name: &str) -> Result<Entry> {
    let entry = list.into_iter().find(|entry| entry.name == name);
    entry.with_context(|| format!("it has no {kind} named {name:?}"))
}

/// The bytes of `KEY-data`, else those of the file that `KEY` names.
fn data_or_file(key: &str, data: Option<String>, path: Option<PathBuf>) -> Result<Option<Vec<u8>>> {
    let data = data.map(|data| data.split_whitespace().collect::<String>());
    if let Some(data) = data.filter(|data| !data.is_empty()) {
        let bytes = BASE64_STANDARD.decode(data).ok();
        return bytes
            .with_context(|| format!("{key}-data is not base64"))
            .map(Some);
    }
    let Some(path) = path else {
        return Ok(None);
    };
    // The kubelet may not have got its certificate yet, or be rotating it.
    let bytes = fs::read(&path).with_context(|| format!("cannot read {key} {}", path.display()));
    bytes.map(Some).because(Reason::ApiserverUnavailable)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(server: &str, user: &str) -> Result<Credentials> {
        let text = format!(
            "contexts: [{{name: x, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: '{server}'}}}}]\n\
             users: [{{name: u, user: {user}}}]"
        );
        Credentials::parse(&text, Path::new("/nonexistent"))
    }

    #[test]
    fn a_token_is_not_sent_over_a_network_in_the_clear() {
        for (server, sent) in [
            ("https://api.example", true),
            ("http://127.0.0.1:8001", true),
            ("http://api.example", false),
        ] {
            assert_eq!(
                parse(server, "{token: t}").unwrap().token.is_some(),
                sent,
                "{server}"
            );
        }
    }

    #[test]
    fn the_node_is_named_by_the_certificates_common_name_alone() {
        use rcgen::{CertificateParams, DnType, KeyPair};

        let long = "n".repeat(200);
        for (name, expected) in [
            (format!("system:node:{long}"), Some(long)),
            ("admin".into(), None),
        ] {
            let (key, mut parameters) =
                (KeyPair::generate().unwrap(), CertificateParams::default());
            let subject = &mut parameters.distinguished_name;
            *subject = rcgen::DistinguishedName::new();
            subject.push(DnType::OrganizationName, "system:node:other");
            subject.push(DnType::CommonName, name);
            let pem = parameters.self_signed(&key).unwrap().pem() + &key.serialize_pem();
            let data = BASE64_STANDARD.encode(pem);
            let user = format!("{{client-certificate-data: {data}, client-key-data: {data}}}");
            assert_eq!(parse("https://x", &user).unwrap().node_name, expected);
        }
    }

    #[test]
    fn unusable_credentials_are_named() {
        for (user, expected) in [
            ("{exec: {command: x}}", "exec"),
            ("{client-key-data: '!'}", "client-key-data is not base64"),
            ("{client-key-data: YQ==}", "go together"),
            (
                "{client-key-data: YQ==, client-certificate-data: YQ==}",
                "no PEM certificate",
            ),
            ("{tokenFile: t}", "cannot read tokenFile /nonexistent/t"),
        ] {
            let error = format!("{:#}", parse("https://x", user).err().unwrap());
            assert!(error.contains(expected), "{user}: {error}");
        }
    }
}
