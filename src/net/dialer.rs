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
    ConnectProxyConnector, ConnectionDetails, Connector, NextTimeout, SocksConnector, TcpConnector,
    Transport, TransportAdapter,
};
use ureq::{Agent, Error, Proxy, ProxyProtocol};

use super::transport::{Encrypted, Forwarded};
use super::trickle::TrickleGuard;
use super::{ProxyRules, Roots, Tls, USER_AGENT, Url, basic, proxy};
use crate::fault::Cause;

type Connected = Result<Box<dyn Transport>, Error>;

/// For the apiserver, which has answered without it. A dialer lasts only until a failure.
static PROXY_HAS_FAILED: AtomicBool = AtomicBool::new(false);

pub struct Dialer {
    proxy_rules: ProxyRules,
    tls: Tls,
    /// Without one, the environment decides for each URL.
    proxy: Option<Proxy>,
    /// A connection that trickles for this long is ended. A watch may be silent, and has none.
    pub trickle_window: Option<Duration>,
}

/// A failure on the way through this proxy, which is named without its credentials.
#[derive(Debug)]
pub struct Through(pub String, pub Error);

impl Dialer {
    pub fn new(proxy_rules: ProxyRules, tls: Tls, proxy: Option<Proxy>) -> Self {
        Self {
            proxy_rules,
            tls,
            proxy,
            trickle_window: None,
        }
    }

    /// The agent follows no redirect, and takes no status for an error.
    pub fn into_agent(self, config: ConfigBuilder<AgentScope>) -> Agent {
        let config = config
            .proxy(None)
            .max_redirects(0)
            .user_agent(USER_AGENT)
            .http_status_as_error(false);
        Agent::with_parts(config.build(), self, Unresolved)
    }

    fn dial(&self, url: &Url, details: &ConnectionDetails) -> Connected {
        let secure = |plain, details: &ConnectionDetails| {
            secured(plain, url.uri(), &self.tls, self.proxy_rules, details)
        };
        let direct = || {
            // The proxy may have used up the time.
            let details = &ConnectionDetails {
                now: (details.current_time)(),
                ..copy(details)
            };
            secure(tcp(url.uri(), self.trickle_window, details)?, details)
        };
        let chosen = match self.proxy.clone() {
            None => proxy::from_environment(url, self.proxy_rules)
                .map_err(|it| other(Cause::from(it)))?,
            given => given,
        };
        let Some(proxy) = chosen else {
            return direct();
        };
        // A proxy that was meant for downloads must not cut a board off from its cluster.
        let may_go_round = self.proxy_rules == ProxyRules::Kubectl && self.proxy.is_none();
        if may_go_round && PROXY_HAS_FAILED.load(Relaxed) {
            return direct().inspect_err(|_| PROXY_HAS_FAILED.store(false, Relaxed));
        }
        let name = format!("{}:{}", proxy.host(), proxy.port());
        let proxied = self.through(proxy, url, details);
        let error = match proxied.and_then(|plain| secure(plain, details)) {
            Err(error) => error,
            connected => return connected,
        };
        if may_go_round && let Ok(connection) = direct() {
            warn!("{url} answers only without the proxy {name}; add it to no_proxy");
            PROXY_HAS_FAILED.store(true, Relaxed);
            return Ok(connection);
        }
        Err(other(Through(name, error)))
    }

    fn through(&self, proxy: Proxy, url: &Url, details: &ConnectionDetails) -> Connected {
        // curl's own CA file is for servers only. No proxy sees the client's certificate.
        let (proxy_rules, window) = (self.proxy_rules, self.trickle_window);
        let tls = Tls::trusting(match proxy_rules {
            ProxyRules::Curl => Roots::System,
            ProxyRules::Kubectl => self.tls.roots.clone(),
        });
        let to_proxy = move |uri: &Uri, details: &ConnectionDetails| {
            secured(tcp(uri, window, details)?, uri, &tls, proxy_rules, details)
        };
        let is_http = matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
        if is_http && !url.is_https() {
            let login = proxy.username().zip(proxy.password());
            let login = login.map(|(user, password)| basic(format!("{user}:{password}")));
            let headers = login.map(|login| format!("Proxy-Authorization: {login}\r\n"));
            let socket = to_proxy(proxy.uri(), details)?;
            let socket = TransportAdapter::new(socket, details.current_time.clone());
            return Ok(Forwarded::new(socket, url.origin(), headers.unwrap_or_default()).boxed());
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
            resolver: &resolver,
            run_connector: Arc::new(move |details| to_proxy(details.uri, details)),
            ..copy(details)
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
        self.dial(&to.uri.to_string().parse().map_err(other)?, to)
            .map(Some)
    }
}

fn tcp(uri: &Uri, trickle_window: Option<Duration>, details: &ConnectionDetails) -> Connected {
    let details = ConnectionDetails {
        uri,
        addrs: DefaultResolver::default().resolve(uri, details.config, details.timeout)?,
        ..copy(details)
    };
    let socket = connect(TcpConnector::default(), &details)?;
    Ok(match trickle_window {
        Some(window) => TrickleGuard::new(socket, window).boxed(),
        None => socket,
    })
}

fn connect(connector: impl Connector, details: &ConnectionDetails) -> Connected {
    let transport = connector.connect(details, None)?;
    Ok(transport.ok_or(Error::ConnectionFailed)?.boxed())
}

/// Adds TLS, if the URI is https.
fn secured(
    plain: Box<dyn Transport>,
    uri: &Uri,
    tls: &Tls,
    proxy_rules: ProxyRules,
    details: &ConnectionDetails,
) -> Connected {
    if uri.scheme_str() != Some("https") {
        return Ok(plain);
    }
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let name = match tls.server_name.clone() {
        Some(name) => name,
        None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
    };
    let config = tls.config(proxy_rules).map_err(io::Error::other)?;
    Ok(Encrypted::handshake(plain, config, name, details)?.boxed())
}

fn copy<'a>(details: &ConnectionDetails<'a>) -> ConnectionDetails<'a> {
    ConnectionDetails {
        addrs: details.addrs.clone(),
        current_time: details.current_time.clone(),
        run_connector: details.run_connector.clone(),
        register_shutdown: details.register_shutdown.clone(),
        ..*details
    }
}

fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::Other(error.into())
}

/// Leaves names to the dialer: behind a proxy, a server's name may not resolve.
#[derive(Debug)]
struct Unresolved;

impl Resolver for Unresolved {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

impl fmt::Debug for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Dialer")
    }
}

impl fmt::Display for Through {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the proxy {}: {}", self.0, self.1)
    }
}

impl std::error::Error for Through {}
