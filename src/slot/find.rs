//! Finds the devices of the slots from their names in the configuration.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::partitions::Partition;
use super::running::{self, Cmdline};
use super::sysfs::BlockDevice;
use super::{PerSlot, Slot, SlotPath};
use crate::config::{self, Locator};
use crate::fault::{Reason, fail};
use crate::host::lock::{self, Access};
use crate::host::visible_files;
use crate::release::{Parts, ROOT_PART};
use crate::wait::Deadline;

/// How long slotup waits for udev to finish having a partition table read again.
const UDEV_TIMEOUT: Duration = Duration::from_secs(5);

/// The devices of the two slots, and which slot is running. Each of these answers can fail on its
/// own, so that a missing device does not stop `status` or `rollback`.
pub struct Layout {
    devices: PerSlot<Result<PathBuf>>,
    running: Result<Option<Slot>>,
    /// The slots' devices are held open, because the kernel does not read a disk's partition table
    /// again while one of its partitions is open.
    held_open: Vec<File>,
}

impl Layout {
    /// Finds the configured `slots`, and works out which one is running from the kernel's `cmdline`
    /// and the mounted root. A `simulated` board has no mounted root, and its partitions are looked
    /// for on loop devices only, never on the host's own disks.
    pub fn find(slots: &config::SlotSettings, cmdline: &str, simulated: bool) -> Self {
        let layout = Self::find_once(slots, cmdline, simulated);
        if layout.held_open.len() == Slot::BOTH.len() {
            return layout;
        }
        // A slot may be missing only for a moment. After any write to a whole disk, udev has the
        // kernel read its table again, and the partitions vanish meanwhile. udev holds the disk's
        // exclusive lock for that time, so the search is repeated under a shared lock.
        let is_disk = |block: &BlockDevice| block.partition_of().is_none() && block.size() > 0;
        let (limit, mut locked) = (Deadline::after(UDEV_TIMEOUT), Vec::new());
        for disk in BlockDevice::all() {
            if is_disk(&disk)
                && is_searched(&disk, simulated)
                && let Ok(file) = open(&disk.node())
            {
                _ = lock::acquire(&file, Access::Shared, limit.left());
                locked.push(file);
            }
        }
        Self::find_once(slots, cmdline, simulated)
    }

    fn find_once(slots: &config::SlotSettings, cmdline: &str, simulated: bool) -> Self {
        let locators = PerSlot([&slots.a, &slots.b]);
        let cmdline = Cmdline::parse(cmdline);
        let finder = DeviceFinder {
            simulated,
            partitions: OnceLock::new(),
        };
        let mounted = BlockDevice::holding(Path::new("/")).filter(|_| !simulated);
        let named = cmdline.root.as_deref();
        let named = named.and_then(|root| finder.root(root, mounted.as_ref()));
        let system = mounted.clone().or_else(|| BlockDevice::at(named.as_ref()?));

        let mut devices = PerSlot::from_fn(|slot| finder.device(locators[slot], system.as_ref()));
        if let [Locator::Label(_), Locator::Label(_)] = locators.0
            && let [Ok(a), Ok(b)] = &devices.0
            && let Err(error) = check_same_disk(a, b)
        {
            devices = PerSlot::from_fn(|_| Err(anyhow!("{error}")));
        }
        let held_open = devices
            .0
            .iter()
            .flatten()
            .flat_map(|path| open(path))
            .collect();
        let running = running::slot(&cmdline, named, mounted, &devices);
        Self {
            devices,
            running,
            held_open,
        }
    }

    /// Returns the device of `slot`, or the error that kept it from being found.
    pub fn device(&self, slot: Slot) -> Result<&Path> {
        let device = self.devices[slot].as_deref();
        device.map_err(|error| Reason::SlotUnusable.error(format!("slot {slot}: {error:#}")))
    }

    /// Returns the label and the path of each partition on the disk of `slot`. If the slot is a
    /// file, the files in its folder stand for those partitions.
    fn neighbours(&self, slot: Slot) -> Vec<(String, PathBuf)> {
        let Ok(root) = self.device(slot) else {
            return Vec::new();
        };
        if root.is_file() {
            let named = |path: PathBuf| Some((path.file_name()?.to_str()?.into(), path));
            let files = visible_files(&root.with_file_name(".")).unwrap_or_default();
            return files.into_iter().filter_map(named).collect();
        }
        let disk = BlockDevice::at(root).as_ref().and_then(disk_of);
        let partitions = Partition::scan(|it| Some(it) == disk.as_ref()).into_iter();
        let named = |it: Partition| Some((it.label?, it.block.node()));
        partitions.filter_map(named).collect()
    }

    /// Returns the partition with this `label` on the disk of `slot`.
    pub fn beside(&self, slot: Slot, label: &str) -> Option<PathBuf> {
        let found = self.neighbours(slot).into_iter().find(|it| it.0 == label);
        found.map(|(_, path)| path)
    }

    /// Whether the slots' disk has a partition `NAME.a` for a part other than the root.
    pub fn has_further_parts(&self) -> bool {
        let is_part = |label: &str| label.strip_suffix(".a").is_some_and(|it| it != ROOT_PART);
        let neighbours = self.neighbours(Slot::A);
        neighbours.iter().any(|(label, _)| is_part(label))
    }

