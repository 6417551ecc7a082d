//! Reads files from the ext4 or FAT file system in a partition of the new disk.

use std::error::Error;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Cursor;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ext4_view::{Ext4, Ext4Error, Ext4Read};
use hadris_fat::FatVolume;
use memmap2::{Mmap, MmapOptions};

use crate::image::{Filesystem, number};

/// U-Boot follows at most this many symbolic links in one path.
const MAX_LINKS: usize = 7;

/// These are the offsets of two fields in ext4's superblock.
const INODE_SIZE: usize = 0x458;
const INCOMPATIBLE_FEATURES: usize = 0x460;

/// This bit of the incompatible features lets ext4 keep small files and folders in their inodes.
const INLINE_DATA: u64 = 0x8000;

/// A file system from which stock U-Boot can load files.
pub enum Volume {
    Ext4(Ext4),
    Fat(Box<FatVolume<Cursor<Mmap>>>),
}

struct Partition(Mmap);

impl Ext4Read for Partition {
    fn read(&mut self, offset: u64, to: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        let bytes = self.0.get(offset as usize..);
        let bytes = bytes.and_then(|rest| rest.get(..to.len()));
        to.copy_from_slice(bytes.ok_or("a block lies past the end of the file system")?);
        Ok(())
    }
}

impl Volume {
    /// Opens the file system in this `range` of the `disk`. Fails if stock U-Boot could not read it.
    /// Returns `None` for an ext4 that U-Boot may well read, but the crate ext4-view does not.
    pub fn open(disk: &File, range: Range<u64>) -> Result<Option<Self>> {
        let mut options = MmapOptions::new();
        let length = (range.end - range.start) as usize;
        // SAFETY: the disk is a draft under a temporary name, and its slot has been written.
        #[allow(unsafe_code)]
        let bytes = unsafe { options.offset(range.start).len(length).map(disk) }?;
        let advice = "and a stock U-Boot reads only ext4 and FAT; pack the kernel in one of those \
                      with `--part boot=FILE`, or set ab_load in board.env if your U-Boot reads more";
        let Some(Filesystem { name, .. }) = Filesystem::of(&bytes) else {
            let fat = FatVolume::open(Cursor::new(bytes));
            let fat = fat.map_err(|_| anyhow!("it holds no known file system, {advice}"))?;
            return Ok(Some(Self::Fat(fat.into())));
        };
        ensure!(name == "ext", "it is {name}, {advice}");

        ensure!(
            number(&bytes, INCOMPATIBLE_FEATURES, 4) & INLINE_DATA == 0,
            "it has the feature inline_data, which U-Boot cannot read; run mke2fs without it"
        );
        // ext4-view would take a file system with smaller inodes for a corrupt one.
        if number(&bytes, INODE_SIZE, 2) < 256 {
            return Ok(None);
        }
        match Ext4::load(Box::new(Partition(bytes))) {
            Err(Ext4Error::Incompatible(_)) => Ok(None),
            loaded => Ok(Some(Self::Ext4(loaded?))),
        }
    }

    /// Returns the size of the plain file at `path`, or `None` if there is none. Fails if the path
    /// has a link that leads nowhere.
    pub fn size_of(&self, path: &str) -> Result<Option<u64>> {
        match self {
            Self::Ext4(files) => {
                let Some(path) = resolve(files, path.as_ref(), &mut 0)? else {
                    return Ok(None);
                };
                let found = files.metadata(path.as_os_str().as_bytes())?;
                Ok(found.file_type().is_regular_file().then(|| found.len()))
            }
            Self::Fat(files) => match files.open_path(path) {
                Err(hadris_fat::Error::EntryNotFound | hadris_fat::Error::NotADirectory) => {
                    Ok(None)
                }
                found => {
                    let found = found.map_err(anyhow::Error::msg)?;
                    Ok(found.is_file().then(|| found.len()))
                }
            },
        }
    }

    /// Returns the content of a file that [`Self::size_of`] has found.
    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        match self {
            Self::Ext4(files) => Ok(files.read(path)?),
            Self::Fat(files) => {
                let bytes = files.open_file_path(path);
                let bytes = bytes.and_then(|mut file| file.read_to_vec());
                bytes.map_err(anyhow::Error::msg)
            }
        }
    }

    /// Lists the names in `folder`, up to the first entry that cannot be read.
    pub fn names_in(&self, folder: &str) -> Vec<String> {
        match self {
            Self::Ext4(files) => {
                let entries = files.read_dir(folder).into_iter().flatten();
                let entries = entries.map_while(Result::ok);
                Vec::from_iter(entries.map(|it| it.file_name().display().to_string()))
            }
            Self::Fat(files) => {
                // hadris-fat cannot open the top folder by its path.
                let folder = files.open_dir_path(folder);
                let entries = folder.unwrap_or_else(|_| files.root_dir()).entries();
                Vec::from_iter(entries.map_while(Result::ok).map(|it| it.name().into()))
            }
        }
    }
}

/// Follows the links in `path`, and counts them in `links`. Returns `None` if the file is absent.
/// ext4-view can follow links too, but it does not say which one is broken, and it allocates
/// whatever size a damaged link claims to have.
fn resolve(files: &Ext4, path: &Path, links: &mut usize) -> Result<Option<PathBuf>> {
    let mut place = PathBuf::from("/");
    for component in path.components() {
        if component == Component::ParentDir {
            place.pop();
            continue;
        }
        let next = place.join(component);
        let found = match files.symlink_metadata(next.as_os_str().as_bytes()) {
            Err(Ext4Error::NotFound | Ext4Error::NotADirectory) => return Ok(None),
            found => found?,
        };
        if !found.is_symlink() {
            place = next;
            continue;
        }
        let link = next.display();
        *links += 1;
        ensure!(*links <= MAX_LINKS, "{link} leads through too many links");
        ensure!(
            found.len() <= libc::PATH_MAX as u64,
            "the link {link} is damaged"
        );
        let target = files.read_link(next.as_os_str().as_bytes())?;
        let target = place.join(OsStr::from_bytes(target.as_ref()));
        place = resolve(files, &target, links)?.with_context(|| {
            let target = target.display();
            format!("the link {link} leads to {target}, which is not in this part")
        })?;
    }
    Ok(Some(place))
}
