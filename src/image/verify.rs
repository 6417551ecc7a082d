//! Reads a slot back from the medium, to prove that it holds an image.

use std::ops::ControlFlow;
use std::thread;

use anyhow::Result;
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::Xxh3Default;

use super::chunks::{AlignedBuffer, ChunkQueue};
use super::content::Filesystem;
use super::hasher::DeferringHasher;
use super::{ImageStep, Observer};
use crate::release::Digest;
use crate::slot::{Device, SlotDevice};

/// Proof that a slot was read back and holds the image with this digest and size. Only this module
/// makes such a proof, and no slot is staged or armed without one.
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

    /// Returns a proof without reading a slot, for the models and for `plan`. A board's build lacks
    /// this function, so it cannot forge a proof.
    #[cfg(any(test, feature = "workstation"))]
    pub fn assumed(digest: Digest, size: u64) -> Self {
        Self { digest, size }
    }
}

/// The two hashes and the size of an image that is on its way to a slot.
///
/// The read-back computes only the XXH3, which is much faster than the SHA-256. A CRC would not do:
/// all sectors that hold their own CRC have the same CRC, so a stale one would pass.
#[derive(Default)]
pub(super) struct ImageHashes {
    sha256: DeferringHasher,
    xxh3: Xxh3Default,
    /// How many bytes have been added.
    pub size: u64,
}

impl ImageHashes {
    pub fn add(&mut self, bytes: &[u8]) {
        self.sha256.add(bytes);
        self.xxh3.update(bytes);
        self.size += bytes.len() as u64;
    }

    /// Returns the SHA-256 of the bytes that have been added.
    pub fn digest(&mut self) -> Digest {
        self.sha256.digest()
    }

    /// Reads the slot, and returns `None` if it does not begin with the bytes that were added.
    /// Another thread finishes the SHA-256 meanwhile.
    pub fn read_back(
        &mut self,
        device: &SlotDevice,
        observer: Observer,
    ) -> Result<Option<Verified>> {
        let (size, mut found) = (self.size, Xxh3Default::new());
        let add = |bytes: &[u8]| {
            found.update(bytes);
            ControlFlow::Continue(())
        };
        let read = thread::scope(|scope| {
            scope.spawn(|| self.sha256.digest());
            ChunkQueue::read_device(device, size, ImageStep::Verifying, observer, add)
        })?;
        let digest = self.digest();
        let is_same = read == size && found.digest128() == self.xxh3.digest128();
        Ok(is_same.then_some(Verified { digest, size }))
    }
}

/// Reads the first `size` bytes of the slot, and returns `None` if they do not have this `digest`.
pub fn verify(
    device: &SlotDevice,
    digest: Digest,
    size: u64,
    observer: Observer,
) -> Result<Option<Verified>> {
    let mut hasher = Sha256::new();
    let add = |bytes: &[u8]| {
        hasher.update(bytes);
        ControlFlow::Continue(())
    };
    let read = ChunkQueue::read_device(device, size, ImageStep::Verifying, observer, add)?;
    Ok((read == size && Digest::from(hasher) == digest).then_some(Verified { digest, size }))
}

/// Reads the slot until the bytes so far have this `digest`, and returns `None` if they never do.
/// This is for a factory image, whose size nobody has recorded, so it may end after any sector.
pub fn verify_unsized(
    device: &SlotDevice,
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
    ChunkQueue::read_device(device, device.size(), ImageStep::Verifying, observer, add)?;
    Ok(found)
}

/// Whether the slot holds SquashFS or EROFS, which a system cannot change while it runs from them.
pub fn is_immutable(device: &Device) -> Result<bool> {
    Ok(Filesystem::of(&first_chunk_of(device)?).is_some_and(|found| found.is_immutable))
}

/// Checks that Linux could mount the file system on `device` from a disk whose sectors have
/// `sector` bytes.
pub fn check_mountable(device: &Device, sector: u64) -> Result<()> {
    let found = Filesystem::of(&first_chunk_of(device)?);
    found.map_or(Ok(()), |it| it.check_fits_sectors(sector))
}

/// Whether the device begins with one of Linux's usual file systems.
pub fn holds_filesystem(device: &Device) -> bool {
    first_chunk_of(device).is_ok_and(|start| Filesystem::of(&start).is_some())
}

/// Returns the first chunk of the device, which is enough to tell what the device holds.
pub(super) fn first_chunk_of(device: &Device) -> Result<Vec<u8>> {
    let mut start = AlignedBuffer::new();
    let count = device.read_at(&mut start, 0)?;
    Ok(start[..count].to_vec())
}
