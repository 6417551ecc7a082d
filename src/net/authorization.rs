//! Which credentials a download sends where.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::logins::{Login, Logins, is_same_host};
use super::{Url, basic};
use crate::config;

#[derive(Clone)]
pub struct Authorization {
    /// A file that cannot be read is blamed only for a refusal, so that it cannot cut
    /// a board off from the update that mends it.
    logins: Arc<Result<Logins>>,
    /// The URL that the user gave, which may hold credentials too.
    pub given: Url,
    /// By origin, the header that is sent in place of a login. A registry gets only what it
    /// has asked for, since some refuse anything else.
    granted: Vec<(String, Option<String>)>,
}

impl Authorization {
    pub fn new(given: Url, settings: &config::Download) -> Self {
        Self {
            logins: Arc::new(logins(settings)),
            given,
            granted: Vec::new(),
        }
    }

    /// Sends this header to a token server, and nothing to any other. A redirect could
    /// otherwise buy a token with another registry's login.
    pub fn only_for(realm: &Url, header: Option<String>) -> Self {
        Self {
            logins: Arc::new(Ok(Logins::default())),
            given: realm.clone(),
            granted: vec![(realm.origin(), header)],
        }
    }

    /// What this URL's origin is sent from now on, which is nothing until it is set.
    pub fn grant_for(&mut self, url: &Url) -> &mut Option<String> {
        let origin = url.origin();
        let known = self.granted.iter().position(|(it, _)| *it == origin);
        let index = known.unwrap_or_else(|| {
            self.granted.push((origin, None));
            self.granted.len() - 1
        });
        &mut self.granted[index].1
    }

    pub fn header_for(&self, url: &Url) -> Option<String> {
        let granted = self.granted.iter().find(|(it, _)| *it == url.origin());
        match (granted, self.login_for(url)) {
            (Some((_, header)), _) => header.clone(),
            (None, Ok(Login::Basic(header) | Login::Bearer(header))) => Some(header),
            _ => None,
        }
    }

    /// Why a server that hands out no tokens gets no credentials.
    pub fn lack_for(&self, url: &Url) -> Option<String> {
        match self.login_for(url) {
            Ok(Login::RefreshToken(_)) => {
                Some("its entry in download.auth has an `identitytoken`, which only a token server takes".into())
            }
            login => login.err(),
        }
    }

    /// Or why there is none. Credentials in a URL follow a redirect only to their own
    /// scheme, host and port.
    pub fn login_for(&self, url: &Url) -> Result<Login, String> {
        let inherited = self.given.credentials();
        let inherited = inherited.filter(|_| url.origin() == self.given.origin());
        if let Some(credentials) = url.credentials().or(inherited) {
            return Ok(Login::Basic(basic(credentials)));
        }
        let logins = (*self.logins).as_ref();
        logins.map_err(|error| format!("{error:#}"))?.find(url)
    }

    /// A registry chooses its token server and gets the token. So only its own login is
    /// used, and on another host only if that is listed with the same one.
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

    pub fn is_broken(&self) -> bool {
        self.logins.is_err()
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
