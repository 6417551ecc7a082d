//! The HTTP client that downloads images and documents. It never sees cluster credentials.
//!
//! A *document* is a small file that is read whole, such as a catalog, an OSUpgrade, a registry's
//! manifest or a token.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body};

use super::authorization::Authorization;
use super::challenge::{self, Challenge};
use super::failure::status_error;
use super::logins::Login;
use super::{Dialer, ProxyRules, Roots, Tls, Url, certificates, proxy};
use crate::fault::{Because, Reason, fail};
use crate::wait::{Deadline, locked};
use crate::{config, text};

/// The most redirects that one request follows. curl has the same limit.
const MAX_REDIRECTS: usize = 50;

/// How long fetching a document may take, including all of its redirects. A shorter
/// `download.giveUpAfter` lowers this limit, and a longer `download.stallTimeout` raises it.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// The longest `Retry-After` that is obeyed, so that one wrong header cannot keep a long-running
/// process away from its server for longer.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

const WRONG_CREDENTIALS: &str = "the credentials are wrong, or do not allow reading this URL";

/// Each URL whose server has sent `Retry-After`, with the status of that response and the time
/// until which to wait. The list is global so that later passes wait too.
static BUSY_URLS: Mutex<Vec<(Url, StatusCode, Deadline)>> = Mutex::new(Vec::new());

/// An HTTP client for one URL. It follows redirects, sends credentials, answers a registry's
/// authentication challenges, and obeys `Retry-After`.
#[derive(Clone)]
pub struct Web {
    pub(super) agent: Agent,
    /// The URL at which each request starts. A redirect does not change it.
    pub url: Url,
    pub(super) authorization: Authorization,
    /// When to give up on the document that is being fetched. This is `None` while an image is
    /// being fetched, because an image has no such limit.
    document_deadline: Option<Deadline>,
    document_timeout: Duration,
    /// Whether requests for an image ask caches for a fresh copy. A proxy's cache may hold a
    /// damaged one.
    pub bypasses_caches: bool,
    /// Whether any request so far has left the trusted paths, so that someone on the way could have
    /// changed its response.
    pub has_left_trusted_path: bool,
    /// Whether the server is an OCI registry, whose authentication challenges are answered.
    pub(super) is_registry: bool,
    /// Whether the URL is that of a registry's blob, and so names its content by a digest.
    is_blob: bool,
    /// The text to add to the error if the last request is refused for its login. It says why the
    /// request had no credentials, or to which other server it was redirected.
    login_hint: Option<String>,
}

/// The name and value of a header to add to a request, which is `Range` or `Accept`.
type ExtraHeader<'a> = Option<(&'a str, &'a str)>;

impl Web {
    /// Fetches a catalog or an OSUpgrade as text. Fails if the server sends a web page instead.
    pub fn fetch_text(url: Url, settings: &config::DownloadSettings) -> Result<String> {
        let mut web = Self::new(url, settings)?;
        let text = text::read(&web.fetch("*/*")?[..])?;
        if text::is_web_page(text.as_bytes()) {
            fail!(
                SourceUnavailable,
                "{} sent a web page in place of the document",
                web.url
            );
        }
        Ok(text)
    }

