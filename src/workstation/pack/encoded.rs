//! Encodes an image on all cores, for a file whose table goes before its body. Packed images and
//! deltas are both such files.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result};

use crate::image::{ImageStep, Observer, Stream};
use crate::release::Digest;

/// Each thread encodes this many bytes at a time. It is a whole number of frames, and of segments.
const BATCH: usize = 4 << 20;

/// A function that encodes one batch. It gets the batch's offset and bytes, appends the batch's
/// entries to the table, and returns its part of the body. It sees no other batch, so the number of
/// threads does not change the result.
pub type Encode<'a> = &'a (dyn Fn(u64, &[u8], &mut Vec<u8>) -> Result<Vec<u8>> + Sync);

/// The table and the body of an encoded image, which lack only a header.
pub struct Encoded {
    /// The scratch file that holds the body until the table is complete.
    body: File,
    pub table: Vec<u8>,
    /// The size of the raw image, in bytes.
    pub size: u64,
    /// The SHA-256 of the raw image.
    pub digest: Digest,
}

impl Encoded {
    /// Encodes all of `image`, and keeps the body in the scratch file `body`.
    pub fn new(
        image: Stream,
        encode: Encode,
        mut body: File,
        step: ImageStep,
        observer: Observer,
    ) -> Result<Self> {
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let (mut pending, mut table, mut offset) = (Vec::new(), Vec::new(), 0);
        let mut append = |raw: &[u8]| {
            thread::scope(|scope| {
                let mut workers = Vec::new();
                for batch in raw.chunks(BATCH) {
                    let (start, mut entries) = (offset, Vec::new());
                    let work = move || anyhow::Ok((encode(start, batch, &mut entries)?, entries));
                    workers.push(scope.spawn(work));
                    offset += batch.len() as u64;
                }
                workers.into_iter().try_for_each(|worker| {
                    let (encoded, entries) = worker.join().ok().context("a thread has died")??;
                    table.extend(entries);
                    let written = body.write_all(&encoded);
                    written.context("cannot write the scratch file")
                })
            })
        };
        let (digest, size) = image.measure(step, observer, |chunk| {
            pending.extend_from_slice(chunk);
            if pending.len() >= threads * BATCH {
                append(&pending)?;
                pending.clear();
            }
            Ok(())
        })?;
        append(&pending)?;
        Ok(Self {
            body,
            table,
            size,
            digest,
        })
    }

    /// Writes the `header`, the table and the body to `output`, and syncs that file.
    pub fn write(mut self, header: &[u8], output: &mut File) -> Result<()> {
        output.write_all(header)?;
        output.write_all(&self.table)?;
        self.body.rewind()?;
        io::copy(&mut self.body, output)?;
        Ok(output.sync_all()?)
    }
}
