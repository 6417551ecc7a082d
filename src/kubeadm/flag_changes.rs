//! Keeps the flags that kubeadm gave the kubelet, which both slots share, fit for
//! the slot that runs. Nothing here fails: the gates show whether the kubelet starts.

use std::fs;

use anyhow::Result;
use log::{info, warn};

use super::kubelet::{Kubelet, OBSOLETE_FLAG};
use crate::boot::{Record, Situation, State};
use crate::release::Minor;
use crate::slot::Slot;

/// From this minor on, a kubelet loses nothing with [`OBSOLETE_FLAG`].
const OBSOLETE_SINCE: Minor = Minor(1, 29);

/// Before the reboot, so that the next kubelet starts at its first try.
pub fn drop_obsolete(kubelet: &Kubelet, state: &State) {
    let flag = OBSOLETE_FLAG.to_owned();
    let running = state.running_record().and_then(Record::kubernetes_inside);
    if running.is_some_and(|version| version.minor >= OBSOLETE_SINCE)
        && kubelet.flags().contains(&flag)
    {
        log_failure(kubelet.drop_flags(&[flag], None));
    }
}

/// In a trial, removes the flags that the new kubelet refuses. After it, keeps that
/// change if the slot stays, and undoes it if not.
pub fn follow(kubelet: &Kubelet, state: &State) {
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
