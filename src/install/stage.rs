//! Stages an image in a slot, for `run` and `install` alike. Every check that can be made
//! beforehand is made before the slot is touched.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use log::{info, warn};

use super::refetch::refetch_if_damaged;
use super::trust::Provenance;
use crate::board::Board;
use crate::boot::{Record, Requester, State, Why};
use crate::fault::{Reason, fail};
use crate::host::hooks::HookPoint;
use crate::host::priority::LowPriority;
use crate::image::delta::{self, DeltaOffers};
use crate::image::packed::SlotPaths;
use crate::image::{self, ExpectedImage, Format, Observer, OpenedImage, Stream, Verified};
use crate::release::{Digest, Parts};
use crate::slot::{Device, Slot, SlotDevice};
use crate::source::{Attempt, Location};
use crate::wait;

/// How long to wait for a `run` that is writing the slot to give it up.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);

/// `slotup install` locks the runtime file of this name while it works, and `run` then gives way.
pub const INSTALL_LOCK: &str = "install.lock";

/// One image to stage, and all that is needed to fetch and check it.
pub struct Job {
    /// The slot that the image is written to.
    pub slot: Slot,
    pub source: Location,
    /// The deltas that the catalog lists for the image.
    pub deltas: DeltaOffers,
    /// The slot record that describes the wanted image.
    pub request: Record,
    pub provenance: Provenance,
    /// The digest that the whole file has to have. It is set if only a registry's digest protects
    /// the image's header, and the file is then fetched whole.
    pub file_digest: Option<Digest>,
    pub format: Format,
    pub attempt: Attempt,
    /// The source, if it was opened already to read its metadata. It is kept because a pipe can be
    /// opened only once.
    pub opened: Cell<Option<OpenedImage>>,
    /// Whether the slot may hold the image already. If so, the slot is read before the source is
    /// opened.
    pub may_be_in_slot: bool,
}

/// Which data on the board may be used to make a packed image, besides the frames that are fetched.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    /// A delta is applied to the running slot if one fits. Otherwise blocks are reused.
    Delta,
    /// The blocks that the slots hold are reused.
    Blocks,
    /// The whole file is fetched.
    Nothing,
}

/// A verified slot, which no other process can write or mount for as long as this value exists.
pub struct Staged {
    pub image: Verified,
    claim: SlotDevice,
}

impl Job {
    /// Returns the checksum and the size that the request declares.
    pub fn expected(&self) -> ExpectedImage {
        ExpectedImage {
            digest: self.request.digest,
            size: self.request.size,
        }
    }

    /// Runs the checks of the environment, the slot and the signature. This changes nothing.
    pub fn check(&self, board: &Board, observer: Observer) -> Result<()> {
        board.store.check_fit_for_update()?;
        self.check_slot_and_signature(board, observer)
    }

    /// Checks that the slot is safe to write and large enough, and that the image is trusted and
    /// not too old. This does not need a usable environment.
    pub fn check_slot_and_signature(&self, board: &Board, observer: Observer) -> Result<()> {
        if let Some(version) = &self.request.version {
            board.check_min_version(version)?;
        }
        board.check_no_overlap(self.slot)?;
        let device = Device::open(board.layout.device(self.slot)?)?;
        // Only the image says whether it has further parts, which would give it more room.
        if !board.layout.has_further_parts() {
            self.expected().check_fits(&device.into())?;
        }
        self.provenance.check(board, &self.request, || {
            let opened = self.take_source(board, false, observer)?;
            let metadata = opened.metadata().cloned();
            self.opened.set(Some(opened));
            Ok(metadata)
        })
    }

    /// Returns the source that is open already, or else opens it.
    fn take_source(
        &self,
        board: &Board,
        is_repeat: bool,
        observer: Observer,
    ) -> Result<OpenedImage> {
        let attempt = Attempt {
            is_repeat,
            ..self.attempt
        };
        let settings = &board.config.download;
        let open = || OpenedImage::new(&self.source, self.format, settings, attempt, observer);
        self.opened.take().map_or_else(open, Ok)
    }

    /// Claims the slot, and waits for the image's first bytes and checks them. This writes nothing.
    pub fn start(&self, board: &Board, observer: Observer) -> Result<(SlotDevice, Stream)> {
        let root = Device::claim(board.layout.device(self.slot)?, CLAIM_TIMEOUT)?;
        let stream = refetch_if_damaged(&self.source, |is_repeat| {
            let opened = self.take_source(board, is_repeat, observer)?;
            self.open(board, opened, Reuse::Delta, observer)
        })?;
        let path = board.devices_to_write(self.slot, &stream.parts)?;
        Ok((SlotDevice::claim(root, &path, CLAIM_TIMEOUT)?, stream))
    }

