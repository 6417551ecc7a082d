//! The metadata that describes an image in a few lines of `KEY=VALUE` text.

use std::fmt;

use anyhow::{Context, Result};

use super::{Digest, Parts, Signature, Version};

/// The description of an image: its version, board, size and digest, and optionally a signature
/// over those four. A packed image carries its metadata inside it.
#[derive(Clone, Debug, PartialEq)]
pub struct ImageMetadata {
    pub version: Version,
    /// The name of the board that the image is for, or `None` if it is for any board.
    pub compatible: Option<String>,
    /// The size of the raw image, in bytes.
    pub size: u64,
    /// The SHA-256 digest of the raw image.
    pub digest: Digest,
    /// The parts besides the root. The raw image begins with the same table, so the digest and the
    /// signature cover it.
    pub parts: Parts,
    pub signature: Option<Signature>,
}

impl ImageMetadata {
    /// Parses the text of the metadata. Unknown lines are ignored, because old boards read new
    /// images.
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
            parts: value("parts").map_or(Ok(Parts::default()), str::parse)?,
            signature: value("signature").ok().map(str::parse).transpose()?,
        })
    }

    /// Returns the text that a signature of this metadata is made over.
    pub fn statement(&self) -> String {
        format!("slotup-image 1\n{}", self.lines(&self.version.canonical()))
    }

    fn lines(&self, version: &str) -> String {
        let (size, digest) = (self.size, self.digest);
        let board = self.compatible.as_deref().unwrap_or_default();
        format!("version={version}\ncompatible={board}\nsize={size}\nsha256={digest}\n")
    }
}

impl fmt::Display for ImageMetadata {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.lines(&self.version.to_string()))?;
        if !self.parts.is_empty() {
            writeln!(f, "parts={}", self.parts)?;
        }
        self.signature
            .map_or(Ok(()), |signature| writeln!(f, "signature={signature}"))
    }
}
