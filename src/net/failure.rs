//! Why a request failed, in words and as a reason.

use std::time::SystemTime;

use rustls::CertificateError::*;
use ureq::http::StatusCode;

use super::Url;
use super::dialer::Through;
use crate::fault::{Cause, Reason};
use crate::text;

const LIST_IT: &str = "list the certificate itself in download.caFile or the kubeconfig";

/// A certificate's dates get special care, because a board without a battery
/// starts in 1970.
pub fn unreachable(url: &Url, error: ureq::Error, reason: Reason) -> anyhow::Error {
    let (mut peer, mut error) = (url.to_string(), &error);
    if let ureq::Error::Other(other) = error {
        if let Some(cause) = other.downcast_ref::<Cause>() {
            return cause.clone().into();
        }
        if let Some(Through(proxy, cause)) = other.downcast_ref() {
            (peer, error) = (format!("{url} through the proxy {proxy}"), cause);
        }
    }
    let ureq::Error::Io(cause) = error else {
        return reason.error(format!("cannot reach {peer}: {error}"));
    };
    let clock = text::timestamp(SystemTime::now());
    let flaw = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(flaw)) => flaw,
        _ => return reason.error(format!("cannot reach {peer}: {cause}")),
    };
    let subject = format!("the certificate of {peer}");
    match flaw {
        NotValidYet | NotValidYetContext { .. } => Reason::ClockWrong.error(format!(
            "{subject} is not valid yet by this board's clock, which says {clock}; set the clock"
        )),
        Expired | ExpiredContext { .. } => reason.error(format!(
            "{subject} has expired by this board's clock, which says {clock}"
        )),
        UnknownIssuer => reason.error(format!(
            "{subject} is not signed by a trusted CA; {LIST_IT}, or a CA of it that is in date"
        )),
        NotValidForNameContext { presented, .. } if presented.is_empty() => reason.error(format!(
            "{subject} has no subjectAltName; issue it again with one, or {LIST_IT}"
        )),
        NotValidForName => reason.error(format!("{subject} is for another name")),
        InvalidPurpose | InvalidPurposeContext { .. } => reason.error(format!("{subject} is not for a server")),
        UnsupportedSignatureAlgorithmContext { .. } | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => reason.error(format!(
            "{subject} is signed in a way that slotup cannot check; use RSA, P-256 or P-384, with SHA-256 or SHA-384"
        )),
        Other(why) => match why.0.downcast_ref() {
            Some(webpki::Error::UnsupportedCertVersion) => reason.error(format!(
                "{subject} is of X.509 version 1, and so has no subjectAltName; issue it again with one, or {LIST_IT}"
            )),
            Some(webpki::Error::CaUsedAsEndEntity) => reason.error(format!(
                "{subject} is not signed by a trusted CA, or calls itself a CA; {LIST_IT}, or have it issued with CA:FALSE"
            )),
            _ => reason.error(format!("{subject} is refused: {why}")),
        },
        _ => reason.error(format!("{subject} is refused: {flaw}")),
    }
}

/// The error for an unwanted status; the server's own troubles are passing.
pub fn refusal(url: &Url, status: StatusCode) -> anyhow::Error {
    match status.as_u16() {
        407 => Reason::DownloadFailed.error(format!(
            "the proxy for {url} answers {status}; give it as http://USER:PASSWORD@HOST:PORT"
        )),
        408 | 429 | 500.. => Reason::DownloadFailed.error(format!("{url} answers {status}")),
        _ => Reason::SourceUnavailable.error(format!("{url} answers {status}")),
    }
}
