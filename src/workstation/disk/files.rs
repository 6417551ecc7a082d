//! Collects and checks the files for the FAT partition.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::script;
use crate::boot::mistyped;
use crate::text;
use crate::uboot::EnvText;

/// The name of the file from which `boot.scr` takes the board's own variables.
const BOARD_ENV: &str = "board.env";

/// The files are held in memory, so together they may have at most this many bytes.
const MAX_TOTAL_SIZE: u64 = 512 << 20;
const MAX_DEPTH: usize = 8;

/// The files and folders in one folder, by their names.
#[derive(Default)]
pub struct Folder(pub Vec<(String, Entry)>);

/// One thing in a folder.
pub enum Entry {
    File(Vec<u8>),
    Folder(Folder),
}

impl Folder {
    /// Returns `boot.scr`, and all that the folder of `--files` holds. Fails if U-Boot would boot
    /// by one of those files in place of the script.
    pub fn for_boot_partition(files: Option<&Path>) -> Result<Self> {
        let mut room = MAX_TOTAL_SIZE;
        let read = files.map(|path| Self::read(path, "", &mut room));
        let mut folder = read.transpose()?.unwrap_or_default();
        let script = ("boot.scr".into(), Entry::File(script::boot_scr()));
        folder.0.insert(0, script);
        Ok(folder)
    }

    /// Reads the folder at `path`, in the order of its names. `inside` is its path on the FAT
    /// partition, in lower case. `room` is the number of bytes that may still be read.
    fn read(path: &Path, inside: &str, room: &mut u64) -> Result<Self> {
        ensure!(
            inside.matches('/').count() <= MAX_DEPTH,
            "{} lies over {MAX_DEPTH} folders deep; does a link lead in a circle?",
            path.display()
        );
        let listed = fs::read_dir(path).and_then(|all| all.map(|it| Ok(it?.path())).collect());
        let mut paths: Vec<_> =
            listed.with_context(|| format!("cannot list {}", path.display()))?;
        paths.sort();
        let mut folder = Self::default();
        for path in paths {
            let name = fat_name(&path, &folder).with_context(|| path.display().to_string())?;
            let inside = format!("{inside}/{}", name.to_lowercase());
            let entry = match path.is_dir() && inside != "/boot.scr" {
                true => Entry::Folder(Self::read(&path, &inside, room)?),
                false => Entry::File(
                    read_file(&path, &inside, room).with_context(|| path.display().to_string())?,
                ),
            };
            folder.0.push((name, entry));
        }
        Ok(folder)
    }

    /// Returns how many bytes the folder takes at most, on a FAT with clusters of this size.
    pub fn size(&self, cluster: u64) -> u64 {
        // The entries for the longest name take less than 1 KiB.
        let size_of = |(_, entry): &(String, Entry)| match entry {
            Entry::File(bytes) => 1024 + (bytes.len() as u64).next_multiple_of(cluster),
            Entry::Folder(folder) => 1024 + folder.size(cluster),
        };
        cluster + self.0.iter().map(size_of).sum::<u64>()
    }

    /// Whether board.env has its own command for loading a kernel.
    pub fn sets_ab_load(&self) -> bool {
        self.0.iter().any(|(name, entry)| match entry {
            Entry::File(text) if name.eq_ignore_ascii_case(BOARD_ENV) => {
                EnvText::parse(text).is_ok_and(|it| it.to_env().get("ab_load").is_some())
            }
            _ => false,
        })
    }
}

/// Returns the last name of `path`. Fails if FAT cannot store it in `folder`.
fn fat_name(path: &Path, folder: &Folder) -> Result<String> {
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.context("its name is not UTF-8")?;
    ensure!(
        !name.contains(|c: char| c.is_control() || "\"*:<>?\\|".contains(c))
            && !name.ends_with(['.', ' ']),
        "FAT allows none of \" * : < > ? \\ | in a name, and no dot or blank at its end"
    );
    let is_same = |other: &&String| other.to_lowercase() == name.to_lowercase();
    if let Some(other) = folder.0.iter().map(|(other, _)| other).find(is_same) {
        bail!("FAT cannot tell its name from {other}");
    }
    Ok(name.into())
}

/// Reads the file at `path`, which goes to the path `inside` the FAT partition.
fn read_file(path: &Path, inside: &str, room: &mut u64) -> Result<Vec<u8>> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a plain file");
    *room = room
        .checked_sub(metadata.len())
        .context("it does not fit: the files may have 512 MiB in all")?;
    if let Some(name) = inside.strip_prefix('/') {
        if name == BOARD_ENV {
            return read_board_env(path);
        }
        // `boot.env` is the name of the file in a slot, and Windows likes to append `.txt`.
        ensure!(
            !["boot.env", "board.env.txt"].contains(&name),
            "boot.scr would not read it; name it {BOARD_ENV}"
        );
    }
    let bytes = fs::read(path)?;
    let is_our_script = || String::from_utf8_lossy(&bytes).contains(script::MARK);
    let competes = match inside {
        "/boot.scr" | "/extlinux/extlinux.conf" | "/boot/extlinux/extlinux.conf" => true,
        "/boot.scr.uimg" => !is_our_script(),
        _ => false,
    };
    ensure!(
        !competes,
        "U-Boot would boot by this file in place of slotup's boot.scr, and never fall back; leave \
         it out, and put its kernel arguments into {BOARD_ENV} as ab_args=..."
    );
    Ok(bytes)
}

/// Reads board.env, and returns it as the plain text that U-Boot can import.
fn read_board_env(path: &Path) -> Result<Vec<u8>> {
    let text = text::read_file_bytes(path)?;
    mistyped::parse_checked(&text)?;
    Ok(text)
}
