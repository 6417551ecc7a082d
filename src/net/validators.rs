//! The `ETag` and `Last-Modified` of a document, with which a conditional request asks whether the
//! document has changed.

use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::{Body, ResponseExt};

use super::response::{date, header};
use crate::wait::Deadline;

/// How old a file has to be before its validators are trusted. nginx makes its `ETag` of the file's
/// size and time, and FAT keeps times in steps of two seconds. A younger file may therefore be
/// replaced by one with the same validators.
const YOUNGEST_FILE: Duration = Duration::from_secs(2);

/// How long validators are used. A change that keeps a file's size and time, as a reproducible
/// build may make, is noticed after this long.
const LIFETIME: Duration = Duration::from_secs(60 * 60);

/// The validators of one response.
pub struct Validators {
    /// The URL that has sent the response, after all redirects. Another file may have the same
    /// validators, so they are sent only to this URL.
    uri: Uri,
    /// The names and values of the headers that make a request conditional.
    conditions: Vec<(&'static str, String)>,
    expiry: Deadline,
}

impl Validators {
    /// Returns the validators of `response`, or `None` if it has none that can be trusted.
    pub fn of(response: &Response<Body>) -> Option<Self> {
        let mut conditions = Vec::new();
        if let Some((modified, now)) = date(response, "Last-Modified").zip(date(response, "Date")) {
            if now.duration_since(modified).ok()? < YOUNGEST_FILE {
                return None;
            }
            let modified = header(response, "Last-Modified")?;
            conditions.push(("If-Modified-Since", modified.into()));
        }
        conditions.extend(header(response, "ETag").map(|tag| ("If-None-Match", tag.into())));
        (!conditions.is_empty()).then(|| Self {
            uri: response.get_uri().clone(),
            conditions,
            expiry: Deadline::after(LIFETIME),
        })
    }

    /// Returns the headers that make a request for `uri` conditional. There are none if the
    /// validators are another URL's, or have expired.
    pub fn conditions_for(&self, uri: &str) -> &[(&'static str, String)] {
        match self.uri == *uri && !self.expiry.has_passed() {
            true => &self.conditions,
            false => &[],
        }
    }

    /// Whether `response` says that the document with these validators is still current.
    pub fn are_confirmed_by(&self, response: &Response<Body>) -> bool {
        response.status() == 304 && *response.get_uri() == self.uri
    }
}
