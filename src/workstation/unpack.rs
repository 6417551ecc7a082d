//! Unpacks an image into a sparse file, for `pack` and `disk`.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use crate::fault::fail;
use crate::image::packed::index::{BLOCK, is_zero};
use crate::image::{ImageStep, Observer, Stream};
use crate::release::{Digest, ImageMetadata};

/// Writes `bytes` at `offset` of a `file` that has only zeros there so far. Blocks of zeros are
/// left out, so that they stay holes.
pub fn write_sparse(file: &File, bytes: &[u8], mut offset: u64) -> Result<()> {
    let blocks: Vec<_> = bytes.chunks(BLOCK).collect();
    let mut rest = bytes;
    for run in blocks.chunk_by(|one, next| is_zero(one) == is_zero(next)) {
        let piece;
        (piece, rest) = rest.split_at(run.iter().map(|block| block.len()).sum());
        if !is_zero(run[0]) {
            file.write_all_at(piece, offset).context("cannot write")?;
        }
        offset += piece.len() as u64;
    }
    Ok(())
}

/// Passes each chunk of `image` to `store`, with its offset, and returns the image's size. Fails if
/// the image is packed, and is not what its `header` says.
pub fn unpack(
    image: Stream,
    header: Option<&ImageMetadata>,
    observer: Observer,
    mut store: impl FnMut(&[u8], u64) -> Result<()>,
) -> Result<u64> {
    let mut offset = 0;
    let (digest, size) = image.measure(ImageStep::Packing("unpacking"), observer, |chunk| {
        offset += chunk.len() as u64;
        store(chunk, offset - chunk.len() as u64)
    })?;
    header.map_or(Ok(()), |it| check_against_header(it, digest, size))?;
    Ok(size)
}

/// Checks that a packed image, whose raw bytes have this `digest` and `size`, matches its `header`.
pub fn check_against_header(header: &ImageMetadata, digest: Digest, size: u64) -> Result<()> {
    if (header.size, header.digest) != (size, digest) {
        fail!(
            CorruptImage,
            "it is cut short or damaged: it has {size} bytes with the SHA-256 {digest}, and its \
             header says {} with {}",
            header.size,
            header.digest
        );
    }
    Ok(())
}
