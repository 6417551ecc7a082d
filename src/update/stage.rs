//! Putting an image into a slot, for `run` and `install` alike. All that can
//! be refused is refused before the slot is touched.

use std::fs;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::board::Board;
use super::record::{Record, Why};
use super::state::State;
use crate::fault::{Reason, fail};
use crate::host::hooks::Point;
use crate::image::{self, Activity, Expected, Location, Observer, Progress, Stream, Verified};
use crate::slot::{Device, Slot};

/// How long a `run` may take to give the slot up.
const HANDOVER: Duration = Duration::from_secs(20);

pub struct Job {
    pub slot: Slot,
    pub source: Location,
    pub request: Record,
    /// For a server that is down from the start.
    pub patience: Duration,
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
        let mut stream = Stream::open(
            &self.source,
            &board.config.download,
            self.patience,
            observer,
        )?;
        self.expected().check_start(&mut stream, &device)?;
        Ok((device, stream))
    }

    /// `admit` has the last word before the slot is marked `writing`.
    pub fn stage(
        &self,
        board: &Board,
        admit: impl FnOnce(&State) -> Result<()>,
        observer: Observer,
    ) -> Result<Staged> {
        let (slot, config) = (self.slot, &board.config);
        self.check(board)?;
        let waiting = Progress {
            activity: Activity::Downloading,
            bytes: 0,
            fraction: None,
        };
        board.run_hooks(Point::PreInstall, slot, Some(&self.request), &mut || {
            observer(waiting)
        })?;
        let (device, stream) = self.start(board, observer)?;

        board.change(|state| admit(state).and_then(|()| state.begin_write(slot, &self.request)))?;
        info!(
            "writing {} to slot {slot} from {}",
            self.request.name(),
            self.source
        );
        let copied = image::copy(
            stream,
            &device,
            self.expected(),
            config.write_limit,
            observer,
        );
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
