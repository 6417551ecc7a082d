//! The backups of etcd and of the manifests that each `kubeadm upgrade` leaves.
//!
//! A failing upgrade is tried again and again, and its backups would fill the disk that etcd is on.
//! slotup therefore removes old backups. It marks the backups that its own runs of kubeadm have
//! made, and never removes any others.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use log::{info, warn};

use crate::fault::fail;
use crate::host::{Host, files_if_present, visible_files};
use crate::release::Kubernetes;
use crate::text;

/// The folder in which kubeadm puts its backups.
const FOLDER: &str = "/etc/kubernetes/tmp";
/// The folder in which the etcd of a kubeadm cluster keeps its data.
pub const ETCD_FOLDER: &str = "/var/lib/etcd";
/// The name of a backup is one of these prefixes, followed by the time.
const NAME_PREFIXES: [&str; 2] = ["kubeadm-backup-etcd-", "kubeadm-backup-manifests-"];
/// The file that marks a backup as slotup's. It holds a serial number and the version that was
/// upgraded to. The time in a backup's name cannot order the backups, because a board's clock may
/// go back.
const MARK_FILE: &str = "made-by-slotup";
/// The backups of this many recent upgrades are kept, as long as there is room.
const UPGRADES_KEPT: usize = 3;

/// A list of the backups that existed before kubeadm ran, by which the new ones are recognised.
pub struct Backups {
    folder: PathBuf,
    earlier: Vec<PathBuf>,
}

/// A backup that one of slotup's own runs of kubeadm has made.
struct MarkedBackup {
    number: u64,
    version: String,
    size: u64,
    path: PathBuf,
}

impl Backups {
    /// Removes old backups if a new one would not fit otherwise, and lists those that are left.
    /// Returns `None` if the folder cannot be listed, because an existing backup could then be
    /// mistaken for a new one.
    pub fn before_upgrade(host: &Host) -> Option<Self> {
        let (needed, folder) = (size_of(&host.path(ETCD_FOLDER)), host.path(FOLDER));
        for backup in expendable(&folder) {
            if free_bytes(&folder) < needed {
                backup.remove();
            }
        }
        let earlier = files_if_present(&folder).ok()?;
        Some(Self { folder, earlier })
    }

    /// Marks the backups that are new, and removes the marked ones that are not needed.
    pub fn tidy_after_upgrade(self, version: Kubernetes) {
        for prefix in NAME_PREFIXES {
            let last = MarkedBackup::all(&self.folder, prefix)
                .pop()
                .map(|it| it.number);
            let new = backups(&self.folder, prefix).filter(|path| !self.earlier.contains(path));
            for (number, path) in (last.unwrap_or(0).saturating_add(1)..u64::MAX).zip(new) {
                // A backup that cannot be marked is never removed.
                _ = fs::write(path.join(MARK_FILE), format!("{number:010} {version}\n"));
            }
            let marked = MarkedBackup::all(&self.folder, prefix);
            unneeded(&marked).into_iter().for_each(MarkedBackup::remove);
        }
    }
}

fn backups(folder: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let has_prefix = move |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    };
    visible_files(folder)
        .unwrap_or_default()
        .into_iter()
        .filter(has_prefix)
}

impl MarkedBackup {
    /// Returns the marked backups whose names begin with `prefix`, with the oldest first.
    fn all(folder: &Path, prefix: &str) -> Vec<Self> {
        let mut all: Vec<_> = backups(folder, prefix)
            .filter_map(|it| Self::read(&it))
            .collect();
        all.sort_unstable_by_key(|backup| backup.number);
        all
    }

    fn remove(&self) {
        match fs::remove_dir_all(&self.path) {
            Ok(()) => info!("removed the backup {}", self.path.display()),
            Err(error) => warn!("cannot remove {}: {error}", self.path.display()),
        }
    }

