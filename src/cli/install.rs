//! `slotup install` writes an image to the spare slot, reads it back and arms it.

use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use anyhow::Result;
use log::warn;

use super::args;
use super::transitions::reboot_if;
use crate::board::Board;
use crate::boot::{RECORDS, Record, Requester, SlotState};
use crate::config;
use crate::fault::{Reason, fail};
use crate::host::hooks::HookPoint;
use crate::host::lock::CommandLock;
use crate::image::{ExpectedImage, Format, ImageStep, Observer, OpenedImage, Stream};
use crate::install::{INSTALL_LOCK, Job, Provenance};
use crate::release::{Digest, Version};
use crate::slot::Slot;
use crate::source::{Attempt, Authenticity, Location};

/// The timeouts of a download. A person would rather hear that the server is down than wait for it.
const ATTEMPT: Attempt = Attempt {
    timeout: Duration::from_secs(3),
    timeout_if_busy: Duration::from_secs(2 * 60),
    is_repeat: false,
};

/// What the arguments and the image's header together ask for.
struct InstallRequest {
    source: Location,
    format: Format,
    /// The source, if it is open already.
    opened: Option<OpenedImage>,
    version: Version,
    expected: ExpectedImage,
    provenance: Provenance,
    /// The digest that the whole file has to have, if the checksum in its header is trusted only
    /// through that digest.
    file_digest: Option<Digest>,
    slot: Option<Slot>,
    reboot: bool,
}

/// Runs the command, and returns its result in words. It does not wait for an active `run`, because
/// that `run` stops writing and lets the install go ahead.
pub fn run(board: &Board, arguments: args::InstallArguments, observer: Observer) -> Result<String> {
    let install = request(arguments, &board.config.download)?;
    let is_rescue = board.layout.running()?.is_none();
    let observed = board.store.read().map(|mut state| {
        state.reconcile();
        state
    });
    // Installing another image of the same Kubernetes minor does not cancel a pending upgrade.
    let is_kubeadm_due = observed.as_ref().is_ok_and(|state| {
        let pending = state.running_record().and_then(Record::kubernetes_inside);
        let both = pending.zip(install.version.kubernetes());
        state.is_kubeadm_pending() && both.is_some_and(|(pending, new)| pending.minor == new.minor)
    });
    let (slot, unusable) = match (observed, install.slot) {
        (Err(error), Some(slot)) if is_rescue && !Reason::of(&error).is_transient() => {
            (slot, Some(error))
        }
        (state, asked) => (state?.writable_slot(asked)?, None),
    };
    let request = Record {
        version: Some(install.version),
        digest: install.expected.digest,
        size: install.expected.size,
        is_kubeadm_due,
        by: Some(Requester::Console),
        ..Record::new(SlotState::Writing)
    };
    let presence = CommandLock::acquire(&board.host.runtime_file(INSTALL_LOCK), "install")?;
    presence.describe(&format!("installing {} in slot {slot}", request.name()));

    let job = Job {
        slot,
        source: install.source,
        deltas: Vec::new(),
        request,
        provenance: install.provenance,
        file_digest: install.file_digest,
        format: install.format,
        attempt: ATTEMPT,
        opened: install.opened.into(),
        may_be_in_slot: false,
    };
    if let Some(error) = unusable {
        warn!("{error:#}");
        return write_without_environment(board, &job, observer);
    }
    let staged = job.stage(board, |_| Ok(()), observer)?;
    if install.reboot {
        let record = board.store.read()?.records[slot].clone();
        board
            .hooks
            .run(HookPoint::PreReboot, slot, record.as_ref())?;
    }
    let name = board.store.change(|state| {
        state.arm(slot, &job.request, &staged.image)?;
        board.note_for_trial(state, slot);
        Ok(state.name_of(slot))
    })?;
    drop((staged, presence));
    reboot_if(install.reboot, board, format!("armed {name}"))
}

