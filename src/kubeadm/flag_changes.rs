//! Keeps the kubelet's flags acceptable to the kubelet of the running slot. kubeadm writes these
//! flags to a file that both slots share.
//!
//! A failure here is only logged, because the gates show whether the kubelet starts.

use std::fs;

use anyhow::Result;
use log::{info, warn};

use super::kubelet::{Kubelet, OBSOLETE_FLAG};
use crate::boot::{Record, Situation, State};
use crate::release::Minor;
use crate::slot::Slot;

/// From this minor on, a kubelet works just as well without [`OBSOLETE_FLAG`].
const OBSOLETE_SINCE: Minor = Minor(1, 29);

/// Removes [`OBSOLETE_FLAG`] if the running kubelet does not need it. This is done before the
/// reboot, so that the next kubelet starts at its first attempt.
pub fn drop_obsolete(kubelet: &Kubelet, state: &State) {
    let flag = OBSOLETE_FLAG.to_owned();
    let running = state.running_record().and_then(Record::kubernetes_inside);
    if running.is_some_and(|version| version.minor >= OBSOLETE_SINCE)
        && kubelet.flags().contains(&flag)
    {
        log_failure(kubelet.drop_flags(&[flag], None));
    }
}

/// Brings the flags into line with `state`. During a trial, this removes the flags that the new
/// kubelet refuses. After the trial, it keeps that change if the slot is confirmed, and undoes it
/// if the board goes back to the other slot.
pub fn sync_with_state(kubelet: &Kubelet, state: &State) {
    let Some(running) = state.boot.running else {
        return;
    };
    log_failure(restore(kubelet, running.other()));
    log_failure(match state.situation() {
        Situation::Trial => drop_refused(kubelet, running),
        Situation::Settled => {
            _ = fs::remove_file(kubelet.backup(&backup_name(running)));
            Ok(())
        }
        _ if state.next != Some(running) => restore(kubelet, running),
        _ => Ok(()),
    });
}

fn drop_refused(kubelet: &Kubelet, slot: Slot) -> Result<()> {
    let mut flags = kubelet.flags();
    flags.retain(|flag| kubelet.refuses(flag));
    match flags.is_empty() {
        true => Ok(()),
        false => kubelet.drop_flags(&flags, Some(&backup_name(slot))),
    }
}

/// Puts back the flags from before the trial of `slot`, if that trial has changed them.
fn restore(kubelet: &Kubelet, slot: Slot) -> Result<()> {
    let backup = kubelet.backup(&backup_name(slot));
    if backup.exists() {
        kubelet.restore_flags(&backup)?;
        info!("put back the kubelet's flags as they were before slot {slot}");
    }
    Ok(())
}

fn backup_name(slot: Slot) -> String {
    format!("before-slot-{slot}")
}

fn log_failure(outcome: Result<()>) {
    if let Err(error) = outcome {
        warn!("cannot change the kubelet's flags: {error:#}");
    }
}
