//! Sends one HTTP request to the apiserver, and reads the answer.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{HeaderValue, Method, Response, StatusCode};
use ureq::{Agent, Body};

use super::credentials::Credentials;
use crate::fault::Reason;
use crate::net::{self, Dialer, ProxyRules, Url};
use crate::text;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY: u64 = 16 << 20;

/// The HTTP connections to one apiserver, and the credentials that go with each request.
pub struct ApiConnection {
    agent: Agent,
    server: Url,
    headers: Vec<(&'static str, HeaderValue)>,
    /// The Node's name, if the client certificate gives one.
    pub node_name: Option<String>,
}

/// One request to the apiserver.
pub struct Request<'a> {
    pub method: Method,
    /// The path on the server, with the query.
    pub path: &'a str,
    pub body: Option<&'a Value>,
    /// The value of the `Accept` header.
    pub accept: &'a str,
    /// The longest time for which one read waits for data, if that time is limited.
    pub silence: Option<Duration>,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, path: &'a str, body: Option<&'a Value>) -> Self {
        Self {
            method,
            path,
            body,
            accept: "application/json",
            silence: None,
        }
    }
}

/// An answer from the apiserver, whether or not it reports success.
pub struct Answer {
    pub status: StatusCode,
    /// The method and the path of the request, for messages.
    request: String,
    pub(super) retry_after: Option<Duration>,
    /// The time by the apiserver's clock, from the `Date` header.
    pub(super) date: Option<SystemTime>,
    body: Vec<u8>,
}

impl ApiConnection {
    pub fn new(credentials: Credentials) -> Self {
        let dialer = Dialer::new(ProxyRules::Kubectl, credentials.tls, credentials.proxy);
        let config = Agent::config_builder()
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(REQUEST_TIMEOUT))
            // The buffers are small, because `run --watch` keeps several connections open.
            .input_buffer_size(32 << 10)
            .output_buffer_size(32 << 10);
        Self {
            agent: dialer.into_agent(config),
            server: credentials.server,
            headers: credentials.headers,
            node_name: credentials.node_name,
        }
    }

    /// Sends `request`, and returns the response with its body still unread. The whole exchange has
    /// to end within `limit`.
    pub fn start(&self, request: &Request, limit: Duration) -> Result<Response<Body>> {
        let base = self.server.uri().to_string();
        let uri = format!("{}{}", base.trim_end_matches('/'), request.path);
        let mut builder = ureq::http::Request::builder()
            .method(&request.method)
            .uri(uri)
            .header("Accept", request.accept);
        for (name, value) in &self.headers {
            builder = builder.header(*name, value);
        }
        let content_type = match request.method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = request.body.map(Value::to_string).unwrap_or_default();
        let built = builder.header("Content-Type", content_type).body(body)?;
        let configured = self
            .agent
            .configure_request(built)
            .timeout_per_read(request.silence)
            .timeout_global(Some(limit));
        self.agent
            .run(configured.build())
            .map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, error: ureq::Error) -> anyhow::Error {
        net::unreachable(&self.server, error, Reason::ApiserverUnavailable).context("apiserver")
    }

    /// Sends `request`, and reads the whole answer within `limit`. An HTTP error status is returned
    /// as an answer, and not as an error.
    pub fn send(&self, request: &Request, limit: Duration) -> Result<Answer> {
        let mut response = self.start(request, limit)?;
        let seconds = net::header(&response, "Retry-After").and_then(|value| value.parse().ok());
        let date =
            net::header(&response, "Date").and_then(|date| httpdate::parse_http_date(date).ok());
        let body = response
            .body_mut()
            .with_config()
            .limit(MAX_BODY)
            .read_to_vec();
        Ok(Answer {
            status: response.status(),
            request: format!(
                "{} {}",
                request.method,
                request.path.split('?').next().unwrap_or_default()
            ),
            date,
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
    /// Returns the object in a successful answer. Any other answer becomes an error.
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

    /// Returns the object in a successful answer, or `None` if someone else has created or changed
    /// the object first. Any other answer becomes an error.
    pub fn unless_conflict<T: DeserializeOwned>(self) -> Result<Option<T>> {
        (self.status != StatusCode::CONFLICT)
            .then(|| self.json())
            .transpose()
    }

    /// Returns the explanation in a failed answer. It comes from the answer's Status object, or is
    /// the plain text that an overloaded server or a proxy has sent. If a disruption budget is the
    /// cause, the message about that budget is returned.
    pub fn message(&self) -> String {
        let status = text::json_value(&self.body).unwrap_or_default();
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
            403 | 404 if self.request.contains(crate::release::API_VERSION) => {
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