/// Writes and verifies a slot from a rescue system whose environment is unusable. The slot cannot
/// be armed then, so the result says how to boot it from U-Boot's prompt.
fn write_without_environment(board: &Board, job: &Job, observer: Observer) -> Result<String> {
    let (slot, config) = (job.slot, &board.config);
    job.check_slot_and_signature(board, observer)?;
    let (device, stream) = job.start(board, observer)?;
    job.write(board, &device, stream, observer)?;
    if board.store.is_in_state_partition() {
        return Ok(format!(
            "slot {slot} is written and verified, but NOT armed. Run `slotup env init`, and then \
             `slotup env set slot={slot}`"
        ));
    }
    Ok(format!(
        "slot {slot} is written and verified, but NOT armed. At the U-Boot prompt:\n  \
         setenv {} {slot}; setenv {}; setenv upgrade_available 0; boot",
        config.env.slot_variable, RECORDS[slot]
    ))
}

/// Opens `source` to read the metadata of a packed image. The header has no checksum, so a remote
/// source is opened up to three times, until the same metadata has arrived twice in a row. Metadata
/// from a server without ranges is accepted at once, because that server would send the whole file
/// again.
fn open_for_label(
    source: &Location,
    open: impl Fn() -> Result<OpenedImage>,
) -> Result<OpenedImage> {
    let mut last = open()?;
    for _ in 0..2 {
        if !source.is_remote() || last.metadata().is_some() && !last.has_ranges() {
            break;
        }
        let earlier = std::mem::replace(&mut last, open()?);
        if earlier.metadata() == last.metadata() {
            break;
        }
    }
    Ok(last)
}

/// Works out what to install from the `arguments`. The header of a packed image supplies what they
/// leave out.
fn request(
    arguments: args::InstallArguments,
    settings: &config::DownloadSettings,
) -> Result<InstallRequest> {
    let source = Location::from_argument(&arguments.source)?;
    let format = Format::raw_if(arguments.raw);
    let open = || OpenedImage::new(&source, format, settings, ATTEMPT, &mut |_| {});
    let needs_label = arguments.version.is_none() || arguments.sha256.is_none();
    let mut opened = needs_label
        .then(|| open_for_label(&source, open))
        .transpose()?;
    let metadata = opened.as_ref().and_then(OpenedImage::metadata);
    let digest = arguments
        .sha256
        .or(metadata.map(|metadata| metadata.digest));
    let Some(version) = arguments
        .version
        .or(metadata.map(|metadata| metadata.version.clone()))
    else {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --version"
        );
    };
    // A stream needs a checksum, because one that is cut off looks just like one that is complete.
    let is_stream = match &source {
        Location::File(path) => path
            .metadata()
            .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_char_device()),
        _ => true,
    };
    if is_stream && digest.is_none() {
        fail!(
            InvalidConfig,
            "the image from {source} is not packed, so it needs --sha256, the checksum of its raw \
             bytes"
        );
    }
    // Without --sha256, the checksum comes from the header. It can be trusted only as far as the
    // path by which the header came.
    let header = opened.as_ref().filter(|_| arguments.sha256.is_none());
    let (file_digest, unprotected) = match header.map(OpenedImage::authenticity) {
        Some(Authenticity::IfFileHas(digest)) => (Some(digest), None),
        Some(Authenticity::Unprotected) if source.is_trusted() => {
            (None, Some(format!("the server that {source} redirects to")))
        }
        Some(Authenticity::Unprotected) => (None, Some(source.to_string())),
        Some(Authenticity::Trusted) | None => (None, None),
    };
    let mut expected = ExpectedImage {
        digest,
        size: arguments.size,
    };
    // A signature covers the checksum and the size, and is checked before the first write. If they
    // are not both given, the file is read once to find them.
    if arguments.signature.is_some()
        && !is_stream
        && metadata.is_none()
        && digest.zip(expected.size).is_none()
    {
        let image = opened.take().map_or_else(open, Ok)?;
        let quiet: Observer = &mut |_| {};
        let stream = Stream::new(image, None, quiet)?;
        let (digest, size) = stream.measure(ImageStep::Verifying, quiet, |_| Ok(()))?;
        expected.digest.get_or_insert(digest);
        expected.size.get_or_insert(size);
    }
    Ok(InstallRequest {
        source,
        format,
        opened,
        version,
        expected,
        provenance: Provenance {
            signature: arguments.signature,
            unprotected,
            allows_unsigned: arguments.allow_unsigned,
        },
        file_digest,
        slot: arguments.slot,
        reboot: arguments.reboot,
    })
}
