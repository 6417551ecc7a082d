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
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{Method, StatusCode};

use super::connection::{Answer, Connection, REQUEST_TIMEOUT, Request};
use super::credentials::Credentials;
use super::object::{Listing, Metadata, Object};
use crate::fault::{Because, Reason, fail};
use crate::text::or_default;
use crate::wait::{self, Deadline, locked};

/// A watch may be silent throughout, so only its end shows a dead connection.
const WATCH_SECONDS: Range<u64> = 360..540;
/// How often a silent watch returns, so that it can be given up.
const WATCH_SILENCE: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(10);
const MAX_PAGES: usize = 1000;

#[derive(Clone)]
pub struct Client {
    /// Its files, which are merged.
    kubeconfig: Vec<PathBuf>,
    configured_name: Option<String>,
    host_name: String,
    /// No request lasts beyond this.
    deadline: Deadline,
    /// Dropped after a failure, so that rotated credentials are picked up.
    connection: Arc<Mutex<Option<Arc<Connection>>>>,
    /// The date of the last answer, and when that came.
    clock: Arc<Mutex<Option<(SystemTime, Instant)>>>,
}

impl Client {
    /// Reads nothing yet: the kubeconfig may appear later.
    pub fn new(
        kubeconfig: Vec<PathBuf>,
        configured_name: Option<String>,
        host_name: String,
    ) -> Self {
        Self {
            kubeconfig,
            configured_name,
            host_name,
            deadline: Deadline::after(Duration::MAX),
            connection: Arc::default(),
            clock: Arc::default(),
        }
    }

    /// The same identity, for work that must not outlast `deadline`.
    pub fn until(&self, deadline: Deadline) -> Self {
        Self {
            deadline,
            ..self.clone()
        }
    }

    pub fn has_kubeconfig(&self) -> bool {
        self.kubeconfig.iter().all(|path| path.exists())
    }

    /// The kubeconfig, and the files that it refers to.
    pub fn credential_files(&self) -> Vec<PathBuf> {
        let referred = Credentials::load(&self.kubeconfig).map(|credentials| credentials.files);
        [self.kubeconfig.clone(), referred.unwrap_or_default()].concat()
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

    /// By the apiserver's clock, on which all nodes agree.
    pub fn now(&self) -> SystemTime {
        let last = *locked(&self.clock);
        last.map_or_else(SystemTime::now, |(date, then)| date + then.elapsed())
    }

    pub fn get(&self, path: &str) -> Result<Answer> {
        self.request(&Request::new(Method::GET, path, None))
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Answer> {
        self.request(&Request::new(Method::POST, path, Some(object)))
    }

    pub fn patch(&self, path: &str, merge_patch: &Value) -> Result<Answer> {
        self.request(&Request::new(Method::PATCH, path, Some(merge_patch)))
    }

    /// Deletes the object with this UID, and no successor of the same name.
    pub fn delete(&self, path: &str, uid: &str) -> Result<()> {
        let options = json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": 0});
        let answer = self.request(&Request::new(Method::DELETE, path, Some(&options)))?;
        match answer.status {
            StatusCode::NOT_FOUND => Ok(()),
            _ => answer.json::<Value>().map(drop),
        }
    }

    /// For a request whose 429 is an answer, not a sign of overload.
    pub fn create_once(&self, path: &str, object: &Value) -> Result<Answer> {
        self.send(&Request::new(Method::POST, path, Some(object)))
    }

    /// The events after `version`, a line each, for a few minutes.
    pub fn watch<T: Object>(&self, path: &str, version: &str) -> Result<impl Read + use<T>> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let query = format!(
            "watch=1&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            escape(version)
        );
        let path = with_query(path, &query);
        let call = Request {
            accept: T::ACCEPT,
            silence: Some(WATCH_SILENCE),
            ..Request::new(Method::GET, &path, None)
        };
        let limit = Duration::from_secs(seconds) + REQUEST_TIMEOUT;
        let open = || self.connect()?.call(&call, limit);
        let mut response = open()?;
        // Just after its CRD was applied, a resource refuses watches for a moment.
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            wait::sleep(Duration::from_secs(3))?;
            response = open()?;
        }
        match response.status() {
            status if status.is_success() => Ok(response.into_body().into_reader()),
            status => fail!(
                ApiserverUnavailable,
                "apiserver answers {status} to a watch"
            ),
        }
    }

    /// Every item, page by page. A list that expires midway (410) fails for
    /// a passing reason, and the caller's next attempt starts it afresh.
    pub fn list<T: Object>(&self, path: &str) -> Result<Listing<T>> {
        #[derive(Deserialize)]
        #[serde(bound = "T: Object")]
        struct Page<T> {
            #[serde(default, alias = "rows", deserialize_with = "or_default")]
            items: Vec<T>,
            #[serde(default)]
            metadata: Metadata,
        }

        let mut items = Vec::new();
        let mut cursor = String::new();
        for _ in 0..MAX_PAGES {
            let path = with_query(path, &format!("limit={}{cursor}", T::PAGE_SIZE));
            let call = Request {
                accept: T::ACCEPT,
                ..Request::new(Method::GET, &path, None)
            };
            let page: Page<T> = self.request(&call)?.json()?;
            items.extend(page.items);
            if page.metadata.r#continue.is_empty() {
                let version = page.metadata.resource_version;
                return Ok(Listing { items, version });
            }
            cursor = format!("&continue={}", escape(&page.metadata.r#continue));
        }
        fail!(
            ApiserverUnavailable,
            "the list {path} has over {MAX_PAGES} pages"
        )
    }

    fn request(&self, call: &Request) -> Result<Answer> {
        let answer = self.send(call)?;
        match answer.status {
            StatusCode::UNAUTHORIZED => {}
            StatusCode::TOO_MANY_REQUESTS => {
                let pause = answer.retry_after.unwrap_or(Duration::from_secs(1));
                wait::sleep(pause.min(LONGEST_RETRY_AFTER))?;
            }
            _ => return Ok(answer),
        }
        self.send(call)
    }

    fn send(&self, call: &Request) -> Result<Answer> {
        let limit = REQUEST_TIMEOUT.min(self.deadline.left());
        let answer = self.connect()?.send(call, limit);
        match &answer {
            Ok(answer) if answer.status != StatusCode::UNAUTHORIZED => {
                *locked(&self.clock) = answer.date.map(|date| (date, Instant::now()));
            }
            _ => *locked(&self.connection) = None,
        }
        answer
    }

    fn connect(&self) -> Result<Arc<Connection>> {
        let mut cached = locked(&self.connection);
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

pub(super) fn escape(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}
