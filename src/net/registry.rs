//! Getting a registry to answer: with or without TLS, and with the credentials it asks for.

use anyhow::Result;
use ureq::Body;
use ureq::http::Response;

use super::authorization::Authorization;
use super::challenge::{self, Challenge};
use super::logins::Login;
use super::web::HeaderLine;
use super::{Url, Web, proxy};
use crate::fault::{Reason, fail};

/// Says that the URL of `web` is a registry's. As for Docker, one on this machine need not
/// speak TLS; if it does, it answers plain http with 400 or nothing. Without a port, plain
/// http would reach another server.
pub fn enter(web: &mut Web) {
    if web.url.is_https()
        && web.url.uri().port().is_some()
        && proxy::stays_on_loopback(&web.url)
        && let Ok(plain) = web.url.to_http()
        && proxy::stays_on_loopback(&plain)
        && let Ok(root) = plain.join(b"/v2/")
        && let Ok(answer) = web.agent.get(root.uri()).call()
        && matches!(answer.status().as_u16(), 200 | 401)
    {
        web.authorization.given = plain.clone();
        web.url = plain;
    }
    web.is_registry = true;
}

/// If the URL is that of a manifest or a blob. A registry may redirect to another one.
pub(super) fn repository_in(url: &Url) -> Option<&str> {
    let (folder, _) = url.uri().path().strip_prefix("/v2/")?.rsplit_once('/')?;
    folder
        .strip_suffix("/manifests")
        .or(folder.strip_suffix("/blobs"))
}

/// Answers one challenge.
pub(super) fn request(
    web: &mut Web,
    url: &Url,
    header_line: HeaderLine,
    repository: &str,
) -> Result<Response<Body>> {
    let has_grant = web.authorization.grant_for(url).is_some();
    let mut response = web.request(url, header_line)?;
    // Some answer so to a token that has expired, and challenge only a request without one.
    if has_grant && matches!(response.status().as_u16(), 400 | 403) {
        *web.authorization.grant_for(url) = None;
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
        (Some(Ok(challenge)), _) => fetch_token(web, url, &challenge)?,
        (Some(Err(flaw)), _) => fail!(SourceUnavailable, "the token server of {url}: {flaw}"),
        (None, _) => None,
    };
    if header.is_none() {
        return Ok(response);
    }
    *web.authorization.grant_for(url) = header;
    web.request(url, header_line)
}

/// `None` if the login, or the lack of one, is refused.
fn fetch_token(web: &mut Web, registry: &Url, challenge: &Challenge) -> Result<Option<String>> {
    let (realm, mut server) = (&challenge.realm, web.clone());
    (server.url, server.is_registry, server.is_blob) = (challenge.url()?, false, false);
    let limit = Some(server.begin_document().left());
    let login = web.authorization.login_for_token(registry, realm);
    web.lack = login.as_ref().err().cloned();
    let mut ask_with = |header| {
        server.authorization = Authorization::only_for(realm, header);
        server.ask(None)
    };
    let response = match login {
        Ok(Login::RefreshToken(token)) => {
            let post = web
                .agent
                .post(realm.uri())
                .config()
                .timeout_global(limit)
                .build();
            let post = post.content_type("application/x-www-form-urlencoded");
            let sent = post.send(challenge.form(&token).as_bytes());
            sent.map_err(|error| super::unreachable(realm, error, Reason::DownloadFailed))?
        }
        Ok(Login::Basic(header)) => ask_with(Some(header))?,
        _ => ask_with(None)?,
    };
    if matches!(response.status().as_u16(), 400 | 401 | 403) {
        return Ok(None);
    }
    match challenge::bearer_in(&server.body_of(response)?) {
        None => fail!(SourceUnavailable, "{realm} sent no token"),
        header => Ok(header),
    }
}
