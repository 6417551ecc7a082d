//! What a person does. None of it waits for `run`, which gives way instead.

use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::board::Board;
use super::stage::Job;
use super::{Provenance, next_update, recovery, run, trial};
use crate::boot::{Record, Requester, Rollback, Situation, SlotState, Why};
use crate::fault::{Reason, fail};
use crate::host::hooks::Point;
use crate::host::lock::Presence;
use crate::image::{Expected, Format, Observer, Opened, Progress};
use crate::release::{Digest, Version};
use crate::rollout::Change;
use crate::slot::Slot;
use crate::source::{Attempt, Location};

pub(super) const INSTALL_LOCK: &str = "install.lock";

/// A person would rather hear that the server is down than wait for it.
pub const ATTEMPT: Attempt = Attempt {
    timeout: Duration::from_secs(3),
    timeout_if_busy: Duration::from_secs(2 * 60),
    is_repeat: false,
};

pub struct Install {
    pub source: Location,
    pub format: Format,
    /// The source, if it is open already.
    pub opened: Option<Opened>,
    pub version: Version,
    pub expected: Expected,
    pub provenance: Provenance,
    pub file_digest: Option<Digest>,
    pub slot: Option<Slot>,
    pub reboot: bool,
}

/// Writes, verifies and arms. Like the others, returns the result in words.
pub fn install(board: &Board, install: Install, meter: &mut dyn FnMut(Progress)) -> Result<String> {
    let is_rescue = board.layout.running()?.is_none();
    let observed = board.observe().map(|mut state| {
        state.reconcile();
        state
    });
    // Installing another image of the same Kubernetes minor does not cancel a pending upgrade.
    let is_kubeadm_due = observed.as_ref().is_ok_and(|state| {
        let owed = state.running_record().and_then(Record::kubernetes_inside);
        let both = owed.zip(install.version.kubernetes());
        state.is_kubeadm_pending() && both.is_some_and(|(owed, new)| owed.minor == new.minor)
    });
    let (slot, trouble) = match (observed, install.slot) {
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
    let presence = Presence::announce(&board.runtime_file(INSTALL_LOCK), "install")?;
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
        may_be_there: false,
    };
    let observer: Observer = &mut |progress| {
        meter(progress);
        Ok(())
    };
    if let Some(error) = trouble {
        warn!("{error:#}");
        return recovery::write_without_environment(board, &job, observer);
    }
    let staged = job.stage(board, |_| Ok(()), observer)?;
    if install.reboot {
        let record = board.observe()?.records[slot].clone();
        board.run_hooks(
            Point::PreReboot,
            slot,
            record.as_ref(),
            &mut crate::wait::check_signal,
        )?;
    }
    let name = board.change(|state| {
        state.arm(slot, &job.request, &staged.image)?;
        Ok(state.name_of(slot))
    })?;
    drop((staged, presence));
    reboot_if(install.reboot, board, format!("armed {name}"))
}

pub fn confirm(board: &Board, force: bool) -> Result<String> {
    let (before, confirmed, after) =
        board.change(|state| Ok((state.clone(), state.confirm(force)?, state.clone())))?;
    let slot = after.boot.running.context("no slot is running")?;
    if !confirmed {
        return Ok(format!("nothing to confirm: {}", before.describe()));
    }
    if after.is_kubeadm_due() {
        return Ok(format!(
            "confirmed {}; `slotup run` has yet to run `kubeadm upgrade`",
            after.name_of(slot)
        ));
    }
    if before.situation() == Situation::Trial {
        trial::after_confirming(board, slot, &after)?;
    }
    Ok(format!("confirmed {}", after.name_of(slot)))
}

pub fn rollback(board: &Board, force: bool, reboot: bool) -> Result<String> {
    let (outcome, state) = board.change(|state| Ok((state.roll_back(force)?, state.clone())))?;
    let (to, verb) = match outcome {
        Rollback::Disarmed(slot) => {
            return Ok(format!(
                "disarmed {}; no reboot is needed",
                state.name_of(slot)
            ));
        }
        Rollback::Begun(to) => (to, "rolling"),
        Rollback::AlreadyPending(to) => (to, "already rolling"),
    };
    run::tell_cluster(board);
    if reboot {
        board.prepare_to_go_back(to, &state);
    }
    reboot_if(
        reboot,
        board,
        format!("{verb} back to {}", state.name_of(to)),
    )
}

/// For a `run` that cannot read the configuration: ends a trial with that `mistake` as the
/// cause, so that the old image reports it. Outside a trial this changes nothing.
pub fn fail_trial(board: &Board, mistake: &anyhow::Error, reboot: bool) -> Result<()> {
    // This is tried on a copy first, since with no way back it would confirm the image.
    let would_roll_back = board
        .observe()
        .and_then(|mut state| state.fail_trial(Why::CannotUpdate));
    if !would_roll_back.unwrap_or(false) {
        return Ok(());
    }
    let said = next_update::complaint(mistake);
    board.change(|state| Change::FailTrial(Why::CannotUpdate, said.clone()).apply(state))?;
    if reboot {
        board.reboot()?;
    }
    fail!(RolledBack, "the running image failed its trial: {said}")
}

pub fn hold(board: &Board, on: bool) -> Result<String> {
    board.change(|state| {
        state.hold = on;
        Ok(match on {
            true => "hold is on: `run` starts no update".into(),
            false => "hold is off".into(),
        })
    })
}

fn reboot_if(reboot: bool, board: &Board, done: String) -> Result<String> {
    if !reboot {
        return Ok(format!("{done}; it boots next"));
    }
    info!("{done}; rebooting");
    board.reboot()?;
    Ok(done)
}
