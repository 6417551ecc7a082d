//! An image of which just enough has been read to tell whether it is packed.

use std::time::Duration;

use anyhow::Result;

use super::packed::Header;
use super::source::{Input, Interest};
use super::{Observer, Progress};
use crate::release::Label;
use crate::source::Location;
use crate::{config, wait};

pub struct Opened {
    pub(super) location: Location,
    pub(super) input: Input,
    /// What has been read from `input`.
    pub(super) head: Vec<u8>,
    pub(super) header: Option<Header>,
    pub(super) interest: Interest,
}

impl Opened {
    /// `patience` bounds the wait for a server that is down from the start.
    pub fn new(
        location: &Location,
        settings: &config::Download,
        patience: Duration,
        observer: Observer,
    ) -> Result<Self> {
        let interest = Interest::default();
        let (place, settings, transfer) = (location.clone(), settings.clone(), interest.0.clone());
        let open = move || {
            let mut input = Input::open(&place, &settings, patience, transfer)?;
            let mut head = Vec::new();
            input.read_up_to(Header::SHORTEST, &mut head)?;
            input.read_up_to(Header::extent(&head), &mut head)?;
            Ok((input, head))
        };
        let (input, head) = wait::on_thread(open, || observer(Progress::WAITING))?;
        Ok(Self {
            location: location.clone(),
            header: Header::parse(&head),
            input,
            head,
            interest,
        })
    }

    /// What a packed image says of itself.
    pub fn label(&self) -> Option<&Label> {
        self.header.as_ref().map(|header| &header.label)
    }
}
