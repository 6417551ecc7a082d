//! The client for images and catalogs. It never sees cluster credentials.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body};

use super::authorization::Authorization;
use super::{Dialer, ProxyRules, Roots, Tls, Url, certificates, proxy, refusal, registry};
use crate::fault::{Because, Reason, fail};
use crate::wait::{Deadline, locked};
use crate::{config, text};

/// As many as curl follows.
const MAX_REDIRECTS: usize = 50;

/// No document, manifest or token gets longer than this, with all of its redirects.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// One wrong header must not keep a resident process away for longer.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

const WRONG_CREDENTIALS: &str = "the credentials are wrong, or may not read this";

/// The URLs whose servers have sent `Retry-After`. Later passes keep to it too.
static BUSY: Mutex<Vec<(Url, StatusCode, Deadline)>> = Mutex::new(Vec::new());

#[derive(Clone)]
pub struct Web {
    pub(super) agent: Agent,
    pub url: Url,
    pub(super) authorization: Authorization,
    /// When the document that is being fetched is given up. An image has no such limit.
    pub(super) document_deadline: Option<Deadline>,
    document_timeout: Duration,
    /// A proxy's cache may hold a damaged copy.
    pub bypasses_caches: bool,
    /// A request has gone where someone on the way could have changed its answer.
    pub is_exposed: bool,
    pub(super) is_registry: bool,
    /// The URL names its content by a digest.
    pub(super) is_blob: bool,
    /// Why the last request could have no credentials, or who else answered it.
    pub(super) lack: Option<String>,
}

/// `Range` or `Accept`, and its value.
pub(super) type HeaderLine<'a> = Option<(&'a str, &'a str)>;

impl Web {
    /// Fetches a catalog or OSUpgrade.
    pub fn fetch_text(url: Url, settings: &config::Download) -> Result<String> {
        let mut web = Self::new(url, settings)?;
        let text = text::read(&web.fetch("*/*")?[..])?;
        if text::is_web_page(text.as_bytes()) {
            fail!(SourceUnavailable, "{} sent a web page", web.url);
        }
        Ok(text)
    }

    pub fn new(url: Url, settings: &config::Download) -> Result<Self> {
        let listed = settings.ca_file.as_ref().map(|path| {
            let pem = text::read_file_bytes(path).context("download.caFile")?;
            certificates(&pem).with_context(|| format!("download.caFile {}", path.display()))
        });
        let listed = listed.transpose().because(Reason::InvalidConfig)?;
        let tls = Tls::trusting(listed.map_or(Roots::System, Roots::Only));
        let stall = Some(settings.stall_timeout.0);
        let config = Agent::config_builder()
            .accept_encoding("identity")
            .output_buffer_size(32 << 10)
            .timeout_resolve(stall)
            .timeout_recv_response(stall)
            .timeout_connect(stall)
            .timeout_per_write(stall)
            .timeout_per_read(stall);
        let mut dialer = Dialer::new(ProxyRules::Curl, tls, None);
        dialer.trickle_window = Some(super::trickle_window(settings));
        let document_timeout = DOCUMENT_TIMEOUT.min(settings.give_up_after.0);
        Ok(Self {
            agent: dialer.into_agent(config),
            authorization: Authorization::new(url.clone(), settings),
            document_deadline: None,
            document_timeout: document_timeout.max(settings.stall_timeout.0),
            bypasses_caches: false,
            is_exposed: false,
            is_registry: false,
            is_blob: false,
            lack: None,
            url,
        })
    }

    /// Its digest protects it, and no longer TLS.
    pub fn turn_to_blob(&mut self, blob: Url) {
        (self.url, self.is_blob) = (blob, true);
    }

    /// All of a small file, in one of these media types.
    pub fn fetch(&mut self, types: &str) -> Result<Vec<u8>> {
        self.begin_document();
        let response = self.ask(Some(("Accept", types)));
        self.document_deadline = None;
        self.body_of(response?)
    }

    /// The requests from here on are for a document, unless they are already.
    pub(super) fn begin_document(&mut self) -> Deadline {
        *self
            .document_deadline
            .get_or_insert(Deadline::after(self.document_timeout))
    }

    pub(super) fn body_of(&self, response: Response<Body>) -> Result<Vec<u8>> {
        if response.status() != 200 {
            return Err(self.refusal(response.status()));
        }
        text::read_saved(response.into_body().into_reader())
            .with_context(|| format!("cannot read {}", self.url))
            .because(Reason::DownloadFailed)
    }

