//! Getting a registry to answer: with or without TLS, and with the credentials it asks for.

use anyhow::Result;
use ureq::Body;
use ureq::http::Response;

use super::challenge::{self, Challenge};
use super::logins::Login;
use super::web::HeaderLine;
use super::{Url, Web, proxy};
use crate::fault::{Reason, fail};

/// Says that the URL of `web` is in this repository of a registry. As for Docker, one on this
/// machine need not speak TLS; if it does, it answers plain http with 400 or nothing.
pub fn enter(web: &mut Web, repository: &str) {
    if web.url.is_https()
        && proxy::stays_on_loopback(&web.url)
        && let Ok(plain) = web.url.to_http()
        && proxy::stays_on_loopback(&plain)
        && let Ok(root) = plain.join(b"/v2/")
        && let Ok(answer) = web.agent.get(root.uri()).call()
        && matches!(answer.status().as_u16(), 200 | 401)
    {
        web.url = plain;
    }
    web.authorization.withhold_from(&web.url);
    web.repository = Some(repository.into());
}

/// Answers one challenge.
pub(super) fn request(
    web: &mut Web,
    url: &Url,
    header_line: HeaderLine,
    repository: &str,
) -> Result<Response<Body>> {
    let mut response = web.request(url, header_line)?;
    // Some answer so to a token that has expired, and challenge only a request without one.
    if matches!(response.status().as_u16(), 400 | 403)
        && web.authorization.header_for(url).is_some()
    {
        web.authorization.grant(None);
        response = web.request(url, header_line)?;
    }
    if response.status() != 401 {
        return Ok(response);
    }
    let header = match (
        Challenge::of(&response, repository),
        web.authorization.login_for(url),
    ) {
        (_, Ok(Login::Bearer(header))) | (None, Ok(Login::Basic(header))) => Some(header),
        (Some(challenge), _) => fetch_token(web, &challenge)?,
        (None, _) => None,
    };
    if header.is_none() {
        return Ok(response);
    }
    web.authorization.grant(header);
    web.request(url, header_line)
}

/// `None` if the login, or the lack of one, is refused.
fn fetch_token(web: &mut Web, challenge: &Challenge) -> Result<Option<String>> {
    let (realm, mut server) = (&challenge.realm, web.clone());
    (server.url, server.repository, server.is_document) = (challenge.url()?, None, true);
    server.authorization.withhold_from(realm);
    let login = web.authorization.login_for_token(realm);
    web.lack = login.as_ref().err().cloned();
    let response = match login {
        Ok(Login::RefreshToken(token)) => {
            let post = web.agent.post(realm.uri());
            let post = post.content_type("application/x-www-form-urlencoded");
            let sent = post.send(challenge.form(&token).as_bytes());
            sent.map_err(|error| super::unreachable(realm, error, Reason::DownloadFailed))?
        }
        Ok(Login::Basic(header)) => {
            server.authorization.grant(Some(header));
            server.ask(None)?
        }
        _ => server.ask(None)?,
    };
    if matches!(response.status().as_u16(), 400 | 401 | 403) {
        return Ok(None);
    }
    match challenge::bearer_in(&server.body_of(response)?) {
        None => fail!(SourceUnavailable, "{realm} sent no token"),
        header => Ok(header),
    }
}
