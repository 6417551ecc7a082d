//! The messages of a registry's token authentication: the challenge, the request for a token, and
//! the token server's response.

use anyhow::{Result, anyhow};
use http_auth::ChallengeParser;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Body;
use ureq::http::Response;

use super::Url;
use crate::text;

/// A registry's bearer challenge, which says where to get a token.
pub struct Challenge {
    /// The URL of the token server.
    pub realm: Url,
    /// The `scope` and `service` parameters of the request for a token, percent-encoded.
    query: String,
}

impl Challenge {
    /// Reads the bearer challenge in the `WWW-Authenticate` headers of `response`, if there is one.
    /// The scope that the challenge names is ignored, because slotup only ever asks for a token to
    /// read `repository`.
    pub fn of(response: &Response<Body>, repository: &str) -> Option<Result<Self>> {
        let mut headers = response.headers().get_all("WWW-Authenticate").iter();
        headers.find_map(|header| Self::parse(header.to_str().ok()?, repository))
    }

    fn parse(header: &str, repository: &str) -> Option<Result<Self>> {
        let mut all = ChallengeParser::new(header);
        let challenge = match all.find(|it| it.as_ref().map_or(true, |it| is_bearer(it.scheme)))? {
            Ok(challenge) => challenge,
            Err(_) if !header.split(' ').any(is_bearer) => return None,
            Err(_) => {
                return Some(Err(anyhow!(
                    "the WWW-Authenticate header that names it is malformed; \
                     a URL there needs quotes"
                )));
            }
        };
        let parameter = |name: &str| {
            let mut all = challenge.params.iter();
            Some(
                all.find(|(its, _)| its.eq_ignore_ascii_case(name))?
                    .1
                    .to_unescaped(),
            )
        };
        let mut query = format!(
            "scope={}",
            escaped(&format!("repository:{repository}:pull"))
        );
        if let Some(service) = parameter("service") {
            query += &format!("&service={}", escaped(&service));
        }
        let realm = parameter("realm")?.parse();
        Some(realm.map(|realm| Self { realm, query }))
    }

    /// Returns the URL from which a GET request fetches a token.
    pub fn token_url(&self) -> Result<Url> {
        let (realm, query) = (self.realm.uri(), &self.query);
        let separator = if realm.query().is_some() { '&' } else { '?' };
        format!("{realm}{separator}{query}").parse()
    }

    /// Returns the form to post to the token server in order to exchange a refresh token for a
    /// token.
    pub fn refresh_form(&self, refresh_token: &str) -> String {
        let (query, token) = (&self.query, escaped(refresh_token));
        format!("grant_type=refresh_token&client_id=slotup&{query}&refresh_token={token}")
    }
}

/// Returns the value of an `Authorization` header for the token in a token server's response, or
/// `None` if the response holds no token.
pub fn bearer_header_from(answer: &[u8]) -> Option<String> {
    let answer = text::json_value(answer).ok()?;
    let field = |name| answer[name].as_str().filter(|it: &&str| !it.is_empty());
    Some(format!(
        "Bearer {}",
        field("token").or(field("access_token"))?
    ))
}

fn is_bearer(scheme: &str) -> bool {
    scheme.eq_ignore_ascii_case("bearer")
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_challenge_is_read_in_any_order_and_beside_others_and_widens_no_scope() {
        for header in [
            r#"Bearer realm="https://a/t",service="s+",scope="repository:y:pull,push""#,
            r#"Basic realm="no", bearer no_service="x", Service=s+, realm="https://a/t""#,
        ] {
            let url = Challenge::parse(header, "x")
                .unwrap()
                .unwrap()
                .token_url()
                .unwrap();
            assert_eq!(
                url.uri().to_string(),
                "https://a/t?scope=repository%3Ax%3Apull&service=s%2B"
            );
        }
        assert!(
            Challenge::parse("Bearer realm=https://a/t", "")
                .unwrap()
                .is_err()
        );
        assert!(Challenge::parse(r#"Basic realm="https://a/t""#, "").is_none());
    }
}
