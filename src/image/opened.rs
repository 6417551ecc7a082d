//! An image of which just enough has been read to tell whether it is packed.

use std::time::Duration;

use anyhow::Result;

use super::packed::Header;
use super::{Observer, Progress};
use crate::release::Label;
use crate::source::{CancelOnDrop, Location, Source};
use crate::{config, wait};

pub struct Opened {
    pub(super) location: Location,
    pub(super) source: Box<dyn Source>,
    /// What has been read from `source`.
    pub(super) head: Vec<u8>,
    pub(super) header: Option<Header>,
    pub(super) cancel: CancelOnDrop,
}

impl Opened {
    /// `patience` bounds the wait for a server that is down from the start.
    pub fn new(
        location: &Location,
        settings: &config::Download,
        patience: Duration,
        observer: Observer,
    ) -> Result<Self> {
        let cancel = CancelOnDrop::default();
        let (place, settings, cancelled) = (location.clone(), settings.clone(), cancel.0.clone());
        let open = move || {
            let mut source = place.open(&settings, patience, cancelled)?;
            Ok((read_head(&mut *source)?, source))
        };
        let (head, source) = wait::on_thread(open, || observer(Progress::WAITING))?;
        Ok(Self {
            location: location.clone(),
            header: Header::parse(&head[..Header::extent(&head).min(head.len())]),
            source,
            head,
            cancel,
        })
    }

    /// What a packed image says of itself.
    pub fn label(&self) -> Option<&Label> {
        self.header.as_ref().map(|header| &header.label)
    }
}

/// Asks for no more than a header, which may show that little else is needed.
fn read_head(source: &mut dyn Source) -> Result<Vec<u8>> {
    let (mut head, mut buffer) = (Vec::new(), [0; Header::LONGEST]);
    while head.len() < Header::extent(&head).max(Header::SHORTEST) {
        match source.read(head.len() as u64..Header::LONGEST as u64, &mut buffer)? {
            0 => break,
            count => head.extend(&buffer[..count]),
        }
    }
    Ok(head)
}