    /// Returns the stream of an opened image, after checking its metadata and its first bytes.
    fn open(
        &self,
        board: &Board,
        mut opened: OpenedImage,
        reuse: Reuse,
        observer: Observer,
    ) -> Result<Stream> {
        opened.file_digest = self.file_digest;
        let declared = opened.metadata().map(|it| it.parts.clone());
        let slots = SlotPaths {
            spare: board
                .layout
                .devices_for(self.slot, &declared.unwrap_or_default())?,
            other: board.devices_in_use(self.slot.other()).ok(),
        };
        if let Some(metadata) = opened.metadata() {
            let device = SlotDevice::open(&slots.spare)?;
            self.expected().check_metadata(metadata, &device)?;
            board.check_min_version(&metadata.version)?;
        }
        board.names().check(opened.board_name().as_deref())?;
        let delta = match reuse {
            Reuse::Delta => delta::choose(&self.deltas, &opened, &slots, observer)?,
            _ => None,
        };
        let mut stream = match delta {
            Some(delta) => Stream::patched(opened, delta)?,
            None => Stream::new(opened, (reuse != Reuse::Nothing).then_some(slots), observer)?,
        };
        let has_booted = matches!(board.layout.running(), Ok(Some(_)));
        let other = board.layout.device(self.slot.other());
        let running = other.ok().filter(|_| has_booted);
        let least = self.expected().check_start(&mut stream, running)?;
        stream.check_table_of_parts(observer)?;
        let device = SlotDevice::open(&board.devices_to_write(self.slot, &stream.parts)?)?;
        image::check_capacity(least.max(self.request.size.unwrap_or(0)), &device)?;
        if self.format == Format::Detected {
            stream.check_fits_sectors(device.root(), observer)?;
        }
        Ok(stream)
    }

    /// Returns the slot record for the image, once its `parts` are known.
    fn record(&self, parts: &Parts) -> Record {
        Record {
            parts: parts.clone(),
            ..self.request.clone()
        }
    }

    /// Writes the image to the slot and reads it back. This does not change the slot's record.
    pub fn write(
        &self,
        board: &Board,
        device: &SlotDevice,
        stream: Stream,
        observer: Observer,
    ) -> Result<Verified> {
        let image = self.copy(board, device, stream, observer)?;
        // The file systems of several parts do not show in the image's first bytes.
        if let Some(sector) = device.root().sector_size()
            && !device.parts().is_empty()
        {
            for partition in device.devices() {
                image::check_mountable(partition, sector)?;
            }
        }
        Ok(image)
    }

    /// Copies the image to the slot, and reads it back.
    ///
    /// If the image comes out wrong, it is fetched again, and each attempt reuses less than the one
    /// before. The attempt after a delta reuses blocks, since the slot holds whatever the delta got
    /// right. Later attempts fetch the whole file, because the fault may lie in a packed image's
    /// index.
    fn copy(
        &self,
        board: &Board,
        device: &SlotDevice,
        mut stream: Stream,
        observer: Observer,
    ) -> Result<Verified> {
        let (name, slot, source) = (self.request.name(), self.slot, &self.source);
        let (expected, limit) = (self.expected(), board.config.write_limit);
        if stream.is_from_delta {
            info!("writing {name} to slot {slot} from the delta");
            match image::copy(stream, device, expected, limit, observer) {
                Err(error) if image::is_caused_by_source(&error) => {
                    warn!("{error:#}; going on without the delta")
                }
                outcome => return outcome,
            }
            stream = self.reopen(board, device, Reuse::Blocks, observer)?;
        }
        info!("writing {name} to slot {slot} from {source}");
        let mut first = Some(stream);
        refetch_if_damaged(source, |_| {
            let stream = match first.take() {
                Some(stream) => stream,
                None => self.reopen(board, device, Reuse::Nothing, observer)?,
            };
            image::copy(stream, device, expected, limit, observer)
        })
    }

