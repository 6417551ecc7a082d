//! Writing to a block device or a file, an eMMC boot area included.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use log::warn;

use crate::slot::{Block, is_read_only};

/// With no `bytes`, this only finds out whether a write would be allowed.
pub fn write(path: &Path, offset: u64, bytes: &[u8]) -> Result<()> {
    let _unprotected = Unprotected::new(path)?;
    let file = File::options().write(true).open(path)?;
    ensure!(!is_read_only(&file)?, "the device is read-only");
    if !bytes.is_empty() {
        file.write_all_at(bytes, offset)?;
        file.sync_all()?;
    }
    Ok(())
}

/// The kernel keeps an eMMC's boot areas read-only through `force_ro`. This
/// clears it, and sets it again however the write ends.
struct Unprotected(PathBuf);

impl Unprotected {
    fn new(device: &Path) -> Result<Option<Self>> {
        let switch = Block::at(device).map(|block| block.attribute("force_ro"));
        let Some(switch) =
            switch.filter(|switch| fs::read(switch).is_ok_and(|v| v.starts_with(b"1")))
        else {
            return Ok(None);
        };
        fs::write(&switch, "0").with_context(|| format!("cannot clear {}", switch.display()))?;
        Ok(Some(Self(switch)))
    }
}

impl Drop for Unprotected {
    fn drop(&mut self) {
        if let Err(error) = fs::write(&self.0, "1") {
            warn!("cannot set {} again: {error}", self.0.display());
        }
    }
}
