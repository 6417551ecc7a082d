//! Requests to the apiserver, and what each kind of failure means.
//!
//! | Answer | Here |
//! |---|---|
//! | 401 | the kubeconfig is read again, and the request repeated once |
//! | 429 | repeated once after `Retry-After`, then passing |
//! | 404, 409, 410 | the caller reads and decides again; else passing |
//! | 403, 5xx, none | passing, as they occur while the apiserver starts |
//! | 3xx, 400, 422 | final: the same request would fail the same way |

use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::{Agent, Body};

use super::kubeconfig::Credentials;
use crate::fault::{Because, Reason, fail};
use crate::net::{self, USER_AGENT, Url};
use crate::text::{self, or_default};
use crate::wait::{self, Deadline};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A watch may be silent throughout, so only its end shows a dead connection.
const WATCH_SECONDS: Range<u64> = 180..300;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);
const MAX_BODY: u64 = 16 << 20;
const PAGE_SIZE: usize = 20;
const MAX_PAGES: usize = 1000;

pub struct Client {
    kubeconfig: PathBuf,
    configured_name: Option<String>,
    host_name: String,
    /// No request lasts beyond this.
    deadline: Deadline,
    /// Dropped after a failure, so that rotated credentials are picked up.
    connection: Mutex<Option<Arc<Connection>>>,
}

struct Connection {
    agent: Agent,
    server: Url,
    token: Option<String>,
    node_name: Option<String>,
}

/// Any answer from the apiserver, successful or not.
pub struct Answer {
    pub status: StatusCode,
    request: String,
    retry_after: Option<Duration>,
    body: Vec<u8>,
}

impl Client {
    /// Reads nothing yet: the kubeconfig may appear later.
    pub fn new(kubeconfig: PathBuf, configured_name: Option<String>, host_name: String) -> Self {
        Self {
            kubeconfig,
            configured_name,
            host_name,
            deadline: Deadline::after(Duration::MAX),
            connection: Mutex::new(None),
        }
    }

    /// The same identity, for work that must not outlast `deadline`.
    pub fn until(&self, deadline: Deadline) -> Self {
        let (name, host) = (self.configured_name.clone(), self.host_name.clone());
        Self {
            deadline,
            ..Self::new(self.kubeconfig.clone(), name, host)
        }
    }

    pub fn has_kubeconfig(&self) -> bool {
        self.kubeconfig.exists()
    }

