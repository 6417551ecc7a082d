//! `download.auth`: credentials by host, in the file that `docker login` writes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde_json::Value;

use super::{Url, basic};
use crate::text;

/// Docker Hub is listed under the first two names, and answers under the others.
const HUB: [&str; 4] = [
    "docker.io",
    "index.docker.io",
    "registry-1.docker.io",
    "auth.docker.io",
];

#[derive(Clone, PartialEq)]
pub enum Login {
    /// The value of an `Authorization` header.
    Header(String),
    /// Only a registry's token server takes it.
    RefreshToken(String),
}

#[derive(Default)]
pub struct Logins(Vec<Entry>);

struct Entry {
    /// With a path, for podman's entries of one repository.
    place: Url,
    has_port: bool,
    /// Or why it cannot be used.
    login: Result<Login, String>,
}

impl Logins {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read_file(path).context("download.auth")?;
        Self::parse(&text).with_context(|| format!("download.auth {}", path.display()))
    }

    /// No error quotes a value, which may be a secret.
    fn parse(text: &str) -> Result<Self> {
        let file: Value = serde_json::from_str(text).context("it is not JSON")?;
        let auths = file["auths"].as_object();
        let auths = auths.context("it has no `auths`, as `docker login` writes them")?;
        let mut entries = Vec::new();
        for (key, fields) in auths {
            let place = place_of(key)?;
            let named = |flaw| format!("the entry for {} {flaw}", text::redact(key));
            entries.push(Entry {
                has_port: place.uri().port().is_some(),
                place,
                login: login_of(fields).map_err(named),
            });
        }
        Ok(Self(entries))
    }

    /// Of the entries for this URL's host and port, the one with the longest path.
    pub fn find(&self, url: &Url) -> Option<&Result<Login, String>> {
        let fitting = self.0.iter().filter(|entry| entry.is_for(url));
        let best = fitting.max_by_key(|entry| entry.place.uri().path().len());
        best.map(|entry| &entry.login)
    }

    /// Each entry's flaw, if it has one.
    pub fn entries(&self) -> impl Iterator<Item = Option<&String>> {
        self.0.iter().map(|entry| entry.login.as_ref().err())
    }
}

impl Entry {
    fn is_for(&self, url: &Url) -> bool {
        let (own, its) = (self.place.host(), url.host().to_ascii_lowercase());
        let is_host = own == its || HUB[..2].contains(&own) && HUB.contains(&its.as_str());
        let is_port = match self.has_port {
            true => self.place.port() == url.port(),
            false => url.port() == if url.is_https() { 443 } else { 80 },
        };
        // Else whoever writes a URL could have the password sent in the clear.
        let is_safe = url.is_https() || url.is_loopback() || !self.place.is_https();
        let (path, prefix) = (url.uri().path(), self.place.uri().path());
        let in_registry = path.strip_prefix("/v2").unwrap_or(path);
        let is_below = path.starts_with(prefix) || in_registry.starts_with(prefix);
        is_host && is_port && is_safe && is_below
    }
}

/// As for Docker, a path after a scheme means nothing.
fn place_of(key: &str) -> Result<Url> {
    let key = key.trim();
    let (scheme, rest) = key.split_once("://").unwrap_or(("", key));
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = host.to_ascii_lowercase();
    match (scheme, path.trim_matches('/')) {
        ("" | "oci", "") => format!("https://{host}/"),
        ("" | "oci", path) => format!("https://{host}/{path}/"),
        _ => format!("{scheme}://{host}/"),
    }
    .parse()
}

fn login_of(fields: &Value) -> Result<Login> {
    let field = |name| fields[name].as_str().filter(|text: &&str| !text.is_empty());
    if let Some(token) = field("registrytoken") {
        return Ok(Login::Header(format!("Bearer {}", token.trim())));
    }
    if let Some(token) = field("identitytoken") {
        return Ok(Login::RefreshToken(token.trim().into()));
    }
    let credentials = match (field("auth"), field("username").zip(field("password"))) {
        (Some(encoded), _) => {
            let encoded: String = encoded.split_whitespace().collect();
            let decoded = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('='));
            let mut decoded = decoded.unwrap_or_default();
            ensure!(
                decoded.contains(&b':'),
                "has an `auth` that is not USER:PASSWORD in base64"
            );
            // From `echo USER:PASSWORD | base64`.
            while decoded.pop_if(|last| b"\r\n".contains(last)).is_some() {}
            decoded
        }
        (None, Some((user, password))) => format!("{user}:{password}").into(),
        (None, None) => bail!(
            "has neither `auth` nor `username` and `password` as text; no credential helper is run"
        ),
    };
    Ok(Login::Header(basic(credentials)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_login_goes_to_its_own_host_port_and_path_and_never_in_the_clear_unasked() {
        let keys = [
            "Plain.example",
            "port.example:5000",
            "https://legacy.example/v1/",
            "http://clear.example:5000",
            "plain.example/team/os",
            "https://index.docker.io/v1/",
            "127.0.0.1:5000",
        ];
        let auths = keys.map(|key| (key.to_owned(), json!({"registrytoken": key})));
        let file = json!({"auths": serde_json::Map::from_iter(auths)});
        let logins = Logins::parse(&file.to_string()).unwrap();
        for (url, expected) in [
            ("https://plain.EXAMPLE:443/a", Some(0)),
            ("http://plain.example/a", None),
            ("http://plain.example:443/a", None),
            ("https://plain.example:8443/a", None),
            ("https://sub.plain.example/a", None),
            ("https://plain.example.test/a", None),
            ("https://plain.example@other.test/a", None),
            ("https://port.example:5000/a", Some(1)),
            ("https://port.example/a", None),
            ("http://port.example:5000/a", None),
            ("https://legacy.example/v2/a", Some(2)),
            ("http://clear.example:5000/a", Some(3)),
            ("https://plain.example/v2/team/os/blobs/a", Some(4)),
            ("https://plain.example/v2/team/osx/blobs/a", Some(0)),
            ("https://auth.docker.io/token", Some(5)),
            ("http://127.0.0.1:5000/a", Some(6)),
            ("http://127.0.0.1:5001/a", None),
        ] {
            let found = logins.find(&url.parse().unwrap()).cloned();
            let login = |key: usize| Ok(Login::Header(format!("Bearer {}", keys[key])));
            assert!(found == expected.map(login), "{url}");
        }
    }

    #[test]
    fn each_spelling_of_a_password_is_the_same_and_no_complaint_quotes_it() {
        for fields in [
            json!({"auth": "bWU6c2VjcmV0IQ=="}),
            json!({"auth": "bWU6c2Vj\ncmV0IQ"}),
            json!({"auth": "bWU6c2VjcmV0IQo="}),
            json!({"auth": "", "username": "me", "password": "secret!"}),
        ] {
            let login = login_of(&fields).unwrap();
            assert!(login == Login::Header(basic("me:secret!")), "{fields}");
        }
        for text in [
            r#"{"auths": {"host": {"auth": "me:secret"}}}"#,
            r#"{"auths": {"host": "secret"}}"#,
            r#"{"auths": {"ftp://me:secret@host": {}}}"#,
            r#"{"auths": "secret"}"#,
            r#"{"auths": secret}"#,
        ] {
            let complaint = match Logins::parse(text) {
                Ok(logins) => logins.entries().flatten().next().unwrap().clone(),
                Err(error) => format!("{error:#}"),
            };
            assert!(!complaint.contains("secret"), "{complaint}");
        }
    }
}
