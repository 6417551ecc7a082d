//! An http(s) URL that does not show its secrets.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use ureq::http::Uri;

use crate::text::redact;

/// Displayed without its credentials and query.
#[derive(Clone, PartialEq, Eq)]
pub struct Url(Uri);

impl Url {
    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.0.host().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl FromStr for Url {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let shown = redact(text);
        let scheme = text.split_once("://").map(|(s, _)| s.to_ascii_lowercase());
        ensure!(
            matches!(scheme.as_deref(), Some("http" | "https")),
            "{shown:?} is not an http or https URL"
        );
        let uri: Uri = text
            .parse()
            .map_err(|cause| anyhow!("the URL {shown:?} is malformed: {cause}"))?;
        ensure!(
            uri.host().is_some_and(|h| !h.is_empty()),
            "the URL {shown:?} has no host"
        );
        // A port that is not a number may be the start of a password with a `/` or a `#`.
        let host = uri
            .authority()
            .and_then(|all| all.as_str().rsplit(['@', ']']).next());
        ensure!(
            uri.port().is_some()
                || !host.is_some_and(|host| host.trim_end_matches(':').contains(':')),
            "the URL {shown:?} has a malformed port, or a password that is not percent-encoded"
        );
        Ok(Self(uri))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(redact(&self.0.to_string()).trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_the_query_are_never_shown() {
        let url: Url = "HTTPS://me:secret@host:8443/a@1.zst?sig=secret"
            .parse()
            .unwrap();
        assert_eq!(url.to_string(), "https://host:8443/a@1.zst");
        for bad in [
            "ftp://me:secret@host/x",
            "http://me:secret@host/a b?secret",
            "http://me:secret/#?@host",
        ] {
            let error = bad.parse::<Url>().err().unwrap().to_string();
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
