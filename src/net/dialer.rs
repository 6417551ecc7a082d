//! Opens ureq's connections: directly or through a proxy, and with TLS where the
//! URL asks for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use log::warn;
use rustls::pki_types::ServerName;
use ureq::config::{Config, ConfigBuilder};
use ureq::http::Uri;
use ureq::typestate::AgentScope;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, SocksConnector, Transport,
    TransportAdapter,
};
use ureq::{Agent, Error, Proxy, ProxyProtocol};

use super::tcp::{self, ProbingResolver};
use super::transport::{ForwardProxyTransport, TlsTransport};
use super::trickle::TrickleGuard;
use super::{ProxyRules, Roots, Tls, Url, basic, proxy};
use crate::fault::Cause;

const USER_AGENT: &str = concat!("slotup/", env!("CARGO_PKG_VERSION"));

type ConnectResult = Result<Box<dyn Transport>, Error>;

/// Whether the apiserver has answered directly after the proxy had failed, so that later
/// connections skip the proxy. The flag is global because the apiserver client replaces its dialer
/// after a failure.
static PROXY_HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// The connector that opens each connection of a ureq agent. It chooses the proxy, resolves names
/// and adds TLS.
pub struct Dialer {
    proxy_rules: ProxyRules,
    tls: Tls,
    /// The proxy for all URLs. If this is `None`, the proxy variables decide for each URL.
    proxy: Option<Proxy>,
    /// How long a connection may stay below the minimum rate before it is ended. The apiserver
    /// client sets no such limit, because a watch may be silent.
    pub trickle_window: Option<Duration>,
}

/// A failure to connect through a proxy. It holds the proxy's `HOST:PORT`, without credentials, and
/// the underlying error.
#[derive(Debug)]
pub struct ProxyError(pub String, pub Error);

impl Dialer {
    pub fn new(proxy_rules: ProxyRules, tls: Tls, proxy: Option<Proxy>) -> Self {
        Self {
            proxy_rules,
            tls,
            proxy,
            trickle_window: None,
        }
    }

    /// Builds an agent that connects with this dialer. The agent follows no redirect, and treats no
    /// HTTP status as an error.
    pub fn into_agent(self, config: ConfigBuilder<AgentScope>) -> Agent {
        let config = config
            .proxy(None)
            .max_redirects(0)
            .user_agent(USER_AGENT)
            .http_status_as_error(false);
        Agent::with_parts(config.build(), self, DeferredResolver)
    }

    fn dial(&self, url: &Url, details: &ConnectionDetails) -> ConnectResult {
        let secure = |plain, details: &ConnectionDetails| {
            add_tls_if_https(plain, url.uri(), &self.tls, self.proxy_rules, details)
        };
        let direct = || {
            // The timeout starts afresh, because an attempt through the proxy may have used it up.
            let details = &ConnectionDetails {
                now: (details.current_time)(),
                ..clone_details(details)
            };
            let socket = connect_tcp(url.uri(), self.trickle_window, details)?;
            secure(socket, details)
        };
        let chosen = match self.proxy.clone() {
            None => proxy::from_environment(url, self.proxy_rules)
                .map_err(|it| other_error(Cause::from(it)))?,
            given => given,
        };
        let Some(proxy) = chosen else {
            return direct();
        };
        // A proxy that was meant for downloads must not cut a board off from its cluster.
        let may_bypass_proxy = self.proxy_rules == ProxyRules::Kubectl && self.proxy.is_none();
        if may_bypass_proxy && PROXY_HAS_FAILED.load(Relaxed) {
            return direct().inspect_err(|_| PROXY_HAS_FAILED.store(false, Relaxed));
        }
        let name = format!("{}:{}", proxy.host(), proxy.port());
        let proxied = self.connect_through(proxy, url, details);
        let error = match proxied.and_then(|plain| secure(plain, details)) {
            Err(error) => error,
            connected => return connected,
        };
        if may_bypass_proxy && let Ok(connection) = direct() {
            warn!("{url} answers only without the proxy {name}; add it to no_proxy");
            PROXY_HAS_FAILED.store(true, Relaxed);
            return Ok(connection);
        }
        Err(other_error(ProxyError(name, error)))
    }

