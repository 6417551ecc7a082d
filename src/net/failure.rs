//! Turns a failed request into an error that has a message and a [`Reason`].

use std::time::SystemTime;

use rustls::CertificateError::*;
use ureq::http::StatusCode;

use super::Url;
use super::dialer::ProxyError;
use crate::fault::{Cause, Reason};
use crate::text;

const ADVICE_TO_LIST: &str = "list the certificate itself in download.caFile or the kubeconfig";

/// Returns the error for a request to `url` that got no response.
///
/// The error has the given `reason`, with two exceptions. A failure that already has a reason keeps
/// it. A certificate that is not valid yet gives [`Reason::ClockWrong`], because a board without a
/// battery starts in 1970.
pub fn unreachable(url: &Url, error: ureq::Error, reason: Reason) -> anyhow::Error {
    let (mut peer, mut error) = (url.to_string(), &error);
    if let ureq::Error::Other(other) = error {
        if let Some(cause) = other.downcast_ref::<Cause>() {
            return cause.clone().into();
        }
        if let Some(ProxyError(proxy, cause)) = other.downcast_ref() {
            (peer, error) = (format!("{url} through the proxy {proxy}"), cause);
        }
    }
    let ureq::Error::Io(cause) = error else {
        return reason.error(format!("cannot reach {peer}: {error}"));
    };
    let clock = text::timestamp(SystemTime::now());
    let problem = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(problem)) => problem,
        _ => return reason.error(format!("cannot reach {peer}: {cause}")),
    };
    let subject = format!("the certificate of {peer}");
    match problem {
        NotValidYet | NotValidYetContext { .. } => Reason::ClockWrong.error(format!(
            "{subject} is not valid yet by this board's clock, which says {clock}; set the clock"
        )),
        Expired | ExpiredContext { .. } => reason.error(format!(
            "{subject} has expired by this board's clock, which says {clock}"
        )),
        UnknownIssuer => reason.error(format!(
            "{subject} is not signed by a trusted CA; {ADVICE_TO_LIST}, or list the CA that \
             issued it, which must not have expired"
        )),
        NotValidForNameContext { presented, .. } if presented.is_empty() => reason.error(format!(
            "{subject} has no subjectAltName; issue it again with one, or {ADVICE_TO_LIST}"
        )),
        NotValidForName => reason.error(format!("{subject} is for another name")),
        InvalidPurpose | InvalidPurposeContext { .. } => reason.error(format!(
            "{subject} is not for a server; issue it again with the extended key usage serverAuth"
        )),
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => reason.error(format!(
            "{subject} is signed in a way that slotup cannot check; use RSA, P-256 or P-384, \
             with SHA-256 or SHA-384"
        )),
        Other(why) => match why.0.downcast_ref() {
            Some(webpki::Error::UnsupportedCertVersion) => reason.error(format!(
                "{subject} is of X.509 version 1, and so has no subjectAltName; issue it again \
                 with one, or {ADVICE_TO_LIST}"
            )),
            Some(webpki::Error::CaUsedAsEndEntity) => reason.error(format!(
                "{subject} is not signed by a trusted CA, or calls itself a CA; \
                 {ADVICE_TO_LIST}, or have it issued with CA:FALSE"
            )),
            _ => reason.error(format!("{subject} is refused: {why}")),
        },
        _ => reason.error(format!("{subject} is refused: {problem}")),
    }
}

/// Returns the error for a response with an unwanted status, which quotes the server's
/// `explanation`. The error is transient if the server has timed out, is overloaded or has failed,
/// or if the proxy asks for a login.
pub fn status_error(url: &Url, status: StatusCode, explanation: Option<String>) -> anyhow::Error {
    let quoted = explanation.map(|words| format!(" ({words})"));
    let message = format!("{url} answers {status}{}", quoted.unwrap_or_default());
    match status.as_u16() {
        407 => Reason::DownloadFailed.error(format!(
            "the proxy for {url} answers {status}; put its login in the proxy variable, as \
             http://USER:PASSWORD@HOST:PORT"
        )),
        408 | 429 | 500.. => Reason::DownloadFailed.error(message),
        _ => Reason::SourceUnavailable.error(message),
    }
}
