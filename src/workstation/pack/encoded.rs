//! Encoding an image on all cores, into a file whose table goes before its body.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::num::NonZero;
use std::thread;

use anyhow::{Context, Result};

use crate::image::{Activity, Observer, Stream};
use crate::release::Digest;

/// Each thread takes this much at a time: whole frames, and whole segments.
const BATCH: usize = 4 << 20;

/// Given a batch and its offset, adds to the table and returns its part of the body.
/// It sees nothing else, so the number of threads changes no byte.
pub type Encode<'a> = &'a (dyn Fn(u64, &[u8], &mut Vec<u8>) -> Result<Vec<u8>> + Sync);

pub struct Encoded {
    body: File,
    pub table: Vec<u8>,
    /// Of the raw image, as is the digest.
    pub size: u64,
    pub digest: Digest,
}

impl Encoded {
    /// The body waits in a scratch file.
    pub fn new(
        image: Stream,
        encode: Encode,
        mut body: File,
        activity: Activity,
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
        let (digest, size) = image.measure(activity, observer, |block| {
            pending.extend_from_slice(block);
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

    pub fn write(mut self, header: &[u8], output: &mut File) -> Result<()> {
        output.write_all(header)?;
        output.write_all(&self.table)?;
        self.body.rewind()?;
        io::copy(&mut self.body, output)?;
        Ok(output.sync_all()?)
    }
}
