//! The client for images and catalogs. It never sees cluster credentials.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::http::Response;
use ureq::{Agent, Body, Proxy};

use super::{USER_AGENT, Url, tls};
use crate::config;
use crate::fault::{Because, Reason, fail};
use crate::text;

const MAX_REDIRECTS: u32 = 10;

/// A server that trickles a document for ever must not hold up a pass.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(5 * 60);

#[derive(Clone)]
pub struct Web {
    agent: Agent,
    pub url: Url,
}

impl Web {
    /// For an image, whose digest makes any transport good enough.
    pub fn for_image(url: Url, settings: &config::Download) -> Result<Self> {
        Self::new(url, settings, false)
    }

    /// Fetches a catalog or OSUpgrade. Only TLS protects these, so a redirect may
    /// not lead from https to http.
    pub fn fetch_text(url: Url, settings: &config::Download) -> Result<String> {
        let web = Self::new(url, settings, true)?;
        let response = web.get(None)?;
        if response.status() != 200 {
            return Err(refusal(&web.url, &response));
        }
        text::read(response.into_body().into_reader())
            .with_context(|| format!("cannot read {}", web.url))
            .because(Reason::DownloadFailed)
    }

    fn new(url: Url, settings: &config::Download, document: bool) -> Result<Self> {
        let roots = settings.ca_file.as_ref().map(|path| {
            let roots = fs::read(path)
                .map_err(Into::into)
                .and_then(|pem| tls::roots(&pem));
            roots.with_context(|| format!("download.caFile {}", path.display()))
        });
        let roots = roots.transpose().because(Reason::InvalidConfig)?;
        let stall = Some(settings.stall_timeout.0);
        let config = Agent::config_builder()
            .tls_config(tls::config(roots, None, false))
            .proxy(proxy_for(&url))
            .user_agent(USER_AGENT)
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(MAX_REDIRECTS)
            .https_only(document && url.is_https())
            .timeout_global(document.then_some(DOCUMENT_TIMEOUT))
            .timeout_resolve(stall)
            .timeout_connect(stall)
            .timeout_per_write(stall)
            .timeout_per_read(stall);
        let agent = config.build().new_agent();
        Ok(Self { agent, url })
    }

    /// Asks for all bytes, or for those from a start and up to an end, if any.
    pub fn get(&self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let mut request = self.agent.get(self.url.uri());
        if let Some((start, end)) = range {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            request = request.header("Range", format!("bytes={start}-{last}"));
        }
        let unreachable = |error| super::unreachable(&self.url, error, Reason::DownloadFailed);
        let response = request.call().map_err(unreachable)?;
        match header(&response, "Content-Encoding") {
            Some(encoding)
                if response.status().is_success() && !encoding.eq_ignore_ascii_case("identity") =>
            {
                fail!(
                    SourceUnavailable,
                    "{} arrives with Content-Encoding: {encoding}; make the server or proxy \
                     send the file as it is",
                    self.url
                )
            }
            _ => Ok(response),
        }
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?.trim();
    (!value.is_empty()).then_some(value)
}

/// The error for an unwanted status; the server's own troubles are passing.
pub fn refusal(url: &Url, response: &Response<Body>) -> anyhow::Error {
    let reason = match response.status().as_u16() {
        408 | 429 | 500.. => Reason::DownloadFailed,
        _ => Reason::SourceUnavailable,
    };
    reason.error(format!("{url} answers {}", response.status()))
}

/// Left alone, ureq would send plain http through `https_proxy` too.
fn proxy_for(url: &Url) -> Option<Proxy> {
    let own = if url.is_https() {
        "https_proxy"
    } else {
        "http_proxy"
    };
    let is_set = |name: &str| {
        [name, &name.to_ascii_uppercase()]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
    };
    let wanted = !url.is_loopback() && (is_set(own) || is_set("all_proxy"));
    wanted.then(Proxy::try_from_env)?
}
