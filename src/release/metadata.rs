//! The metadata that describes an image in a few lines of `KEY=VALUE` text.

use std::fmt;

use anyhow::{Context, Result};

use super::{Digest, Parts, PublicKey, Signature, Version};

/// The description of an image: its version, board, size and digest, and any signatures over those
/// four. A packed image carries its metadata inside it.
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
    pub signatures: Vec<Signature>,
    /// The public keys with which `pack` has signed. They only tell a person who has signed, and no
    /// board trusts them.
    pub signers: Vec<PublicKey>,
}

impl ImageMetadata {
    /// Parses the text of the metadata. Unknown lines are ignored, because old boards read new
    /// images.
    pub fn parse(text: &str) -> Result<Self> {
        let values = |key: &'static str| {
            let lines = text.lines();
            lines.filter_map(move |line| line.strip_prefix(key)?.strip_prefix('='))
        };
        let value = |key| {
            values(key)
                .next()
                .with_context(|| format!("it has no {key}"))
        };
        Ok(Self {
            version: value("version")?.parse()?,
            compatible: Some(value("compatible")?.into()).filter(|name: &String| !name.is_empty()),
            size: value("size")?.parse()?,
            digest: value("sha256")?.parse()?,
            parts: value("parts").map_or(Ok(Parts::default()), str::parse)?,
            // A damaged signature does not spoil the others.
            signatures: values("signature").flat_map(str::parse).collect(),
            signers: values("signer").flat_map(str::parse).collect(),
        })
    }

    /// Returns the metadata of an image of one part that nobody has signed.
    pub fn unsigned(
        version: Version,
        compatible: Option<String>,
        size: u64,
        digest: Digest,
    ) -> Self {
        Self {
            version,
            compatible,
            size,
            digest,
            parts: Parts::default(),
            signatures: Vec::new(),
            signers: Vec::new(),
        }
    }

    /// Returns the one of these `keys` that has made `signature` for this image.
    pub fn signer_of(&self, signature: &Signature, keys: &[PublicKey]) -> Option<PublicKey> {
        let statement = self.statement();
        let mut keys = keys.iter().copied();
        keys.find(|key| key.has_signed(&statement, signature))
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
        for signature in &self.signatures {
            writeln!(f, "signature={signature}")?;
        }
        let mut signers = self.signers.iter();
        signers.try_for_each(|key| writeln!(f, "signer={key}"))
    }
}
