//! The raw bytes of an image, decoded or assembled.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use super::blocks::{BLOCK_SIZE, Block, Blocks};
use super::content::{self, Filesystem};
use super::decode::{Compression, Decoder};
use super::delta::{Delta, Patcher};
use super::input::{Counters, Input};
use super::packed::{self, Fetch, Mender, Slots};
use super::verify::{Sums, first_block};
use super::{Activity, Format, Observer, Opened, Progress};
use crate::fault::fail;
use crate::release::Digest;
use crate::slot::Device;
use crate::source::{END, Location};
use crate::wait::locked;

/// What the first bytes tell of the raw size.
#[derive(Clone, Copy)]
pub enum SizeHint {
    Exactly(u64),
    /// A zstd frame may be followed by more.
    AtLeast(u64),
}

/// An image whose first bytes have arrived.
pub struct Stream {
    location: Location,
    blocks: Blocks,
    first: Option<Block>,
    /// What cut the first block short.
    early_error: Option<anyhow::Error>,
    pub(super) size: SizeHint,
    compression: Option<Compression>,
    /// By `--raw`, or by `pack`, which has looked at it already.
    is_vouched_for: bool,
    pub is_from_delta: bool,
    pub(super) filesystem: Option<Filesystem>,
    /// What the encoded file has to hash to.
    file_digest: Option<Digest>,
    counters: Arc<Counters>,
}

impl Stream {
    /// A packed image, made from one of its deltas as far as that comes out right.
    pub fn patched(opened: Opened, delta: Delta) -> Result<Self> {
        let header = opened.header.context("the image is not packed")?;
        let size = SizeHint::Exactly(header.label.size);
        let mut patcher = Patcher::new(delta, Mender::new(opened.source, header)?)?;
        Ok(Self {
            location: opened.location,
            blocks: Blocks::spawn(move |buffer| patcher.read(buffer)),
            first: None,
            early_error: None,
            size,
            compression: None,
            is_vouched_for: true,
            is_from_delta: true,
            filesystem: None,
            file_digest: None,
            counters: Arc::default(),
        })
    }

