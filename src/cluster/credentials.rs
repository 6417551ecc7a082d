//! How to reach the apiserver and who to be there, by the kubeconfig.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::Proxy;
use ureq::http::HeaderValue;

use super::kubeconfig::{Cluster, Kubeconfig, User};
use crate::fault::{Because, Reason, fail};
use crate::net::{self, Identity, Manner, Roots, Tls, Url};
use crate::text;

pub struct Credentials {
    pub server: Url,
    pub tls: Tls,
    pub proxy: Option<Proxy>,
    /// For every request.
    pub headers: Vec<(&'static str, HeaderValue)>,
    /// From a client certificate for `system:node:NAME`.
    pub node_name: Option<String>,
    /// Those that the kubeconfig refers to.
    pub files: Vec<PathBuf>,
}

impl Credentials {
    pub fn load(paths: &[PathBuf]) -> Result<Self> {
        let mut merged = Kubeconfig::default();
        for path in paths {
            if !path.exists() {
                fail!(
                    ApiserverUnavailable,
                    "there is no kubeconfig at {}: this node has not joined a cluster (without \
                     one, use --from)",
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
        let (cluster, user) = kubeconfig.into_current()?;
        ensure!(
            user.auth_provider.is_none(),
            "auth-provider is not supported; use exec, a client certificate or a token"
        );
        let mut files = Files::default();
        let authority = files.load(
            "certificate-authority",
            &cluster.certificate_authority_data,
            (&cluster.folder, &cluster.certificate_authority),
        )?;
        let (mut identity, mut token) = (files.identity(&user)?, files.token(&user)?);
        if let Some(plugin) = user
            .exec
            .as_ref()
            .filter(|_| identity.is_none() && token.is_none())
        {
            let issued = plugin.run(&user.folder, &cluster, authority.as_deref());
            let issued = issued.because(Reason::ApiserverUnavailable)?;
            let pair = issued
                .pair
                .map(|(pem, key)| Identity::parse(pem.as_bytes(), key.as_bytes()));
            (identity, token) = (pair.transpose()?, issued.token);
        }

        let server = server_url(&cluster.server).context("server")?;
        let proxy = cluster.proxy_url.as_ref();
        let proxy = proxy.map(|url| net::proxy::parse(url, Manner::Kubectl).context("proxy-url"));
        // No secret crosses a network in the clear.
        let is_private = server.is_https() || server.is_loopback() && proxy.is_none();
        let name = identity.as_ref().and_then(Identity::common_name);
        Ok(Self {
            node_name: name.and_then(|name| Some(name.strip_prefix("system:node:")?.into())),
            tls: tls(&cluster, authority, identity)?,
            proxy: proxy.transpose()?,
            headers: headers(user, token, is_private)?,
            server,
            files: files.0,
        })
    }
}

fn server_url(text: &str) -> Result<Url> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    format!("{scheme}{}", text.trim()).parse()
}

fn tls(cluster: &Cluster, authority: Option<Vec<u8>>, identity: Option<Identity>) -> Result<Tls> {
    let listed = authority.map(|pem| net::certificates(&pem).context("certificate-authority"));
    let name = cluster.tls_server_name.clone().map(TryInto::try_into);
    Ok(Tls {
        roots: match listed.transpose()? {
            _ if cluster.insecure_skip_tls_verify => Roots::Unchecked,
            Some(listed) => Roots::Only(listed),
            None => Roots::System,
        },
        identity,
        server_name: name.transpose().context("tls-server-name")?,
    })
}

fn headers(
    user: User,
    token: Option<String>,
    may_hold_secrets: bool,
) -> Result<Vec<(&'static str, HeaderValue)>> {
    let login = user
        .username
        .map(|name| net::basic(name + ":" + &user.password));
    let secret = token.map(|token| format!("Bearer {token}")).or(login);
    let single = [
        ("Authorization", secret.filter(|_| may_hold_secrets)),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
    ];
    let groups = user.as_groups.into_iter();
    let mut headers = Vec::new();
    for (name, text) in single
        .into_iter()
        .chain(groups.map(|it| ("Impersonate-Group", Some(it))))
    {
        let value = text.map(HeaderValue::try_from).transpose().ok();
        let value = value.context("its token or user holds a line break or a control character")?;
        headers.extend(value.map(|value| (name, value)));
    }
    Ok(headers)
}

/// Those that have been referred to so far.
#[derive(Default)]
struct Files(Vec<PathBuf>);

impl Files {
    fn identity(&mut self, user: &User) -> Result<Option<Identity>> {
        let (data, file) = (&user.client_certificate_data, &user.client_certificate);
        let certificate = self.load("client-certificate", data, (&user.folder, file))?;
        let (data, file) = (&user.client_key_data, &user.client_key);
        match (
            certificate,
            self.load("client-key", data, (&user.folder, file))?,
        ) {
            (Some(certificate), Some(key)) => Identity::parse(&certificate, &key).map(Some),
            (None, None) => Ok(None),
            _ => bail!("client-certificate and client-key go together"),
        }
    }

    fn token(&mut self, user: &User) -> Result<Option<String>> {
        let stored = self.load("tokenFile", &None, (&user.folder, &user.token_file))?;
        let token = stored.as_deref().map(String::from_utf8_lossy);
        let token = token.as_deref().or(user.token.as_deref()).map(str::trim);
        Ok(token.filter(|token| !token.is_empty()).map(String::from))
    }

    /// The bytes of `KEY-data`, else those of the file that `KEY` names.
    fn load(
        &mut self,
        key: &str,
        data: &Option<String>,
        (folder, file): (&Path, &Option<String>),
    ) -> Result<Option<Vec<u8>>> {
        let path = file.as_ref().map(|file| folder.join(file));
        self.0
            .extend(path.clone().filter(|it| !self.0.contains(it)));
        if let Some(data) = data {
            let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
            let complaint = || format!("{key}-data is not base64");
            return bytes.ok().with_context(complaint).map(Some);
        }
        // The kubelet may not have got its certificate yet, or be rotating it.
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
        kubeconfig.add(&text, Path::new("/nonexistent"))?;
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
