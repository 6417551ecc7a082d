//! Delivers the raw bytes of an image, whether they are decoded, assembled or made from a delta.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::chunks::{CHUNK_SIZE, Chunk, ChunkQueue};
use super::content::{self, Filesystem};
use super::decode::{Compression, ImageDecoder};
use super::delta::{Delta, Patcher};
use super::input::{Counters, Input, is_caused_by_source};
use super::packed::{self, Fetch, Repairer, SlotPaths};
use super::verify::{ImageHashes, first_chunk_of};
use super::{Format, ImageStep, Observer, OpenedImage, Progress};
use crate::fault::fail;
use crate::release::{Digest, Parts};
use crate::slot::Device;
use crate::source::{END, Location};
use crate::wait::locked;

/// What is known so far about the size of the raw image, in bytes.
#[derive(Clone, Copy)]
pub enum SizeHint {
    Exactly(u64),
    /// The image may be larger than this. For example, a zstd frame states its own size, but more
    /// frames may follow it.
    AtLeast(u64),
}

/// The raw bytes of an image, which another thread produces chunk by chunk.
pub struct Stream {
    location: Location,
    chunks: ChunkQueue,
    /// The first chunk, if it has been taken from the queue to be checked.
    first: Option<Chunk>,
    /// The error that has cut the first chunk short, until it is reported.
    early_error: Option<anyhow::Error>,
    pub(super) size: SizeHint,
    /// The size of the raw image, if the header of a packed image gives it.
    pub(super) declared_size: Option<u64>,
    compression: Option<Compression>,
    /// Whether the image is accepted whatever it holds. That is so with `--raw`, and for an image
    /// that `pack` has made, and so has checked already.
    skips_content_check: bool,
    /// Whether the image is made from a delta and the running slot.
    pub is_from_delta: bool,
    /// The parts that the image has besides its root.
    pub parts: Parts,
    /// The file system that the image begins with, unless the check of the content is skipped.
    pub(super) filesystem: Option<Filesystem>,
    /// The digest that the encoded file has to have, if one is required.
    file_digest: Option<Digest>,
    counters: Arc<Counters>,
}

impl Stream {
    /// Returns the stream that makes a packed image from one of its deltas. The parts that come out
    /// wrong are fetched from the packed image.
    pub fn patched(opened: OpenedImage, delta: Delta) -> Result<Self> {
        let header = opened.header.context("the image is not packed")?;
        let declared_size = Some(header.metadata.size);
        let size = SizeHint::Exactly(header.metadata.size);
        let parts = header.metadata.parts.clone();
        let mut patcher = Patcher::new(delta, Repairer::new(opened.source, header)?)?;
        Ok(Self {
            location: opened.location,
            chunks: ChunkQueue::spawn(move |buffer| patcher.read(buffer)),
            first: None,
            early_error: None,
            size,
            declared_size,
            compression: None,
            skips_content_check: true,
            is_from_delta: true,
            parts,
            filesystem: None,
            file_digest: None,
            counters: Arc::default(),
        })
    }

