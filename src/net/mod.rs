//! HTTP, proxies and TLS, for both downloads and the apiserver client.
//!
//! [`Web`] is the client for downloads. It and the apiserver client each open their connections
//! with a [`Dialer`], which chooses the proxy and adds TLS.

mod authorization;
mod basic_auth;
mod challenge;
mod dialer;
mod failure;
mod logins;
mod pauses;
pub mod proxy;
pub mod registry;
mod response;
mod tcp;
mod tls;
mod transport;
mod trickle;
mod trust;
mod url;
mod validators;
mod web;

pub use self::authorization::logins;
pub use self::basic_auth::basic;
pub use self::dialer::Dialer;
pub use self::failure::unreachable;
pub use self::proxy::ProxyRules;
pub use self::response::{content_encoding, header};
pub use self::tls::{Identity, Tls, certificates};
pub use self::trickle::{minimum_bytes, trickle_window};
pub use self::trust::Roots;
pub use self::url::Url;
pub use self::validators::Validators;
pub use self::web::{Web, check_settings};