    fn read(path: &Path) -> Option<Self> {
        let mark = text::read_file(&path.join(MARK_FILE)).ok()?;
        let (number, version) = mark.trim().split_once(' ')?;
        Some(Self {
            number: number.parse().ok()?,
            version: version.into(),
            size: size_of(path),
            path: path.into(),
        })
    }
}

/// Returns the backups to remove. For each recent upgrade, the backups of the first and the last
/// attempt are kept. An attempt that fails early leaves an empty or partial backup, so the first
/// complete backup is kept too.
fn unneeded(oldest_first: &[MarkedBackup]) -> Vec<&MarkedBackup> {
    let upgrades = oldest_first.chunk_by(|one, next| one.version == next.version);
    let mut unneeded = Vec::new();
    for (age, attempts) in upgrades.rev().enumerate() {
        let largest = attempts.iter().map(|it| it.size).max().unwrap_or(0);
        let first_complete = attempts.iter().position(|it| it.size >= largest / 2);
        let is_kept = |index| {
            age < UPGRADES_KEPT
                && (index == 0 || index == attempts.len() - 1 || Some(index) == first_complete)
        };
        let numbered = attempts.iter().enumerate();
        unneeded.extend(
            numbered
                .filter(|(index, _)| !is_kept(*index))
                .map(|(_, it)| it),
        );
    }
    unneeded
}

/// Returns the backups of etcd that may be removed to make room for a new one. These are the
/// backups of all upgrades except the last.
fn expendable(folder: &Path) -> Vec<MarkedBackup> {
    let mut all = MarkedBackup::all(folder, NAME_PREFIXES[0]);
    let last = all.last().map(|backup| backup.version.clone());
    all.retain(|backup| Some(&backup.version) != last.as_ref());
    all
}

/// Fails if one more copy of etcd's data would fill the file system.
pub fn check_room(host: &Host) -> Result<()> {
    let (needed, folder) = (size_of(&host.path(ETCD_FOLDER)), host.path(FOLDER));
    let freed = expendable(&folder).iter().map(|backup| backup.size).sum();
    let free = free_bytes(&folder).saturating_add(freed);
    if free < needed {
        fail!(
            KubeadmFailed,
            "kubeadm's backup of etcd takes {} in {FOLDER}, and {} are free; make room there",
            ByteSize(needed),
            ByteSize(free)
        );
    }
    Ok(())
}

fn free_bytes(folder: &Path) -> u64 {
    let room = folder
        .ancestors()
        .find_map(|it| rustix::fs::statvfs(it).ok());
    room.map_or(u64::MAX, |room| room.f_bavail * room.f_frsize)
}

fn size_of(folder: &Path) -> u64 {
    let inside = |entry: &PathBuf| match entry.symlink_metadata() {
        Ok(file) if file.is_dir() => size_of(entry),
        file => file.map_or(0, |file| file.len()),
    };
    visible_files(folder)
        .unwrap_or_default()
        .iter()
        .map(inside)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the indices of the attempts whose backups are removed. Each attempt is given as its
    /// upgrade's version and the size of its backup.
    fn removed(attempts: &[(&str, u64)]) -> Vec<u64> {
        let backup = |(number, &(version, size)): (u64, &(&str, u64))| MarkedBackup {
            number,
            version: version.into(),
            size,
            path: PathBuf::new(),
        };
        let all: Vec<_> = (0..).zip(attempts).map(backup).collect();
        unneeded(&all).iter().map(|it| it.number).collect()
    }

    #[test]
    fn the_backup_from_before_each_of_the_last_three_upgrades_is_kept() {
        assert_eq!(removed(&[("a", 9), ("a", 9), ("a", 9), ("a", 9)]), [1, 2]);
        assert_eq!(
            removed(&[("a", 0), ("a", 2), ("a", 9), ("a", 9), ("a", 9)]),
            [1, 3]
        );
        assert_eq!(removed(&[("a", 9), ("b", 9), ("c", 9), ("d", 9)]), [0]);
    }
}
