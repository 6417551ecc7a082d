//! Decides which credentials a download sends to which server.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::logins::{Login, Logins, is_same_host};
use super::{Url, basic};
use crate::config;

/// The credentials that one download can use: those in its URL, those in `download.auth`, and the
/// tokens that registries have issued to it.
#[derive(Clone)]
pub struct Authorization {
    /// The logins in `download.auth`, or the error from reading that file. The error is reported
    /// only when a server refuses a request, so that a broken file cannot cut a board off from the
    /// update that repairs it.
    logins: Arc<Result<Logins>>,
    /// The URL that the user gave, which may hold credentials too.
    pub given_url: Url,
    /// The origins that get a fixed `Authorization` header in place of their login, each with that
    /// header, or with `None` if it gets no header. A registry gets only what it has asked for,
    /// because some registries refuse anything else.
    overrides: Vec<(String, Option<String>)>,
    /// The origin that has last answered as only a registry does.
    registry: Option<String>,
}

impl Authorization {
    pub fn new(given_url: Url, settings: &config::DownloadSettings) -> Self {
        Self {
            logins: Arc::new(logins(settings)),
            given_url,
            overrides: Vec::new(),
            registry: None,
        }
    }

    /// Returns credentials that send `header` to the token server `realm`, and no login to any
    /// other server. A redirect could otherwise obtain a token with another registry's login.
    pub fn for_token_server(realm: &Url, header: Option<String>) -> Self {
        Self {
            logins: Arc::new(Ok(Logins::default())),
            given_url: realm.clone(),
            overrides: vec![(realm.origin(), header)],
            registry: None,
        }
    }

    /// Records that the server of `url` is a registry, to which more entries of `download.auth`
    /// apply than to a web server.
    pub fn note_registry(&mut self, url: &Url) {
        self.registry = Some(url.origin());
    }

    /// Returns the header that overrides the login for the origin of `url`, so that the caller can
    /// read or set it. From the first call on, that origin gets no header until one is set.
    pub fn override_for(&mut self, url: &Url) -> &mut Option<String> {
        let origin = url.origin();
        let known = self.overrides.iter().position(|(it, _)| *it == origin);
        let index = known.unwrap_or_else(|| {
            self.overrides.push((origin, None));
            self.overrides.len() - 1
        });
        &mut self.overrides[index].1
    }

    /// Returns the value of the `Authorization` header for a request to `url`, if it gets one.
    pub fn header_for(&self, url: &Url) -> Option<String> {
        let overridden = self.overrides.iter().find(|(it, _)| *it == url.origin());
        match (overridden, self.login_for(url)) {
            (Some((_, header)), _) => header.clone(),
            (None, Ok(Login::Basic(header) | Login::Bearer(header))) => Some(header),
            _ => None,
        }
    }

    /// Returns why a request to `url` has no login that can be sent directly, without a token
    /// server. Returns `None` if it has one.
    pub fn why_no_login(&self, url: &Url) -> Option<String> {
        match self.login_for(url) {
            Ok(Login::RefreshToken(_)) => Some(
                "its entry in download.auth has an `identitytoken`, which only a token server takes"
                    .into(),
            ),
            login => login.err(),
        }
    }

    /// Returns the login for `url`, or a message that says why there is none. Credentials in a URL
    /// take precedence over `download.auth`, and follow a redirect only to their own scheme, host
    /// and port.
    pub fn login_for(&self, url: &Url) -> Result<Login, String> {
        let inherited = self.given_url.credentials();
        let inherited = inherited.filter(|_| url.origin() == self.given_url.origin());
        if let Some(credentials) = url.credentials().or(inherited) {
            return Ok(Login::Basic(basic(credentials)));
        }
        let logins = (*self.logins).as_ref();
        let logins = logins.map_err(|error| format!("{error:#}"))?;
        logins.find(url, self.registry == Some(url.origin()))
    }

    /// Returns the login to send to the token server `realm` of `registry`, or a message that says
    /// why there is none.
    ///
    /// A registry chooses its token server, and then receives the token. So only the registry's own
    /// login is used. That login goes to another host, or from https to plain http, only if the
    /// token server is listed with the same login.
    pub fn login_for_token(&self, registry: &Url, realm: &Url) -> Result<Login, String> {
        let login = self.login_for(registry)?;
        let is_own = is_same_host(realm, registry) && (realm.is_https() || !registry.is_https());
        match is_own || self.login_for(realm).as_ref() == Ok(&login) {
            true => Ok(login),
            false => Err(format!(
                "its token server {} needs an entry in download.auth, with the same login",
                realm.origin()
            )),
        }
    }

    /// Returns each password and token that a server may have been sent, and so may quote. The
    /// longest comes first, because it may contain a shorter one.
    pub fn secrets(&self) -> Vec<String> {
        let listed = (*self.logins).iter().flat_map(Logins::usable);
        let listed =
            listed.map(|(Login::Basic(it) | Login::Bearer(it) | Login::RefreshToken(it))| it);
        let sent = self.overrides.iter().flat_map(|(_, header)| header);
        let given = self.given_url.credentials().map(basic);
        let mut secrets = Vec::new();
        for value in listed.chain(sent).chain(&given) {
            let token = value.rsplit(' ').next().unwrap_or_default();
            secrets.push(token.to_owned());
            if value.starts_with("Basic ") {
                let login = BASE64_STANDARD.decode(token).unwrap_or_default();
                let login = String::from_utf8_lossy(&login);
                // A login without a password has its token in place of the user's name.
                let login = login.trim_end_matches(':');
                secrets.push(login.split_once(':').map_or(login, |it| it.1).into());
            }
        }
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| Reverse(secret.len()));
        secrets
    }

    pub fn is_auth_file_unreadable(&self) -> bool {
        self.logins.is_err()
    }
}

/// Reads the logins in `download.auth`. A missing file is an error, unless it is the default file.
pub fn logins(settings: &config::DownloadSettings) -> Result<Logins> {
    let is_absent = |path: &&PathBuf| {
        path.ends_with(&config::DEFAULT_AUTH[1..]) && !path.is_symlink() && !path.exists()
    };
    let path = settings.auth.as_ref().filter(|path| !is_absent(path));
    path.map_or(Ok(Logins::default()), |path| Logins::read(path))
}
