//! The backups of etcd and of the manifests that each `kubeadm upgrade` leaves.
//!
//! A failing upgrade is tried again and again, and its backups would fill the disk that etcd
//! is on. slotup therefore marks those that its own runs have made, and removes only these.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use log::{info, warn};

use super::{Host, visible_files};
use crate::fault::fail;
use crate::release::Kubernetes;
use crate::text;

const FOLDER: &str = "/etc/kubernetes/tmp";
/// kubeadm appends the time to these.
const KINDS: [&str; 2] = ["kubeadm-backup-etcd-", "kubeadm-backup-manifests-"];
/// This file in a backup holds a serial number and the version that was upgraded to. The time
/// in a backup's name does not order them, since a board's clock may go back.
const MARK: &str = "made-by-slotup";
/// The backups from before so many upgrades are kept.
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
    /// Returns `None` if the folder cannot be listed, so that no backup is taken for a new one.
    pub fn before_upgrade(host: &Host) -> Option<Self> {
        let folder = host.path(FOLDER);
        let earlier = super::files_if_present(&folder).ok()?;
        Some(Self { folder, earlier })
    }

    /// Marks the backups that are new, and removes the marked ones that are not needed.
    pub fn tidy_after_upgrade(self, version: Kubernetes) {
        let all = visible_files(&self.folder).unwrap_or_default();
        for kind in KINDS {
            let is_of_kind = |path: &&Path| {
                path.file_name()
                    .is_some_and(|name| name.to_string_lossy().starts_with(kind))
            };
            let paths = || all.iter().map(PathBuf::as_path).filter(is_of_kind);
            let last = paths().filter_map(Marked::read).map(|it| it.number).max();
            let new = paths().filter(|path| self.earlier.iter().all(|it| it != path));
            for (number, path) in (last.unwrap_or(0).saturating_add(1)..u64::MAX).zip(new) {
                // A backup that cannot be marked is never removed.
                _ = fs::write(path.join(MARK), format!("{number:010} {version}\n"));
            }
            let mut marked: Vec<_> = paths().filter_map(Marked::read).collect();
            marked.sort_unstable_by_key(|backup| backup.number);
            for Marked { path, .. } in unneeded(&marked) {
                match fs::remove_dir_all(path) {
                    Ok(()) => info!("removed the backup {}", path.display()),
                    Err(error) => warn!("cannot remove {}: {error}", path.display()),
                }
            }
        }
    }
}

impl Marked {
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

/// Of each recent upgrade this keeps the backups of the first try and of the last. A try that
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

/// Fails if one more copy of etcd's data would fill the file system.
pub fn check_room(host: &Host) -> Result<()> {
    let (needed, folder) = (size_of(&host.path("/var/lib/etcd")), host.path(FOLDER));
    let room = folder
        .ancestors()
        .find_map(|it| rustix::fs::statvfs(it).ok());
    match room.map(|room| room.f_bavail * room.f_frsize) {
        Some(free) if free < needed => fail!(
            KubeadmFailed,
            "kubeadm's backup of etcd takes {} in {FOLDER}, and {} are free; make room there",
            ByteSize(needed),
            ByteSize(free)
        ),
        _ => Ok(()),
    }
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
