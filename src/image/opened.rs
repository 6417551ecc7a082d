//! An image of which just enough has been read to tell whether it is packed.

use anyhow::Result;
use log::warn;

use super::packed::Header;
use super::{Observer, Progress};
use crate::fault::fail;
use crate::release::{Digest, ImageLabel};
use crate::source::{Attempt, Authenticity, Location, Source};
use crate::wait::{self, Backoff};
use crate::{config, text};

/// Enough for any magic number, a zstd frame header, and to tell a web page.
const SHORTEST_HEAD: usize = 512;

/// A portal or a proxy may answer just one request in the server's place.
const TRIES_AFTER_A_PAGE: usize = 2;

/// How an image's bytes are taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// They are decompressed if need be, and refused if they cannot boot.
    Detected,
    /// `--raw`
    Raw,
}

impl Format {
    pub fn raw_if(is_raw: bool) -> Self {
        if is_raw { Self::Raw } else { Self::Detected }
    }
}

pub struct Opened {
    pub(super) location: Location,
    pub(super) format: Format,
    pub(super) source: Box<dyn Source>,
    /// What has been read from `source`.
    pub(super) head: Vec<u8>,
    pub(super) header: Option<Header>,
    /// The whole file is fetched, and has to have this digest.
    pub file_digest: Option<Digest>,
    settings: config::DownloadSettings,
    attempt: Attempt,
}

impl Opened {
    pub fn new(
        location: &Location,
        format: Format,
        settings: &config::DownloadSettings,
        attempt: Attempt,
        observer: Observer,
    ) -> Result<Self> {
        let (place, copy) = (location.clone(), settings.clone());
        let open = move || {
            let (mut attempt, mut backoff) = (attempt, Backoff::new());
            let mut tries = TRIES_AFTER_A_PAGE * usize::from(place.is_remote());
            loop {
                let mut source = place.open(&copy, attempt)?;
                let head = read_head(&mut *source)?;
                match tries {
                    _ if format == Format::Raw || !text::is_web_page(&head) => {
                        return Ok((head, source));
                    }
                    0 => fail!(SourceUnavailable, "{place} is a web page, not an image"),
                    _ => warn!("{place} sent a web page; trying again"),
                }
                (tries, attempt) = (tries - 1, attempt.again());
                wait::sleep(backoff.next_pause())?;
            }
        };
        let (head, source) = wait::on_thread(open, || observer(Progress::WAITING))?;
        let header = || Header::parse(&head[..Header::extent(&head).min(head.len())]);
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

    pub fn has_ranges(&self) -> bool {
        self.source.reopen_for_parts().is_some()
    }

    pub fn authenticity(&self) -> Authenticity {
        self.source.authenticity()
    }

    /// The board that a packed image is for. It counts even if the rest of the header is of a
    /// later format.
    pub fn board_name(&self) -> Option<String> {
        Header::board_in(&self.head).filter(|_| self.is_meant_as_packed())
    }

    /// Whether the file begins as a packed image does, even if its header cannot be read.
    pub fn is_meant_as_packed(&self) -> bool {
        self.format == Format::Detected && Header::text_in(&self.head).is_some()
    }

    /// What a packed image says of itself.
    pub fn label(&self) -> Option<&ImageLabel> {
        self.header.as_ref().map(|header| &header.label)
    }
}

/// Asks for no more than a header, which may show that little else is needed.
fn read_head(source: &mut dyn Source) -> Result<Vec<u8>> {
    let (mut head, mut buffer) = (Vec::new(), [0; Header::LONGEST]);
    while head.len() < Header::extent(&head).max(SHORTEST_HEAD) {
        match source.read(head.len() as u64..Header::LONGEST as u64, &mut buffer)? {
            0 => break,
            count => head.extend(&buffer[..count]),
        }
    }
    Ok(head)
}