    /// A packed image on a server is made from the `slots`, as far as it can be.
    pub fn new(opened: Opened, slots: Option<Slots>, observer: Observer) -> Result<Self> {
        let (location, head, is_raw) = (opened.location, opened.head, opened.format == Format::Raw);
        let compression = Compression::of(&head).filter(|_| !is_raw);
        let is_vouched_for = is_raw || opened.header.is_some();
        let file_digest = opened.file_digest;
        let stream = |blocks, size, counters| Self {
            location: location.clone(),
            blocks,
            first: None,
            early_error: None,
            size,
            compression,
            is_vouched_for,
            is_from_delta: false,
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
                let blocks = Blocks::spawn(move |buffer| parts.next_frame(buffer));
                return Ok(stream(blocks, SizeHint::Exactly(size), counters));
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
        let mut decoder = Decoder::new(input, compression);
        let blocks = Blocks::spawn(move |buffer| decoder.read(buffer));
        let mut stream = stream(blocks, size, counters);
        let mut tick = || observer(Progress::WAITING);
        let Some(first) = stream.blocks.next(&mut tick)? else {
            fail!(
                SizeMismatch,
                symptom = (),
                "the image in {location} is empty"
            );
        };
        if first.len() < BLOCK_SIZE {
            stream.early_error = stream.blocks.next(tick).err();
            stream.size = SizeHint::Exactly(first.len() as u64);
        }
        stream.filesystem = Filesystem::of(&first).filter(|_| !is_vouched_for);
        stream.first = Some(first);
        Ok(stream)
    }

    /// Fails if the source did within the first block, unless that block is
    /// the whole of the `wanted` image.
    pub(super) fn check_first_block(&mut self, wanted: Option<Digest>) -> Result<()> {
        match self.early_error.take() {
            Some(error) if self.first.as_deref().map(Digest::of) != wanted => Err(error),
            _ => Ok(()),
        }
    }

    /// Refuses what cannot boot on a board that runs from the slot at this path.
    pub(super) fn check_content(&self, running: Option<&Path>) -> Result<()> {
        let Some(first) = self.first.as_ref().filter(|_| !self.is_vouched_for) else {
            return Ok(());
        };
        let read = |path| first_block(&Device::open(path).ok()?).ok();
        let running = || running.and_then(read);
        content::check(
            first,
            self.compression,
            &self.location.shell_word(),
            running,
        )
    }

    /// Shows `consume` every block, and returns the image's digest and size.
    pub fn measure(
        mut self,
        activity: Activity,
        observer: Observer,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<(Digest, u64)> {
        self.check_first_block(None)?;
        let mut sums = Sums::default();
        loop {
            let progress = Progress {
                activity,
                bytes: sums.size,
                fraction: self.fraction(),
            };
            let Some(block) = self.next(|| observer(progress))? else {
                self.check_file_digest()?;
                self.check_holds_filesystem(sums.size)?;
                return Ok((sums.digest(), sums.size));
            };
            sums.add(&block);
            self.take_ends(sums.size);
            consume(&block)?;
        }
    }

    /// Compares the digest of the whole file, which is known only once the stream has ended.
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

    /// Refuses a file system that Linux could not mount from this slot. It waits for the first
    /// block of an image that is assembled, and leaves an error of the source for later.
    pub fn check_fits_sectors(&mut self, device: &Device, observer: Observer) -> Result<()> {
        let Some(sector) = device.sector_size().filter(|&size| size > 512) else {
            return Ok(());
        };
        if self.first.is_none() {
            match self.blocks.next(|| observer(Progress::WAITING)) {
                Err(error) if super::is_of_source(&error) => self.early_error = Some(error),
                first => self.first = first?,
            }
        }
        match self.first.as_deref().and_then(Filesystem::of) {
            Some(Filesystem {
                name,
                block_size: Some(block),
                ..
            }) if block < sector => fail!(
                UnsupportedImage,
                symptom = block,
                "the image's {name} file system has blocks of {block} bytes, and Linux cannot \
                 mount it from {}, whose sectors have {sector}; make it with blocks of at least \
                 that size, as by `mke2fs -b {sector}`",
                device.path().display()
            ),
            _ => Ok(()),
        }
    }

    /// A checksum does not show that a file was cut off before it was hashed.
    pub(super) fn check_holds_filesystem(&self, size: u64) -> Result<()> {
        match &self.filesystem {
            Some(inside) if inside.size > size => fail!(
                SizeMismatch,
                symptom = (size, inside.size),
                "the image is truncated: it has {size} bytes, and its {} file system {}; copy or \
                 build it again (--raw takes any bytes as they are)",
                inside.name,
                inside.size
            ),
            _ => Ok(()),
        }
    }

    /// The size of a compressed file, and the digest of as much as has been decoded.
    pub(super) fn compressed(&self) -> (Option<u64>, Option<Digest>) {
        let hashed = *locked(&self.counters.hashed);
        let length = self.compression.and(self.counters.length);
        (length, hashed.map(|(_, digest)| digest))
    }

    /// Where compressed streams have ended, before this raw offset.
    pub(super) fn take_ends(&self, offset: u64) -> Vec<u64> {
        let mut ends = locked(&self.counters.ends);
        let count = ends.partition_point(|&end| end < offset);
        ends.drain(..count).collect()
    }

    /// How much of the encoded image has been used.
    pub(super) fn fraction(&self) -> Option<f64> {
        Some(self.counters.consumed.load(Relaxed) as f64 / self.counters.length? as f64)
    }

    pub(super) fn next(&mut self, tick: impl FnMut()) -> Result<Option<Block>> {
        match self.first.take() {
            None => self
                .early_error
                .take()
                .map_or_else(|| self.blocks.next(tick), Err),
            first => Ok(first),
        }
    }
}
