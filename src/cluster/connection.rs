//! One HTTP exchange with the apiserver, and its answer.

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

pub struct Connection {
    agent: Agent,
    server: Url,
    headers: Vec<(&'static str, HeaderValue)>,
    pub node_name: Option<String>,
}

pub struct Request<'a> {
    pub method: Method,
    pub path: &'a str,
    pub body: Option<&'a Value>,
    pub accept: &'a str,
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

/// Any answer from the apiserver, successful or not.
pub struct Answer {
    pub status: StatusCode,
    request: String,
    pub(super) retry_after: Option<Duration>,
    /// What the apiserver's clock said.
    pub(super) date: Option<SystemTime>,
    body: Vec<u8>,
}

impl Connection {
    pub fn new(credentials: Credentials) -> Self {
        let dialer = Dialer::new(ProxyRules::Kubectl, credentials.tls, credentials.proxy);
        let config = Agent::config_builder()
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(REQUEST_TIMEOUT))
            // A resident process keeps several connections open.
            .input_buffer_size(32 << 10)
            .output_buffer_size(32 << 10);
        Self {
            agent: dialer.into_agent(config),
            server: credentials.server,
            headers: credentials.headers,
            node_name: credentials.node_name,
        }
    }

    pub fn call(&self, call: &Request, limit: Duration) -> Result<Response<Body>> {
        let base = self.server.uri().to_string();
        let uri = format!("{}{}", base.trim_end_matches('/'), call.path);
        let mut request = ureq::http::Request::builder()
            .method(&call.method)
            .uri(uri)
            .header("Accept", call.accept);
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let kind = match call.method {
            Method::PATCH => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = call.body.map(Value::to_string).unwrap_or_default();
        let request = request.header("Content-Type", kind).body(body)?;
        let request = self
            .agent
            .configure_request(request)
            .timeout_per_read(call.silence)
            .timeout_global(Some(limit));
        self.agent
            .run(request.build())
            .map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, error: ureq::Error) -> anyhow::Error {
        net::unreachable(&self.server, error, Reason::ApiserverUnavailable).context("apiserver")
    }

    pub fn send(&self, call: &Request, limit: Duration) -> Result<Answer> {
        let mut response = self.call(call, limit)?;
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
                call.method,
                call.path.split('?').next().unwrap_or_default()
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

    /// `None` if someone else has created or changed the object first.
    pub fn unless_conflict<T: DeserializeOwned>(self) -> Result<Option<T>> {
        (self.status != StatusCode::CONFLICT)
            .then(|| self.json())
            .transpose()
    }

    /// From a Status object, or the plain text of an overloaded server or a proxy.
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
