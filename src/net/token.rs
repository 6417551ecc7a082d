//! A registry's token authentication.

use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

use super::logins::Login;
use super::{Url, refusal, unreachable};
use crate::fault::{Because, Reason, fail};
use crate::text;

/// Where a registry says that a token is to be had, and for what.
pub struct Challenge {
    pub realm: Url,
    query: String,
}

impl Challenge {
    /// The `scope` is for a challenge that names none.
    pub fn of(response: &Response<Body>, scope: &str) -> Option<Self> {
        let mut headers = response.headers().get_all("WWW-Authenticate").iter();
        headers.find_map(|header| Self::parse(header.to_str().ok()?, scope))
    }

    fn parse(header: &str, scope: &str) -> Option<Self> {
        let lower = header.to_ascii_lowercase();
        let start = lower.find("bearer ")?;
        let parameter = |name: &str| {
            let is_whole = |&(at, _): &(usize, _)| lower[..start + at].ends_with([' ', ',']);
            let (at, _) = lower[start..].match_indices(name).find(is_whole)?;
            let rest = &header[start + at + name.len()..];
            match rest.strip_prefix('"') {
                Some(quoted) => quoted.split('"').next(),
                None => rest.split([',', ' ']).next(),
            }
        };
        let mut query = format!("scope={}", escaped(parameter("scope=").unwrap_or(scope)));
        if let Some(service) = parameter("service=") {
            query += &format!("&service={}", escaped(service));
        }
        let realm = parameter("realm=")?.parse().ok()?;
        Some(Self { realm, query })
    }

    /// The value of an `Authorization` header; `None` if the `login`, or the lack of
    /// one, is refused.
    pub fn answer(&self, agent: &Agent, login: Option<&Login>) -> Result<Option<String>> {
        let (realm, uri, query) = (&self.realm, self.realm.uri(), &self.query);
        let joint = if uri.query().is_some() { '&' } else { '?' };
        let get = || agent.get(format!("{uri}{joint}{query}"));
        let response = match login {
            None => get().call(),
            Some(Login::Header(value)) => get().header("Authorization", value).call(),
            Some(Login::RefreshToken(token)) => agent
                .post(uri)
                .content_type("application/x-www-form-urlencoded")
                .send(
                    format!(
                        "grant_type=refresh_token&client_id=slotup&{query}&refresh_token={}",
                        escaped(token)
                    )
                    .as_bytes(),
                ),
        };
        let response = response.map_err(|it| unreachable(realm, it, Reason::DownloadFailed))?;
        match response.status().as_u16() {
            200 => {}
            401 | 403 => return Ok(None),
            _ => return Err(refusal(realm, response.status())),
        }
        let body = text::read(response.into_body().into_reader());
        let answer: Value =
            serde_json::from_str(&body.because(Reason::DownloadFailed)?).unwrap_or_default();
        let field = |name| answer[name].as_str().filter(|it: &&str| !it.is_empty());
        match field("token").or(field("access_token")) {
            Some(token) => Ok(Some(format!("Bearer {token}"))),
            None => fail!(SourceUnavailable, "{realm} sent no token"),
        }
    }
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_is_read_in_any_order_and_beside_others() {
        for (header, query) in [
            (
                r#"Bearer realm="https://a/t",service="s 1",scope="r:x:pull,push""#,
                "scope=r%3Ax%3Apull%2Cpush&service=s%201",
            ),
            (
                r#"Basic realm="no", bearer no_scope="x", Service=s, realm=https://a/t"#,
                "scope=own&service=s",
            ),
        ] {
            let challenge = Challenge::parse(header, "own").unwrap();
            assert_eq!(challenge.realm.to_string(), "https://a/t");
            assert_eq!(challenge.query, query);
        }
        assert!(Challenge::parse(r#"Basic realm="https://a/t""#, "").is_none());
    }
}
