//! Putting an image into a slot, for `run` and `install` alike. All that can
//! be refused is refused before the slot is touched.

use std::cell::Cell;
use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::board::Board;
use super::record::{Record, Requester, Why};
use super::state::State;
use crate::fault::{Reason, fail};
use crate::host::hooks::Point;
use crate::host::priority::Lowered;
use crate::image::packed::Slots;
use crate::image::{self, Expected, Location, Observer, Opened, Progress, Stream, Verified};
use crate::slot::{Device, Slot};

/// How long a `run` may take to give the slot up.
const HANDOVER: Duration = Duration::from_secs(20);

pub struct Job {
    pub slot: Slot,
    pub source: Location,
    pub request: Record,
    /// For a server that is down from the start.
    pub patience: Duration,
    /// The source, if its label was needed already: a pipe opens only once.
    pub opened: Cell<Option<Opened>>,
}

/// A verified slot that no other process can write or mount meanwhile.
pub struct Staged {
    pub image: Verified,
    _claim: Device,
}

impl Job {
    pub fn expected(&self) -> Expected {
        Expected {
            digest: self.request.digest,
            size: self.request.size,
        }
    }

    /// The checks that change nothing and need no network.
    pub fn check(&self, board: &Board) -> Result<()> {
        refuse_if_keys(board)?;
        board.check_environment()?;
        board.check_apart(self.slot)?;
        self.expected()
            .check_fits(&Device::open(board.layout.device(self.slot)?)?)
    }

    /// Claims the slot, and waits for the image's first bytes.
    pub fn start(&self, board: &Board, observer: Observer) -> Result<(Device, Stream)> {
        let device = Device::claim(board.layout.device(self.slot)?, HANDOVER)?;
        self.expected().check_fits(&device)?;
        let slots = Slots {
            spare: device.path().into(),
            other: board.layout.device(self.slot.other()).ok().map(Into::into),
        };
        let stream = self.open(board, &device, Some(slots), observer)?;
        Ok((device, stream))
    }

    fn open(
        &self,
        board: &Board,
        device: &Device,
        slots: Option<Slots>,
        observer: Observer,
    ) -> Result<Stream> {
        let opened = match self.opened.take() {
            Some(opened) => opened,
            None => Opened::new(
                &self.source,
                &board.config.download,
                self.patience,
                observer,
            )?,
        };
        if let Some(label) = opened.label() {
            if let Some((its, ours)) = label
                .compatible
                .as_ref()
                .zip(board.config.compatible.as_ref())
                && its != ours
            {
                fail!(
                    IncompatibleImage,
                    "the image is for the board {its:?}, and this is {ours:?}"
                );
            }
            self.expected().check_label(label, device)?;
        }
        let mut stream = Stream::new(opened, slots, observer)?;
        self.expected().check_start(&mut stream, device)?;
        Ok(stream)
    }

    /// A wrong index condemns no image: only the whole file can.
    pub fn write(
        &self,
        board: &Board,
        device: &Device,
        stream: Stream,
        observer: Observer,
    ) -> Result<Verified> {
        let (name, slot, source) = (self.request.name(), self.slot, &self.source);
        info!("writing {name} to slot {slot} from {source}");
        let (expected, limit, is_assembled) = (
            self.expected(),
            board.config.write_limit,
            stream.is_assembled,
        );
        match image::copy(stream, device, expected, limit, observer) {
            Err(error) if is_assembled && Reason::of(&error).condemns() => {
                warn!("{error:#}; the index may be wrong, so fetching the whole file");
                let stream = self.open(board, device, None, observer)?;
                image::copy(stream, device, expected, limit, observer)
            }
            copied => copied,
        }
    }

    /// Nobody sits waiting for what `run` does.
    fn give_way(&self) -> Option<Lowered> {
        (self.request.by != Some(Requester::Console)).then(Lowered::new)
    }

    /// `admit` has the last word before the slot is marked `writing`.
    pub fn stage(
        &self,
        board: &Board,
        admit: impl FnOnce(&State) -> Result<()>,
        observer: Observer,
    ) -> Result<Staged> {
        let slot = self.slot;
        self.check(board)?;
        board.run_hooks(Point::PreInstall, slot, Some(&self.request), &mut || {
            observer(Progress::WAITING)
        })?;
        let _priority = self.give_way();
        let (device, stream) = self.start(board, observer)?;

        board.change(|state| admit(state).and_then(|()| state.begin_write(slot, &self.request)))?;
        let copied = self.write(board, &device, stream, observer);
        if let Some(why) = copied
            .as_ref()
            .err()
            .and_then(|e| Why::condemning(Reason::of(e)))
        {
            board.change(|state| state.condemn(slot, why))?;
        }
        let image = copied?;
        board.change(|state| state.stage(slot, &image))?;
        Ok(Staged {
            image,
            _claim: device,
        })
    }

    /// Reads a slot that an earlier process staged. If it has changed since,
    /// it is no longer staged.
    pub fn reread(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        let slot = self.slot;
        self.check(board)?;
        let device = Device::claim(board.layout.device(slot)?, HANDOVER)?;
        let _priority = self.give_way();
        let size = board.observe()?.records[slot]
            .as_ref()
            .and_then(|record| record.size);
        let image = match self.request.digest.zip(size) {
            Some((digest, size)) => image::verify(&device, digest, size, observer)?,
            None => None,
        };
        if image.is_none() {
            warn!("slot {slot} has changed since it was staged");
            board.change(|state| state.unstage(slot))?;
        }
        Ok(image.map(|image| Staged {
            image,
            _claim: device,
        }))
    }
}

/// Whoever puts a key there expects unsigned images to be refused.
pub fn refuse_if_keys(board: &Board) -> Result<()> {
    let keys = board
        .host
        .path_or(board.config.keys.as_deref(), "/etc/slotup/keys");
    let entries = match fs::read_dir(&keys) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot list {}", keys.display()))?,
    };
    if entries
        .flatten()
        .any(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
    {
        fail!(
            InvalidConfig,
            "{} holds keys, but this slotup cannot check signatures, so it installs nothing",
            keys.display()
        );
    }
    Ok(())
}
