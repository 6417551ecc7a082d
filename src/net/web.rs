//! The client for images and catalogs. It never sees cluster credentials.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body};

use super::{Dialer, Manner, Roots, Tls, Url, basic, certificates, refusal};
use crate::fault::{Because, Reason, fail};
use crate::wait::{Deadline, locked};
use crate::{config, text};

/// As many as curl follows.
const MAX_REDIRECTS: usize = 50;

/// A server that trickles a document for ever must not hold up a pass.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// One wrong header must not keep a resident process away for longer.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

/// The URLs whose servers have sent `Retry-After`. Later passes keep to it too.
static BUSY: Mutex<Vec<(Url, StatusCode, Deadline)>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub struct Web {
    agent: Agent,
    pub url: Url,
    /// Only TLS protects a document, so no redirect may lead from https to http.
    needs_https: bool,
    /// A proxy's cache may hold a damaged copy.
    pub bypasses_caches: bool,
}

impl Web {
    /// For an image, whose digest makes any transport good enough.
    pub fn for_image(url: Url, settings: &config::Download) -> Result<Self> {
        Self::new(url, settings, false)
    }

    /// Fetches a catalog or OSUpgrade.
    pub fn fetch_text(url: Url, settings: &config::Download) -> Result<String> {
        let web = Self::new(url, settings, true)?;
        let response = web.get(None)?;
        if response.status() != 200 {
            return Err(refusal(&web.url, response.status()));
        }
        let text = text::read(response.into_body().into_reader())
            .with_context(|| format!("cannot read {}", web.url))
            .because(Reason::DownloadFailed)?;
        if text::is_web_page(text.as_bytes()) {
            fail!(SourceUnavailable, "{} sent a web page", web.url);
        }
        Ok(text)
    }

    fn new(url: Url, settings: &config::Download, is_document: bool) -> Result<Self> {
        let listed = settings.ca_file.as_ref().map(|path| {
            let pem = text::read_file_bytes(path).context("download.caFile")?;
            certificates(&pem).with_context(|| format!("download.caFile {}", path.display()))
        });
        let listed = listed.transpose().because(Reason::InvalidConfig)?;
        let tls = Tls::trusting(listed.map_or(Roots::System, Roots::Only));
        let stall = Some(settings.stall_timeout.0);
        let config = Agent::config_builder()
            .accept_encoding("identity")
            .timeout_global(is_document.then_some(DOCUMENT_TIMEOUT))
            .timeout_connect(stall)
            .timeout_per_write(stall)
            .timeout_per_read(stall);
        Ok(Self {
            agent: Dialer::new(Manner::Curl, tls, None).into_agent(config),
            needs_https: is_document && url.is_https(),
            bypasses_caches: false,
            url,
        })
    }

    /// Asks for all bytes, or for those from a start and up to an end, if any.
    pub fn get(&self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        self.check_not_busy()?;
        let response = self.follow_redirects(range)?;
        if let Some(pause) = retry_after(&response) {
            let until = Deadline::after(pause.min(LONGEST_RETRY_AFTER));
            locked(&BUSY).push((self.url.clone(), response.status(), until));
            self.check_not_busy()?;
        }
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

    /// What is left of the server's `Retry-After`, and the status that came with it.
    pub fn busy(&self) -> Option<(Duration, StatusCode)> {
        let mut all = locked(&BUSY);
        all.retain(|(.., until)| !until.has_passed());
        let (_, status, until) = all.iter().find(|(url, ..)| *url == self.url)?;
        Some((until.left(), *status))
    }

    fn check_not_busy(&self) -> Result<()> {
        match self.busy() {
            Some((_, status)) => fail!(
                DownloadFailed,
                "{} answers {status}, and asks for a pause",
                self.url
            ),
            None => Ok(()),
        }
    }

    fn follow_redirects(&self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let (first, mut url) = (&self.url, self.url.clone());
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(&url, range)?;
            let location = response.headers().get("Location");
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            match url.join(location.as_bytes()) {
                Ok(next) if next.is_https() || !self.needs_https => url = next,
                _ => fail!(
                    DownloadFailed,
                    "{first} redirects to a URL that is malformed or less secure"
                ),
            }
        }
        fail!(DownloadFailed, "{first} has too many redirects")
    }

    fn request(&self, url: &Url, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let mut request = self.agent.get(url.uri());
        if let Some((start, end)) = range {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            request = request.header("Range", format!("bytes={start}-{last}"));
        }
        // Credentials follow a redirect only to their own scheme, host and port.
        let inherited = self.url.credentials();
        let inherited = inherited.filter(|_| url.origin() == self.url.origin());
        if let Some(credentials) = url.credentials().or(inherited) {
            request = request.header("Authorization", basic(credentials));
        }
        if self.bypasses_caches {
            request = request.header("Cache-Control", "no-cache");
        }
        let unreachable = |error| super::unreachable(url, error, Reason::DownloadFailed);
        request.call().map_err(unreachable)
    }
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?.trim();
    (!value.is_empty()).then_some(value)
}

/// A date counts by the server's clock, since the board's may be wrong.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let is_passing = matches!(response.status().as_u16(), 408 | 429 | 500..);
    let value = header(response, "Retry-After").filter(|_| is_passing)?;
    let date = |text| httpdate::parse_http_date(text).ok();
    let now = header(response, "Date").and_then(date);
    let seconds = value.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| {
        date(value)?
            .duration_since(now.unwrap_or_else(SystemTime::now))
            .ok()
    })
}
