//! HTTP, proxies and TLS, as both downloads and the apiserver client need them.

mod authorization;
mod challenge;
mod dialer;
mod failure;
mod logins;
pub mod proxy;
pub mod registry;
mod tls;
mod transport;
mod trickle;
mod trust;
mod url;
mod web;

use base64::prelude::{BASE64_STANDARD, Engine};

pub use self::authorization::logins;
pub use self::dialer::Dialer;
pub use self::failure::{refusal, unreachable};
pub use self::tls::{Identity, Tls, certificates};
pub use self::trickle::{least_bytes, trickle_window};
pub use self::trust::Roots;
pub use self::url::Url;
pub use self::web::{Web, check_settings, header};

const USER_AGENT: &str = concat!("slotup/", env!("CARGO_PKG_VERSION"));

/// Whose rules apply where the two differ: curl's to downloads, and kubectl's to the
/// apiserver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyRules {
    Curl,
    Kubectl,
}

/// The value of an `Authorization` header for `USER:PASSWORD`.
pub fn basic(credentials: impl AsRef<[u8]>) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}
