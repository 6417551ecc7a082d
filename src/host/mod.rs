//! The system that slotup runs on. It is a real board, or a simulated one beneath `--root`.

pub mod clock;
mod config_file;
pub mod hooks;
pub mod lock;
pub mod memory;
mod os_release;
pub mod pace;
pub mod priority;
pub mod process;
pub mod program;
pub mod reboot;
pub mod signals;
pub mod traffic;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail};
use tempfile::NamedTempFile;

pub use config_file::ConfigFile;
pub use os_release::OsRelease;

use crate::config::{self, Config};
use crate::fault::{Because, Reason, fail};
use crate::release::Zone;
use crate::text;

/// Access to the files of the system that slotup runs on, with `--root` taken into account.
#[derive(Clone)]
pub struct Host {
    root: Option<PathBuf>,
}

impl Host {
    pub fn new(root: Option<PathBuf>) -> Result<Self> {
        if let Some(root) = &root {
            fs::read_dir(root)
                .with_context(|| format!("cannot use --root {}", root.display()))
                .because(Reason::InvalidConfig)?;
        }
        Ok(Self { root })
    }

    /// Whether slotup was started with `--root`.
    pub fn is_simulated(&self) -> bool {
        self.root.is_some()
    }

    /// Returns the path `default`, or the same path beneath `--root` if that option is given.
    pub fn path(&self, default: &str) -> PathBuf {
        match &self.root {
            Some(root) => root.join(default.trim_start_matches('/')),
            None => default.into(),
        }
    }

    /// Returns the `configured` path as it is written, or else what [`Self::path`] makes of
    /// `default`.
    pub fn path_or(&self, configured: Option<&Path>, default: &str) -> PathBuf {
        configured.map_or_else(|| self.path(default), Path::to_owned)
    }

    /// Returns the path of a file that lasts until the next boot.
    pub fn runtime_file(&self, name: &str) -> PathBuf {
        self.path("/run/slotup").join(name)
    }

    /// Fills in the default path of `download.auth`, because the code that reads that file does not
    /// know about `--root`.
    pub fn with_default_paths(&self, mut config: Config) -> Config {
        let auth = &mut config.download.auth;
        auth.get_or_insert_with(|| self.path(config::DEFAULT_AUTH));
        config
    }

    /// Returns the kernel's command line, or an empty string if it cannot be read.
    pub fn cmdline(&self) -> String {
        text::read_file(&self.path("/proc/cmdline")).unwrap_or_default()
    }

    pub fn boot_id(&self) -> Result<String> {
        let id = text::read_file(&self.path("/proc/sys/kernel/random/boot_id"));
        Ok(id.because(Reason::InvalidConfig)?.trim().to_owned())
    }

    pub fn os_release(&self) -> OsRelease {
        let text = text::read_file(&self.path("/etc/os-release"))
            .or_else(|_| text::read_file(&self.path("/usr/lib/os-release")));
        OsRelease::parse(&text.unwrap_or_default())
    }

    /// Reads the time zone of this IANA `name`. If that fails, the result holds the error message.
    pub fn zone(&self, name: &str) -> Zone {
        let path = self.path("/usr/share/zoneinfo").join(name);
        let read = || fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
        let file = Zone::check_name(name).and_then(|()| read());
        Zone(file.map(Into::into).map_err(|error| format!("{error:#}")))
    }

    /// Returns the names that the device tree gives this board, with the most specific first.
    pub fn device_tree_names(&self) -> Vec<String> {
        let names = text::read_file(&self.path("/proc/device-tree/compatible")).unwrap_or_default();
        let names = names.split(['\0', '\n']).filter(|name| !name.is_empty());
        names.map(String::from).collect()
    }

    /// Returns the host name in lower case, which is how the kubelet registers it.
    pub fn name(&self) -> String {
        let name = text::read_file(&self.path("/proc/sys/kernel/hostname"))
            .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into());
        name.trim().to_ascii_lowercase()
    }
}

/// Creates a temporary file in the folder of `path`, so that it can be renamed to `path`. The file
/// is removed if it is dropped before that.
pub fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    // If `path` were a device or a link, the rename would replace it and not write through it.
    if fs::symlink_metadata(path).is_ok_and(|file| !file.is_file()) {
        fail!(InvalidConfig, "{} is not a plain file", path.display());
    }
    tempfile::Builder::new()
        .prefix(".slotup-")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(path.with_file_name("."))
        .with_context(|| format!("cannot write beside {}", path.display()))
}

/// Returns the [`visible_files`] of `folder`, or no files if the folder does not exist. A dangling
/// link on the way to it is still an error, because the link may lead to a partition that is not
/// mounted.
pub fn files_if_present(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let is_dangling = |path: &Path| path.is_symlink() && !path.exists();
    match visible_files(folder) {
        Err(error)
            if error.kind() == io::ErrorKind::NotFound && !folder.ancestors().any(is_dangling) =>
        {
            Ok(Vec::new())
        }
        files => files,
    }
}

/// Fails if a folder beside `folder` has nearly the same name, because slotup would ignore the
/// files in it.
pub fn check_no_misspelling_of(folder: &Path) -> Result<()> {
    let stem = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.trim_end_matches(".d").to_owned()
    };
    let is_misspelling = |path: &&PathBuf| {
        let (typed, wanted) = (stem(path), stem(folder));
        let is_longer =
            typed.starts_with(&wanted) && !typed.contains('.') && path.extension().is_some();
        *path != folder
            && path.is_dir()
            && !typed.ends_with('~')
            && (is_longer || text::is_typo_of(&typed, &wanted))
    };
    let beside = folder.parent().and_then(|it| visible_files(it).ok());
    match beside.iter().flatten().find(is_misspelling) {
        Some(path) => bail!(
            "the files in {} would be ignored; move them to {}",
            path.display(),
            folder.display()
        ),
        None => Ok(()),
    }
}

/// Returns the entries of `folder` whose names do not start with a dot, in the order of their
/// names.
pub fn visible_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_unstable_by_key(fs::DirEntry::file_name);
    Ok(entries.iter().map(fs::DirEntry::path).collect())
}
