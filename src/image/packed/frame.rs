//! Decompresses one frame of a packed image.

use anyhow::Result;
use zstd::bulk::Decompressor;

use crate::fault::fail;
use crate::release::Digest;

/// Decompresses `frame` into `raw`, and fails unless it fills `raw` exactly. `number` is the
/// frame's number in the image.
pub fn decompress(
    zstd: &mut Decompressor,
    number: usize,
    frame: &[u8],
    raw: &mut [u8],
) -> Result<()> {
    if zstd.decompress_to_buffer(frame, raw).ok() != Some(raw.len()) {
        fail!(
            CorruptImage,
            symptom = (number, Digest::of(frame)),
            "frame {number} of the packed image does not decompress to the size that its index says"
        );
    }
    Ok(())
}
