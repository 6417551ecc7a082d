//! Finds out from a kubeconfig how to reach the apiserver, and how to authenticate to it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::Proxy;
use ureq::http::HeaderValue;

use super::kubeconfig::{Kubeconfig, KubeconfigEntry};
use super::plugin;
use crate::fault::{Because, Reason, fail};
use crate::net::{self, Identity, ProxyRules, Roots, Tls, Url};
use crate::text;

/// The apiserver's address, and all that is needed to connect and authenticate to it.
pub struct Credentials {
    pub server: Url,
    pub tls: Tls,
    pub proxy: Option<Proxy>,
    /// The headers that are sent with every request.
    pub headers: Vec<(&'static str, HeaderValue)>,
    /// The Node's name, if the client certificate is for `system:node:NAME`.
    pub node_name: Option<String>,
    /// The files that the kubeconfig refers to, such as the client certificate.
    pub files: Vec<PathBuf>,
}

impl Credentials {
    /// Reads and merges the kubeconfig files at `paths`. A missing file is a transient fault,
    /// because the node may be about to join a cluster.
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut merged = Kubeconfig::default();
        for path in paths {
            if !path.exists() {
                fail!(
                    ApiserverUnavailable,
                    "there is no kubeconfig at {}: this node has not joined a cluster; to update \
                     it without a cluster, use `run --from`",
                    path.display()
                );
            }
            text::read_file(path)
                .and_then(|text| merged.add(&text, &path.with_file_name("")))
                .with_context(|| format!("kubeconfig {}", path.display()))
                .because(Reason::InvalidConfig)?;
        }
        let names: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
        Self::of(merged)
            .with_context(|| format!("kubeconfig {}", names.join(":")))
            .because(Reason::InvalidConfig)
    }

    fn of(kubeconfig: Kubeconfig) -> Result<Self> {
        let (cluster, user) = kubeconfig.current()?;
        let server = server_url(&cluster).context("server")?;
        let proxy = cluster.text("proxy-url")?;
        let proxy =
            proxy.map(|url| net::proxy::parse(&url, ProxyRules::Kubectl).context("proxy-url"));
        let mut files = ReferencedFiles::default();
        let authority = files.load(&cluster, "certificate-authority")?;

        let (mut identity, mut headers) = (None, Vec::new());
        if let Some(user) = &user {
            ensure!(
                user.keys.get("auth-provider").is_missing(),
                "auth-provider is not supported; use exec, a client certificate or a token"
            );
            let token;
            (identity, token) = match (files.identity(user)?, files.token(user)?) {
                (None, None) if !user.keys.get("exec").is_missing() => {
                    plugin::run(user, &cluster, authority.as_deref())?
                }
                stored => stored,
            };
            headers = headers_of(user, token)?;
        }
        // A token or a password is never sent over a network unencrypted.
        let is_private = server.is_https() || server.is_loopback() && proxy.is_none();
        headers.retain(|(name, _)| is_private || *name != "Authorization");

        let name = identity.as_ref().and_then(Identity::common_name);
        Ok(Self {
            node_name: name.and_then(|name| Some(name.strip_prefix("system:node:")?.into())),
            tls: tls(&cluster, authority, identity)?,
            proxy: proxy.transpose()?,
            headers,
            server,
            files: files.0,
        })
    }
}

fn server_url(cluster: &KubeconfigEntry) -> Result<Url> {
    let text = cluster.text("server")?.context("it is missing")?;
    let scheme = if text.contains("://") { "" } else { "http://" };
    format!("{scheme}{}", text.split('?').next().unwrap_or_default()).parse()
}

fn tls(
    cluster: &KubeconfigEntry,
    authority: Option<Vec<u8>>,
    identity: Option<Identity>,
) -> Result<Tls> {
    let listed = authority.map(|pem| net::certificates(&pem).context("certificate-authority"));
    let name = cluster.text("tls-server-name")?.map(TryInto::try_into);
    Ok(Tls {
        roots: match (
            listed.transpose()?,
            cluster.flag("insecure-skip-tls-verify")?,
        ) {
            (Some(_), true) => bail!("insecure-skip-tls-verify contradicts certificate-authority"),
            (None, true) => Roots::Unchecked,
            (Some(listed), false) => Roots::Only(listed),
            (None, false) => Roots::System,
        },
        identity,
        server_name: name.transpose().context("tls-server-name")?,
    })
}

