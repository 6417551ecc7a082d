//! Which credentials a download sends where.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use ureq::http::Response;
use ureq::{Agent, Body};

use super::logins::{Login, Logins};
use super::token::Challenge;
use super::{Url, basic};
use crate::config;

#[derive(Clone)]
pub struct Authorization {
    /// A file that cannot be read is blamed only for a refusal, so that it cannot cut
    /// a board off from the update that mends it.
    logins: Arc<Result<Logins>>,
    /// The URL that the user gave, which may hold credentials too.
    pub given: Url,
    /// The last token, and the origin that asked for it.
    token: Option<(String, String)>,
    /// Why the last request, or the last one for a token, went without credentials.
    lack: Option<String>,
}

impl Authorization {
    pub fn new(given: Url, settings: &config::Download) -> Self {
        Self {
            logins: Arc::new(logins(settings)),
            given,
            token: None,
            lack: None,
        }
    }

    pub fn header_for(&mut self, url: &Url) -> Option<String> {
        if let Some((origin, token)) = &self.token
            && *origin == url.origin()
        {
            return Some(token.clone());
        }
        let login = self.login_for(url);
        self.lack = login.as_ref().err().cloned();
        match login {
            Ok(Login::Header(value)) => Some(value),
            _ => None,
        }
    }

    /// Credentials in a URL follow a redirect only to their own scheme, host and port.
    fn login_for(&self, url: &Url) -> Result<Login, String> {
        let inherited = self.given.credentials();
        let inherited = inherited.filter(|_| url.origin() == self.given.origin());
        if let Some(credentials) = url.credentials().or(inherited) {
            return Ok(Login::Header(basic(credentials)));
        }
        let logins = (*self.logins).as_ref();
        match logins.map_err(|error| format!("{error:#}"))?.find(url) {
            Some(login) => login
                .clone()
                .map_err(|it| format!("in download.auth, {it}")),
            None => Err(format!("download.auth has no entry for {}", url.origin())),
        }
    }

    /// After a 401 from a `registry`: whether there is a new token to ask again with.
    /// The registry's login goes to a token server on its own host, and to no other.
    pub fn renew(
        &mut self,
        agent: &Agent,
        registry: &Url,
        refusal: &Response<Body>,
        scope: &str,
    ) -> Result<bool> {
        let Some(challenge) = Challenge::of(refusal, scope) else {
            return Ok(false);
        };
        let realm = &challenge.realm;
        let is_own = realm.host().eq_ignore_ascii_case(registry.host())
            && (realm.is_https() || !registry.is_https());
        let login = match self.login_for(realm) {
            login if !is_own => login,
            login => self.login_for(registry).or_else(|lack| login.or(Err(lack))),
        };
        let token = challenge.answer(agent, login.as_ref().ok())?;
        self.token = token.map(|token| (registry.origin(), token));
        self.lack = login.err();
        Ok(self.token.is_some())
    }

    /// What to add to an answer with this status.
    pub fn hint(&self, status: u16) -> Option<&str> {
        match (status, self.lack.as_deref()) {
            (401, None) => Some("the credentials are wrong, or may not read this"),
            (401, lack) => lack,
            (403 | 404, lack) if self.logins.is_err() => lack,
            _ => None,
        }
    }
}

/// Only the default file may be missing.
pub fn logins(settings: &config::Download) -> Result<Logins> {
    let is_absent = |path: &&PathBuf| {
        path.ends_with(&config::DEFAULT_AUTH[1..]) && !path.is_symlink() && !path.exists()
    };
    let path = settings.auth.as_ref().filter(|path| !is_absent(path));
    path.map_or(Ok(Logins::default()), |path| Logins::read(path))
}
