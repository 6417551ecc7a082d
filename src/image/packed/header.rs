//! Parses the start of a packed image: the header of the skippable frame, and the metadata.

use std::ops::Range;

use anyhow::{Context, Result};
use log::warn;

use crate::release::ImageMetadata;

/// The magic number of the skippable zstd frame with which a packed image begins.
pub const MAGIC: [u8; 4] = 0x184d_2a5b_u32.to_le_bytes();
/// The text with which the content of the skippable frame begins.
pub const NAME: &str = "slotup-packed ";
/// The version of the format, which follows [`NAME`].
pub const FORMAT: &str = "1";
/// The version of the format for an image of several parts. A slotup that knows only [`FORMAT`]
/// would write such an image to one partition, unless it found the header of a newer format.
pub const FORMAT_WITH_PARTS: &str = "2";

/// The header of a packed image, which says what the image is and where its index lies.
pub struct PackedHeader {
    pub metadata: ImageMetadata,
    /// The range of the file that holds the index. The first frame follows it.
    pub index: Range<u64>,
}

impl PackedHeader {
    /// The length of the magic number and of the field that gives the frame's length.
    const SHORTEST: usize = 8;
    /// A header has to end within this many bytes of the file.
    pub const LONGEST: usize = 4096;

    /// Returns how many bytes [`Self::parse`] needs of a file that begins with `start`.
    pub fn extent(start: &[u8]) -> usize {
        frame_end(start).map_or(0, |end| end.min(Self::LONGEST as u64) as usize)
    }

    /// Parses the first bytes of a file, and returns `None` if the file is not a packed image. It
    /// also returns `None`, with a warning, if it cannot understand the header, because the file is
    /// then still a valid .zst.
    pub fn parse(head: &[u8]) -> Option<Self> {
        let end = frame_end(head)?;
        let rest = Self::text_in(head)?;
        let understood = split(rest).and_then(|(text, length)| {
            let start = (Self::SHORTEST + NAME.len() + length) as u64;
            Ok(Self {
                metadata: ImageMetadata::parse(text)?,
                index: start..end.max(start),
            })
        });
        understood
            .inspect_err(|error| warn!("ignoring the packed image's header: {error:#}"))
            .ok()
    }

    /// Returns what follows the format's name, if `head` begins as a packed image does.
    pub fn text_in(head: &[u8]) -> Option<&[u8]> {
        frame_end(head)?;
        head[Self::SHORTEST..].strip_prefix(NAME.as_bytes())
    }

    /// Returns the board's name in the header's `compatible=` line, whatever the format's version.
    pub fn board_in(head: &[u8]) -> Option<String> {
        let text = String::from_utf8_lossy(Self::text_in(head)?);
        let mut lines = text.split('\n').take_while(|line| !line.is_empty());
        let name = lines.find_map(|line| line.strip_prefix("compatible="))?;
        (!name.is_empty()).then(|| name.into())
    }
}

/// Returns the offset at which the skippable frame ends, if `start` begins with [`MAGIC`].
fn frame_end(start: &[u8]) -> Option<u64> {
    let length = start.strip_prefix(&MAGIC)?.first_chunk()?;
    Some(PackedHeader::SHORTEST as u64 + u64::from(u32::from_le_bytes(*length)))
}

/// Checks the format's version at the start of `bytes`. Returns the lines of the metadata, and the
/// number of bytes up to the end of the empty line that follows them.
fn split(bytes: &[u8]) -> Result<(&str, usize)> {
    let end = bytes.windows(2).position(|pair| pair == b"\n\n");
    let end = end.context("it lacks the empty line that ends it")?;
    let text = std::str::from_utf8(&bytes[..end])?;
    let metadata = text
        .split_once('\n')
        .filter(|(format, _)| [FORMAT, FORMAT_WITH_PARTS].contains(format));
    Ok((metadata.context("it is of a newer format")?.1, end + 2))
}
