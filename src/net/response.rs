//! Reads the headers of a response, and the bodies that are small enough to be read whole.

use std::io::Read;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;
use ureq::Body;
use ureq::http::Response;

use crate::fault::{Because, Reason};
use crate::text;

/// The most bytes that are read of a refusal's body.
const LONGEST_ERROR_BODY: u64 = 16 << 10;

/// The most characters of a server's explanation that a message quotes.
const LONGEST_EXPLANATION: usize = 300;

/// Returns the trimmed value of a response header, or `None` if it is missing, empty or not ASCII.
pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = response.headers().get(name)?.to_str().ok()?.trim();
    (!value.is_empty()).then_some(value)
}

/// Returns the time in a response header, or `None` if the header is missing or is not a date.
pub fn date(response: &Response<Body>, name: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(header(response, name)?).ok()
}

/// Returns the `Content-Encoding` in lower case, or `None` if the body is not encoded.
pub fn content_encoding(response: &Response<Body>) -> Option<String> {
    let encoding = header(response, "Content-Encoding")?.to_ascii_lowercase();
    (encoding != "identity").then_some(encoding)
}

/// Returns how long a response with a transient status asks the client to wait. If `Retry-After` is
/// a date, it is compared with the server's own `Date`, because the board's clock may be wrong.
pub fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let is_transient = matches!(response.status().as_u16(), 408 | 429 | 500..);
    let value = header(response, "Retry-After").filter(|_| is_transient)?;
    let seconds = value.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| {
        let now = date(response, "Date").unwrap_or_else(SystemTime::now);
        date(response, "Retry-After")?.duration_since(now).ok()
    })
}

/// Reads the body of a document, and undoes `Content-Encoding: gzip`. The limit on a document's
/// size applies both before and after that.
pub fn read_document(response: Response<Body>) -> Result<Vec<u8>> {
    let encoding = content_encoding(&response);
    let bytes = text::read_raw(response.into_body().into_reader());
    let bytes = bytes.because(Reason::DownloadFailed)?;
    let decode = || match encoding.as_deref() {
        None => Ok(bytes),
        Some("gzip" | "x-gzip") => text::read_raw(MultiGzDecoder::new(&bytes[..]))
            .context("it arrives with Content-Encoding: gzip"),
        Some(other) => bail!(
            "it arrives with Content-Encoding: {other}; make the server or proxy send the file as \
             it is"
        ),
    };
    decode().because(Reason::SourceUnavailable)
}

/// Returns what a registry says in the `errors` of a refusal's body, as one short line in which
/// the `secrets` are masked. Returns `None` if the body is anything else.
pub fn explanation(response: Response<Body>, secrets: &[String]) -> Option<String> {
    let body = response.into_body().into_reader().take(LONGEST_ERROR_BODY);
    let body = text::json_value(&text::read_raw(body).ok()?).ok()?;
    let errors = body["errors"].as_array()?.iter().map(|error| {
        let parts = ["code", "message", "detail"].map(|key| error[key].as_str());
        let parts = parts.into_iter().flatten().filter(|it| !it.is_empty());
        parts.collect::<Vec<_>>().join(": ")
    });
    let mut words = errors.collect::<Vec<_>>().join("; ");
    for secret in secrets {
        words = words.replace(secret, "***");
    }
    Some(text::excerpt(&words, LONGEST_EXPLANATION)).filter(|it| !it.is_empty())
}
