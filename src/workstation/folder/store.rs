//! Reads a folder of releases, and changes it so that its catalog is true at every moment.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use log::info;
use percent_encoding::percent_decode_str;
use tempfile::{NamedTempFile, TempDir};

use super::yaml::Document;
use crate::fault::fail;
use crate::host::lock::{self, Access};
use crate::release::Catalog;
use crate::source::{Location, Reference};
use crate::text;
use crate::workstation::pack::cannot_write;

const NEW_CATALOG: &str = "\
# `slotup publish` and `slotup catalog` keep this file. You may edit it too.
images: []
";

/// The name of the subfolder in which `publish` makes its files.
const DRAFTS: &str = ".slotup-drafts";
/// The name under which a new catalog is written.
const CATALOG_DRAFT: &str = ".slotup-catalog";

/// Temporary files, each with the path that it is going to have.
pub type Drafts = Vec<(NamedTempFile, PathBuf)>;

/// A folder with images, deltas and their catalog.
pub struct Folder {
    pub path: PathBuf,
}

/// The right to add and remove the folder's images, which one process has at a time.
pub struct FilesLock {
    /// An empty subfolder for temporary files. It is removed before the lock is released.
    pub drafts: TempDir,
    _lock: File,
}

/// The catalog, locked for a change. That lock is held only for a moment, so a version can be
/// blocked while another is being packed.
pub struct CatalogEdit {
    /// The catalog as it was before the change.
    pub catalog: Catalog,
    pub document: Document,
    path: PathBuf,
    /// The text that the document gives if nothing is changed.
    unchanged: String,
    _lock: File,
}

impl Folder {
    /// Returns the folder at `path`, which has to have a catalog. `path` may name that catalog too.
    pub fn open(mut path: PathBuf) -> Result<Self> {
        if path.ends_with(Catalog::FILE_NAME) && path.is_file() {
            path.set_file_name(".");
        }
        let folder = Self { path };
        let catalog = folder.catalog_path();
        File::open(&catalog).with_context(|| {
            let path = folder.path.display();
            format!(
                "{path} is not a folder that `slotup publish` has made: cannot read its {}",
                Catalog::FILE_NAME
            )
        })?;
        Ok(folder)
    }

    /// Returns the folder at `path`, and makes it if it is missing.
    pub fn create(path: PathBuf) -> Result<Self> {
        if path.to_string_lossy().contains("://") {
            fail!(
                InvalidConfig,
                "--to takes a local folder; copy that folder to the server afterwards"
            );
        }
        fs::create_dir_all(&path)
            .with_context(|| format!("cannot make the folder {}", path.display()))?;
        Ok(Self { path })
    }

    pub fn catalog_path(&self) -> PathBuf {
        self.path.join(Catalog::FILE_NAME)
    }

