//! HTTP basic authentication.

use base64::prelude::{BASE64_STANDARD, Engine};

/// Returns the value of an `Authorization` header for credentials of the form `USER:PASSWORD`.
pub fn basic(credentials: impl AsRef<[u8]>) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}
