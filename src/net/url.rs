//! URLs that can be shown without revealing their secrets.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use fluent_uri::UriRef;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use ureq::http::Uri;

use crate::text::redact;

/// An http or https URL. It is displayed without its credentials and its query, because both may
/// hold secrets.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Url(Uri);

impl Url {
    /// Returns the whole URL, including its credentials and its query.
    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    /// Returns the host's name or address. An IPv6 address is returned without its brackets.
    pub fn host(&self) -> &str {
        self.0.host().unwrap_or_default().trim_matches(['[', ']'])
    }

    /// Returns the port that the URL gives, or else the default port of its scheme.
    pub fn port(&self) -> u16 {
        let default_port = if self.is_https() { 443 } else { 80 };
        self.0.port_u16().unwrap_or(default_port)
    }

    /// Whether the host is `localhost` or a loopback address.
    pub fn is_loopback(&self) -> bool {
        let host = self.host();
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    /// Returns this URL with the scheme `http` in place of `https`.
    pub fn to_http(&self) -> Result<Self> {
        self.0.to_string().replacen("https:", "http:", 1).parse()
    }

    /// Returns `SCHEME://HOST:PORT` in lower case. The port is included even if it is the default.
    pub fn origin(&self) -> String {
        let (scheme, host) = (self.0.scheme_str(), self.0.host());
        let [scheme, host] = [scheme, host].map(Option::unwrap_or_default);
        format!("{scheme}://{host}:{}", self.port()).to_ascii_lowercase()
    }

    /// Returns the URL's credentials as `USER:PASSWORD`, percent-decoded.
    pub fn credentials(&self) -> Option<Vec<u8>> {
        let (login, _) = self.0.authority()?.as_str().rsplit_once('@')?;
        let colon = if login.contains(':') { "" } else { ":" };
        Some(percent_decode_str(&format!("{login}{colon}")).collect())
    }

    /// Returns the text of the URL without its `USER:PASSWORD@`. The query is kept.
    pub fn without_credentials(&self) -> String {
        let authority = self.0.authority().map_or("", |it| it.as_str());
        let login = &authority[..authority.rfind('@').map_or(0, |at| at + 1)];
        self.0.to_string().replacen(login, "", 1)
    }

    /// Resolves a URL that a document at this URL gives. Unlike [`Self::join`], it keeps the
    /// credentials if the result is on the same server.
    pub fn resolve(&self, relative: &str) -> Result<Self> {
        let joined = self.join(relative.as_bytes())?;
        if joined.origin() != self.origin() || joined.credentials().is_some() {
            return Ok(joined);
        }
        let mut parts = self.0.clone().into_parts();
        parts.path_and_query = joined.0.path_and_query().cloned();
        Ok(Self(Uri::from_parts(parts)?))
    }

    /// Resolves the value of a `Location` header against this URL. The result has credentials only
    /// if the header gives them.
    pub fn join(&self, location: &[u8]) -> Result<Self> {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'<').add(b'>').add(b'`').add(b'"');
        const ESCAPED_IN_PATH: &AsciiSet =
            &ESCAPED.add(b'{').add(b'}').add(b'|').add(b'^').add(b'\\');
        // A query is passed on as it is, since a server may have signed it.
        let location = location
            .split(|&byte| byte == b'#')
            .next()
            .unwrap_or_default();
        let query_start = location.iter().position(|&byte| byte == b'?');
        let (target, query) = location.split_at(query_start.unwrap_or(location.len()));
        let target = percent_encode(target, ESCAPED_IN_PATH).to_string();
        let joined = match target.split_once("//") {
            Some(("", _)) => format!("{}:{target}", self.0.scheme_str().unwrap_or_default()),
            Some((scheme, _)) if scheme.ends_with(':') && !scheme.contains('/') => target,
            _ => {
                // Servers send paths with characters that the URI parser refuses. Those are
                // escaped for the parser, and restored afterwards.
                const ESCAPED_FOR_PARSER: &AsciiSet =
                    &ESCAPED_IN_PATH.add(b'%').add(b'[').add(b']');
                let escape =
                    |path: &str| percent_encode(path.as_bytes(), ESCAPED_FOR_PARSER).to_string();
                let (base, target) = (self.origin() + &escape(self.0.path()), escape(&target));
                let base = fluent_uri::Uri::parse(&*base)?;
                let joined = UriRef::parse(&*target)?.resolve_against(&base)?;
                percent_decode_str(joined.as_str()).decode_utf8()?.into()
            }
        };
        format!("{joined}{}", percent_encode(query, ESCAPED)).parse()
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
        let hint = match shown == text {
            true => "",
            false => " (percent-encode its password and query)",
        };
        let uri: Uri = text
            .parse()
            .map_err(|cause| anyhow!("the URL {shown:?} is malformed: {cause}{hint}"))?;
        ensure!(
            uri.host().is_some_and(|h| !h.is_empty()),
            "the URL {shown:?} has no host"
        );
        // A password with an unescaped `/` or `#` ends the authority early, and its start then
        // looks like a port that is not a number.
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
    fn a_location_is_resolved_as_a_browser_would() {
        let base: Url = "https://me:pw@host:8443/a/b/c?x".parse().unwrap();
        for (location, expected) in [
            ("d", "https://host:8443/a/b/d"),
            ("../d e?f=../g#h", "https://host:8443/a/d%20e?f=../g"),
            ("/../../d/", "https://host:8443/d/"),
            ("?y=http://z", "https://host:8443/a/b/c?y=http://z"),
            ("{d}?e[]=|", "https://host:8443/a/b/%7Bd%7D?e[]=|"),
            ("//other/d", "https://other/d"),
            ("d[1]/100%/%41//e", "https://host:8443/a/b/d[1]/100%/%41//e"),
            ("http://other/[1]/%2e%2e/d", "http://other/[1]/%2e%2e/d"),
            ("http://[::1]/\u{e9}", "http://[::1]/%C3%A9"),
        ] {
            let joined = base.join(location.as_bytes()).unwrap();
            assert_eq!(joined.uri().to_string(), expected);
        }
        let odd: Url = "http://[::1]/a[1]/5%/b".parse().unwrap();
        assert_eq!(
            odd.join(b"c").unwrap().to_string(),
            "http://[::1]:80/a[1]/5%/c"
        );
        assert!(base.join(b"file:///etc/shadow").is_err());
    }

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