/// Returns the headers with which `user` authenticates, or impersonates another user.
fn headers_of(
    user: &KubeconfigEntry,
    token: Option<String>,
) -> Result<Vec<(&'static str, HeaderValue)>> {
    let password = user.keys.get("password");
    let password = password.verbatim()?;
    let login = user
        .text("username")?
        .map(|name| format!("{name}:{password}"));
    let bearer = token.map(|token| format!("Bearer {token}"));
    let mut wanted = vec![
        ("Authorization", bearer.or(login.map(net::basic))),
        ("Impersonate-User", user.text("as")?),
        ("Impersonate-Uid", user.text("as-uid")?),
    ];
    for group in user.keys.get("as-groups").items()? {
        wanted.push(("Impersonate-Group", group.optional()?));
    }
    let mut headers = Vec::new();
    for (name, text) in wanted {
        let value = text
            .map(|text| HeaderValue::from_bytes(text.as_bytes()))
            .transpose()
            .ok();
        let value = value.context("its token or user holds a line break or a control character")?;
        headers.extend(value.map(|value| (name, value)));
    }
    Ok(headers)
}

/// Reads the credentials that a kubeconfig holds or refers to, and collects the paths of the files
/// that it refers to.
#[derive(Default)]
struct ReferencedFiles(Vec<PathBuf>);

impl ReferencedFiles {
    fn identity(&mut self, user: &KubeconfigEntry) -> Result<Option<Identity>> {
        let certificate = self.load(user, "client-certificate")?;
        match (certificate, self.load(user, "client-key")?) {
            (Some(certificate), Some(key)) => Identity::parse(&certificate, &key).map(Some),
            (None, None) => Ok(None),
            _ => {
                bail!("client-certificate and client-key go together, but only one of them is set")
            }
        }
    }

    fn token(&mut self, user: &KubeconfigEntry) -> Result<Option<String>> {
        let inline = user.text("token")?;
        let stored = match self.load(user, "tokenFile") {
            Err(_) if inline.is_some() => None,
            stored => stored?,
        };
        match String::from_utf8_lossy(&stored.unwrap_or_default()).trim() {
            "" => Ok(inline),
            token => Ok(Some(token.into())),
        }
    }

    /// Returns the bytes in `KEY-data`, or else those of the file that `KEY` names.
    fn load(&mut self, entry: &KubeconfigEntry, key: &str) -> Result<Option<Vec<u8>>> {
        let path = entry.text(key)?.map(|file| entry.folder.join(file));
        self.0
            .extend(path.clone().filter(|it| !self.0.contains(it)));
        if let Some(data) = entry.text(&format!("{key}-data"))? {
            let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
            let message = || format!("{key}-data is not base64");
            return bytes.ok().with_context(message).map(Some);
        }
        // A file that cannot be read is a transient fault, because the kubelet may not have got its
        // certificate yet, or may be rotating it.
        let bytes = path.map(|path| text::read_file_bytes(&path).context(key.to_owned()));
        bytes.transpose().because(Reason::ApiserverUnavailable)
    }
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
        let mut kubeconfig = Kubeconfig::default();
        kubeconfig.add(&text, "/nonexistent".as_ref())?;
        Credentials::of(kubeconfig)
    }

    #[test]
    fn a_token_is_not_sent_over_a_network_in_the_clear() {
        for (server, sent) in [
            ("https://api.example", true),
            ("http://127.0.0.1:8001", true),
            ("http://api.example", false),
        ] {
            for user in ["{token: t}", "{username: u, password: p}"] {
                let headers = parse(server, user).unwrap().headers;
                assert_eq!(!headers.is_empty(), sent, "{server} {user}");
            }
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
            ("{auth-provider: {name: oidc}}", "auth-provider"),
            ("{exec: {command: ./x}}", "cannot start the exec plugin"),
            ("{exec: {command: 'true'}}", "printed no ExecCredential"),
            ("{token: \"a\\nb\"}", "line break"),
            ("{client-key-data: '!'}", "client-key-data is not base64"),
            ("{client-key-data: YQ==}", "go together"),
            (
                "{client-key-data: YQ==, client-certificate-data: YQ==}",
                "no PEM certificate",
            ),
            ("{tokenFile: t}", "tokenFile: cannot read /nonexistent/t"),
        ] {
            let error = format!("{:#}", parse("https://x", user).err().unwrap());
            assert!(error.contains(expected), "{user}: {error}");
        }
    }
}
