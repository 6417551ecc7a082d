//! `slotup install` writes an image to the spare slot, reads it back and arms it.

mod catalog;
mod image;
mod request;

use anyhow::Result;
use log::{info, warn};

use self::catalog::Choice;
use self::request::ATTEMPT;
use super::args::InstallArguments;
use super::transitions::reboot_if;
use crate::board::Board;
use crate::boot::{RECORDS, Record, Requester, SlotState};
use crate::fault::Reason;
use crate::host::hooks::HookPoint;
use crate::host::lock::CommandLock;
use crate::image::{Observer, OpenedImage};
use crate::install::{INSTALL_LOCK, Job};
use crate::release::{Catalog, Version};
use crate::source::{Location, read_catalog_at};

/// Runs the command, and returns its result in words. It does not wait for an active `run`, because
/// that `run` stops writing and lets the install go ahead.
pub fn run(board: &Board, arguments: InstallArguments, observer: Observer) -> Result<String> {
    let install = match choose(board, &arguments)? {
        Choice::Install(request) => *request,
        Choice::Nothing(why) => return Ok(why),
    };
    let is_rescue = board.layout.running()?.is_none();
    let observed = board.store.read().map(|mut state| {
        state.reconcile();
        state
    });
    // Installing another image of the same Kubernetes minor does not cancel a pending upgrade.
    let is_kubeadm_due = observed.as_ref().is_ok_and(|state| {
        let pending = state.running_record().and_then(Record::kubernetes_inside);
        let both = pending.zip(install.kubernetes);
        state.is_kubeadm_pending() && both.is_some_and(|(pending, new)| pending.minor == new.minor)
    });
    let (slot, unusable) = match (observed, arguments.slot) {
        (Err(error), Some(slot)) if is_rescue && !Reason::of(&error).is_transient() => {
            (slot, Some(error))
        }
        (state, asked) => (state?.writable_slot(asked)?, None),
    };
    let request = Record {
        kubernetes: install
            .kubernetes
            .filter(|it| Some(*it) != install.version.kubernetes()),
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
        deltas: install.deltas,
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
    if arguments.reboot {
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
    if !install.later.is_empty() {
        let later = Vec::from_iter(install.later.iter().map(Version::to_string)).join(", ");
        info!("the upgrade path goes on with {later}; install again once {name} is confirmed");
    }
    reboot_if(arguments.reboot, board, format!("armed {name}"))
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

/// Finds out whether the argument is an image or a catalog, and chooses what to install. A catalog
/// is known by its name, or else by being text that can be parsed as one.
fn choose(board: &Board, arguments: &InstallArguments) -> Result<Choice> {
    let (source, settings) = (
        Location::from_argument(&arguments.source)?,
        &board.config.download,
    );
    let read = |location: &Location| read_catalog_at(location, settings);
    let is_named_so = [".yaml", ".yml", ".json"]
        .iter()
        .any(|it| source.to_string().ends_with(it));
    let named = (is_named_so && !arguments.describes_an_image()).then(|| source.clone());
    if let Some(location) = source.catalog_inside().or(named) {
        return catalog::choose(board, &location, &read(&location)?, arguments);
    }
    // A URL that ends in a slash is probably a folder, but a server may send an image there too.
    if arguments.source.ends_with('/') && !arguments.describes_an_image() {
        let location = source.resolve(Catalog::FILE_NAME)?;
        match read(&location) {
            Ok(catalog) => return catalog::choose(board, &location, &catalog, arguments),
            Err(error) => warn!("{error:#}; taking {source} for an image"),
        }
    }
    let opened = image::open_for_metadata(&source, arguments, settings)?;
    if opened.as_ref().is_some_and(OpenedImage::is_text)
        && !source.is_pipe()
        && !arguments.raw
        && let Ok(catalog) = read(&source)
    {
        return catalog::choose(board, &source, &catalog, arguments);
    }
    let request = image::request(source, opened, arguments, settings)?;
    Ok(Choice::Install(request.into()))
}
