//! Making a packed image.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result};
use sha2::{Digest as _, Sha256};
use zstd::bulk::Compressor;

use super::Header;
use super::index::{self, FRAME};
use crate::image::{Activity, Observer, Progress, Stream};
use crate::release::{Digest, Label};

/// Each thread takes this many frames at a time.
const BATCH: usize = 16;

/// The frames of an image, in a scratch file: the index has to go before them.
pub struct Packer {
    frames: File,
    index: Vec<u8>,
    pub size: u64,
    pub digest: Digest,
}

impl Packer {
    /// Frames are compressed each on its own, so the threads change no byte.
    pub fn compress(
        mut image: Stream,
        level: i32,
        mut frames: File,
        observer: Observer,
    ) -> Result<Self> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let (mut hasher, mut size, mut index) = (Sha256::new(), 0, Vec::new());
        let mut raw = Vec::new();
        image.check_first_block(None)?;
        loop {
            let progress = Progress {
                activity: Activity::Writing,
                bytes: size,
                fraction: image.fraction(),
            };
            raw.clear();
            while raw.len() < threads * BATCH * FRAME
                && let Some(block) = image.next(|| observer(progress))?
            {
                raw.extend_from_slice(&block);
            }
            if raw.is_empty() {
                let digest = hasher.into();
                return Ok(Self {
                    frames,
                    index,
                    size,
                    digest,
                });
            }
            size += raw.len() as u64;
            thread::scope(|scope| {
                let spawn = |batch| scope.spawn(move || compress(batch, level));
                let workers: Vec<_> = raw.chunks(BATCH * FRAME).map(spawn).collect();
                hasher.update(&raw);
                workers.into_iter().try_for_each(|worker| {
                    let (encoded, entries) = worker.join().ok().context("zstd failed")??;
                    index.extend(entries);
                    frames
                        .write_all(&encoded)
                        .context("cannot write the frames")
                })
            })?;
        }
    }

    pub fn write(mut self, label: &Label, output: &mut File) -> Result<()> {
        output.write_all(&Header::encode(label, self.index.len())?)?;
        output.write_all(&self.index)?;
        self.frames.rewind()?;
        io::copy(&mut self.frames, output)?;
        Ok(())
    }
}

/// The frames, and their entries in the index.
fn compress(batch: &[u8], level: i32) -> Result<(Vec<u8>, Vec<u8>)> {
    let mut compressor = Compressor::new(level)?;
    compressor.include_checksum(true)?;
    let (mut frames, mut entries) = (Vec::new(), Vec::new());
    for raw in batch.chunks(FRAME) {
        let frame = compressor.compress(raw)?;
        entries.extend(index::entry(raw, frame.len()));
        frames.extend(frame);
    }
    Ok((frames, entries))
}
