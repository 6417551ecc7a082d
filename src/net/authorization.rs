//! Which credentials a download sends where.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use super::logins::{Login, Logins};
use super::{Url, basic};
use crate::config;

#[derive(Clone)]
pub struct Authorization {
    /// A file that cannot be read is blamed only for a refusal, so that it cannot cut
    /// a board off from the update that mends it.
    logins: Arc<Result<Logins>>,
    /// The URL that the user gave, which may hold credentials too.
    given: Url,
    at_origin: AtOrigin,
}

/// What that URL's origin is sent.
#[derive(Clone)]
enum AtOrigin {
    /// As any web server is.
    ItsLogin,
    /// A registry gets only what it has asked for, since some refuse anything else.
    Only(Option<String>),
}

impl Authorization {
    pub fn new(given: Url, settings: &config::Download) -> Self {
        Self {
            logins: Arc::new(logins(settings)),
            given,
            at_origin: AtOrigin::ItsLogin,
        }
    }

    /// Makes this the given URL, whose origin gets nothing but what it is granted.
    pub fn withhold_from(&mut self, url: &Url) {
        self.given = url.clone();
        self.grant(None);
    }

    pub fn grant(&mut self, header: Option<String>) {
        self.at_origin = AtOrigin::Only(header);
    }

    pub fn header_for(&self, url: &Url) -> Option<String> {
        match (&self.at_origin, self.login_for(url)) {
            (AtOrigin::Only(header), _) if url.origin() == self.given.origin() => header.clone(),
            (_, Ok(Login::Basic(header) | Login::Bearer(header))) => Some(header),
            _ => None,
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
        match logins.map_err(|error| format!("{error:#}"))?.find(url) {
            Some(Ok(login)) => Ok(login.clone()),
            Some(Err(flaw)) => Err(format!("in download.auth, {flaw}")),
            None => Err(format!("download.auth has no entry for {}", url.origin())),
        }
    }

    /// A registry chooses its token server and gets the token. So only its own login is
    /// used, and on another host only if that is listed with the same one.
    pub fn login_for_token(&self, realm: &Url) -> Result<Login, String> {
        let (registry, login) = (&self.given, self.login_for(&self.given)?);
        let is_own = realm.host().eq_ignore_ascii_case(registry.host())
            && (realm.is_https() || !registry.is_https());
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
