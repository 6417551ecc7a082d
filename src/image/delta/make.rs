//! Making a delta.

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use xxhash_rust::xxh3::xxh3_64;
use zstd::bulk::Compressor;

use super::SEGMENT;
use super::gather::ReadBudget;
use super::matcher::Matcher;
use super::old::Old;
use super::segment::{self, Excerpt, Origin, Piece};
use super::table::{Header, MOST_SAMPLES, Sample, Segment};
use crate::image::encoded::Encoded;
use crate::image::packed::index::BLOCK;
use crate::image::{Activity, Observer, Stream};
use crate::release::Label;
use crate::wait::locked;

/// How a delta uses a block of the old image.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Not,
    /// As a packed image could too.
    Whole,
    Approximate,
}

/// Writes the delta between two images, each with its label, and returns whether boards can
/// gain anything by it. `scratch` makes files that no other process can open.
pub fn make(
    (old, old_label): (Stream, &Label),
    (new, label): (Stream, &Label),
    level: i32,
    scratch: &dyn Fn() -> Result<File>,
    output: &mut File,
    observer: Observer,
) -> Result<bool> {
    let mut unpacked = scratch()?;
    let store = |block: &[u8]| unpacked.write_all(block).context("cannot unpack it");
    let (digest, _) = old.measure(Activity::Unpacking, observer, store)?;
    ensure!(
        digest == old_label.digest,
        "it is damaged: its SHA-256 is {digest}, and its header says {}",
        old_label.digest
    );
    // SAFETY: nothing can change the file: it has no name, and this is its only handle.
    #[allow(unsafe_code)]
    let bytes = unsafe { Mmap::map(&unpacked) }?;
    let old = Old::index(&bytes, observer)?;

    let uses = Mutex::new(vec![Use::Not; bytes.len() / BLOCK]);
    let budget = Mutex::new(ReadBudget::for_image(label.size));
    let encode = |start: u64, batch: &[u8], table: &mut Vec<u8>| {
        let (mut compressor, mut all) = (Compressor::new(level)?, Vec::new());
        for (start, new) in (start..).step_by(SEGMENT).zip(batch.chunks(SEGMENT)) {
            let pieces = Matcher::pieces(&old, new, start as usize);
            note_uses(&mut locked(&uses), &pieces, &old, new, start as usize);
            locked(&budget).spend(&mut excerpts(&pieces, start));
            let encoded = segment::encode(&pieces, &bytes, new, start, &mut compressor)?;
            table.extend(Segment::entry(new, encoded.len()));
            all.extend(encoded);
        }
        Ok(all)
    };
    let encoded = Encoded::new(new, &encode, scratch()?, Activity::Matching, observer)?;
    // Boards pass over a delta that has no samples.
    let samples = match locked(&budget).is_exceeded() {
        true => Vec::new(),
        false => samples(&locked(&uses), &bytes),
    };
    encoded.write(&Header::encode(label, &samples), output)?;
    Ok(!samples.is_empty())
}

fn excerpts(pieces: &[Piece], start: u64) -> Vec<Excerpt> {
    let (mut excerpts, mut to) = (Vec::new(), 0);
    for piece in pieces {
        let length = piece.length as u32;
        if let Origin::Old(shift) = piece.origin {
            let from = (start + u64::from(to)).wrapping_add_signed(shift);
            excerpts.push(Excerpt { from, to, length });
        }
        to += length;
    }
    excerpts
}

/// The result is the same in whatever order the segments come.
fn note_uses(uses: &mut [Use], pieces: &[Piece], old: &Old, new: &[u8], start: usize) {
    let mut at = 0;
    for &Piece { origin, length } in pieces {
        if let Origin::Old(shift) = origin {
            let from = (start + at).wrapping_add_signed(shift as isize);
            for block in from / BLOCK..(from + length).div_ceil(BLOCK).min(uses.len()) {
                let own = (at + block * BLOCK).checked_sub(from);
                let own = own.and_then(|own| new.get(own..own + BLOCK));
                let is_whole =
                    shift % BLOCK as i64 == 0 && own.is_some_and(|own| old.has(block * BLOCK, own));
                uses[block] = match is_whole && uses[block] != Use::Approximate {
                    true => Use::Whole,
                    false => Use::Approximate,
                };
            }
        }
        at += length;
    }
}

/// Half are of each use, evenly spread. The approximate ones may be few, but they
/// tell the old image from its other releases.
fn samples(uses: &[Use], old: &[u8]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for wanted in [Use::Whole, Use::Approximate] {
        let blocks: Vec<usize> = (0..uses.len()).filter(|&it| uses[it] == wanted).collect();
        let count = blocks.len().min(MOST_SAMPLES / 2);
        for number in 0..count {
            let block = blocks[(2 * number + 1) * blocks.len() / (2 * count)];
            samples.push(Sample {
                block: block as u32,
                hash: xxh3_64(&old[block * BLOCK..][..BLOCK]),
            });
        }
    }
    samples
}