    /// The error for an unwanted status.
    pub fn refusal(&self, status: StatusCode) -> anyhow::Error {
        let error = refusal(&self.url, status);
        let is_about_login = match status.as_u16() {
            401 => true,
            403 => self.is_registry || self.authorization.is_broken(),
            404 => self.authorization.is_broken(),
            _ => false,
        };
        let hint = self.lack.as_deref().unwrap_or(WRONG_CREDENTIALS);
        match is_about_login {
            true => Reason::of(&error).error(format!("{error}; {hint}")),
            false => error,
        }
    }

    /// Asks for all bytes, or for those from a start and up to an end, if any.
    pub fn get(&mut self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let range = range.map(|(start, end)| {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            format!("bytes={start}-{last}")
        });
        self.ask(range.as_deref().map(|range| ("Range", range)))
    }

    pub(super) fn ask(&mut self, header_line: HeaderLine) -> Result<Response<Body>> {
        self.check_not_busy()?;
        let response = self.follow_redirects(header_line)?;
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

    fn follow_redirects(&mut self, header_line: HeaderLine) -> Result<Response<Body>> {
        let (first, mut url) = (self.url.clone(), self.url.clone());
        // Nothing but its path protects a document, whereas an image or a blob has its digest.
        let is_as_secure = |next: &Url| match first.is_https() {
            true => next.is_https(),
            false => proxy::is_protected(next) || !proxy::is_protected(&first),
        };
        let is_document = self.document_deadline.is_some() && !self.is_blob;
        for _ in 0..=MAX_REDIRECTS {
            self.is_exposed |= !proxy::is_protected(&url);
            self.lack = self.authorization.lack_for(&url);
            let response = match registry::repository_in(&url) {
                Some(repository) if self.is_registry => {
                    registry::request(self, &url, header_line, repository)?
                }
                _ => self.request(&url, header_line)?,
            };
            let location = response.headers().get("Location");
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                if url.origin() != first.origin() {
                    let lack = self.lack.as_deref().unwrap_or(WRONG_CREDENTIALS);
                    self.lack = Some(format!("it redirects to {}, and {lack}", url.origin()));
                }
                return Ok(response);
            };
            match url.join(location.as_bytes()) {
                Ok(next) if !is_document || is_as_secure(&next) => url = next,
                _ => fail!(
                    DownloadFailed,
                    "{first} redirects to a URL that is malformed or less secure"
                ),
            }
        }
        fail!(DownloadFailed, "{first} has too many redirects")
    }

    pub(super) fn request(&self, url: &Url, header_line: HeaderLine) -> Result<Response<Body>> {
        // ureq would send the URL's own, whether or not they are wanted.
        let mut request = self.agent.get(url.without_credentials());
        if let Some((name, value)) = header_line {
            request = request.header(name, value);
        }
        if let Some(value) = self.authorization.header_for(url) {
            request = request.header("Authorization", value);
        }
        // A cached document may name an image that has been blocked since.
        if self.bypasses_caches || self.document_deadline.is_some() {
            request = request.header("Cache-Control", "no-cache");
        }
        let limit = self.document_deadline.map(Deadline::left);
        let request = request.config().timeout_global(limit).build();
        let unreachable = |error| super::unreachable(url, error, Reason::DownloadFailed);
        request.call().map_err(unreachable)
    }
}

/// Fails if the settings or the proxy variables would fail any download.
pub fn check_settings(settings: &config::Download) -> Result<()> {
    for scheme in ["http", "https"] {
        let url: Url = format!("{scheme}://server.invalid").parse()?;
        proxy::from_environment(&url, ProxyRules::Curl)?;
        Web::new(url, settings)?;
    }
    Ok(())
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?.trim();
    (!value.is_empty()).then_some(value)
}

/// A date counts by the server's clock, since the board's may be wrong.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let is_transient = matches!(response.status().as_u16(), 408 | 429 | 500..);
    let value = header(response, "Retry-After").filter(|_| is_transient)?;
    let date = |text| httpdate::parse_http_date(text).ok();
    let now = header(response, "Date").and_then(date);
    let seconds = value.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| {
        date(value)?
            .duration_since(now.unwrap_or_else(SystemTime::now))
            .ok()
    })
}