    /// Opens a connection that reaches `url` through `proxy`. The caller adds TLS to the server.
    fn connect_through(
        &self,
        proxy: Proxy,
        url: &Url,
        details: &ConnectionDetails,
    ) -> ConnectResult {
        // As in curl, the CA file of a download applies to servers and not to proxies. The client
        // certificate is never shown to a proxy.
        let (proxy_rules, window) = (self.proxy_rules, self.trickle_window);
        let tls = Tls::trusting(match proxy_rules {
            ProxyRules::Curl => Roots::System,
            ProxyRules::Kubectl => self.tls.roots.clone(),
        });
        let to_proxy = move |uri: &Uri, details: &ConnectionDetails| {
            let socket = connect_tcp(uri, window, details)?;
            add_tls_if_https(socket, uri, &tls, proxy_rules, details)
        };
        let is_http = matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        if is_http && !url.is_https() {
            let login = proxy.username().zip(proxy.password());
            let login = login.map(|(user, password)| basic(format!("{user}:{password}")));
            let headers = login.map(|login| format!("Proxy-Authorization: {login}\r\n"));
            let socket = to_proxy(proxy.uri(), details)?;
            let socket = TransportAdapter::new(socket, details.current_time.clone());
            let headers = headers.unwrap_or_default();
            return Ok(ForwardProxyTransport::new(socket, url.origin(), headers).boxed());
        }

        let resolver = DefaultResolver::default();
        let config = Config::builder()
            .proxy(Some(proxy.clone()))
            .user_agent(USER_AGENT)
            .input_buffer_size(details.config.input_buffer_size())
            .output_buffer_size(details.config.output_buffer_size());
        let details = ConnectionDetails {
            addrs: match proxy.resolve_target() {
                true => resolver.resolve(url.uri(), details.config, details.timeout)?,
                false => resolver.empty(),
            },
            config: &config.build(),
            resolver: if is_http { &resolver } else { &ProbingResolver },
            run_connector: Arc::new(move |details| to_proxy(details.uri, details)),
            ..clone_details(details)
        };
        match is_http {
            true => connect(ConnectProxyConnector::default(), &details),
            false => connect(SocksConnector::default(), &details),
        }
    }
}

impl Connector for Dialer {
    type Out = Box<dyn Transport>;

    fn connect(&self, to: &ConnectionDetails, _: Option<()>) -> Result<Option<Self::Out>, Error> {
        self.dial(&to.uri.to_string().parse().map_err(other_error)?, to)
            .map(Some)
    }
}

/// Resolves the host of `uri`, and opens a TCP connection to it.
fn connect_tcp(
    uri: &Uri,
    trickle_window: Option<Duration>,
    details: &ConnectionDetails,
) -> ConnectResult {
    let socket = tcp::connect(uri, details.config, details.timeout, details.now)?;
    Ok(match trickle_window {
        Some(window) => TrickleGuard::new(socket, window).boxed(),
        None => socket,
    })
}

fn connect(connector: impl Connector, details: &ConnectionDetails) -> ConnectResult {
    let transport = connector.connect(details, None)?;
    Ok(transport.ok_or(Error::ConnectionFailed)?.boxed())
}

/// Performs a TLS handshake on `plain` if `uri` is https. Otherwise it returns `plain` unchanged.
fn add_tls_if_https(
    plain: Box<dyn Transport>,
    uri: &Uri,
    tls: &Tls,
    proxy_rules: ProxyRules,
    details: &ConnectionDetails,
) -> ConnectResult {
    if uri.scheme_str() != Some("https") {
        return Ok(plain);
    }
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let name = match tls.server_name.clone() {
        Some(name) => name,
        None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
    };
    let config = tls.config(proxy_rules).map_err(io::Error::other)?;
    Ok(TlsTransport::handshake(plain, config, name, details)?.boxed())
}

fn clone_details<'a>(details: &ConnectionDetails<'a>) -> ConnectionDetails<'a> {
    ConnectionDetails {
        addrs: details.addrs.clone(),
        current_time: details.current_time.clone(),
        run_connector: details.run_connector.clone(),
        register_shutdown: details.register_shutdown.clone(),
        ..*details
    }
}

fn other_error(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Other(error.into())
}

/// A resolver that resolves nothing, and so leaves names to the [`Dialer`]. Behind a proxy, the
/// board may be unable to resolve a server's name.
#[derive(Debug)]
struct DeferredResolver;

impl Resolver for DeferredResolver {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Dialer")
    }
}

impl fmt::Display for ProxyError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the proxy {}: {}", self.0, self.1)
    }
}

impl std::error::Error for ProxyError {}