    /// Returns the stream of an opened image. If `slots` are given and the image is a packed one on
    /// a server, the blocks that the slots hold are not fetched.
    ///
    /// Unless the image is assembled in that way, this waits for the first chunk, and fails if the
    /// image is empty.
    pub fn new(opened: OpenedImage, slots: Option<SlotPaths>, observer: Observer) -> Result<Self> {
        let (location, head, is_raw) = (opened.location, opened.head, opened.format == Format::Raw);
        let compression = Compression::of(&head).filter(|_| !is_raw);
        let skips_content_check = is_raw || opened.header.is_some();
        let file_digest = opened.file_digest;
        let declared = opened.header.as_ref().map(|it| it.metadata.parts.clone());
        let declared_size = opened.header.as_ref().map(|it| it.metadata.size);
        let stream = |chunks, size, counters| Self {
            location: location.clone(),
            chunks,
            first: None,
            early_error: None,
            size,
            declared_size,
            compression,
            skips_content_check,
            is_from_delta: false,
            parts: declared.clone().unwrap_or_default(),
            filesystem: None,
            file_digest,
            counters,
        };
        let fetch = match opened.header.zip(slots) {
            Some((header, slots)) if location.is_remote() && file_digest.is_none() => {
                packed::choose_fetch(opened.source, header, &slots, observer)?
            }
            _ => Fetch::Rest(opened.source),
        };
        let (source, rest, head) = match fetch {
            Fetch::Rest(source) => (source, head.len() as u64..END, head),
            Fetch::Frames(source, start) => (source, start..END, Vec::new()),
            Fetch::Parts(mut parts) => {
                let (size, counters) = (parts.size(), parts.planned.counters.clone());
                let chunks = ChunkQueue::spawn(move |buffer| parts.next_frame(buffer));
                return Ok(stream(chunks, SizeHint::Exactly(size), counters));
            }
        };

        let in_first_frame = zstd::zstd_safe::get_frame_content_size(&head);
        let size = match (compression, source.length()) {
            (None, Some(length)) => SizeHint::Exactly(length),
            (Some(_), _) => SizeHint::AtLeast(in_first_frame.ok().flatten().unwrap_or(0)),
            (None, None) => SizeHint::AtLeast(0),
        };
        let is_hashed = compression.is_some() || file_digest.is_some();
        let input = Input::new(head, source, vec![rest], is_hashed);
        let counters = input.counters.clone();
        let mut decoder = ImageDecoder::new(input, compression);
        let chunks = ChunkQueue::spawn(move |buffer| decoder.read(buffer));
        let mut stream = stream(chunks, size, counters);
        let mut tick = || observer(Progress::WAITING);
        let Some(first) = stream.chunks.next(&mut tick)? else {
            fail!(
                SizeMismatch,
                symptom = (),
                "the image in {location} is empty"
            );
        };
        if first.len() < CHUNK_SIZE {
            stream.early_error = stream.chunks.next(tick).err();
            stream.size = SizeHint::Exactly(first.len() as u64);
        }
        if declared.is_none() {
            stream.parts = Parts::of_image(&first);
            stream.skips_content_check |= !stream.parts.is_empty();
        }
        stream.filesystem = Filesystem::of(&first).filter(|_| !skips_content_check);
        stream.first = Some(first);
        Ok(stream)
    }

    /// Fails if the source or the decoder has failed within the first chunk, unless the bytes
    /// before that failure are the whole of the `wanted` image.
    pub(super) fn check_first_chunk(&mut self, wanted: Option<Digest>) -> Result<()> {
        match self.early_error.take() {
            Some(error) if self.first.as_deref().map(Digest::of) != wanted => Err(error),
            _ => Ok(()),
        }
    }

    /// Checks that the image looks like something that can boot from a slot. `running` is the
    /// device of the slot that the board has booted: content of the same kind is accepted too.
    pub(super) fn check_content(&self, running: Option<&Path>) -> Result<()> {
        let Some(first) = self.first.as_ref().filter(|_| !self.skips_content_check) else {
            return Ok(());
        };
        let read = |path| first_chunk_of(&Device::open(path).ok()?).ok();
        let running = || running.and_then(read);
        content::check(
            first,
            self.compression,
            &self.location.shell_word(),
            running,
        )
    }

