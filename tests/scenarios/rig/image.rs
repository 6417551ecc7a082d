//! Test images, and the OSUpgrades that ask for them.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// A raw test image. Its first line is its os-release. The rest is pseudo-random filler, which
/// depends only on the version and the size.
#[derive(Clone)]
pub struct Image {
    pub version: String,
    pub bytes: Vec<u8>,
}

impl Image {
    /// Returns a healthy image of about 1.5 MB.
    pub fn new(version: &str) -> Self {
        Self::sized(version, 1_500_003)
    }

    /// Returns an image that boots, but on which the rig's health hook fails.
    pub fn unhealthy(version: &str) -> Self {
        let mut image = Self::new(version);
        image.bytes[64..70].copy_from_slice(b"\nsick\n");
        image
    }

    /// Returns an image whose kernel panics. A member of a fleet boots it again and again, until
    /// U-Boot falls back.
    pub fn dead(version: &str) -> Self {
        let mut image = Self::new(version);
        image.bytes[64..70].copy_from_slice(b"\ndead\n");
        image
    }

    /// Returns whether `start` is the beginning of an image made by [`Self::dead`].
    pub fn is_dead(start: &[u8]) -> bool {
        start[64..].starts_with(b"\ndead\n")
    }

    /// Marks the image, so that a board which boots it runs the released binary in place of the
    /// binary under test.
    pub fn released(mut self) -> Self {
        self.bytes[80..88].copy_from_slice(b"released");
        self
    }

    /// Returns whether `start` is the beginning of an image marked by [`Self::released`].
    pub fn is_released(start: &[u8]) -> bool {
        start[80..].starts_with(b"released")
    }

    /// Returns a healthy image of `size` bytes.
    pub fn sized(version: &str, size: usize) -> Self {
        let mut bytes = format!("IMAGE_VERSION={version}\n").into_bytes();
        let mut noise = fastrand::Rng::with_seed(u64::from(crc32fast::hash(&bytes)) + size as u64);
        // Each byte has six random bits, so the image compresses a little. No byte of the filler is
        // a line break.
        let each_byte = |byte| u128::from_ne_bytes([byte; 16]);
        let (kept, added) = (each_byte(0x3f), each_byte(0x40));
        while bytes.len() < size {
            bytes.extend_from_slice(&(noise.u128(..) & kept | added).to_ne_bytes());
        }
        bytes.truncate(size);
        // slotup refuses an image that is all text, so one byte is made zero.
        if let Some(byte) = bytes.get_mut(100) {
            *byte = 0;
        }
        let version = version.into();
        Self { version, bytes }
    }

    /// Returns the raw image that has this image as its root, and `part` as its part `boot`. It is
    /// built as docs/images.md describes it.
    pub fn with_boot_part(&self, part: &[u8]) -> Self {
        let mut bytes = format!("slotup-parts 1\nboot:{}", part.len()).into_bytes();
        bytes.resize(1 << 20, b'\n');
        bytes.extend(part);
        bytes.resize(bytes.len().next_multiple_of(1 << 20), 0);
        bytes.extend(&self.bytes);
        let version = self.version.clone();
        Self { version, bytes }
    }

    pub fn sha256(&self) -> String {
        Sha256::digest(&self.bytes)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    pub fn zstd(&self) -> Vec<u8> {
        zstd::bulk::compress(&self.bytes, 3).unwrap()
    }

    /// Returns a catalog entry that lists this image at `url`.
    pub fn entry(&self, url: &str) -> Value {
        json!({"version": self.version, "url": url, "checksum": format!("sha256:{}", self.sha256())})
    }
}

/// Returns an OSUpgrade named `december`. Its inline catalog lists these `entries`, and it asks for
/// the version of the last one. The canary does not soak, which would take ten minutes.
pub fn upgrade(entries: &[Value]) -> Value {
    json!({
        "apiVersion": "monok8s.io/v1alpha1",
        "kind": "OSUpgrade",
        "metadata": {"name": "december"},
        "spec": {
            "version": entries.last().unwrap()["version"],
            "catalog": {"inline": json!({"images": entries}).to_string()},
            "soak": {"canary": "0s"},
        },
    })
}
