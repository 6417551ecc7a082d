//! HTTP and TLS, as both downloads and the apiserver client need them.

pub mod tls;
mod url;
mod web;

use std::time::SystemTime;

use rustls::CertificateError;

pub use url::Url;
pub use web::{Web, header, refusal};

use crate::fault::Reason;
use crate::text;

pub const USER_AGENT: &str = concat!("slotup/", env!("CARGO_PKG_VERSION"));

/// Says why `peer` could not be reached; a certificate's dates get special
/// care, because a board without a battery starts in 1970.
pub fn unreachable(peer: &Url, error: ureq::Error, reason: Reason) -> anyhow::Error {
    let tls = match &error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    let now = text::timestamp(SystemTime::now());
    use CertificateError::*;
    match (tls, &error) {
        (Some(rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. })), _) => {
            Reason::ClockWrong.error(format!(
                "the certificate of {peer} is not valid yet by this board's clock, which says \
                 {now}; set the clock"
            ))
        }
        (Some(rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. })), _) => reason
            .error(format!(
                "the certificate of {peer} has expired by this board's clock, which says {now}"
            )),
        (Some(rustls::Error::InvalidCertificate(UnknownIssuer)), _) => reason.error(format!(
            "the certificate of {peer} is not signed by a trusted CA"
        )),
        (_, ureq::Error::Io(cause)) => reason.error(format!("cannot reach {peer}: {cause}")),
        // These quote the whole URL, query and all.
        (_, ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_)) => reason.error(format!(
            "{peer} redirects to a URL that is malformed or less secure"
        )),
        _ => reason.error(format!("cannot reach {peer}: {error}")),
    }
}
