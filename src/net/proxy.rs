//! Chooses the proxy that a request goes through. curl and kubectl read the same environment
//! variables, but each by its own rules.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use ureq::{Proxy, ProxyProtocol};

use super::Url;
use crate::fault::{Because, Reason};

/// The program whose conventions a client follows for proxies and root certificates, where curl and
/// kubectl differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyRules {
    /// Downloads follow curl.
    Curl,
    /// The apiserver client follows kubectl.
    Kubectl,
}

/// Parses a proxy of the form `[SCHEME://][USER:PASSWORD@]HOST[:PORT]`.
pub fn parse(text: &str, proxy_rules: ProxyRules) -> Result<Proxy> {
    let text = text.trim();
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let protocol = ProxyProtocol::try_from(scheme).ok().context(
        "the proxy's scheme is none of http, https, socks4, socks4a, socks5 and socks5h",
    )?;
    // A login such as DOMAIN\user need not be percent-encoded.
    let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    let url: Url = format!("http://{address}").parse()?;
    let default_port = match (protocol, proxy_rules) {
        (ProxyProtocol::Https, _) => 443,
        (ProxyProtocol::Http, ProxyRules::Kubectl) => 80,
        _ => 1080,
    };
    let mut proxy = Proxy::builder(protocol)
        .host(url.uri().host().unwrap_or_default())
        .port(url.uri().port_u16().unwrap_or(default_port));
    if !login.is_empty() {
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let [user, password] = [user, password].map(|it| percent_decode_str(it).decode_utf8());
        let (user, password) = user
            .ok()
            .zip(password.ok())
            .context("the proxy's login is not UTF-8")?;
        proxy = proxy.username(&user).password(&password);
    }
    if proxy_rules == ProxyRules::Kubectl && protocol == ProxyProtocol::Socks5 {
        proxy = proxy.resolve_target(false);
    }
    proxy.build().ok().context("the proxy's URL is malformed")
}

/// Returns the proxy that the environment variables choose for `url`, or `None` for a direct
/// connection. A malformed variable is an error by curl's rules, and is ignored by kubectl's.
pub fn from_environment(url: &Url, proxy_rules: ProxyRules) -> Result<Option<Proxy>> {
    let names: &[_] = match (proxy_rules, url.is_https()) {
        // A CGI program gets HTTP_PROXY from its client, so curl ignores that one.
        (ProxyRules::Curl, false) => &["http_proxy", "all_proxy", "ALL_PROXY"],
        (ProxyRules::Curl, true) => &["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"],
        (ProxyRules::Kubectl, false) => &["HTTP_PROXY", "http_proxy"],
        (ProxyRules::Kubectl, true) => &["HTTPS_PROXY", "https_proxy"],
    };
    let list = |names| first_set(names).map(|(_, list)| list).unwrap_or_default();
    let is_exempt = match proxy_rules {
        ProxyRules::Curl => curl_exempts(&list(&["no_proxy", "NO_PROXY"]), url),
        ProxyRules::Kubectl => kubectl_exempts(&list(&["NO_PROXY", "no_proxy"]), url),
    };
    let chosen = first_set(names).filter(|_| !is_exempt);
    let proxy = chosen.map(|(name, text)| parse(&text, proxy_rules).context(name));
    match proxy_rules {
        ProxyRules::Curl => proxy.transpose().because(Reason::InvalidConfig),
        ProxyRules::Kubectl => Ok(proxy.and_then(Result::ok)),
    }
}

/// Whether a download from `url` stays on this machine: its host is loopback, and no proxy applies.
pub fn stays_on_loopback(url: &Url) -> bool {
    url.is_loopback() && matches!(from_environment(url, ProxyRules::Curl), Ok(None))
}

/// Whether a download from `url` takes a trusted path, so that nobody on the way can change it.
pub fn is_trusted_path(url: &Url) -> bool {
    url.is_https() || stays_on_loopback(url)
}

/// Returns the name and the value of the first of these variables that is set and not blank.
fn first_set(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| {
        let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some((name, value))
    })
}

/// Whether the `no_proxy` list exempts `url` from the proxy, as curl reads that list.
fn curl_exempts(list: &str, url: &Url) -> bool {
    let host = url.host();
    let matches = |entry: &str| match host.parse() {
        Ok(address) => covers_address(entry, address),
        Err(_) => is_in_domain(host.trim_end_matches('.'), entry.trim_matches('.')),
    };
    list == "*" || list.split([',', ' ', '\t']).any(matches)
}

/// Whether the `no_proxy` list exempts `url` from the proxy, as kubectl reads that list. Loopback
/// is always exempt.
fn kubectl_exempts(list: &str, url: &Url) -> bool {
    let host = url.host();
    let matches = |entry: &str| {
        let port = format!(":{}", url.port());
        let is_bare_address = entry.parse::<IpAddr>().is_ok();
        let name = entry.strip_suffix(&port).filter(|_| !is_bare_address);
        let name = name.map_or(entry, |name| name.trim_matches(['[', ']']));
        match (host.parse(), name.trim_start_matches('*').strip_prefix('.')) {
            _ if entry == "*" => true,
            (Ok(address), _) => covers_address(name, address),
            (_, Some(domain)) => host.len() > domain.len() && is_in_domain(host, domain),
            (_, None) => is_in_domain(host, name),
        }
    };
    url.is_loopback() || list.split(',').map(str::trim).any(matches)
}

/// Whether `entry` is this address, or a network such as `10.0.0.0/8` that contains it.
fn covers_address(entry: &str, address: IpAddr) -> bool {
    entry.parse() == Ok(address) || entry.parse().is_ok_and(|net: IpNet| net.contains(&address))
}

/// Whether `host` is `domain` or one of its subdomains.
fn is_in_domain(host: &str, domain: &str) -> bool {
    let dotted = |name: &str| format!(".{}", name.to_ascii_lowercase());
    !domain.is_empty() && dotted(host).ends_with(&dotted(domain))
}
