//! Reading a slot back from the medium.

use std::thread;

use anyhow::Result;
use sha2::{Digest as _, Sha256};

use super::blocks::Blocks;
use super::{Activity, Observer, Progress};
use crate::release::Digest;
use crate::slot::Device;

/// Proof that a slot was read back and holds this image. Only [`verify`]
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

    #[cfg(test)]
    pub fn assumed(digest: Digest, size: u64) -> Self {
        Self { digest, size }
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
    let mut bytes = 0;
    read(device, size, |blocks| {
        loop {
            let progress = Progress {
                activity: Activity::Verifying,
                bytes,
                fraction: Some(bytes as f64 / size as f64),
            };
            let Some(block) = blocks.next(|| observer(progress))? else {
                return Ok(());
            };
            hasher.update(&*block);
            bytes += block.len() as u64;
        }
    })?;
    Ok((bytes == size && Digest::from(hasher) == digest).then_some(Verified { digest, size }))
}

/// Whether the slot holds SquashFS or EROFS, which running does not change.
pub fn is_immutable(device: &Device) -> Result<bool> {
    let start = read(device, 2048, |blocks| blocks.next(|| Ok(())))?;
    let has = |offset: usize, magic: &[u8]| {
        start
            .as_ref()
            .and_then(|start| start.get(offset..offset + 4))
            == Some(magic)
    };
    Ok(has(0, b"hsqs") || has(1024, &[0xe2, 0xe1, 0xf5, 0xe0]))
}

fn read<T>(device: &Device, size: u64, consume: impl FnOnce(Blocks) -> Result<T>) -> Result<T> {
    let size = size.min(device.size());
    let mut offset = 0;
    let (blocks, job) = Blocks::filled_by(move |buffer| {
        if offset == size {
            return Ok(0);
        }
        let count = (device.read_at(buffer, offset)? as u64).min(size - offset);
        offset += count;
        Ok(count as usize)
    });
    thread::scope(|scope| {
        scope.spawn(job);
        consume(blocks)
    })
}
