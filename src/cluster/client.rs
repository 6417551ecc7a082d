//! Requests to the apiserver, and what each kind of failure means.
//!
//! | Answer | Here |
//! |---|---|
//! | 401 | the kubeconfig is read again, and the request repeated once |
//! | 429 | repeated once after `Retry-After`, then passing |
//! | 404, 409, 410 | the caller reads and decides again; else passing |
//! | 403, 5xx, none | passing, as they occur while the apiserver starts |
//! | 3xx, 400, 422 | final: the same request would fail the same way |

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Method, Request, StatusCode};

use super::kubeconfig::Credentials;
use crate::fault::{Because, Reason, fail};
use crate::net::{self, USER_AGENT, Url};
use crate::text::{self, or_default};
use crate::wait;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);
const MAX_BODY: u64 = 16 << 20;
const PAGE_SIZE: usize = 20;
const MAX_PAGES: usize = 1000;

pub struct Client {
    kubeconfig: PathBuf,
    configured_name: Option<String>,
    host_name: String,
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
            connection: Mutex::new(None),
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
        super::check_name(&name)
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

    /// Every item, page by page. A list that expires midway (410) fails for
    /// a passing reason, and the caller's next attempt starts it afresh.
    pub fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        #[serde(bound = "T: DeserializeOwned")]
        struct Page<T> {
            #[serde(default, deserialize_with = "or_default")]
            items: Vec<T>,
            #[serde(default)]
            metadata: Cursor,
        }
        #[derive(Default, Deserialize)]
        struct Cursor {
            #[serde(default, deserialize_with = "or_default")]
            r#continue: String,
        }

        let mut items = Vec::new();
        let mut cursor = String::new();
        for _ in 0..MAX_PAGES {
            let page: Page<T> = self
                .get(&format!("{path}?limit={PAGE_SIZE}{cursor}"))?
                .json()?;
            items.extend(page.items);
            if page.metadata.r#continue.is_empty() {
                return Ok(items);
            }
            let token = percent_encoding::utf8_percent_encode(
                &page.metadata.r#continue,
                percent_encoding::NON_ALPHANUMERIC,
            );
            cursor = format!("&continue={token}");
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
        let answer = self.connect()?.send(method, path, body);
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
            .timeout_global(Some(REQUEST_TIMEOUT));
        Self {
            agent: config.build().new_agent(),
            server: credentials.server,
            token: credentials.token,
            node_name: credentials.node_name,
        }
    }

    fn send(&self, method: &Method, path: &str, body: Option<&Value>) -> Result<Answer> {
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
        let response = match body {
            Some(body) => self.agent.run(
                request
                    .header("Content-Type", kind)
                    .body(body.to_string())?,
            ),
            None => self.agent.run(request.body(())?),
        };
        let unreachable = |error| {
            net::unreachable(&self.server, error, Reason::ApiserverUnavailable).context("apiserver")
        };
        let mut response = response.map_err(unreachable)?;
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
            body: body.map_err(unreachable)?,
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

    fn into_error(self) -> anyhow::Error {
        // A Status object, or plain text from an overloaded server or a proxy.
        let status: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let plain = String::from_utf8_lossy(&self.body);
        let message = text::excerpt(status["message"].as_str().unwrap_or(&plain), 300);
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
