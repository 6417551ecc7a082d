//! Creates the files for an environment that U-Boot has never saved, as on a FAT partition.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use log::info;

use super::fw_config::CopyLocation;
use crate::host::Host;

/// Creates a blank file of the required size for each location whose file is missing or empty.
pub fn missing_files(locations: &[CopyLocation], host: &Host) -> Result<()> {
    for path in locations.iter().map(|location| &location.device) {
        let is_missing = match path.metadata() {
            Ok(file) => file.is_file() && file.len() == 0,
            Err(_) => !path.is_symlink() && !path.to_string_lossy().starts_with("mtd:"),
        };
        let in_this_file = locations.iter().filter(|location| location.device == *path);
        let end = |location: &CopyLocation| {
            Some(u64::try_from(location.offset).ok()? + location.size as u64)
        };
        // A negative offset counts from the end, so it does not tell how long the file has to be.
        // Such a file is not created.
        let length = in_this_file
            .map(end)
            .try_fold(0, |most, end| Some(end?.max(most)));
        if let Some(length) = length.filter(|_| is_missing) {
            create(path, length, host)
                .with_context(|| format!("cannot create {}", path.display()))?;
            info!("created {}", path.display());
        }
    }
    Ok(())
}

/// Creates a file of `length` zero bytes, and flushes it. A path under /dev is refused.
fn create(path: &Path, length: u64, host: &Host) -> Result<()> {
    let folder = path.with_file_name(".").canonicalize();
    let folder = folder.context("its folder is missing; is the partition mounted?")?;
    let is_beneath = |dev: &Path| dev.canonicalize().is_ok_and(|dev| folder.starts_with(dev));
    ensure!(
        !is_beneath(Path::new("/dev")) && !is_beneath(&host.path("/dev")),
        "there is no such device, and U-Boot would never read a file in its place"
    );
    let file = File::options().append(true).create(true).open(path)?;
    file.set_len(length)?;
    file.sync_all()?;
    Ok(File::open(folder)?.sync_all()?)
}
