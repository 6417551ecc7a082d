//! Finds the environment that holds a board's A/B state.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::overlap;
use crate::boot::Evidence;
use crate::config::Config;
use crate::fault::{Because, Reason, fail};
use crate::host::Host;
use crate::slot::{Layout, Slot};
use crate::uboot::{Store, partition, search};

/// Returns the path of the file that says where the environment is stored.
pub fn fw_env_config(host: &Host, config: &Config) -> PathBuf {
    host.path_or(config.env.config.as_deref(), "/etc/fw_env.config")
}

/// Opens the state partition if the board boots with `boot.scr`, and otherwise U-Boot's own
/// environment.
pub fn open_environment(host: &Host, config: &Config, layout: &Layout) -> Result<Store> {
    let path = fw_env_config(host, config);
    if config.env.config.is_some() {
        return checked(Store::open(&path, host)?);
    }
    let is_from_boot_scr = Evidence::parse(&host.cmdline()).is_from_boot_scr();
    if is_from_boot_scr {
        // The state partition is found through the slots, so their fault is the real cause.
        layout.device(Slot::A)?;
    }
    // An image may have a fw_env.config for U-Boot's own environment, which boot.scr does not read.
    // And a partition of this label may also hold an environment that a stored script reads.
    let is_valid = |store: Store| store.validity().iter().any(|(_, is_valid)| *is_valid);
    let is_in_use =
        |device: &Path| is_from_boot_scr || Store::in_partition(device, host).is_ok_and(is_valid);
    let labelled = layout.beside(Slot::A, partition::LABEL);
    if let Some(device) = labelled.as_ref().filter(|device| is_in_use(device)) {
        return open_state_partition(device, host, config);
    }
    if !path.exists() {
        // A rescue system has no fw_env.config of the board's, so there the disk is searched.
        let is_rescue = matches!(layout.running(), Ok(None));
        let places = layout.disk().into_iter().chain(labelled.clone());
        let mut places = places.filter(|_| is_rescue);
        if let Some(found) = places.find_map(|place| Store::discover(&place, host)) {
            return checked(found);
        }
        if let Some(device) = labelled.filter(|device| has_lost_its_state(device, layout)) {
            return open_state_partition(&device, host, config);
        }
    }
    checked(Store::open(&path, host)?)
}

/// Whether `device`, which has no valid A/B state, is the state partition of a disk with
/// `boot.scr`. Only then may `slotup env init` write to it.
fn has_lost_its_state(device: &Path, layout: &Layout) -> bool {
    layout.beside(Slot::A, partition::SCRIPT_LABEL).is_some() && search(device).is_empty()
}

fn open_state_partition(device: &Path, host: &Host, config: &Config) -> Result<Store> {
    if config.env.slot_variable != "slot" {
        fail!(
            InvalidConfig,
            "boot.scr reads only the variable `slot`; remove env.slotVariable from the configuration"
        );
    }
    checked(Store::in_partition(device, host).because(Reason::EnvironmentUnusable)?)
}

fn checked(store: Store) -> Result<Store> {
    overlap::check_environment(&store).map(|()| store)
}
