//! Finds the environment that holds a board's A/B state.

use std::path::PathBuf;

use anyhow::Result;

use super::overlap;
use crate::boot::Evidence;
use crate::config::Config;
use crate::fault::{Because, Reason, fail};
use crate::host::Host;
use crate::slot::{Layout, Slot};
use crate::uboot::{Store, partition};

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
    let state = layout.beside(Slot::A, partition::LABEL);
    let state = state.map(|device| Store::in_partition(&device, host));
    // An image may have a fw_env.config for U-Boot's own environment, which boot.scr does not read.
    // And a partition of this label may also hold an environment that a stored script reads.
    let is_valid = |store: &Store| store.validity().iter().any(|(_, is_valid)| *is_valid);
    let is_in_use = |state: &Result<Store>| is_from_boot_scr || state.as_ref().is_ok_and(is_valid);
    if !state.as_ref().is_some_and(is_in_use) {
        if path.exists() {
            return checked(Store::open(&path, host)?);
        }
        // A rescue system has no fw_env.config of the board's, so there the disk is searched.
        let disk = layout
            .disk()
            .filter(|_| matches!(layout.running(), Ok(None)));
        if let Some(found) = disk.and_then(|disk| Store::discover(&disk, host)) {
            return checked(found);
        }
    }
    let Some(state) = state else {
        return checked(Store::open(&path, host)?);
    };
    if config.env.slot_variable != "slot" {
        fail!(
            InvalidConfig,
            "boot.scr reads only the variable `slot`; remove env.slotVariable from the configuration"
        );
    }
    checked(state.because(Reason::EnvironmentUnusable)?)
}

fn checked(store: Store) -> Result<Store> {
    overlap::check_environment(&store).map(|()| store)
}
