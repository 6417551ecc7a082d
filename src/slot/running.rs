//! Works out which slot is running. Only the kernel is asked, never the environment.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::sysfs::BlockDevice;
use super::{Extent, PerSlot, Slot};

/// The arguments on the kernel command line that tell which slot is running.
#[derive(Debug, Default, PartialEq)]
pub struct Cmdline {
    /// The value of every `slotup.slot=` argument.
    slots: Vec<String>,
    /// The value of the last `root=` argument, which is the one that the kernel uses.
    pub root: Option<String>,
}

impl Cmdline {
    pub fn parse(line: &str) -> Self {
        let mut quoted = false;
        let words = line.split(|c: char| {
            quoted ^= c == '"';
            c.is_ascii_whitespace() && !quoted
        });
        let mut cmdline = Self::default();
        for word in words.take_while(|&word| word != "--") {
            match word.replace('"', "").split_once('=') {
                Some(("slotup.slot", slot)) => cmdline.slots.push(slot.into()),
                Some(("root", root)) => cmdline.root = Some(root.into()),
                _ => {}
            }
        }
        cmdline
    }
}

/// Returns the running slot, or `None` on a rescue system.
///
/// There are three sources: `slotup.slot=` in `cmdline`, the device `named` by `root=`, and the
/// device `mounted` at `/`. This fails if they contradict each other, or if `slotup.slot=` does not
/// name a slot.
pub fn slot(
    cmdline: &Cmdline,
    named: Option<PathBuf>,
    mounted: Option<BlockDevice>,
    devices: &PerSlot<Result<PathBuf>>,
) -> Result<Option<Slot>> {
    // Each answer is a description of its source, and the slot that the source points to. `None`
    // stands for a partition that is neither slot.
    let mut answers = Vec::new();
    for text in &cmdline.slots {
        let slot = text
            .parse()
            .context("slotup.slot on the kernel command line")?;
        answers.push((format!("slotup.slot={text}"), Some(slot)));
    }
    let root = format!("root={}", cmdline.root.as_deref().unwrap_or_default());
    let mounted = mounted.map(|block| block.node());
    for (source, path) in [(root, named), ("the device mounted at /".into(), mounted)] {
        if let Some(slot) = path.and_then(|path| identify(&path, devices)) {
            answers.push((source, slot));
        }
    }

    let Some((first, running)) = answers.first() else {
        return Ok(None);
    };
    if let Some((second, other)) = answers.iter().find(|(_, slot)| slot != running) {
        let name =
            |slot: &Option<Slot>| slot.map_or("neither slot".into(), |s| format!("slot {s}"));
        bail!(
            "cannot tell which slot is running: {first} means {}, but {second} means {}; \
             check `slots` in the configuration and the boot script",
            name(running),
            name(other)
        );
    }
    Ok(*running)
}

/// Tells which slot the `root` device is. Returns `Some(None)` for a partition that is neither
/// slot, and `None` for a device that allows no conclusion, such as a RAM disk.
fn identify(root: &Path, devices: &PerSlot<Result<PathBuf>>) -> Option<Option<Slot>> {
    let beneath = BlockDevice::at(root)
        .map(|block| block.underlying_devices())
        .unwrap_or_default();
    let paths = beneath.iter().map(BlockDevice::node).chain([root.into()]);
    let extents: Vec<_> = paths.filter_map(|path| Extent::of(&path).ok()).collect();
    let is_root = |slot: &Slot| {
        let extent = devices[*slot]
            .as_ref()
            .ok()
            .and_then(|path| Extent::of(path).ok());
        extent.is_some_and(|extent| extents.contains(&extent))
    };
    // Slots that are files may be stored on the root partition, so with such slots a root that is
    // another partition does not indicate a rescue system.
    let slots_are_devices = devices
        .0
        .iter()
        .all(|d| d.as_ref().is_ok_and(|d| BlockDevice::at(d).is_some()));
    let is_partition = beneath.iter().any(|block| block.partition_of().is_some());
    match Slot::BOTH.into_iter().filter(is_root).collect::<Vec<_>>()[..] {
        [slot] => Some(Some(slot)),
        [] if slots_are_devices && is_partition => Some(None),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_split_as_the_kernel_splits_it() {
        let line = "root=/dev/a x=\"y slotup.slot=a\" root=\"PARTLABEL=my root\" nfsroot=z \
                    slotup.slot=b -- root=/dev/init\n";
        let cmdline = Cmdline::parse(line);
        assert_eq!(cmdline.slots, ["b"]);
        assert_eq!(cmdline.root.as_deref(), Some("PARTLABEL=my root"));
    }
}
