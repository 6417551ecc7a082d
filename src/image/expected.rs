//! Checks an image's size and checksum, as early as each can be known.

use std::path::Path;

use anyhow::Result;

use super::Stream;
use super::stream::SizeHint;
use crate::fault::fail;
use crate::release::{Digest, ImageMetadata};
use crate::slot::SlotDevice;

/// The checksum and the size that the raw image has to have, as far as the catalog, the command
/// line or the image's metadata has declared them.
#[derive(Clone, Copy, Default)]
pub struct ExpectedImage {
    pub digest: Option<Digest>,
    pub size: Option<u64>,
}

impl ExpectedImage {
    /// Checks that the slot can hold an image of the declared size.
    pub fn check_fits(self, device: &SlotDevice) -> Result<()> {
        check_capacity(self.size.unwrap_or(0), device)
    }

    /// Checks that a packed image's metadata has the expected checksum and size, and that the slot
    /// can hold that size.
    pub fn check_metadata(self, metadata: &ImageMetadata, device: &SlotDevice) -> Result<()> {
        self.check_digest(metadata)?;
        check_capacity(
            self.compare(SizeHint::Exactly(metadata.size), None)?,
            device,
        )
    }

    /// Checks that a packed image's metadata has the expected checksum.
    pub fn check_digest(self, metadata: &ImageMetadata) -> Result<()> {
        if let Some(wanted) = self.digest.filter(|&wanted| wanted != metadata.digest) {
            let ImageMetadata {
                version, digest, ..
            } = metadata;
            fail!(
                ChecksumMismatch,
                symptom = (version, digest),
                "checksum mismatch: the file says that it is {version} with the SHA-256 {digest}, \
                 not {wanted}; give the SHA-256 of the raw image, and not the compressed file's"
            );
        }
        Ok(())
    }

    /// Checks all that the stream's first bytes can show, and returns the smallest size that the
    /// image can have. `running` is the device of the slot that the board has booted.
    pub fn check_start(self, stream: &mut Stream, running: Option<&Path>) -> Result<u64> {
        stream.check_first_chunk(self.digest)?;
        stream.check_content(running)?;
        let compressed = stream.compressed().0;
        let least = self.compare(stream.size, compressed)?;
        let inside = stream.filesystem.as_ref().map_or(0, |it| it.size);
        match (stream.size, self.size) {
            (SizeHint::Exactly(size), _) => stream.check_holds_filesystem(size)?,
            (_, Some(size)) if compressed != self.size => stream.check_holds_filesystem(size)?,
            _ => _ = self.compare(SizeHint::AtLeast(inside), compressed)?,
        }
        Ok(least.max(inside))
    }

    /// Checks that `size` agrees with the declared size, and that the slot can hold it.
    pub(super) fn check_size(
        self,
        size: SizeHint,
        stream: &Stream,
        device: &SlotDevice,
    ) -> Result<()> {
        check_capacity(self.compare(size, stream.compressed().0)?, device)
    }

    /// Checks the digest of an image that has been read to its end.
    pub(super) fn check_checksum(
        self,
        size: u64,
        digest: Digest,
        compressed_digest: Option<Digest>,
    ) -> Result<()> {
        match self.digest.filter(|&wanted| wanted != digest) {
            None => Ok(()),
            Some(wanted) if Some(wanted) == compressed_digest => fail!(
                ChecksumMismatch,
                symptom = digest,
                "checksum mismatch: {wanted} is the compressed file's SHA-256; give that of the \
                 raw image, which is {digest}"
            ),
            Some(wanted) => fail!(
                ChecksumMismatch,
                symptom = digest,
                "checksum mismatch: the {size} raw bytes have the SHA-256 {digest}, not {wanted}"
            ),
        }
    }

    /// Checks that the `actual` size agrees with the declared one, and returns the smallest size
    /// that the image can have. `compressed` is the size of the compressed file, which people often
    /// declare by mistake.
    fn compare(self, actual: SizeHint, compressed: Option<u64>) -> Result<u64> {
        let problem = match (actual, self.size) {
            (SizeHint::Exactly(size), Some(declared)) if size < declared => {
                format!("too small: its size is {size} bytes, not {declared}")
            }
            (SizeHint::Exactly(size), Some(declared)) if size > declared => {
                format!("too large: its size is {size} bytes, not {declared}")
            }
            (SizeHint::AtLeast(size), Some(declared)) if size > declared => {
                format!("larger than its declared size of {declared} bytes")
            }
            (SizeHint::Exactly(size) | SizeHint::AtLeast(size), _) => return Ok(size),
        };
        let hint = match self.size == compressed {
            true => "; that is the compressed file's, so give the raw image's size and checksum",
            false => "",
        };
        // How far a stream had got when it passed the declared size is a matter of chance.
        let size = match actual {
            SizeHint::Exactly(size) => Some(size),
            SizeHint::AtLeast(_) => None,
        };
        fail!(SizeMismatch, symptom = size, "the image is {problem}{hint}")
    }
}

/// Checks that the slot can hold an image of `size` bytes, with the parts that it was opened for.
pub fn check_capacity(size: u64, device: &SlotDevice) -> Result<()> {
    let (parts, root) = (device.parts(), device.root());
    for (part, partition) in parts.iter().zip(device.devices()) {
        if part.size > partition.size() {
            fail!(
                ImageTooLarge,
                symptom = part,
                "the image is too large: its part {} has {} bytes, and {} holds {}",
                part.name,
                part.size,
                partition.path().display(),
                partition.size()
            );
        }
    }
    if size > device.size() {
        let what = if parts.is_empty() {
            "its"
        } else {
            "its root's"
        };
        fail!(
            ImageTooLarge,
            symptom = size,
            "the image is too large: {what} size is at least {} bytes, and the slot {} holds {}",
            size - parts.root_offset(),
            root.path().display(),
            root.size()
        );
    }
    Ok(())
}