    /// Makes a client for `url`, and sends no request yet. Fails if `download.caFile` is unusable.
    pub fn new(url: Url, settings: &config::DownloadSettings) -> Result<Self> {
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
            has_left_trusted_path: false,
            is_registry: false,
            is_blob: false,
            login_hint: None,
            url,
        })
    }

    /// Points this client at a registry's blob. Because the blob's digest protects its content, a
    /// request for it may be redirected to a URL without TLS.
    pub fn point_at_blob(&mut self, blob: Url) {
        (self.url, self.is_blob) = (blob, true);
    }

    /// Fetches the whole URL as a document. `types` lists the media types that are accepted.
    pub fn fetch(&mut self, types: &str) -> Result<Vec<u8>> {
        self.start_document_deadline();
        let response = self.send(Some(("Accept", types)));
        self.document_deadline = None;
        self.read_body(response?)
    }

    /// Starts the time limit for a document unless it is running already, and returns its deadline.
    /// While the limit runs, each request counts as one for a document.
    fn start_document_deadline(&mut self) -> Deadline {
        *self
            .document_deadline
            .get_or_insert(Deadline::after(self.document_timeout))
    }

    /// Reads the whole body of a document. Fails unless the response has the status 200.
    fn read_body(&self, response: Response<Body>) -> Result<Vec<u8>> {
        if response.status() != 200 {
            return Err(self.refusal(response.status()));
        }
        text::read_raw(response.into_body().into_reader())
            .with_context(|| format!("cannot read {}", self.url))
            .because(Reason::DownloadFailed)
    }

    /// Returns the error for a response with an unwanted status. If the login may be the cause, the
    /// message says what is wrong with the login.
    pub fn refusal(&self, status: StatusCode) -> anyhow::Error {
        let error = status_error(&self.url, status);
        let is_about_login = match status.as_u16() {
            401 => true,
            403 => self.is_registry || self.authorization.is_auth_file_unreadable(),
            404 => self.authorization.is_auth_file_unreadable(),
            _ => false,
        };
        let hint = self.login_hint.as_deref().unwrap_or(WRONG_CREDENTIALS);
        match is_about_login {
            true => Reason::of(&error).error(format!("{error}; {hint}")),
            false => error,
        }
    }

    /// Requests the whole file, or a range of its bytes. A range is a start and an optional end,
    /// and the byte at the end is not included.
    pub fn get(&mut self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let range = range.map(|(start, end)| {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            format!("bytes={start}-{last}")
        });
        self.send(range.as_deref().map(|range| ("Range", range)))
    }

    /// Sends a GET request for this client's URL, and follows its redirects. Fails while a
    /// `Retry-After` is in force, and if the server has encoded the body.
    fn send(&mut self, extra_header: ExtraHeader) -> Result<Response<Body>> {
        self.check_not_busy()?;
        let response = self.follow_redirects(extra_header)?;
        if let Some(pause) = retry_after(&response) {
            let until = Deadline::after(pause.min(LONGEST_RETRY_AFTER));
            locked(&BUSY_URLS).push((self.url.clone(), response.status(), until));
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

    /// Returns how much of the server's `Retry-After` is left, and the status that came with it.
    /// Returns `None` if the URL may be requested now.
    pub fn retry_after_left(&self) -> Option<(Duration, StatusCode)> {
        let mut all = locked(&BUSY_URLS);
        all.retain(|(.., until)| !until.has_passed());
        let (_, status, until) = all.iter().find(|(url, ..)| *url == self.url)?;
        Some((until.left(), *status))
    }

    fn check_not_busy(&self) -> Result<()> {
        match self.retry_after_left() {
            Some((_, status)) => fail!(
                DownloadFailed,
                "{} answers {status}, and its Retry-After asks for a pause",
                self.url
            ),
            None => Ok(()),
        }
    }

    fn follow_redirects(&mut self, extra_header: ExtraHeader) -> Result<Response<Body>> {
        let (first, mut url) = (self.url.clone(), self.url.clone());
        // A document is protected only by the path that it is fetched over, so a redirect must not
        // weaken that path. An image or a blob is checked against its digest.
        let is_as_secure = |next: &Url| match first.is_https() {
            true => next.is_https(),
            false => proxy::is_trusted_path(next) || !proxy::is_trusted_path(&first),
        };
        let is_document = self.document_deadline.is_some() && !self.is_blob;
        for _ in 0..=MAX_REDIRECTS {
            self.has_left_trusted_path |= !proxy::is_trusted_path(&url);
            self.login_hint = self.authorization.why_no_login(&url);
            let response = match repository_in(&url) {
                Some(repository) if self.is_registry => {
                    self.send_to_registry(&url, extra_header, repository)?
                }
                _ => self.send_once(&url, extra_header)?,
            };
            let location = response.headers().get("Location");
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                if url.origin() != first.origin() {
                    let login_hint = self.login_hint.as_deref().unwrap_or(WRONG_CREDENTIALS);
                    self.login_hint = Some(format!(
                        "it redirects to {}, and {login_hint}",
                        url.origin()
                    ));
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

    /// Sends one GET request with the credentials for `url`, and follows no redirect.
    fn send_once(&self, url: &Url, extra_header: ExtraHeader) -> Result<Response<Body>> {
        // The URL's credentials are removed, because ureq would send them even where they are not
        // wanted.
        let mut request = self.agent.get(url.without_credentials());
        if let Some((name, value)) = extra_header {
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

    /// Sends one GET request to a registry. If the registry asks for authentication, this answers
    /// that one challenge and sends the request again.
    fn send_to_registry(
        &mut self,
        url: &Url,
        extra_header: ExtraHeader,
        repository: &str,
    ) -> Result<Response<Body>> {
        let sends_authorization = self.authorization.override_for(url).is_some();
        let mut response = self.send_once(url, extra_header)?;
        // Some registries answer an expired token with 400 or 403, and send a challenge only to a
        // request that has no token.
        if sends_authorization && matches!(response.status().as_u16(), 400 | 403) {
            *self.authorization.override_for(url) = None;
            response = self.send_once(url, extra_header)?;
        }
        if response.status() != 401 {
            return Ok(response);
        }
        let header = match (
            Challenge::of(&response, repository),
            self.authorization.login_for(url),
        ) {
            (_, Ok(Login::Bearer(header))) | (None, Ok(Login::Basic(header))) => Some(header),
            (Some(Ok(challenge)), _) => self.fetch_token(url, &challenge)?,
            (Some(Err(error)), _) => fail!(SourceUnavailable, "the token server of {url}: {error}"),
            (None, _) => None,
        };
        if header.is_none() {
            return Ok(response);
        }
        *self.authorization.override_for(url) = header;
        self.send_once(url, extra_header)
    }

    /// Fetches a token from the server that `challenge` names, and returns it as the value of an
    /// `Authorization` header. Returns `None` if that server refuses the login, or refuses a
    /// request that has none.
    fn fetch_token(&mut self, registry: &Url, challenge: &Challenge) -> Result<Option<String>> {
        let (realm, mut server) = (&challenge.realm, self.clone());
        (server.url, server.is_registry, server.is_blob) = (challenge.token_url()?, false, false);
        let limit = Some(server.start_document_deadline().left());
        let login = self.authorization.login_for_token(registry, realm);
        self.login_hint = login.as_ref().err().cloned();
        let mut send_with = |header| {
            server.authorization = Authorization::for_token_server(realm, header);
            server.send(None)
        };
        let response = match login {
            Ok(Login::RefreshToken(token)) => {
                let post = self
                    .agent
                    .post(realm.uri())
                    .config()
                    .timeout_global(limit)
                    .build();
                let post = post.content_type("application/x-www-form-urlencoded");
                let sent = post.send(challenge.refresh_form(&token).as_bytes());
                sent.map_err(|error| super::unreachable(realm, error, Reason::DownloadFailed))?
            }
            Ok(Login::Basic(header)) => send_with(Some(header))?,
            _ => send_with(None)?,
        };
        if matches!(response.status().as_u16(), 400 | 401 | 403) {
            return Ok(None);
        }
        match challenge::bearer_header_from(&server.read_body(response)?) {
            None => fail!(SourceUnavailable, "{realm} sent no token"),
            header => Ok(header),
        }
    }
}

/// Returns the name of the repository, if `url` is that of a registry's manifest or blob. The name
/// is read from each URL anew, because a registry may redirect to another registry.
fn repository_in(url: &Url) -> Option<&str> {
    let (folder, _) = url.uri().path().strip_prefix("/v2/")?.rsplit_once('/')?;
    folder
        .strip_suffix("/manifests")
        .or(folder.strip_suffix("/blobs"))
}

/// Checks for mistakes in the download settings and the proxy variables that would make downloads
/// fail. It sends no request.
pub fn check_settings(settings: &config::DownloadSettings) -> Result<()> {
    for scheme in ["http", "https"] {
        let url: Url = format!("{scheme}://server.invalid").parse()?;
        proxy::from_environment(&url, ProxyRules::Curl)?;
        Web::new(url, settings)?;
    }
    Ok(())
}

/// Returns the trimmed value of a response header, or `None` if it is missing, empty or not ASCII.
pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?.trim();
    (!value.is_empty()).then_some(value)
}

/// Returns how long a response with a transient status asks the client to wait. If `Retry-After` is
/// a date, it is compared with the server's own `Date`, because the board's clock may be wrong.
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
