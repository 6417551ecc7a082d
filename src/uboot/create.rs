//! Making the files of an environment that U-Boot has never saved, as on a FAT partition.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use log::info;

use super::fw_config::Place;
use crate::host::Host;

/// Gives each place whose file is missing or empty a blank file of the size that it needs.
pub fn missing_files(places: &[Place], host: &Host) -> Result<()> {
    for path in places.iter().map(|place| &place.device) {
        let is_missing = match path.metadata() {
            Ok(file) => file.is_file() && file.len() == 0,
            Err(_) => !path.is_symlink() && !path.to_string_lossy().starts_with("mtd:"),
        };
        let own = places.iter().filter(|place| place.device == *path);
        let end = |place: &Place| Some(u64::try_from(place.offset).ok()? + place.size as u64);
        // An offset from the end says nothing of the length.
        let length = own.map(end).try_fold(0, |most, end| Some(end?.max(most)));
        if let Some(length) = length.filter(|_| is_missing) {
            create(path, length, host)
                .with_context(|| format!("cannot create {}", path.display()))?;
            info!("created {}", path.display());
        }
    }
    Ok(())
}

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