    /// Returns the catalog and its text. A folder that has no catalog yet gets an empty one.
    pub fn read(&self) -> Result<(Catalog, String)> {
        let path = self.catalog_path();
        let text = match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => NEW_CATALOG.into(),
            _ => text::read_file(&path)?,
        };
        let catalog = Catalog::parse(&text).with_context(|| path.display().to_string())?;
        Ok((catalog, text))
    }

    /// Returns where the file is that the catalog lists at `url`. The URL of a server is taken for
    /// the folder's own address, if the folder has a file of that name.
    pub fn locate(&self, url: &str) -> Result<Location> {
        let location = Location::File(self.catalog_path()).resolve(url)?;
        let own = file_name_in(url).map(|name| self.path.join(name));
        Ok(
            match own.filter(|it| location.is_remote() && it.is_file()) {
                Some(own) => Location::File(own),
                None => location,
            },
        )
    }

    /// Returns the path of the file at `url`, or `None` if that is on a server. The file may be
    /// missing.
    pub fn file_at(&self, url: &str) -> Option<PathBuf> {
        match self.locate(url) {
            Ok(Location::File(path)) => Some(path),
            _ => None,
        }
    }

    /// Whether `url` is that of a server, and the folder has no file of that name.
    pub fn is_on_server(&self, url: &str) -> bool {
        self.locate(url).is_ok_and(|it| it.is_remote())
    }

    /// Returns the paths of the images and the deltas that `catalog` lists.
    pub fn listed_files(&self, catalog: &Catalog) -> impl Iterator<Item = PathBuf> {
        let urls = catalog.images.iter().flat_map(|image| image.urls());
        urls.filter_map(|url| self.file_at(url))
    }

    /// Waits until no other process adds or removes images, and clears away the drafts of any that
    /// was killed.
    pub fn lock_files(&self) -> Result<FilesLock> {
        let lock = self.lock(".publish.lock")?;
        let left = self.path.join(DRAFTS);
        if left.exists() {
            fs::remove_dir_all(&left).with_context(|| {
                let left = left.display();
                format!("an interrupted slotup has left {left}, and its owner has to delete it")
            })?;
        }
        let mut drafts = tempfile::Builder::new();
        let drafts = drafts.prefix(DRAFTS).rand_bytes(0).tempdir_in(&self.path);
        Ok(FilesLock {
            drafts: drafts.with_context(|| cannot_write(&self.path))?,
            _lock: lock,
        })
    }

    /// Locks the catalog, and reads it for a change.
    pub fn edit(&self) -> Result<CatalogEdit> {
        let (lock, path) = (self.lock(".catalog.lock")?, self.catalog_path());
        if path.is_symlink() {
            fail!(
                InvalidConfig,
                "{} is a link, which a new catalog would replace",
                path.display()
            );
        }
        let (catalog, text) = self.read()?;
        let document = Document::parse(&text).with_context(|| path.display().to_string())?;
        Ok(CatalogEdit {
            catalog,
            unchanged: document.to_string(),
            document,
            path,
            _lock: lock,
        })
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        let file = lock::open(&path).with_context(|| cannot_write(&path))?;
        let acquire = |timeout| {
            let acquired = lock::acquire(&file, Access::Exclusive, timeout);
            acquired.with_context(|| format!("cannot lock {}", path.display()))
        };
        if !acquire(Duration::from_secs(1))? {
            info!(
                "waiting for another slotup that is changing {}",
                self.path.display()
            );
            acquire(Duration::MAX)?;
        }
        Ok(file)
    }
}

impl CatalogEdit {
    /// Gives each of the `drafts` its path, and only then replaces the catalog, in one rename. All
    /// that needs room on the disk comes before the first rename. Returns the new catalog.
    pub fn commit(self, drafts: Drafts) -> Result<Catalog> {
        let text = self.document.to_string();
        let new = text::read(text.as_bytes()).and_then(|text| Catalog::parse(&text));
        let new = new.context("boards could not read the new catalog; prune the folder first")?;
        let catalog = (text != self.unchanged).then(|| self.write_draft(&text));
        let catalog = catalog
            .transpose()
            .with_context(|| cannot_write(&self.path))?;
        for (draft, path) in drafts {
            draft.persist(&path).with_context(|| cannot_write(&path))?;
        }
        sync_folder_of(&self.path)?;
        if let Some(draft) = catalog {
            let renamed = draft.persist(&self.path);
            renamed.with_context(|| cannot_write(&self.path))?;
            sync_folder_of(&self.path)?;
        }
        Ok(new)
    }

    fn write_draft(&self, text: &str) -> Result<NamedTempFile> {
        // The draft has a fixed name, so that this clears away one that a killed process has left.
        _ = fs::remove_file(self.path.with_file_name(CATALOG_DRAFT));
        let mut draft = tempfile::Builder::new();
        draft
            .prefix(CATALOG_DRAFT)
            .rand_bytes(0)
            .permissions(fs::Permissions::from_mode(0o666));
        let mut draft = draft.tempfile_in(self.path.with_file_name("."))?;
        draft.write_all(text.as_bytes())?;
        let file = draft.as_file();
        if let Ok(old) = self.path.metadata() {
            // FAT has no permissions to keep.
            _ = file.set_permissions(old.permissions());
            // rsync and web servers tell a new file only by its length and its time in seconds.
            if old.len() == text.len() as u64 && old.mtime() >= file.metadata()?.mtime() {
                file.set_modified(old.modified()? + Duration::from_secs(2))?;
            }
        }
        file.sync_all()?;
        Ok(draft)
    }
}

/// Returns the name of the file that `url` ends in.
pub fn file_name_in(url: &str) -> Option<String> {
    let name = match Reference::is_meant(url) {
        true => url.split_once('#')?.1,
        false => url.split(['?', '#']).next()?.rsplit('/').next()?,
    };
    let name = percent_decode_str(name).decode_utf8_lossy();
    (!name.is_empty() && !name.contains('/')).then(|| name.into())
}

fn sync_folder_of(path: &Path) -> Result<()> {
    let synced = File::open(path.with_file_name(".")).and_then(|folder| folder.sync_all());
    synced.with_context(|| cannot_write(path))
}