    /// Opens the image again for another attempt. Its first bytes have passed the checks once. So
    /// if the server now sends nothing, or a file of another size or checksum, the error is
    /// `DownloadFailed` and does not mark the image as bad.
    fn reopen(
        &self,
        board: &Board,
        device: &SlotDevice,
        reuse: Reuse,
        observer: Observer,
    ) -> Result<Stream> {
        let stream = refetch_if_damaged(&self.source, |_| {
            let opened = self.take_source(board, true, observer)?;
            self.open(board, opened, reuse, observer)
        });
        if stream.as_ref().is_ok_and(|it| it.parts != *device.parts()) {
            fail!(DownloadFailed, "the parts of {} have changed", self.source);
        }
        stream.map_err(|error| match Reason::of(&error) {
            Reason::CorruptImage => error,
            reason if reason.marks_image_bad() => Reason::DownloadFailed.error(error),
            _ => error,
        })
    }

    /// Lowers the priority of the work until the result is dropped. An install from the console
    /// keeps its priority, because a person is waiting for it.
    fn lower_priority(&self) -> Option<LowPriority> {
        (self.request.by != Some(Requester::Console)).then(LowPriority::new)
    }

    /// Takes all the steps that stage the image: the checks, the `pre-install` hooks, the writing
    /// and the read-back. It keeps the slot's record up to date on the way.
    ///
    /// `admit` can still refuse the install. It is called under the environment's lock, just before
    /// the slot's record first changes.
    pub fn stage(
        &self,
        board: &Board,
        admit: impl FnOnce(&State) -> Result<()>,
        observer: Observer,
    ) -> Result<Staged> {
        let slot = self.slot;
        self.check(board, observer)?;
        board
            .hooks
            .run(HookPoint::PreInstall, slot, Some(&self.request))?;
        let _priority = self.lower_priority();
        if let Some(staged) = self.find_in_slot(board, observer)? {
            let (request, image) = (&self.record(staged.claim.parts()), &staged.image);
            board
                .store
                .change(|state| admit(state).and_then(|()| state.restage(slot, request, image)))?;
            info!(
                "slot {slot} holds {} already; nothing is fetched",
                request.name()
            );
            return Ok(staged);
        }
        let (device, stream) = self.start(board, observer)?;
        let request = &self.record(device.parts());
        board.store.check_room_for(request)?;

        board
            .store
            .change(|state| admit(state).and_then(|()| state.begin_write(slot, request)))?;
        let copied = self.write(board, &device, stream, observer);
        if let Err(error) = &copied
            && let Some(why) = Why::of_wrong_bytes(Reason::of(error))
        {
            board
                .store
                .change(|state| state.mark_wrong_bytes(slot, why))?;
        }
        let image = copied?;
        board.store.change(|state| state.stage(slot, &image))?;
        Ok(Staged {
            image,
            claim: device,
        })
    }

    /// Reads back a slot that was staged earlier. If the slot has changed since, this takes its
    /// record back to `writing` and returns `None`.
    pub fn reread(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        let slot = self.slot;
        self.check(board, observer)?;
        let _priority = self.lower_priority();
        let staged = self.read_slot(board, observer)?;
        if staged.is_none() {
            warn!("slot {slot} has changed since it was staged");
            board.store.change(|state| state.unstage(slot))?;
        }
        Ok(staged)
    }

    /// Returns the slot if it was thought to hold the image, and does. A slot that cannot be read
    /// is no failure, because writing a bad sector may repair it.
    fn find_in_slot(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        if !self.may_be_in_slot {
            return Ok(None);
        }
        match self.read_slot(board, observer) {
            Ok(None) => info!(
                "slot {} has changed since {} was written to it",
                self.slot,
                self.request.name()
            ),
            Err(error) if !Reason::of(&error).is_transient() && !wait::is_cancelled() => {
                warn!("{error:#}")
            }
            found => return found,
        }
        Ok(None)
    }

    /// Claims and reads the slot, and returns `None` unless it holds the image.
    fn read_slot(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        let root = Device::claim(board.layout.device(self.slot)?, CLAIM_TIMEOUT)?;
        let device = SlotDevice::claim(root, &board.devices_in_use(self.slot)?, CLAIM_TIMEOUT)?;
        let recorded = board.store.read()?.records[self.slot].take();
        let size = self
            .request
            .size
            .or(recorded.and_then(|record| record.size));
        let image = match (self.request.digest, size) {
            (Some(digest), Some(size)) => image::verify(&device, digest, size, observer)?,
            (Some(digest), None) => image::verify_unsized(&device, digest, observer)?,
            (None, _) => None,
        };
        Ok(image.map(|image| Staged {
            image,
            claim: device,
        }))
    }
}
