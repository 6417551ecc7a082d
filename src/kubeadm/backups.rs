//! The backups of etcd and of the manifests that each `kubeadm upgrade` leaves.
//!
//! A failing upgrade is tried again and again, and its backups would fill the disk that etcd
//! is on. slotup therefore marks those that its own runs have made, and removes only these.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use log::{info, warn};

use crate::fault::fail;
use crate::host::{Host, files_if_present, visible_files};
use crate::release::Kubernetes;
use crate::text;

const FOLDER: &str = "/etc/kubernetes/tmp";
const ETCD: &str = "/var/lib/etcd";
/// kubeadm appends the time to these.
const KINDS: [&str; 2] = ["kubeadm-backup-etcd-", "kubeadm-backup-manifests-"];
/// This file in a backup holds a serial number and the version that was upgraded to. The time
/// in a backup's name does not order them, since a board's clock may go back.
const MARK: &str = "made-by-slotup";
/// The backups from before so many upgrades are kept, while there is room.
const UPGRADES_KEPT: usize = 3;

/// The backups that were there before kubeadm ran.
pub struct Backups {
    folder: PathBuf,
    earlier: Vec<PathBuf>,
}

struct Marked {
    number: u64,
    version: String,
    size: u64,
    path: PathBuf,
}

impl Backups {
    /// Makes room for one more backup, if older ones are in its way. Returns `None` if the folder
    /// cannot be listed, so that no backup is taken for a new one.
    pub fn before_upgrade(host: &Host) -> Option<Self> {
        let (needed, folder) = (size_of(&host.path(ETCD)), host.path(FOLDER));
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
        for kind in KINDS {
            let last = Marked::all(&self.folder, kind).pop().map(|it| it.number);
            let new = backups(&self.folder, kind).filter(|path| !self.earlier.contains(path));
            for (number, path) in (last.unwrap_or(0).saturating_add(1)..u64::MAX).zip(new) {
                // A backup that cannot be marked is never removed.
                _ = fs::write(path.join(MARK), format!("{number:010} {version}\n"));
            }
            let marked = Marked::all(&self.folder, kind);
            unneeded(&marked).into_iter().for_each(Marked::remove);
        }
    }
}

fn backups(folder: &Path, kind: &str) -> impl Iterator<Item = PathBuf> {
    let is_of_kind = move |path: &PathBuf| {
        path.file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(kind))
    };
    visible_files(folder)
        .unwrap_or_default()
        .into_iter()
        .filter(is_of_kind)
}

impl Marked {
    /// Returns the marked backups of this `kind`, the oldest first.
    fn all(folder: &Path, kind: &str) -> Vec<Self> {
        let mut all: Vec<_> = backups(folder, kind)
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
        let mark = text::read_file(&path.join(MARK)).ok()?;
        let (number, version) = mark.trim().split_once(' ')?;
        Some(Self {
            number: number.parse().ok()?,
            version: version.into(),
            size: size_of(path),
            path: path.into(),
        })
    }
}

/// Returns the backups to remove. Each recent upgrade keeps its first and its last. A try that
/// fails early leaves an empty backup or part of one, so the first whole one is kept too.
fn unneeded(oldest_first: &[Marked]) -> Vec<&Marked> {
    let upgrades = oldest_first.chunk_by(|one, next| one.version == next.version);
    let mut unneeded = Vec::new();
    for (age, tries) in upgrades.rev().enumerate() {
        let largest = tries.iter().map(|it| it.size).max().unwrap_or(0);
        let first_whole = tries.iter().position(|it| it.size >= largest / 2);
        let is_kept = |index| {
            age < UPGRADES_KEPT
                && (index == 0 || index == tries.len() - 1 || Some(index) == first_whole)
        };
        let numbered = tries.iter().enumerate();
        unneeded.extend(
            numbered
                .filter(|(index, _)| !is_kept(*index))
                .map(|(_, it)| it),
        );
    }
    unneeded
}

/// Returns the backups of etcd that may make way for a new one: those of all upgrades but the last.
fn expendable(folder: &Path) -> Vec<Marked> {
    let mut all = Marked::all(folder, KINDS[0]);
    let last = all.last().map(|backup| backup.version.clone());
    all.retain(|backup| Some(&backup.version) != last.as_ref());
    all
}

/// Fails if one more copy of etcd's data would fill the file system.
pub fn check_room(host: &Host) -> Result<()> {
    let (needed, folder) = (size_of(&host.path(ETCD)), host.path(FOLDER));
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

    /// Each try is its upgrade's version and the size of its backup.
    fn removed(tries: &[(&str, u64)]) -> Vec<u64> {
        let backup = |(number, &(version, size)): (u64, &(&str, u64))| Marked {
            number,
            version: version.into(),
            size,
            path: PathBuf::new(),
        };
        let all: Vec<_> = (0..).zip(tries).map(backup).collect();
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
