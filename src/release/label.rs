//! What an image is, in a few lines of text.

use std::fmt;

use anyhow::{Context, Result};

use super::{Digest, Signature, Version};

#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub version: Version,
    /// The board that it is for; `None` is any.
    pub compatible: Option<String>,
    /// Of the raw image, as is the digest.
    pub size: u64,
    pub digest: Digest,
    pub signature: Option<Signature>,
}

impl Label {
    /// Unknown lines are ignored, because old boards read new images.
    pub fn parse(text: &str) -> Result<Self> {
        let value = |key: &str| {
            let mut lines = text.lines();
            let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
            value.with_context(|| format!("it has no {key}"))
        };
        Ok(Self {
            version: value("version")?.parse()?,
            compatible: Some(value("compatible")?.into()).filter(|name: &String| !name.is_empty()),
            size: value("size")?.parse()?,
            digest: value("sha256")?.parse()?,
            signature: value("signature").ok().map(str::parse).transpose()?,
        })
    }

    /// The bytes that are signed.
    pub fn statement(&self) -> String {
        format!("slotup-image 1\n{}", self.lines(&self.version.canonical()))
    }

    fn lines(&self, version: &str) -> String {
        let (size, digest) = (self.size, self.digest);
        let board = self.compatible.as_deref().unwrap_or_default();
        format!("version={version}\ncompatible={board}\nsize={size}\nsha256={digest}\n")
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.lines(&self.version.to_string()))?;
        self.signature
            .map_or(Ok(()), |signature| writeln!(f, "signature={signature}"))
    }
}
