//! The HTTP client that downloads images and documents. It never sees cluster credentials.
//!
//! A *document* is a small file that is read whole, such as a catalog, an OSUpgrade, a registry's
//! manifest or a token.

use std::time::Duration;

use anyhow::{Context, Result};
use ureq::http::Response;
use ureq::{Agent, Body};

use super::authorization::Authorization;
use super::challenge::{self, Challenge};
use super::failure::status_error;
use super::logins::Login;
use super::response::{self, header};
use super::{Dialer, ProxyRules, Roots, Tls, Url, Validators, certificates, pauses, proxy};
use crate::fault::{Because, Reason, fail};
use crate::wait::Deadline;
use crate::{config, text};

/// The most redirects that one request follows. curl has the same limit.
const MAX_REDIRECTS: usize = 50;

/// How long fetching a document may take, including all of its redirects. A shorter
/// `download.giveUpAfter` lowers this limit, and a longer `download.stallTimeout` raises it.
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(2 * 60);

const WRONG_CREDENTIALS: &str = "the credentials are wrong, or do not allow reading this URL";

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

/// What a request has besides its URL and its credentials. The default is a plain GET request.
#[derive(Clone, Copy, Default)]
struct Request<'a> {
    is_head: bool,
    /// The name and value of a header to add, which is `Range` or `Accept`.
    header: Option<(&'a str, &'a str)>,
    /// The validators that make the request conditional.
    validators: Option<&'a Validators>,
}

impl Web {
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
        let response = self.send_for_document(Request {
            header: Some(("Accept", types)),
            ..Request::default()
        })?;
        self.read_body(response)
    }

    /// Sends the request of [`Self::fetch`] with the method HEAD.
    pub fn head(&mut self, types: &str) -> Result<Response<Body>> {
        self.send_for_document(Request {
            is_head: true,
            header: Some(("Accept", types)),
            validators: None,
        })
    }

    /// Requests the URL as a document. With `validators`, the server may answer 304.
    pub fn get_if_changed(&mut self, validators: Option<&Validators>) -> Result<Response<Body>> {
        self.send_for_document(Request {
            validators,
            ..Request::default()
        })
    }

    fn send_for_document(&mut self, request: Request) -> Result<Response<Body>> {
        self.start_document_deadline();
        let response = self.send(request);
        self.document_deadline = None;
        response
    }

    /// Starts the time limit for a document unless it is running already, and returns its deadline.
    /// While the limit runs, each request counts as one for a document.
    fn start_document_deadline(&mut self) -> Deadline {
        *self
            .document_deadline
            .get_or_insert(Deadline::after(self.document_timeout))
    }

    /// Reads the whole body of a document. Fails unless the response has the status 200.
    pub fn read_body(&self, response: Response<Body>) -> Result<Vec<u8>> {
        if response.status() != 200 {
            return Err(self.refusal(response));
        }
        response::read_document(response).with_context(|| format!("cannot read {}", self.url))
    }

    /// Returns the error for a response with an unwanted status. If the login may be the cause, the
    /// message says what is wrong with the login.
    pub fn refusal(&self, response: Response<Body>) -> anyhow::Error {
        let status = response.status();
        let error = status_error(&self.url, status, self.explanation(response));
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

    /// Returns the words with which a registry or a token server explains a refusal.
    fn explanation(&self, response: Response<Body>) -> Option<String> {
        let is_json = header(&response, "Content-Type").is_some_and(|it| it.contains("json"));
        let response = Some(response).filter(|_| self.is_registry || is_json)?;
        response::explanation(response, &self.authorization.secrets())
    }

    /// Requests the whole file, or a range of its bytes. A range is a start and an optional end,
    /// and the byte at the end is not included.
    pub fn get(&mut self, range: Option<(u64, Option<u64>)>) -> Result<Response<Body>> {
        let range = range.map(|(start, end)| {
            let last = end.map(|end| (end - 1).to_string()).unwrap_or_default();
            format!("bytes={start}-{last}")
        });
        self.send(Request {
            header: range.as_deref().map(|range| ("Range", range)),
            ..Request::default()
        })
    }

    /// Sends a request for this client's URL, and follows its redirects. Fails while a
    /// `Retry-After` is in force.
    fn send(&mut self, request: Request) -> Result<Response<Body>> {
        pauses::check(&self.url)?;
        let response = self.follow_redirects(request)?;
        let Some(pause) = response::retry_after(&response).filter(|it| !it.is_zero()) else {
            return Ok(response);
        };
        Err(pauses::begin(
            self.url.clone(),
            pause,
            &self.refusal(response),
        ))
    }

    /// Returns how much of the server's `Retry-After` is left, or `None` if the URL may be
    /// requested now.
    pub fn retry_after_left(&self) -> Option<Duration> {
        pauses::left(&self.url)
    }

    fn follow_redirects(&mut self, request: Request) -> Result<Response<Body>> {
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
                    self.send_to_registry(&url, request, repository)?
                }
                _ => self.send_once(&url, request)?,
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

    /// Sends one request with the credentials for `url`, and follows no redirect.
    fn send_once(&self, url: &Url, wanted: Request) -> Result<Response<Body>> {
        // The URL's credentials are removed, because ureq would send them even where they are not
        // wanted.
        let uri = url.without_credentials();
        let mut request = match wanted.is_head {
            true => self.agent.head(&uri),
            false => self.agent.get(&uri),
        };
        if let Some((name, value)) = wanted.header {
            request = request.header(name, value);
        }
        for (name, value) in wanted
            .validators
            .iter()
            .flat_map(|it| it.conditions_for(&uri))
        {
            request = request.header(*name, value);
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

    /// Sends one request to a registry. If the registry asks for authentication, this answers
    /// that one challenge and sends the request again.
    fn send_to_registry(
        &mut self,
        url: &Url,
        request: Request,
        repository: &str,
    ) -> Result<Response<Body>> {
        let sends_authorization = self.authorization.override_for(url).is_some();
        let mut response = self.send_once(url, request)?;
        // Some registries answer an expired token with 400 or 403, and send a challenge only to a
        // request that has no token.
        if sends_authorization && matches!(response.status().as_u16(), 400 | 403) {
            *self.authorization.override_for(url) = None;
            response = self.send_once(url, request)?;
        }
        if response.status() != 401 {
            return Ok(response);
        }
        let challenge = Challenge::of(&response, repository);
        // An `oci://` URL can name any web server. Only the answer shows that it is a registry.
        if challenge.is_some() || header(&response, "Docker-Distribution-Api-Version").is_some() {
            self.authorization.note_registry(url);
            self.login_hint = self.authorization.why_no_login(url);
        }
        let header = match (challenge, self.authorization.login_for(url)) {
            (_, Ok(Login::Bearer(header))) | (None, Ok(Login::Basic(header))) => Some(header),
            (Some(Ok(challenge)), _) => self.fetch_token(url, &challenge)?,
            (Some(Err(error)), _) => fail!(SourceUnavailable, "the token server of {url}: {error}"),
            (None, _) => None,
        };
        if header.is_none() {
            return Ok(response);
        }
        *self.authorization.override_for(url) = header;
        self.send_once(url, request)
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
            server.send(Request::default())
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
            if let Some(words) = self.explanation(response) {
                let hint = self.login_hint.as_deref().unwrap_or(WRONG_CREDENTIALS);
                self.login_hint = Some(format!("its token server refuses ({words}); {hint}"));
            }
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
