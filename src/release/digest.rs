//! SHA-256 digests, whole and shortened.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::text::deserialize_from_str;

/// A SHA-256 digest. It is parsed from hex in upper or lower case, with or without `sha256:`, and
/// is displayed as lower-case hex without that prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    /// Returns the first 16 bytes, which are enough for a UUID.
    #[cfg(feature = "workstation")]
    pub fn first_half(self) -> [u8; 16] {
        std::array::from_fn(|index| self.0[index])
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hasher.finalize().into())
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        let hex = lower.strip_prefix("sha256:").unwrap_or(&lower);
        ensure!(
            hex.len() == 64 && hex.bytes().all(|b| b.is_ascii_hexdigit()),
            "{text:?} is not a SHA-256 digest of 64 hex digits"
        );
        let mut bytes = [0; 32];
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = u64::from_str_radix(&hex[16 * index..][..16], 16)?.to_be_bytes();
        }
        Ok(Self(bytes))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut words = self.0.as_chunks().0.iter();
        words.try_for_each(|&word| write!(f, "{:016x}", u64::from_be_bytes(word)))
    }
}

deserialize_from_str!(Digest);

/// The first 32 bits of a text's SHA-256 digest. It is stored in place of the text, and is enough
/// to notice that the text has changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(u32);

impl Tag {
    pub fn of(text: &str) -> Self {
        let [a, b, c, d, ..] = Digest::of(text).0;
        Self(u32::from_be_bytes([a, b, c, d]))
    }
}

impl FromStr for Tag {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u32::from_str_radix(text, 16).map(Self)
    }
}

deserialize_from_str!(Tag);

impl Serialize for Tag {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}
