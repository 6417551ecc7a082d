//! Reading a slot back from the medium.

use std::ops::ControlFlow;
use std::thread;

use anyhow::Result;
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use super::blocks::{Aligned, Blocks};
use super::content::Filesystem;
use super::hasher::Hasher;
use super::{Activity, Observer};
use crate::release::Digest;
use crate::slot::Device;

/// Proof that a slot was read back and holds this image. Only this module
/// makes one, and nothing is staged or armed without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Verified {
    digest: Digest,
    size: u64,
}

impl Verified {
    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// This is for the models and for `plan`. A board's build has no way to make one up.
    #[cfg(any(test, feature = "workstation"))]
    pub fn assumed(digest: Digest, size: u64) -> Self {
        Self { digest, size }
    }
}

/// The sums of an image on its way to the slot. The read-back computes only the
/// quick one. That is not a CRC, because all sectors that hold their own CRC have
/// the same CRC, so a stale one would pass.
#[derive(Default)]
pub(super) struct Sums {
    sha256: Hasher,
    quick: Xxh3Default,
    pub size: u64,
}

impl Sums {
    pub fn add(&mut self, bytes: &[u8]) {
        self.sha256.add(bytes);
        self.quick.update(bytes);
        self.size += bytes.len() as u64;
    }

    pub fn digest(&mut self) -> Digest {
        self.sha256.digest()
    }

    /// `None` if the slot does not begin with the bytes that were added.
    pub fn read_back(&mut self, device: &Device, observer: Observer) -> Result<Option<Verified>> {
        let (size, mut found) = (self.size, Xxh3Default::new());
        let add = |bytes: &[u8]| {
            found.update(bytes);
            ControlFlow::Continue(())
        };
        let read = thread::scope(|scope| {
            scope.spawn(|| self.sha256.digest());
            Blocks::of_device(device, size, Activity::VERIFYING, observer, add)
        })?;
        let digest = self.digest();
        let is_same = read == size && found.digest128() == self.quick.digest128();
        Ok(is_same.then_some(Verified { digest, size }))
    }
}

/// `None` if the slot's first `size` bytes do not have this `digest`.
pub fn verify(
    device: &Device,
    digest: Digest,
    size: u64,
    observer: Observer,
) -> Result<Option<Verified>> {
    let mut hasher = Sha256::new();
    let add = |bytes: &[u8]| {
        hasher.update(bytes);
        ControlFlow::Continue(())
    };
    let read = Blocks::of_device(device, size, Activity::VERIFYING, observer, add)?;
    Ok((read == size && Digest::from(hasher) == digest).then_some(Verified { digest, size }))
}

/// The same for a factory image, whose size nobody has recorded. It may end after any sector.
pub fn verify_unsized(
    device: &Device,
    digest: Digest,
    observer: Observer,
) -> Result<Option<Verified>> {
    let (mut hasher, mut size, mut found) = (Sha256::new(), 0, None);
    let add = |bytes: &[u8]| {
        for sector in bytes.chunks(512) {
            hasher.update(sector);
            size += sector.len() as u64;
            if Digest::from(hasher.clone()) == digest {
                found = Some(Verified { digest, size });
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    };
    Blocks::of_device(device, device.size(), Activity::VERIFYING, observer, add)?;
    Ok(found)
}

/// Whether the slot holds SquashFS or EROFS, which running does not change.
pub fn is_immutable(device: &Device) -> Result<bool> {
    Ok(Filesystem::of(&first_block(device)?).is_some_and(|found| found.is_immutable))
}

/// Whether the device begins with one of Linux's usual file systems.
pub fn holds_filesystem(device: &Device) -> bool {
    first_block(device).is_ok_and(|start| Filesystem::of(&start).is_some())
}

pub(super) fn first_block(device: &Device) -> Result<Vec<u8>> {
    let mut start = Aligned::new();
    let count = device.read_at(&mut start, 0)?;
    Ok(start[..count].to_vec())
}