    /// The kubeconfig, and the files that it refers to.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        let referred = Credentials::load(&self.kubeconfig).map(|credentials| credentials.files);
        [vec![self.kubeconfig.clone()], referred.unwrap_or_default()].concat()
    }

    pub fn node_name(&self) -> Result<String> {
        let name = self
            .configured_name
            .clone()
            .or(self.connect()?.node_name.clone());
        let name = name.unwrap_or_else(|| self.host_name.clone());
        crate::config::check_object_name(&name)
            .context("set cluster.nodeName")
            .because(Reason::InvalidConfig)?;
        Ok(name)
    }

    pub fn get(&self, path: &str) -> Result<Answer> {
        self.request(Method::GET, path, None)
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Answer> {
        self.request(Method::POST, path, Some(object))
    }

    pub fn patch(&self, path: &str, merge_patch: &Value) -> Result<Answer> {
        self.request(Method::PATCH, path, Some(merge_patch))
    }

    /// Deletes the object with this UID, and no successor of the same name.
    pub fn delete(&self, path: &str, uid: &str) -> Result<()> {
        let options = json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": 0});
        let answer = self.request(Method::DELETE, path, Some(&options))?;
        match answer.status {
            StatusCode::NOT_FOUND => Ok(()),
            _ => answer.json::<Value>().map(drop),
        }
    }

    /// For a request whose 429 is an answer, not a sign of overload.
    pub fn create_once(&self, path: &str, object: &Value) -> Result<Answer> {
        self.send(&Method::POST, path, Some(object))
    }

    /// The events after `version`, a line each, for a few minutes.
    pub fn watch(&self, path: &str, version: &str) -> Result<impl Read + use<>> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let query = format!(
            "watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            escape(version)
        );
        let (path, limit) = (
            with_query(path, &query),
            Duration::from_secs(seconds) + REQUEST_TIMEOUT,
        );
        let response = self.connect()?.call(&Method::GET, &path, None, limit)?;
        if !response.status().is_success() {
            fail!(
                ApiserverUnavailable,
                "apiserver answers {} to a watch",
                response.status()
            );
        }
        Ok(response.into_body().into_reader())
    }

    pub fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        Ok(self.list_with_version(path)?.0)
    }

    /// Every item, page by page. A list that expires midway (410) fails for
    /// a passing reason, and the caller's next attempt starts it afresh.
    pub fn list_with_version<T: DeserializeOwned>(&self, path: &str) -> Result<(Vec<T>, String)> {
        #[derive(Deserialize)]
        #[serde(bound = "T: DeserializeOwned")]
        struct Page<T> {
            #[serde(default, deserialize_with = "or_default")]
            items: Vec<T>,
            #[serde(default)]
            metadata: Cursor,
        }
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Cursor {
            #[serde(default, deserialize_with = "or_default")]
            resource_version: String,
            #[serde(default, deserialize_with = "or_default")]
            r#continue: String,
        }

        let mut items = Vec::new();
        let mut cursor = String::new();
        for _ in 0..MAX_PAGES {
            let page: Page<T> = self
                .get(&with_query(path, &format!("limit={PAGE_SIZE}{cursor}")))?
                .json()?;
            items.extend(page.items);
            if page.metadata.r#continue.is_empty() {
                return Ok((items, page.metadata.resource_version));
            }
            cursor = format!("&continue={}", escape(&page.metadata.r#continue));
        }
        fail!(
            ApiserverUnavailable,
            "the list {path} has over {MAX_PAGES} pages"
        )
    }

    fn request(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Answer> {
        let answer = self.send(&method, path, body)?;
        match answer.status {
            StatusCode::UNAUTHORIZED => {}
            StatusCode::TOO_MANY_REQUESTS => {
                let pause = answer.retry_after.unwrap_or(Duration::from_secs(1));
                wait::sleep(pause.min(LONGEST_RETRY_AFTER))?;
            }
            _ => return Ok(answer),
        }
        self.send(&method, path, body)
    }

    fn send(&self, method: &Method, path: &str, body: Option<&Value>) -> Result<Answer> {
        let limit = REQUEST_TIMEOUT.min(self.deadline.left());
        let answer = self.connect()?.send(method, path, body, limit);
        if !answer
            .as_ref()
            .is_ok_and(|answer| answer.status != StatusCode::UNAUTHORIZED)
        {
            *self
                .connection
                .lock()
                .unwrap_or_else(PoisonError::into_inner) = None;
        }
        answer
    }

    fn connect(&self) -> Result<Arc<Connection>> {
        let mut cached = self
            .connection
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(connection) = &*cached {
            return Ok(connection.clone());
        }
        let connection = Connection::new(Credentials::load(&self.kubeconfig)?);
        Ok(cached.insert(Arc::new(connection)).clone())
    }
}

fn with_query(path: &str, query: &str) -> String {
    format!(
        "{path}{}{query}",
        if path.contains('?') { '&' } else { '?' }
    )
}

fn escape(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

impl Connection {
    fn new(credentials: Credentials) -> Self {
        let config = Agent::config_builder()
            .tls_config(credentials.tls)
            // Not the environment's proxy: credentials go to the apiserver alone.
            .proxy(credentials.proxy)
            // A redirect would turn a PATCH into a GET that looks like success.
            .max_redirects(0)
            .user_agent(USER_AGENT)
            .accept("application/json")
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(REQUEST_TIMEOUT))
            // A resident process keeps several connections open.
            .input_buffer_size(32 << 10)
            .output_buffer_size(32 << 10);
        Self {
            agent: config.build().new_agent(),
            server: credentials.server,
            token: credentials.token,
            node_name: credentials.node_name,
        }
    }

    fn call(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
        limit: Duration,
    ) -> Result<Response<Body>> {
        let base = self.server.uri().to_string();
        let uri = format!("{}{path}", base.trim_end_matches('/'));
        let mut request = Request::builder().method(method).uri(uri);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let kind = match *method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = body.map(Value::to_string).unwrap_or_default();
        let request = request.header("Content-Type", kind).body(body)?;
        let request = self
            .agent
            .configure_request(request)
            .timeout_global(Some(limit));
        self.agent
            .run(request.build())
            .map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, error: ureq::Error) -> anyhow::Error {
        net::unreachable(&self.server, error, Reason::ApiserverUnavailable).context("apiserver")
    }

    fn send(
        &self,
        method: &Method,
        path: &str,
        body: Option<&Value>,
        limit: Duration,
    ) -> Result<Answer> {
        let mut response = self.call(method, path, body, limit)?;
        let seconds = net::header(&response, "Retry-After").and_then(|value| value.parse().ok());
        let body = response
            .body_mut()
            .with_config()
            .limit(MAX_BODY)
            .read_to_vec();
        Ok(Answer {
            status: response.status(),
            request: format!("{method} {}", path.split('?').next().unwrap_or(path)),
            retry_after: seconds.map(Duration::from_secs),
            body: body.map_err(|error| match error {
                ureq::Error::BodyExceedsLimit(_) => {
                    Reason::ApiserverUnavailable.error("the apiserver's answer is over 16 MiB")
                }
                error => self.unreachable(error),
            })?,
        })
    }
}

impl Answer {
    /// The object in a successful answer.
    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        if !self.status.is_success() {
            return Err(self.into_error());
        }
        serde_json::from_slice(&self.body).with_context(|| {
            format!(
                "cannot understand the apiserver's answer to {}",
                self.request
            )
        })
    }

    /// From a Status object, or the plain text of an overloaded server or a proxy.
    pub fn message(&self) -> String {
        let status: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let plain = String::from_utf8_lossy(&self.body);
        let message = status["message"].as_str().unwrap_or(&plain);
        let budget = status["details"]["causes"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|cause| cause["reason"] == "DisruptionBudget");
        let budget = budget.and_then(|cause| cause["message"].as_str());
        text::excerpt(budget.unwrap_or(message), 300)
    }

    fn into_error(self) -> anyhow::Error {
        let message = self.message();
        let code = self.status.as_u16();
        let hint = match code {
            403 | 404 if self.request.contains(super::API_VERSION) => {
                " (was `slotup manifests | kubectl apply -f -` run?)"
            }
            300..400 => " (redirects are not followed)",
            _ => "",
        };
        let reason = match code {
            401 | 403 | 404 | 408..=410 | 429 | 500.. => Reason::ApiserverUnavailable,
            _ => Reason::Error,
        };
        reason.error(format!(
            "apiserver answers {} to {}: {message}{hint}",
            self.status, self.request
        ))
    }
}
