//! The logins in the `download.auth` file, which has the format that `docker login` writes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde_json::Value;

use super::{Url, basic, proxy};
use crate::text;

/// The names of Docker Hub, which all count as one host. Logins are listed under the first two, and
/// requests go to the last two.
const DOCKER_HUB_HOSTS: [&str; 4] = [
    "docker.io",
    "index.docker.io",
    "registry-1.docker.io",
    "auth.docker.io",
];

/// The credentials for one server.
#[derive(Clone, PartialEq)]
pub enum Login {
    /// A user name and a password, as the whole value of an `Authorization` header.
    Basic(String),
    /// A bearer token, as the whole value of an `Authorization` header.
    Bearer(String),
    /// An `identitytoken`, which only a registry's token server accepts.
    RefreshToken(String),
}

/// All entries of the `download.auth` file, including those that cannot be used.
#[derive(Default)]
pub struct Logins(Vec<LoginEntry>);

/// One entry of `auths` in the `download.auth` file.
struct LoginEntry {
    /// The server that the login is for, or `None` if the entry's key is malformed. The URL may
    /// have a path, because podman writes entries for single repositories.
    scope: Option<Url>,
    /// Whether the key begins with `https://` or `http://`, as older versions of Docker wrote it.
    /// The path of such a key need not name a repository.
    is_url: bool,
    /// The login, or a message that says why the entry cannot be used.
    login: Result<Login, String>,
}

impl Logins {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read_file(path).context("download.auth")?;
        Self::parse(&text).with_context(|| format!("download.auth {}", path.display()))
    }

    /// Parses the text of the file. No error quotes a value, because a value may be a secret.
    fn parse(text: &str) -> Result<Self> {
        let file = text::json_value(text.as_bytes()).context("it is not JSON")?;
        let auths = file["auths"].as_object();
        let auths = auths.context("it has no `auths` object, which `docker login` would write")?;
        let mut entries = Vec::new();
        for (key, fields) in auths {
            let scope = parse_scope(key);
            let login = scope.as_ref().context("is not HOST[:PORT][/PATH]");
            let login = login.and_then(|_| parse_login(fields));
            let named = |problem| format!("the entry {:?} {problem}", text::redact(key));
            let login = login.map_err(named);
            let is_url = key.starts_with("https://") || key.starts_with("http://");
            entries.push(LoginEntry {
                scope,
                is_url,
                login,
            });
        }
        Ok(Self(entries))
    }

    /// Returns the login for `url`, or a message that says why there is none. Of the entries that
    /// cover the URL, a usable one is preferred, and then the one with the longest path.
    ///
    /// If no entry covers the URL of a registry, one whose key is a URL on that server applies,
    /// whatever its path. oras and Docker read such a key in the same way.
    pub fn find(&self, url: &Url, is_registry: bool) -> Result<Login, String> {
        let scope =
            |entry: &'_ LoginEntry| entry.scope.clone().filter(|it| is_same_server(it, url));
        let rank = |entry: &&LoginEntry| {
            let scope = scope(entry).filter(|scope| allows_scheme(scope, url))?;
            let is_covered = covers(&scope, url);
            let rank = (is_covered, entry.login.is_ok(), scope.uri().path().len());
            (is_covered || is_registry && entry.is_url).then_some(rank)
        };
        let best = self.0.iter().max_by_key(rank);
        if let Some(entry) = best.filter(|it| rank(it).is_some()) {
            let login = entry.login.clone();
            return login.map_err(|problem| format!("in download.auth, {problem}"));
        }
        let hint = match self.0.iter().find_map(scope) {
            Some(near) if !allows_scheme(&near, url) => {
                ": for plain http, a key must begin with http://"
            }
            Some(_) => " that covers this path",
            None => "",
        };
        Err(format!(
            "download.auth has no entry for {}{hint}",
            url.origin()
        ))
    }

    /// Returns the logins of all entries that can be used.
    pub fn usable(&self) -> impl Iterator<Item = &Login> {
        self.0.iter().flat_map(|entry| &entry.login)
    }

    /// Returns one item for each entry: `None` if the entry is usable, or else what is wrong with
    /// it.
    pub fn entries(&self) -> impl Iterator<Item = Option<&String>> {
        self.0.iter().map(|entry| entry.login.as_ref().err())
    }
}

/// Whether two URLs have the same host. All names of Docker Hub count as one host.
pub fn is_same_host(one: &Url, other: &Url) -> bool {
    let hosts = [one, other].map(|url| url.host().to_ascii_lowercase());
    hosts[0] == hosts[1]
        || hosts
            .iter()
            .all(|host| DOCKER_HUB_HOSTS.contains(&host.as_str()))
}

