//! The kinds of device that can hold the environment.

mod disk;
mod interface;
mod nor;

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::fs::major;

use self::disk::Disk;
pub use self::interface::Medium;
use self::nor::Nor;

const MTD_CHARACTER_MAJOR: u32 = 90;
const MTD_BLOCK_MAJOR: u32 = 31;

/// Returns the medium for `device`, which is a path or `mtd:LABEL`. Fails unless that is a block
/// device, a file or NOR flash.
pub fn open(device: &Path) -> Result<Box<dyn Medium>> {
    let path = match device.to_str().and_then(|name| name.strip_prefix("mtd:")) {
        Some(label) => nor::find(label)?,
        None => device.into(),
    };
    let name = path.display().to_string();
    let node = fs::metadata(&path);
    let node = node.with_context(|| format!("cannot open the environment's device {name}"))?;
    let kind = node.file_type();
    match major(node.rdev()) {
        MTD_CHARACTER_MAJOR if kind.is_char_device() => {
            Ok(Box::new(Nor::probe(path).context(name)?))
        }
        MTD_BLOCK_MAJOR if kind.is_block_device() => {
            bail!(
                "{name} is flash behind an emulated block device; name the /dev/mtdN of the same \
                 number instead"
            )
        }
        _ if kind.is_file() || kind.is_block_device() => Ok(Box::new(Disk(path))),
        _ => bail!("{name} is not a block device, a file or NOR flash"),
    }
}