    /// Returns the devices that hold an image with these `parts` in `slot`. Fails unless both slots
    /// have a partition for each part, since the image after this one would need the other slot's.
    pub fn devices_for(&self, slot: Slot, parts: &Parts) -> Result<SlotPath> {
        let root = self.device(slot)?.into();
        let find = |slot: Slot, name: &str| match self.beside(slot, &format!("{name}.{slot}")) {
            Some(path) => anyhow::Ok(path),
            None => fail!(
                IncompatibleImage,
                symptom = name,
                "the image has the part {name}, and this board has no partition {name}.{slot}"
            ),
        };
        let mut others = Vec::new();
        for part in parts.iter() {
            others.push(find(slot, &part.name)?);
            find(slot.other(), &part.name)?;
        }
        let parts = parts.clone();
        Ok(SlotPath {
            root,
            parts,
            others,
        })
    }

    /// Returns another disk that has a partition with the UUID of slot a, as a clone would.
    pub fn clone_of_disk(&self, simulated: bool) -> Option<PathBuf> {
        let own = BlockDevice::at(self.device(Slot::A).ok()?)?;
        let all = Partition::scan(|disk| is_searched(disk, simulated));
        let uuid = &all.iter().find(|it| it.block == own)?.uuid;
        let twin = all.iter().find(|it| it.uuid == *uuid && it.block != own);
        Some(twin?.disk.node())
    }

    /// Returns the disk that slot a is a partition of, or `None` if it is not a partition.
    pub fn disk(&self) -> Option<PathBuf> {
        Some(disk_of(&BlockDevice::at(self.device(Slot::A).ok()?)?)?.node())
    }

    /// Returns the running slot, or `None` on a rescue system. Fails if the kernel's answers are
    /// invalid or contradict each other.
    pub fn running(&self) -> Result<Option<Slot>> {
        let running = self.running.as_ref().copied();
        running.map_err(|error| Reason::SlotUnusable.error(error))
    }
}

/// Whether slots are looked for on `disk`. A simulated board only searches loop devices.
fn is_searched(disk: &BlockDevice, simulated: bool) -> bool {
    !simulated || disk.backing_file().is_some()
}

/// Opens a device without waiting for a medium, or for the other end of a pipe.
fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

fn disk_of(block: &BlockDevice) -> Option<BlockDevice> {
    block.partition_of().map(|(disk, _)| disk)
}

fn check_same_disk(a: &Path, b: &Path) -> Result<()> {
    let disk = |path| BlockDevice::at(path).as_ref().and_then(disk_of);
    ensure!(
        disk(a) == disk(b),
        "the slots' labels lead to different disks ({} and {}); if that is right, name them \
         by PARTUUID= or by device",
        a.display(),
        b.display()
    );
    Ok(())
}

/// Resolves labels and UUIDs to devices. It reads the partition tables once, when first needed.
struct DeviceFinder {
    simulated: bool,
    partitions: OnceLock<Vec<Partition>>,
}

impl DeviceFinder {
    fn partitions(&self) -> &[Partition] {
        let wanted = |disk: &BlockDevice| is_searched(disk, self.simulated);
        self.partitions.get_or_init(|| Partition::scan(wanted))
    }

    fn device(&self, locator: &Locator, system: Option<&BlockDevice>) -> Result<PathBuf> {
        match locator {
            Locator::Path(path) => Ok(path.clone()),
            _ => Ok(self.partition(locator, system)?.block.node()),
        }
    }

    /// Returns the partition that `locator` names. If several match, as with a cloned USB stick, it
    /// chooses the one on the same disk as `system`, the device that the system runs from.
    fn partition(&self, locator: &Locator, system: Option<&BlockDevice>) -> Result<&Partition> {
        let matches = |partition: &&Partition| match locator {
            Locator::Label(label) => partition.label.as_ref() == Some(label),
            Locator::Uuid(uuid) => partition.uuid == *uuid,
            Locator::Path(_) => false,
        };
        let found: Vec<_> = self.partitions().iter().filter(matches).collect();
        let system = system
            .map(BlockDevice::underlying_devices)
            .unwrap_or_default();
        let disks: Vec<_> = system.iter().filter_map(disk_of).collect();
        let local: Vec<_> = found.iter().filter(|p| disks.contains(&p.disk)).collect();
        match (&found[..], &local[..]) {
            ([only], _) | (_, &[only]) => Ok(only),
            ([], _) => bail!("no partition has {locator}; check `slots` in the configuration"),
            ([first, second, ..], _) => bail!(
                "{locator} is on both {} and {}, and slotup cannot tell from the running \
                 system's disk which is meant; unplug one, or name the slots by device",
                first.block.node().display(),
                second.block.node().display()
            ),
        }
    }

    /// Returns the device that the value of `root=` names, or `None` if that cannot be determined.
    fn root(&self, root: &str, mounted: Option<&BlockDevice>) -> Option<PathBuf> {
        if let Some((major, minor)) = root.split_once(':')
            && let (Ok(major), Ok(minor)) = (major.parse(), minor.parse())
        {
            return Some(BlockDevice::numbered(major, minor)?.node());
        }
        let Some((base, offset)) = root.split_once("/PARTNROFF=") else {
            return self.device(&root.parse().ok()?, mounted).ok();
        };
        let base = self.partition(&base.parse().ok()?, mounted).ok()?;
        let number = base.number.checked_add_signed(offset.parse().ok()?)?;
        let mut siblings = self.partitions().iter().filter(|p| p.disk == base.disk);
        Some(siblings.find(|p| p.number == number)?.block.node())
    }
}
