//! From the configured names of the slots to their devices.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::partitions::Partition;
use super::running::{self, Cmdline};
use super::sysfs::Block;
use super::{PerSlot, Slot};
use crate::config::{self, Locator};
use crate::fault::Reason;
use crate::host::lock::{self, Access};
use crate::wait::Deadline;

/// How long udev may take to have a partition table read again.
const UDEV_TIME: Duration = Duration::from_secs(5);

/// Where the slots are and which one runs. Each part fails on its own, so
/// that a missing device does not stop `status` or `rollback`.
pub struct Layout {
    devices: PerSlot<Result<PathBuf>>,
    running: Result<Option<Slot>>,
    /// The kernel does not read a disk's table again while one of its partitions is open.
    open: Vec<File>,
}

impl Layout {
    /// A `simulated` board has no mounted root, and its partitions are looked
    /// for on loop devices only, never on the host's own disks.
    pub fn find(slots: &config::Slots, cmdline: &str, simulated: bool) -> Self {
        let layout = Self::look(slots, cmdline, simulated);
        if layout.open.len() == Slot::BOTH.len() {
            return layout;
        }
        // After any write to a whole disk, udev has the kernel read its table again, and the
        // partitions are gone for that moment. udev holds the disk's exclusive lock meanwhile.
        let is_disk = |block: &Block| block.partition_of().is_none() && block.size() > 0;
        let (limit, mut locked) = (Deadline::after(UDEV_TIME), Vec::new());
        for disk in Block::all() {
            if is_disk(&disk)
                && is_searched(&disk, simulated)
                && let Ok(file) = open(&disk.node())
            {
                _ = lock::acquire(&file, Access::Shared, limit.left());
                locked.push(file);
            }
        }
        Self::look(slots, cmdline, simulated)
    }

    fn look(slots: &config::Slots, cmdline: &str, simulated: bool) -> Self {
        let locators = PerSlot([&slots.a, &slots.b]);
        let cmdline = Cmdline::parse(cmdline);
        let finder = Finder {
            simulated,
            partitions: OnceLock::new(),
        };
        let mounted = Block::holding(Path::new("/")).filter(|_| !simulated);
        let named = cmdline.root.as_deref();
        let named = named.and_then(|root| finder.root(root, mounted.as_ref()));
        let system = mounted.clone().or_else(|| Block::at(named.as_ref()?));

        let mut devices = PerSlot::from_fn(|slot| finder.device(locators[slot], system.as_ref()));
        if let [Locator::Label(_), Locator::Label(_)] = locators.0
            && let [Ok(a), Ok(b)] = &devices.0
            && let Err(error) = check_same_disk(a, b)
        {
            devices = PerSlot::from_fn(|_| Err(anyhow!("{error}")));
        }
        let open = devices
            .0
            .iter()
            .flatten()
            .flat_map(|path| open(path))
            .collect();
        let running = running::slot(&cmdline, named, mounted, &devices);
        Self {
            devices,
            running,
            open,
        }
    }

    pub fn device(&self, slot: Slot) -> Result<&Path> {
        let device = self.devices[slot].as_deref();
        device.map_err(|error| Reason::SlotUnusable.error(format!("slot {slot}: {error:#}")))
    }

    /// The disk that the slots are partitions of.
    pub fn disk(&self) -> Option<PathBuf> {
        Some(disk_of(&Block::at(self.device(Slot::A).ok()?)?)?.node())
    }

    /// `None` on a rescue system.
    pub fn running(&self) -> Result<Option<Slot>> {
        let running = self.running.as_ref().copied();
        running.map_err(|error| Reason::SlotUnusable.error(error))
    }
}

fn is_searched(disk: &Block, simulated: bool) -> bool {
    !simulated || disk.backing_file().is_some()
}

/// Opens a device without waiting for a medium, or for the other end of a pipe.
fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
}

fn disk_of(block: &Block) -> Option<Block> {
    block.partition_of().map(|(disk, _)| disk)
}

fn check_same_disk(a: &Path, b: &Path) -> Result<()> {
    let disk = |path| Block::at(path).as_ref().and_then(disk_of);
    ensure!(
        disk(a) == disk(b),
        "the slots' labels lead to different disks ({} and {}); if that is right, name them \
         by PARTUUID= or by device",
        a.display(),
        b.display()
    );
    Ok(())
}

struct Finder {
    simulated: bool,
    partitions: OnceLock<Vec<Partition>>,
}

impl Finder {
    fn partitions(&self) -> &[Partition] {
        let wanted = |disk: &Block| is_searched(disk, self.simulated);
        self.partitions.get_or_init(|| Partition::scan(wanted))
    }

    fn device(&self, locator: &Locator, system: Option<&Block>) -> Result<PathBuf> {
        match locator {
            Locator::Path(path) => Ok(path.clone()),
            _ => Ok(self.partition(locator, system)?.block.node()),
        }
    }

    /// Of several matches, as with a cloned USB stick, the one on the disk
    /// that the `system` runs from.
    fn partition(&self, locator: &Locator, system: Option<&Block>) -> Result<&Partition> {
        let matches = |partition: &&Partition| match locator {
            Locator::Label(label) => partition.label.as_ref() == Some(label),
            Locator::Uuid(uuid) => partition.uuid == *uuid,
            Locator::Path(_) => false,
        };
        let found: Vec<_> = self.partitions().iter().filter(matches).collect();
        let system = system.map(Block::foundations).unwrap_or_default();
        let disks: Vec<_> = system.iter().filter_map(disk_of).collect();
        let local: Vec<_> = found.iter().filter(|p| disks.contains(&p.disk)).collect();
        match (&found[..], &local[..]) {
            ([only], _) | (_, &[only]) => Ok(only),
            ([], _) => bail!("no partition has {locator}; check `slots` in the configuration"),
            ([first, second, ..], _) => bail!(
                "{locator} is on both {} and {}, and the running system's disk does not decide \
                 between them; unplug one, or name the slots by device",
                first.block.node().display(),
                second.block.node().display()
            ),
        }
    }

    /// The device that `root=` names, if that can be told.
    fn root(&self, root: &str, mounted: Option<&Block>) -> Option<PathBuf> {
        if let Some((major, minor)) = root.split_once(':')
            && let (Ok(major), Ok(minor)) = (major.parse(), minor.parse())
        {
            return Some(Block::numbered(major, minor)?.node());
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
