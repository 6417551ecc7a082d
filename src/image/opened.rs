//! Opens an image, and reads just enough of it to tell whether it is packed.

use anyhow::Result;
use log::warn;

use super::delta::{DeltaFile, table};
use super::packed::PackedHeader;
use super::packed::index::Index;
use super::{Observer, Progress};
use crate::fault::fail;
use crate::release::{Digest, ImageMetadata};
use crate::source::{Attempt, Authenticity, Location, Source};
use crate::wait::{self, Backoff};
use crate::{config, text};

/// At least this many bytes are read. They are enough for any magic number and for a zstd frame
/// header, and to recognise a web page.
const SHORTEST_HEAD: usize = 512;

/// A server that sends a web page is asked again this many times, because a captive portal or a
/// proxy may have answered just one request in its place.
const RETRIES_AFTER_WEB_PAGE: usize = 2;

/// Whether slotup interprets the bytes of an image, or takes them as they are.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// slotup decompresses the bytes if need be, and refuses them if they cannot boot.
    Detected,
    /// slotup takes the bytes as they are, because `--raw` was given.
    Raw,
}

impl Format {
    pub fn raw_if(is_raw: bool) -> Self {
        if is_raw { Self::Raw } else { Self::Detected }
    }
}

/// An image whose source is open, and of which just enough has been read to tell whether it is
/// packed.
pub struct OpenedImage {
    pub(super) location: Location,
    pub(super) format: Format,
    pub(super) source: Box<dyn Source>,
    /// The bytes that have been read from `source` so far.
    pub(super) head: Vec<u8>,
    /// The header, if this is a packed image of a format that this slotup understands.
    pub(super) header: Option<PackedHeader>,
    /// The digest that the encoded file has to have. If it is set, the whole file is fetched.
    pub file_digest: Option<Digest>,
    settings: config::DownloadSettings,
    attempt: Attempt,
}

impl OpenedImage {
    /// Opens `location` and reads its first bytes. Fails if they are a web page, unless the format
    /// is raw.
    pub fn new(
        location: &Location,
        format: Format,
        settings: &config::DownloadSettings,
        attempt: Attempt,
        observer: Observer,
    ) -> Result<Self> {
        let (own_location, own_settings) = (location.clone(), settings.clone());
        let open = move || {
            let (mut attempt, mut backoff) = (attempt, Backoff::new());
            let mut tries = RETRIES_AFTER_WEB_PAGE * usize::from(own_location.is_remote());
            loop {
                let mut source = own_location.open(&own_settings, attempt)?;
                let head = read_head(&mut *source)?;
                match tries {
                    _ if format == Format::Raw || !text::is_web_page(&head) => {
                        return Ok((head, source));
                    }
                    0 => fail!(
                        SourceUnavailable,
                        "{own_location} is a web page, not an image"
                    ),
                    _ => warn!("{own_location} sent a web page; trying again"),
                }
                (tries, attempt) = (tries - 1, attempt.again());
                wait::sleep(backoff.next_pause())?;
            }
        };
        let (head, source) = wait::on_thread(open, || observer(Progress::WAITING))?;
        let header = || PackedHeader::parse(&head[..PackedHeader::extent(&head).min(head.len())]);
        Ok(Self {
            location: location.clone(),
            header: (format == Format::Detected).then(header).flatten(),
            format,
            source,
            head,
            file_digest: None,
            settings: settings.clone(),
            attempt,
        })
    }

    /// Returns a function that opens another file as this one was opened, on any thread.
    pub(super) fn opener_for(
        &self,
        location: Location,
    ) -> impl FnOnce() -> Result<Box<dyn Source>> + use<> {
        let (settings, attempt) = (self.settings.clone(), self.attempt);
        move || location.open(&settings, attempt)
    }

    /// Whether the image is on a server that has answered a Range request.
    pub fn has_ranges(&self) -> bool {
        self.source.reopen_for_parts().is_some()
    }

    /// Returns how far the bytes that were read are known to be those at the image's location.
    pub fn authenticity(&self) -> Authenticity {
        self.source.authenticity()
    }

    /// Returns the name of the board that a packed image is for, even if the rest of the header is
    /// of a later format.
    pub fn board_name(&self) -> Option<String> {
        PackedHeader::board_in(&self.head).filter(|_| self.is_meant_as_packed())
    }

    /// Whether the file begins as a packed image does, even if its header cannot be read.
    pub fn is_meant_as_packed(&self) -> bool {
        self.format == Format::Detected && PackedHeader::text_in(&self.head).is_some()
    }

    /// Whether the file begins with text, in UTF-8 or after a byte order mark.
    pub fn is_text(&self) -> bool {
        let is_text = |c: char| !c.is_control() || c.is_whitespace();
        text::read(&self.head[..]).is_ok_and(|text| text.chars().all(is_text))
    }

    /// Returns the start of the file as a delta, or `None` if the file is no delta.
    pub fn read_as_delta(&mut self) -> Result<Option<DeltaFile>> {
        let is_delta = self.head.starts_with(table::NAME.as_bytes());
        is_delta
            .then(|| DeltaFile::read(&mut *self.source))
            .transpose()
    }

    /// Returns the index of a packed image, or `None` if the image is not packed or its length is
    /// unknown. Fails if the index does not fit the file, as when the file is cut short.
    pub fn read_index(&mut self) -> Result<Option<Index>> {
        let known = self.header.as_ref().zip(self.source.length());
        let read = |(header, length)| Index::fetch(&mut *self.source, header, length);
        known.map(read).transpose()
    }

    /// Returns what a packed image says about itself, or `None` if the image is not packed.
    pub fn metadata(&self) -> Option<&ImageMetadata> {
        self.header.as_ref().map(|header| &header.metadata)
    }
}

/// Reads the first bytes of `source`. It asks for no more than the longest header, because the
/// header may show that little else is needed.
fn read_head(source: &mut dyn Source) -> Result<Vec<u8>> {
    let (mut head, mut buffer) = (Vec::new(), [0; PackedHeader::LONGEST]);
    while head.len() < PackedHeader::extent(&head).max(SHORTEST_HEAD) {
        match source.read(head.len() as u64..PackedHeader::LONGEST as u64, &mut buffer)? {
            0 => break,
            count => head.extend(&buffer[..count]),
        }
    }
    Ok(head)
}