    /// Passes every chunk to `consume`, and returns the digest and the size of the raw image.
    pub fn measure(
        mut self,
        step: ImageStep,
        observer: Observer,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(Digest, u64)> {
        self.check_first_chunk(None)?;
        let mut hashes = ImageHashes::default();
        loop {
            let progress = Progress {
                step,
                bytes: hashes.size,
                fraction: self.fraction(),
            };
            let Some(chunk) = self.next(|| observer(progress))? else {
                self.check_file_digest()?;
                self.check_holds_filesystem(hashes.size)?;
                return Ok((hashes.digest(), hashes.size));
            };
            hashes.add(&chunk);
            self.take_stream_ends(hashes.size);
            consume(&chunk)?;
        }
    }

    /// Checks the digest of the whole encoded file, if one is required. That digest is known only
    /// once the stream has ended.
    pub(super) fn check_file_digest(&self) -> Result<()> {
        match (self.file_digest, self.compressed().1) {
            (Some(wanted), found) if found != Some(wanted) => fail!(
                ChecksumMismatch,
                symptom = found,
                "checksum mismatch: the registry has sent another file than the blob {wanted}, \
                 which the manifest of {} names",
                self.location
            ),
            _ => Ok(()),
        }
    }

    /// Checks that Linux could mount the image's file system from a device with these sectors.
    pub fn check_fits_sectors(&mut self, device: &Device, observer: Observer) -> Result<()> {
        let Some(sector) = device.sector_size().filter(|&size| size > 512) else {
            return Ok(());
        };
        let found = self.peek(observer)?.and_then(Filesystem::of);
        found.map_or(Ok(()), |it| it.check_fits_sectors(sector))
    }

    /// Checks that the raw image begins with the table of parts that its header has declared. That
    /// table decides which partitions are written, and no checksum covers the header.
    pub fn check_table_of_parts(&mut self, observer: Observer) -> Result<()> {
        let found = self.peek(observer)?.map(Parts::of_image);
        if found.is_some_and(|found| found != self.parts) {
            fail!(
                CorruptImage,
                symptom = &self.parts,
                "the packed image's header lists other parts than the image has"
            );
        }
        Ok(())
    }

    /// Returns the first chunk, and waits for it if it has not arrived yet. An error of the source
    /// is then kept for whoever reads the stream next.
    pub fn peek(&mut self, observer: Observer) -> Result<Option<&[u8]>> {
        if self.first.is_none() && self.early_error.is_none() {
            match self.chunks.next(|| observer(Progress::WAITING)) {
                Err(error) if is_caused_by_source(&error) => self.early_error = Some(error),
                first => self.first = first?,
            }
        }
        Ok(self.first.as_deref())
    }

    /// Checks that an image of `size` bytes is at least as large as its file system says. The
    /// checksum cannot show this if the file was cut off before somebody hashed it.
    pub(super) fn check_holds_filesystem(&self, size: u64) -> Result<()> {
        match &self.filesystem {
            Some(inside) if inside.size > size => fail!(
                SizeMismatch,
                symptom = (size, inside.size),
                "the image is truncated: it has {size} bytes, but its {} file system needs {}; copy or \
                 build it again (--raw takes any bytes as they are)",
                inside.name,
                inside.size
            ),
            _ => Ok(()),
        }
    }

    /// Returns the size of the file if it is compressed, and the digest of as much of the file as
    /// the decoder has begun to read.
    pub(super) fn compressed(&self) -> (Option<u64>, Option<Digest>) {
        let hashed = *locked(&self.counters.hashed);
        let length = self.compression.and(self.counters.length);
        (length, hashed.map(|(_, digest)| digest))
    }

    /// Removes and returns the raw offsets before `offset` at which compressed streams have ended.
    pub(super) fn take_stream_ends(&self, offset: u64) -> Vec<u64> {
        let mut stream_ends = locked(&self.counters.stream_ends);
        let count = stream_ends.partition_point(|&end| end < offset);
        stream_ends.drain(..count).collect()
    }

    /// Returns the share of the encoded file that has been used, if the file's length is known.
    pub(super) fn fraction(&self) -> Option<f64> {
        Some(self.counters.consumed.load(Relaxed) as f64 / self.counters.length? as f64)
    }

    /// Returns the next chunk, or `None` after the last. It calls `tick` while it waits.
    pub(super) fn next(&mut self, tick: impl FnMut()) -> Result<Option<Chunk>> {
        match self.first.take() {
            None => self
                .early_error
                .take()
                .map_or_else(|| self.chunks.next(tick), Err),
            first => Ok(first),
        }
    }
}
