//! The signature of an image, and its form as text.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};

/// An Ed25519 signature over the statement of an image's metadata. As text it is base64, which may
/// be wrapped over several lines.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signature(pub [u8; 64]);

impl Signature {
    /// An image has at most this many signatures, so that they fit in its header.
    pub const MOST: usize = 16;
}

impl FromStr for Signature {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
        let bytes = bytes.ok().and_then(|bytes| bytes.try_into().ok());
        bytes
            .map(Self)
            .ok_or_else(|| anyhow!("the signature is not 64 bytes in base64"))
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(self.0))
    }
}
