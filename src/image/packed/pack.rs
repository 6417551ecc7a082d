//! Making a packed image.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result};
use zstd::bulk::Compressor;

use super::Header;
use super::index::{self, FRAME};
use crate::image::{Observer, Stream};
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
        image: Stream,
        level: i32,
        mut frames: File,
        observer: Observer,
    ) -> Result<Self> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let (mut pending, mut index) = (Vec::new(), Vec::new());
        let mut append = |raw: &[u8]| {
            thread::scope(|scope| {
                let spawn = |batch| scope.spawn(move || compress(batch, level));
                let workers: Vec<_> = raw.chunks(BATCH * FRAME).map(spawn).collect();
                workers.into_iter().try_for_each(|worker| {
                    let (encoded, entries) = worker.join().ok().context("zstd failed")??;
                    index.extend(entries);
                    let written = frames.write_all(&encoded);
                    written.context("cannot write the frames")
                })
            })
        };
        let (digest, size) = image.measure(observer, |block| {
            pending.extend_from_slice(block);
            if pending.len() >= threads * BATCH * FRAME {
                append(&pending)?;
                pending.clear();
            }
            Ok(())
        })?;
        append(&pending)?;
        Ok(Self {
            frames,
            index,
            size,
            digest,
        })
    }

    pub fn write(mut self, label: &Label, output: &mut File) -> Result<()> {
        output.write_all(&Header::encode(label, self.index.len())?)?;
        output.write_all(&self.index)?;
        self.frames.rewind()?;
        io::copy(&mut self.frames, output)?;
        Ok(output.sync_all()?)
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
