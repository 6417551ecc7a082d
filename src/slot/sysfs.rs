//! Reads what the kernel says about block devices in sysfs.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

/// A block device, such as a disk or a partition, identified by its directory in sysfs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockDevice(PathBuf);

impl BlockDevice {
    pub fn all() -> Vec<Self> {
        Self::listed_in(Path::new("/sys/class/block"))
    }

    /// Returns the block device that has this device number.
    pub fn numbered(major: u32, minor: u32) -> Option<Self> {
        let link = format!("/sys/dev/block/{major}:{minor}");
        fs::canonicalize(link).ok().map(Self)
    }

    /// Returns the block device that the node at `path` stands for, or `None` if it is no such
    /// node.
    pub fn at(path: &Path) -> Option<Self> {
        let node = fs::metadata(path).ok()?;
        node.file_type().is_block_device().then_some(())?;
        Self::numbered(major(node.rdev()), minor(node.rdev()))
    }

    /// Returns the block device of the file system that `path` is on.
    pub fn holding(path: &Path) -> Option<Self> {
        let device = fs::metadata(path).ok()?.dev();
        Self::numbered(major(device), minor(device))
    }

    fn listed_in(directory: &Path) -> Vec<Self> {
        let links = fs::read_dir(directory).into_iter().flatten().flatten();
        let found = links.filter_map(|link| fs::canonicalize(link.path()).ok());
        let mut blocks: Vec<_> = found.map(Self).collect();
        blocks.sort_unstable();
        blocks
    }

    /// Returns the path of this device's node in /dev.
    pub fn node(&self) -> PathBuf {
        let name = self.0.file_name().unwrap_or_default().to_string_lossy();
        Path::new("/dev").join(name.replace('!', "/"))
    }

    /// Returns the path of this device's sysfs attribute `name`.
    pub fn attribute(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn text(&self, attribute: &str) -> Option<String> {
        let text = fs::read_to_string(self.attribute(attribute)).ok()?;
        Some(text.trim_end_matches('\n').to_owned())
    }

    fn number(&self, attribute: &str) -> Option<u64> {
        self.text(attribute)?.parse().ok()
    }

    /// Returns the disk that this partition is on, and its number there. Returns `None` if this
    /// device is not a partition.
    pub fn partition_of(&self) -> Option<(Self, u64)> {
        Some((Self(self.0.parent()?.into()), self.number("partition")?))
    }

    /// Returns the disk that this partition is on, or the device itself if it is not a partition.
    pub fn disk(&self) -> Self {
        self.partition_of().map_or(self.clone(), |(disk, _)| disk)
    }

    /// Returns the partitions that the kernel knows on this disk.
    pub fn partitions(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let all = folders.map(|entry| Self(entry.path()));
        all.filter(|block| block.partition_of().is_some()).collect()
    }

    /// Returns the size of the device, in bytes.
    pub fn size(&self) -> u64 {
        self.number("size").unwrap_or(0) * 512
    }

    /// Returns where this partition starts on its disk, in bytes, or 0 if it is not a partition.
    pub fn start(&self) -> u64 {
        self.number("start").unwrap_or(0) * 512
    }

    /// Returns the size of the disk's logical sectors, in bytes.
    pub fn sector_size(&self) -> u64 {
        self.disk()
            .number("queue/logical_block_size")
            .unwrap_or(512)
    }

    /// Returns the file behind this loop device and the offset into it, or `None` if this is not a
    /// loop device with a file.
    pub fn backing_file(&self) -> Option<(PathBuf, u64)> {
        let file = self.text("loop/backing_file")?;
        Some((file.into(), self.number("loop/offset")?))
    }

    /// Returns the devices at the bottom of this device-mapper stack. For a device that is not
    /// stacked on others, it returns the device itself.
    pub fn underlying_devices(&self) -> Vec<Self> {
        match &Self::listed_in(&self.0.join("slaves"))[..] {
            [] => vec![self.clone()],
            beneath => beneath.iter().flat_map(Self::underlying_devices).collect(),
        }
    }
}