fn is_same_server(scope: &Url, url: &Url) -> bool {
    let default_port = if url.is_https() { 443 } else { 80 };
    is_same_host(scope, url) && scope.uri().port_u16().unwrap_or(default_port) == url.port()
}

/// Whether a login for `scope` may be sent with the scheme of `url`. Plain http is allowed only if
/// the entry's key asks for it, or on loopback. Otherwise anyone who can write a URL could have the
/// password sent unencrypted.
fn allows_scheme(scope: &Url, url: &Url) -> bool {
    url.is_https() || !scope.is_https() || proxy::stays_on_loopback(url)
}

/// Whether a login for `scope` applies to the path of `url`. The scope's path may leave out a
/// registry's `/v2`.
fn covers(scope: &Url, url: &Url) -> bool {
    let (path, prefix) = (url.uri().path(), scope.uri().path());
    let in_registry = path.strip_prefix("/v2").unwrap_or(path);
    path.starts_with(prefix) || in_registry.starts_with(prefix)
}

/// Parses a key of `auths`, which is `[SCHEME://]HOST[:PORT][/PATH]`. Returns `None` if the key is
/// malformed or has a wildcard.
fn parse_scope(key: &str) -> Option<Url> {
    let key = key.trim();
    let (scheme, rest) = key.split_once("://").unwrap_or(("https", key));
    let scheme = match scheme {
        "oci" => "https",
        "oci+http" => "http",
        other => other,
    };
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let host = Some(host.to_ascii_lowercase()).filter(|host| !host.contains('*'))?;
    let scope = match path.trim_matches('/') {
        // Docker has appended these API versions to hosts, so they do not name a repository.
        "" | "v1" | "v2" => format!("{scheme}://{host}/"),
        path => format!("{scheme}://{host}/{path}/"),
    };
    scope.parse().ok()
}

/// Parses the fields of one entry. An error's message is worded to follow "the entry KEY".
fn parse_login(fields: &Value) -> Result<Login> {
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
            // `echo USER:PASSWORD | base64` encodes a newline too, which is not part of the
            // password.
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
    fn a_login_goes_to_its_own_host_port_and_path_and_over_plain_http_only_if_its_key_says_so() {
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
            let found = logins.find(&url.parse().unwrap(), false).ok();
            let login = |key: usize| Login::Bearer(format!("Bearer {}", keys[key]));
            assert!(found == expected.map(login), "{url}");
        }
    }

    #[test]
    fn a_key_that_is_a_url_serves_a_whole_registry_unless_another_entry_covers_the_path() {
        let auths = json!({"auths": {
            "https://host/long/path/": {"registrytoken": "old"},
            "host/team": {"registrytoken": "team"},
        }});
        let logins = Logins::parse(&auths.to_string()).unwrap();
        for (url, is_registry, expected) in [
            ("https://host/v2/os/blobs/a", true, Some("Bearer old")),
            ("https://host/v2/team/blobs/a", true, Some("Bearer team")),
            ("https://host/v2/os/blobs/a", false, None),
            ("http://host:443/v2/os/blobs/a", true, None),
            ("https://host:5000/v2/os/blobs/a", true, None),
        ] {
            let found = logins.find(&url.parse().unwrap(), is_registry).ok();
            assert!(
                found == expected.map(|it| Login::Bearer(it.into())),
                "{url}"
            );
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
            let message = logins.find(&url.parse().unwrap(), true).err().unwrap();
            assert!(message.ends_with(end), "{message}");
        }
    }

    #[test]
    fn each_spelling_of_a_password_is_the_same_and_no_error_quotes_it() {
        for fields in [
            json!({"auth": "bWU6c2VjcmV0IQ=="}),
            json!({"auth": "bWU6c2Vj\ncmV0IQ"}),
            json!({"auth": "bWU6c2VjcmV0IQo="}),
            json!({"auth": "", "username": "me", "password": "secret!"}),
        ] {
            let login = parse_login(&fields).unwrap();
            assert!(login == Login::Basic(basic("me:secret!")), "{fields}");
        }
        for text in [
            r#"{"auths": {"host": {"auth": "me:secret"}}}"#,
            r#"{"auths": {"host": "secret"}}"#,
            r#"{"auths": {"ftp://me:secret@host": {}}}"#,
            r#"{"auths": "secret"}"#,
            r#"{"auths": secret}"#,
        ] {
            let message = match Logins::parse(text) {
                Ok(logins) => logins.entries().flatten().next().unwrap().clone(),
                Err(error) => format!("{error:#}"),
            };
            assert!(!message.contains("secret"), "{message}");
        }
    }
}
