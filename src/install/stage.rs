//! Putting an image into a slot, for `run` and `install` alike. All that can
//! be refused is refused before the slot is touched.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use log::{info, warn};

use super::refetch::until_certain;
use super::trust::Provenance;
use crate::board::Board;
use crate::boot::{Record, Requester, State, Why};
use crate::fault::Reason;
use crate::host::hooks::Point;
use crate::host::priority::Lowered;
use crate::image::delta::{self, Offers};
use crate::image::packed::Slots;
use crate::image::{self, Expected, Format, Observer, Opened, Stream, Verified};
use crate::release::Digest;
use crate::slot::{Device, Slot};
use crate::source::{Attempt, Location};
use crate::wait;

/// How long to wait for a `run` that is writing the slot to give it up.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(20);

/// `slotup install` locks the runtime file of this name while it works, and `run` then gives way.
pub const INSTALL_LOCK: &str = "install.lock";

/// One image to stage, and all that is needed to fetch and check it.
pub struct Job {
    pub slot: Slot,
    pub source: Location,
    pub deltas: Offers,
    pub request: Record,
    pub provenance: Provenance,
    /// If only a registry's digest protects the header, the file is fetched whole and checked against it.
    pub file_digest: Option<Digest>,
    pub format: Format,
    pub attempt: Attempt,
    /// The source, if its label was needed already: a pipe opens only once.
    pub opened: Cell<Option<Opened>>,
    /// The slot is read before the source is opened.
    pub may_be_there: bool,
}

/// What a packed image is made from, besides its own frames.
#[derive(Clone, Copy, PartialEq)]
enum Reuse {
    /// If one fits, and else blocks.
    Delta,
    /// Those that the slots hold.
    Blocks,
    Nothing,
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

    /// The checks that change nothing.
    pub fn check(&self, board: &Board, observer: Observer) -> Result<()> {
        board.store.check_fit_for_update()?;
        self.check_slot_and_signature(board, observer)
    }

    pub fn check_slot_and_signature(&self, board: &Board, observer: Observer) -> Result<()> {
        board.check_no_overlap(self.slot)?;
        let device = Device::open(board.layout.device(self.slot)?)?;
        self.expected().check_fits(&device)?;
        self.provenance.check(board, &self.request, || {
            let opened = self.take_source(board, false, observer)?;
            let label = opened.label().cloned();
            self.opened.set(Some(opened));
            Ok(label)
        })
    }

    fn take_source(&self, board: &Board, is_repeat: bool, observer: Observer) -> Result<Opened> {
        let attempt = Attempt {
            is_repeat,
            ..self.attempt
        };
        let settings = &board.config.download;
        let open = || Opened::new(&self.source, self.format, settings, attempt, observer);
        self.opened.take().map_or_else(open, Ok)
    }

    /// Claims the slot, and waits for the image's first bytes.
    pub fn start(&self, board: &Board, observer: Observer) -> Result<(Device, Stream)> {
        let device = Device::claim(board.layout.device(self.slot)?, CLAIM_TIMEOUT)?;
        let stream = until_certain(&self.source, |is_repeat| {
            let opened = self.take_source(board, is_repeat, observer)?;
            self.open(board, opened, &device, Reuse::Delta, observer)
        })?;
        Ok((device, stream))
    }

    fn other_device<'a>(&self, board: &'a Board) -> Option<&'a Path> {
        board.layout.device(self.slot.other()).ok()
    }

    fn open(
        &self,
        board: &Board,
        mut opened: Opened,
        device: &Device,
        reuse: Reuse,
        observer: Observer,
    ) -> Result<Stream> {
        opened.file_digest = self.file_digest;
        if let Some(label) = opened.label() {
            self.expected().check_label(label, device)?;
        }
        board.names().check(opened.board_name().as_deref())?;
        let slots = Slots {
            spare: device.path().into(),
            other: self.other_device(board).map(Into::into),
        };
        let delta = match reuse {
            Reuse::Delta => delta::choose(&self.deltas, &opened, &slots, observer)?,
            _ => None,
        };
        let mut stream = match delta {
            Some(delta) => Stream::patched(opened, delta)?,
            None => Stream::new(opened, (reuse != Reuse::Nothing).then_some(slots), observer)?,
        };
        let has_booted = matches!(board.layout.running(), Ok(Some(_)));
        let running = self.other_device(board).filter(|_| has_booted);
        image::check_capacity(self.expected().check_start(&mut stream, running)?, device)?;
        if self.format == Format::Detected {
            stream.check_fits_sectors(device, observer)?;
        }
        Ok(stream)
    }

    /// Each attempt relies on less than the one before. After a delta, the slot holds
    /// whatever that got right. A repeat fetches the whole file, because the fault may
    /// lie in a packed image's index.
    pub fn write(
        &self,
        board: &Board,
        device: &Device,
        mut stream: Stream,
        observer: Observer,
    ) -> Result<Verified> {
        let (name, slot, source) = (self.request.name(), self.slot, &self.source);
        info!("writing {name} to slot {slot} from {source}");
        let (expected, limit) = (self.expected(), board.config.write_limit);
        if stream.is_from_delta {
            match image::copy(stream, device, expected, limit, observer) {
                Err(error) if image::is_of_source(&error) => {
                    warn!("{error:#}; going on without the delta")
                }
                outcome => return outcome,
            }
            stream = self.reopen(board, device, Reuse::Blocks, observer)?;
        }
        let mut first = Some(stream);
        until_certain(source, |_| {
            let stream = match first.take() {
                Some(stream) => stream,
                None => self.reopen(board, device, Reuse::Nothing, observer)?,
            };
            image::copy(stream, device, expected, limit, observer)
        })
    }

    /// The image's first bytes have passed once, so a server that now sends nothing, or
    /// another file, says nothing against it.
    fn reopen(
        &self,
        board: &Board,
        device: &Device,
        reuse: Reuse,
        observer: Observer,
    ) -> Result<Stream> {
        let stream = until_certain(&self.source, |_| {
            let opened = self.take_source(board, true, observer)?;
            self.open(board, opened, device, reuse, observer)
        });
        stream.map_err(|error| match Reason::of(&error) {
            Reason::CorruptImage => error,
            reason if reason.marks_image_bad() => Reason::DownloadFailed.error(error),
            _ => error,
        })
    }

    /// Only an install from the console has a person waiting for it.
    fn lower_priority(&self) -> Option<Lowered> {
        (self.request.by != Some(Requester::Console)).then(Lowered::new)
    }

    /// `admit` can still refuse, under the environment's lock, just before the slot
    /// is marked `writing`.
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
            .run(Point::PreInstall, slot, Some(&self.request))?;
        let _priority = self.lower_priority();
        if let Some(staged) = self.find_in_slot(board, observer)? {
            let (request, image) = (&self.request, &staged.image);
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

        board
            .store
            .change(|state| admit(state).and_then(|()| state.begin_write(slot, &self.request)))?;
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
            _claim: device,
        })
    }

    /// Reads a slot that an earlier process staged. If it has changed since,
    /// it is no longer staged.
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

    /// A sector that cannot be read may be mended by writing it, so that is no failure.
    fn find_in_slot(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        if !self.may_be_there {
            return Ok(None);
        }
        match self.read_slot(board, observer) {
            Ok(None) => info!(
                "slot {} has changed since it got {}",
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

    /// `None` unless the slot holds the image.
    fn read_slot(&self, board: &Board, observer: Observer) -> Result<Option<Staged>> {
        let device = Device::claim(board.layout.device(self.slot)?, CLAIM_TIMEOUT)?;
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
            _claim: device,
        }))
    }
}
