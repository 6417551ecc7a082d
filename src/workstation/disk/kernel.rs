//! Looks into slot a for the files that `boot.scr` will load.

use anyhow::{Context, Result, bail, ensure};
use log::warn;

use super::volume::Volume;
use crate::boot::mistyped;
use crate::release::ROOT_PART;

const KERNELS: [&str; 2] = ["Image", "Image.gz"];
const INITRAMFS: &str = "initrd.img";
const BOOT_ENV: &str = "boot.env";
const MAX_BOOT_ENV_SIZE: u64 = 1 << 20;

/// Fails if `boot.scr` could not load a kernel from the `files` of this `part`, or would misread its
/// `boot.env`. `has_own_loading` says whether `board.env` has a command of its own to load a kernel.
pub fn check(files: &Volume, part: &str, has_own_loading: bool) -> Result<()> {
    let is_in_boot = |name: &&str| matches!(files.size_of(&format!("/boot/{name}")), Ok(Some(_)));
    let folder = match part == ROOT_PART || KERNELS.iter().chain([&BOOT_ENV]).any(is_in_boot) {
        true => "/boot/",
        false => "/",
    };
    let boot_env = format!("{folder}{BOOT_ENV}");
    if sets_ab_load(files, &boot_env).context(boot_env)? || has_own_loading {
        return Ok(());
    }

    let size_of = |name| files.size_of(&format!("{folder}{name}"));
    let kernels = KERNELS.map(size_of);
    if !kernels.iter().any(|size| matches!(size, Ok(Some(1..)))) {
        for (name, size) in KERNELS.iter().zip(kernels) {
            ensure!(size?.is_none(), "{folder}{name} is empty");
        }
        bail!(
            "it has no kernel at {folder}Image or {folder}Image.gz; give the kernel that name, for \
             example with `ln -s vmlinuz-VERSION Image`"
        );
    }

    let initramfs = size_of(INITRAMFS)?;
    ensure!(initramfs != Some(0), "{folder}{INITRAMFS} is empty");
    let is_initramfs = |name: &String| name.starts_with("initrd") || name.starts_with("initramfs");
    if initramfs.is_none() && files.names_in(folder).iter().any(is_initramfs) {
        warn!("the kernel gets no initramfs, because that would have to be {folder}{INITRAMFS}");
    }
    Ok(())
}

/// Checks the `boot.env` at `path`, if there is one, and returns whether it sets `ab_load`.
fn sets_ab_load(files: &Volume, path: &str) -> Result<bool> {
    let Some(size) = files.size_of(path)? else {
        return Ok(false);
    };
    ensure!(size <= MAX_BOOT_ENV_SIZE, "it is over the limit of 1 MiB");
    let bytes = files.read(path)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let variables = mistyped::parse_checked(text)?.to_env();
    Ok(variables.get("ab_load").is_some())
}
