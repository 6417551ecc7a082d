//! Looks into slot a for the files that `boot.scr` will load.

use std::error::Error;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use ext4_view::{Ext4, Ext4Error, Ext4Read};
use log::warn;

use crate::boot::mistyped;
use crate::release::ROOT_PART;
use crate::uboot::EnvText;

const KERNELS: [&str; 2] = ["Image", "Image.gz"];
const BOOT_ENV: &str = "boot.env";
const MAX_BOOT_ENV_SIZE: u64 = 1 << 20;

/// A partition, as the disk and the offset at which the partition starts.
struct Partition(File, u64);

impl Ext4Read for Partition {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(self.0.read_exact_at(to, self.1.saturating_add(offset))?)
    }
}

/// Fails if `boot.scr` would find no kernel in the `part` that starts at `offset` of the `disk`, or
/// would misread its `boot.env`. A part that cannot be read as ext4 passes. `has_own_loading` says
/// whether `board.env` has a command of its own to load a kernel.
pub fn check(disk: &File, offset: u64, part: &str, has_own_loading: bool) -> Result<()> {
    let Ok(files) = Ext4::load(Box::new(Partition(disk.try_clone()?, offset))) else {
        return Ok(());
    };
    let look_up = |folder: &str, name: &str| is_file(&files, &format!("{folder}{name}"));
    let has = |folder, name| look_up(folder, name) == Some(true);
    let has_kernel = |folder| {
        KERNELS
            .iter()
            .any(|name| look_up(folder, name) != Some(false))
    };
    let is_in_boot = part == ROOT_PART || has_kernel("/boot/") || has("/boot/", BOOT_ENV);
    let folder = if is_in_boot { "/boot/" } else { "/" };

    let path = format!("{folder}{BOOT_ENV}");
    let variables = has(folder, BOOT_ENV).then(|| read_boot_env(&files, &path).context(path));
    let sets_ab_load = |text: EnvText| text.to_env().get("ab_load").is_some();
    if variables.transpose()?.is_some_and(sets_ab_load) || has_own_loading {
        return Ok(());
    }
    ensure!(
        has_kernel(folder),
        "the part {part} has no kernel at {folder}Image or {folder}Image.gz; give it that name, for \
         example with `ln -s vmlinuz-VERSION Image`"
    );
    let mut entries = files.read_dir(folder).into_iter().flatten().flatten();
    let is_initramfs = |name: &[u8]| name.starts_with(b"initrd") || name.starts_with(b"initramfs");
    if !has(folder, "initrd.img") && entries.any(|it| is_initramfs(it.file_name().as_ref())) {
        warn!("the kernel gets no initramfs, because that would have to be {folder}initrd.img");
    }
    Ok(())
}

/// Whether `path` leads to a file that is not empty. Returns `None` if that cannot be read.
fn is_file(files: &Ext4, path: &str) -> Option<bool> {
    // The crate would allocate whatever size a damaged link claims to have.
    let link = files.symlink_metadata(path);
    if link.is_ok_and(|it| it.is_symlink() && it.len() > libc::PATH_MAX as u64) {
        return Some(false);
    }
    match files.metadata(path) {
        Ok(found) => Some(found.file_type().is_regular_file() && found.len() > 0),
        Err(Ext4Error::NotFound | Ext4Error::NotADirectory) => Some(false),
        Err(_) => None,
    }
}

fn read_boot_env(files: &Ext4, path: &str) -> Result<EnvText> {
    ensure!(
        files.metadata(path)?.len() <= MAX_BOOT_ENV_SIZE,
        "it is over the limit of 1 MiB"
    );
    let bytes = files.read(path)?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    mistyped::parse_checked(text)
}
