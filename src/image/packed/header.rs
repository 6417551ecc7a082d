//! The start of a packed image: the skippable frame's header, and the label.

use std::ops::Range;

use anyhow::{Context, Result};
use log::warn;

use crate::release::ImageLabel;

pub const MAGIC: [u8; 4] = 0x184d_2a5b_u32.to_le_bytes();
pub const NAME: &str = "slotup-packed ";
pub const FORMAT: &str = "1";

pub struct Header {
    pub label: ImageLabel,
    /// Where the index is in the file. The first frame follows it.
    pub index: Range<u64>,
}

impl Header {
    /// The magic number and the frame's length.
    const SHORTEST: usize = 8;
    pub const LONGEST: usize = 4096;

    /// How many bytes of a file that begins with `start` to give [`Self::parse`].
    pub fn extent(start: &[u8]) -> usize {
        frame_end(start).map_or(0, |end| end.min(Self::LONGEST as u64) as usize)
    }

    /// `None` also for a header that cannot be understood: the file is still a valid .zst.
    pub fn parse(head: &[u8]) -> Option<Self> {
        let end = frame_end(head)?;
        let rest = Self::text_in(head)?;
        let understood = split(rest).and_then(|(text, length)| {
            let start = (Self::SHORTEST + NAME.len() + length) as u64;
            Ok(Self {
                label: ImageLabel::parse(text)?,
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

    pub fn board_in(head: &[u8]) -> Option<String> {
        let text = String::from_utf8_lossy(Self::text_in(head)?);
        let mut lines = text.split('\n').take_while(|line| !line.is_empty());
        let name = lines.find_map(|line| line.strip_prefix("compatible="))?;
        (!name.is_empty()).then(|| name.into())
    }
}

fn frame_end(start: &[u8]) -> Option<u64> {
    let length = start.strip_prefix(&MAGIC)?.first_chunk()?;
    Some(Header::SHORTEST as u64 + u64::from(u32::from_le_bytes(*length)))
}

/// The label's lines, and the length up to the end of the empty line after them.
fn split(bytes: &[u8]) -> Result<(&str, usize)> {
    let end = bytes.windows(2).position(|pair| pair == b"\n\n");
    let end = end.context("it has no end")?;
    let text = std::str::from_utf8(&bytes[..end])?;
    let label = text
        .split_once('\n')
        .filter(|(format, _)| *format == FORMAT);
    Ok((label.context("it is of a newer format")?.1, end + 2))
}
