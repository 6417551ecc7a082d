//! Prepares a [`Web`] client for talking to an OCI registry, with or without TLS.

use super::{Web, proxy};

/// Marks the URL of `web` as a registry's, so that `web` answers the registry's authentication
/// challenges.
///
/// As in Docker, a registry on loopback need not use TLS, so `web` switches to plain http if the
/// registry answers it. A registry that does use TLS answers plain http with 400 or not at all.
/// Plain http is tried only if the URL gives a port, because it would otherwise reach port 80,
/// which is another server's.
pub fn prepare_client(web: &mut Web) {
    if web.url.is_https()
        && web.url.uri().port().is_some()
        && proxy::stays_on_loopback(&web.url)
        && let Ok(plain) = web.url.to_http()
        && proxy::stays_on_loopback(&plain)
        && let Ok(root) = plain.join(b"/v2/")
        && let Ok(answer) = web.agent.get(root.uri()).call()
        && matches!(answer.status().as_u16(), 200 | 401)
    {
        web.authorization.given_url = plain.clone();
        web.url = plain;
    }
    web.is_registry = true;
}
