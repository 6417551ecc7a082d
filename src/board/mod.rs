//! The board that slotup runs on. Each of its jobs has a type of its own:
//!
//! - [`BootStore`] reads the slot records from the environment, and stores transitions.
//! - [`HookRunner`] runs the integrator's hooks.
//! - [`Clients`] makes the handles for the apiserver, the kubelet and kubeadm.
//! - [`Board`] holds those three, the configuration and the slots' devices.

mod boot_store;
mod clients;
mod environment;
mod hook_runner;
pub mod overlap;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

pub use self::boot_store::BootStore;
pub use self::clients::Clients;
pub use self::environment::fw_env_config;
pub use self::hook_runner::HookRunner;
use crate::boot::{Boot, Requester, State};
use crate::config::Config;
use crate::fault::fail;
use crate::host::Host;
use crate::release::{BoardNames, Parts, Tag, Version};
use crate::slot::{BlockDevice, Extent, Layout, Slot, SlotPath};
use crate::text;

/// `slotup-data` keeps this file until it has mounted the data partition, and writes the cause of a
/// failure to it.
const DATA_NOT_MOUNTED: &str = "/run/slotup-data.not-mounted";

/// A board, as it is in this boot.
pub struct Board {
    pub host: Host,
    pub config: Config,
    /// The layout says which devices the slots are, and which slot runs.
    pub layout: Arc<Layout>,
    pub boot: Boot,
    pub store: Arc<BootStore>,
    pub hooks: HookRunner,
    pub clients: Clients,
}

impl Board {
    /// Opens the board. This cannot fail: what is wrong with the slots or the environment shows
    /// when they are used, so that every command gets as far as it can.
    pub fn open(host: Host, config: Config) -> Self {
        let config = host.with_default_paths(config);
        let layout = Layout::find(&config.slots, &host.cmdline(), host.is_simulated());
        let layout = Arc::new(layout);
        let boot = Boot {
            running: layout.running().unwrap_or(None),
            // A rescue system may have no /proc. `run` checks for itself that there is a boot ID.
            id: Tag::of(&host.boot_id().unwrap_or_default()),
            os: host.os_release(),
        };
        let store = Arc::new(BootStore::open(
            &host,
            &config,
            layout.clone(),
            boot.clone(),
        ));
        Self {
            hooks: HookRunner::new(&host, &config, layout.clone(), store.clone()),
            clients: Clients::new(&host, &config),
            host,
            config,
            layout,
            boot,
            store,
        }
    }

    /// Opens the board again, to find the devices that have appeared since.
    pub fn reopen(&self) -> Self {
        Self::open(self.host.clone(), self.config.clone())
    }

    /// Whether the board has rebooted since it was opened. Only a simulated board can do that
    /// while its processes go on running.
    pub fn has_rebooted(&self) -> bool {
        let is_another = |id: String| !id.is_empty() && Tag::of(&id) != self.boot.id;
        self.host.is_simulated() && self.host.boot_id().is_ok_and(is_another)
    }

    /// Checks that writing `slot` would overwrite nothing else on the disk.
    pub fn check_no_overlap(&self, slot: Slot) -> Result<()> {
        overlap::check_slot(&self.layout, self.store.environment().ok(), slot)
    }

    /// Returns the devices that an image with these `parts` is written to in `slot`. Fails if the
    /// board's partitions do not suit that image.
    pub fn devices_to_write(&self, slot: Slot, parts: &Parts) -> Result<SlotPath> {
        let path = self.layout.devices_for(slot, parts)?;
        let (store, label) = (self.store.environment().ok(), format!("boot.{slot}"));
        if self.store.is_in_state_partition()
            && !parts.has("boot")
            && self.layout.beside(slot, &label).is_some()
        {
            fail!(
                IncompatibleImage,
                symptom = (),
                "the image has no part boot, so this board would start it with whatever kernel is \
                 in the partition {label}; pack it with `--part boot=FILE`"
            );
        }
        overlap::check_parts(&self.layout, store, &path)?;
        Ok(path)
    }

    /// Returns the devices of the image that `slot` holds now, according to its record.
    pub fn devices_in_use(&self, slot: Slot) -> Result<SlotPath> {
        let record = self
            .store
            .read()
            .ok()
            .and_then(|mut it| it.records[slot].take());
        let parts = record.map(|it| it.parts).unwrap_or_default();
        self.layout.devices_for(slot, &parts)
    }

    /// Fails if `slotup-data` has started in this boot, and has not mounted the data partition.
    pub fn check_data_is_mounted(&self) -> Result<()> {
        if let Ok(cause) = text::read_file(&self.host.path(DATA_NOT_MOUNTED)) {
            fail!(
                SlotUnusable,
                "slotup-data has not mounted the data partition: {}",
                cause.trim()
            );
        }
        Ok(())
    }

    /// Adds two facts to the record of a `slot` that has just been armed: whether the update came by
    /// the configuration's `from`, and whether the data partition has failed to mount. They decide
    /// what the trial requires of the new image.
    pub fn note_for_trial(&self, state: &mut State, slot: Slot) {
        if let Some(record) = &mut state.records[slot] {
            let is_by_document = record.by == Some(Requester::File);
            record.is_from_configuration = is_by_document && self.config.from.is_some();
            record.had_no_data = self.check_data_is_mounted().is_err();
        }
    }

    /// Whether `path` lies in a file system on one of the slots, and so is lost by an update.
    pub fn is_inside_a_slot(&self, path: &Path) -> bool {
        let beneath = BlockDevice::holding(path).map(|block| block.underlying_devices());
        let mut extents = beneath
            .iter()
            .flatten()
            .flat_map(|it| Extent::of(&it.node()));
        let devices = Slot::BOTH
            .into_iter()
            .flat_map(|it| self.devices_in_use(it));
        let devices = devices.flat_map(|it| it.others.into_iter().chain([it.root]));
        let slots: Vec<_> = devices.flat_map(|it| Extent::of(&it)).collect();
        extents.any(|extent| slots.contains(&extent))
    }

    /// Fails if `minVersion` keeps an image of this `version` off the board.
    pub fn check_min_version(&self, version: &Version) -> Result<()> {
        match &self.config.min_version {
            Some(minimum) if version < minimum => fail!(
                VersionTooOld,
                "{version} is older than {minimum}, which is the minVersion in this board's \
                 configuration"
            ),
            _ => Ok(()),
        }
    }

    /// Returns the names by which an image can say that it is for this board.
    pub fn names(&self) -> BoardNames {
        BoardNames {
            configured: self.config.compatible.clone(),
            device_tree: self.host.device_tree_names(),
        }
    }
}
