//! `download.auth`: credentials by host, in the file that `docker login` writes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde_json::Value;

use super::{Url, basic, proxy};
use crate::text;

/// Docker Hub is listed under the first two names, and answers under the last two.
const HUB: [&str; 4] = [
    "docker.io",
    "index.docker.io",
    "registry-1.docker.io",
    "auth.docker.io",
];

#[derive(Clone, PartialEq)]
pub enum Login {
    /// These two hold the value of an `Authorization` header.
    Basic(String),
    Bearer(String),
    /// Only a registry's token server takes it.
    RefreshToken(String),
}

#[derive(Default)]
pub struct Logins(Vec<Entry>);

struct Entry {
    /// With a path, for podman's entries of one repository.
    place: Option<Url>,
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
        let file = text::json_value(text.as_bytes()).context("it is not JSON")?;
        let auths = file["auths"].as_object();
        let auths = auths.context("it has no `auths`, as `docker login` writes them")?;
        let mut entries = Vec::new();
        for (key, fields) in auths {
            let place = place_of(key);
            let login = place.as_ref().context("is not HOST[:PORT][/PATH]");
            let login = login.and_then(|_| login_of(fields));
            let named = |flaw| format!("the entry {:?} {flaw}", text::redact(key));
            let login = login.map_err(named);
            entries.push(Entry { place, login });
        }
        Ok(Self(entries))
    }

    /// Of the entries for this URL's host and port, the one with the longest path.
    /// Or why there is none.
    pub fn find(&self, url: &Url) -> Result<Login, String> {
        let place = |entry: &'_ Entry| entry.place.clone().filter(|it| is_same_server(it, url));
        let rank = |entry: &&Entry| {
            let place = place(entry).filter(|place| covers(place, url))?;
            Some((entry.login.is_ok(), place.uri().path().len()))
        };
        let best = self.0.iter().max_by_key(rank);
        if let Some(entry) = best.filter(|it| rank(it).is_some()) {
            let login = entry.login.clone();
            return login.map_err(|flaw| format!("in download.auth, {flaw}"));
        }
        let hint = match self.0.iter().find_map(place) {
            Some(near) if !is_safe(&near, url) => ": for plain http, a key must begin with http://",
            Some(_) => " that covers this path",
            None => "",
        };
        Err(format!(
            "download.auth has no entry for {}{hint}",
            url.origin()
        ))
    }

    /// Each entry's flaw, if it has one.
    pub fn entries(&self) -> impl Iterator<Item = Option<&String>> {
        self.0.iter().map(|entry| entry.login.as_ref().err())
    }
}

pub fn is_same_host(one: &Url, other: &Url) -> bool {
    let hosts = [one, other].map(|url| url.host().to_ascii_lowercase());
    hosts[0] == hosts[1] || hosts.iter().all(|host| HUB.contains(&host.as_str()))
}

fn is_same_server(place: &Url, url: &Url) -> bool {
    let usual = if url.is_https() { 443 } else { 80 };
    is_same_host(place, url) && place.uri().port_u16().unwrap_or(usual) == url.port()
}

/// Else whoever writes a URL could have the password sent in the clear.
fn is_safe(place: &Url, url: &Url) -> bool {
    url.is_https() || !place.is_https() || proxy::stays_on_loopback(url)
}

fn covers(place: &Url, url: &Url) -> bool {
    let (path, prefix) = (url.uri().path(), place.uri().path());
    let in_registry = path.strip_prefix("/v2").unwrap_or(path);
    is_safe(place, url) && (path.starts_with(prefix) || in_registry.starts_with(prefix))
}

fn place_of(key: &str) -> Option<Url> {
    let key = key.trim();
    let (scheme, rest) = key.split_once("://").unwrap_or(("https", key));
    let scheme = match scheme {
        "oci" => "https",
        "oci+http" => "http",
        other => other,
    };
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = Some(host.to_ascii_lowercase()).filter(|host| !host.contains('*'))?;
    let place = match path.trim_matches('/') {
        // Docker has added these to hosts.
        "" | "v1" | "v2" => format!("{scheme}://{host}/"),
        path => format!("{scheme}://{host}/{path}/"),
    };
    place.parse().ok()
}

fn login_of(fields: &Value) -> Result<Login> {
    let field = |name| fields[name].as_str().filter(|text: &&str| !text.is_empty());
    if let Some(token) = field("registrytoken") {
        let is_plain = token.trim().bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_plain, "has a `registrytoken` that is not one word");
        return Ok(Login::Bearer(format!("Bearer {}", token.trim())));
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
    Ok(Login::Basic(basic(credentials)))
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
            "https://plain.example/web",
            "oci+http://bare.example",
        ];
        let auths = keys.map(|key| (key.to_owned(), json!({"registrytoken": key})));
        let mut file = json!({"auths": serde_json::Map::from_iter(auths)});
        for unusable in ["bad host", "", "*.example", "https://port.example:5000"] {
            file["auths"][unusable] = json!({});
        }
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
            ("https://plain.example/web/a", Some(7)),
            ("http://bare.example/v2/a", Some(8)),
        ] {
            let found = logins.find(&url.parse().unwrap()).ok();
            let login = |key: usize| Login::Bearer(format!("Bearer {}", keys[key]));
            assert!(found == expected.map(login), "{url}");
        }
    }

    #[test]
    fn an_entry_that_nearly_fits_is_explained() {
        let logins = Logins::parse(r#"{"auths": {"host:5000/team": {"auth": "YTpi"}}}"#).unwrap();
        for (url, end) in [
            ("http://host:5000/v2/team/a", "must begin with http://"),
            ("https://host:5000/v2/other/a", "that covers this path"),
            ("https://host/v2/team/a", "no entry for https://host:443"),
        ] {
            let lack = logins.find(&url.parse().unwrap()).err().unwrap();
            assert!(lack.ends_with(end), "{lack}");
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
            assert!(login == Login::Basic(basic("me:secret!")), "{fields}");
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
