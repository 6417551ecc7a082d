//! Makes a delta. The module `old` indexes the old image, `matcher` cuts the new image into pieces
//! of the old one, and `segment` encodes those pieces.

mod matcher;
mod old;
mod segment;

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use anyhow::{Context, Result};
use memmap2::Mmap;
use xxhash_rust::xxh3::xxh3_64;
use zstd::bulk::Compressor;

use self::matcher::Matcher;
use self::old::OldImage;
use self::segment::{Piece, PieceKind};
use super::encoded::Encoded;
use crate::fault::fail;
use crate::image::delta::SEGMENT;
use crate::image::delta::description::DeltaDescription;
use crate::image::delta::gather::ReadBudget;
use crate::image::delta::segment::Excerpt;
use crate::image::delta::table::{ENTRY, FORMAT, MOST_SAMPLES, NAME, Sample};
use crate::image::packed::header::MAGIC;
use crate::image::packed::index::BLOCK;
use crate::image::{ImageStep, Observer, Stream};
use crate::release::ImageMetadata;
use crate::wait::locked;

/// How a delta uses a block of the old image.
#[derive(Clone, Copy, PartialEq)]
enum BlockUse {
    /// The delta copies nothing from the block.
    Unused,
    /// The delta copies the block only whole and unchanged, as a board could for a packed image
    /// too.
    Whole,
    /// The delta copies a part of the block, or corrects it, or moves it off the block boundaries.
    Approximate,
}

/// Writes the delta between two images, each given with its metadata, to `output`. Returns whether
/// boards can gain anything by it. `scratch` makes files that no other process can open.
pub fn make(
    (old, old_metadata): (Stream, &ImageMetadata),
    (new, metadata): (Stream, &ImageMetadata),
    level: i32,
    scratch: &dyn Fn() -> Result<File>,
    output: &mut File,
    observer: Observer,
) -> Result<bool> {
    let mut unpacked = scratch()?;
    let store = |chunk: &[u8]| {
        unpacked
            .write_all(chunk)
            .context("cannot unpack it into a scratch file")
    };
    let (digest, _) = old.measure(
        ImageStep::Packing("unpacking the old image"),
        observer,
        store,
    )?;
    if digest != old_metadata.digest {
        fail!(
            CorruptImage,
            "it is damaged: its SHA-256 is {digest}, and its header says {}",
            old_metadata.digest
        );
    }
    // SAFETY: nothing can change the file: it has no name, and this is its only handle.
    #[allow(unsafe_code)]
    let bytes = unsafe { Mmap::map(&unpacked) }?;
    let old = OldImage::index(&bytes, observer)?;

    let uses = Mutex::new(vec![BlockUse::Unused; bytes.len() / BLOCK]);
    let budget = Mutex::new(ReadBudget::for_image(metadata.size));
    let encode = |start: u64, batch: &[u8], table: &mut Vec<u8>| {
        let (mut compressor, mut all) = (Compressor::new(level)?, Vec::new());
        // With checksums, `slotup catalog check` finds damage even if the old image is gone.
        compressor.include_checksum(true)?;
        for (start, new) in (start..).step_by(SEGMENT).zip(batch.chunks(SEGMENT)) {
            let pieces = Matcher::pieces(&old, new, start as usize);
            note_uses(&mut locked(&uses), &pieces, &old, new, start as usize);
            locked(&budget).spend(&mut excerpts(&pieces, start));
            let encoded = segment::encode(&pieces, &bytes, new, start, &mut compressor)?;
            table.extend(table_entry(encoded.len() as u32, xxh3_64(new)));
            all.extend(encoded);
        }
        Ok(all)
    };
    let mut encoded = Encoded::new(
        new,
        &encode,
        scratch()?,
        ImageStep::Packing("making the delta"),
        observer,
    )?;
    // A delta that would read too much of the old image gets no samples, so that boards skip it.
    let samples = match locked(&budget).is_exceeded() {
        true => Vec::new(),
        false => samples(&locked(&uses), &bytes),
    };
    let description = DeltaDescription {
        from_version: old_metadata.version.clone(),
        from_digest: digest,
        image: metadata.clone(),
    };
    add_to_first_segment(&mut encoded.table, &description.to_string());
    encoded.write(&header(metadata, &samples), output)?;
    Ok(!samples.is_empty())
}

/// Puts `text` in a skippable frame before the first segment that is not empty, as a part of that
/// segment. Such a segment follows right after the `table`.
fn add_to_first_segment(table: &mut Vec<u8>, text: &str) {
    let frame = [&MAGIC, &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    let entries = table.chunks_mut(ENTRY);
    let mut lengths = entries.filter_map(|entry| entry.first_chunk_mut());
    if let Some(length) = lengths.find(|length| **length != [0; 4]) {
        *length = (u32::from_le_bytes(*length) + frame.len() as u32).to_le_bytes();
        table.extend(frame);
    }
}

fn header(metadata: &ImageMetadata, samples: &[Sample]) -> Vec<u8> {
    let (size, digest) = (metadata.size, metadata.digest);
    let mut bytes = format!("{NAME}{FORMAT}size={size}\nsha256={digest}\n").into_bytes();
    bytes.push(samples.len() as u8);
    for sample in samples {
        bytes.extend(table_entry(sample.block, sample.hash));
    }
    bytes
}

fn table_entry(number: u32, hash: u64) -> Vec<u8> {
    [&number.to_le_bytes()[..], &hash.to_le_bytes()].concat()
}

/// Returns the excerpts that a board reads for the segment at `start` with these `pieces`.
fn excerpts(pieces: &[Piece], start: u64) -> Vec<Excerpt> {
    let (mut excerpts, mut to) = (Vec::new(), 0);
    for piece in pieces {
        let length = piece.length as u32;
        if let PieceKind::Copied(shift) = piece.kind {
            let from = (start + u64::from(to)).wrapping_add_signed(shift);
            excerpts.push(Excerpt { from, to, length });
        }
        to += length;
    }
    excerpts
}

/// Records in `uses` how the pieces of one segment use the blocks of the old image. The result does
/// not depend on the order in which the segments are recorded.
fn note_uses(uses: &mut [BlockUse], pieces: &[Piece], old: &OldImage, new: &[u8], start: usize) {
    let mut at = 0;
    for &Piece { kind, length } in pieces {
        if let PieceKind::Copied(shift) = kind {
            let from = (start + at).wrapping_add_signed(shift as isize);
            for block in from / BLOCK..(from + length).div_ceil(BLOCK).min(uses.len()) {
                let own = (at + block * BLOCK).checked_sub(from);
                let own = own.and_then(|own| new.get(own..own + BLOCK));
                let is_whole =
                    shift % BLOCK as i64 == 0 && own.is_some_and(|own| old.has(block * BLOCK, own));
                uses[block] = match is_whole && uses[block] != BlockUse::Approximate {
                    true => BlockUse::Whole,
                    false => BlockUse::Approximate,
                };
            }
        }
        at += length;
    }
}

/// Chooses the blocks by which a board tells whether it has the old image.
///
/// Up to half of them are blocks that are used whole, and up to half are blocks that are used
/// approximately. Each half is spread evenly. The approximate ones may be few, but they tell the
/// old image from its other releases.
fn samples(uses: &[BlockUse], old: &[u8]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for wanted in [BlockUse::Whole, BlockUse::Approximate] {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::delta::gather::Gatherer;
    use crate::image::delta::segment::{LONGEST_ENCODED, SegmentDecoder};
    use crate::slot::Device;

    /// Checks that a board would make `new` from these `pieces`, and returns their encoded length.
    fn round_trip(old: &[u8], new: &[u8], start: usize, pieces: &[Piece]) -> usize {
        let (start, mut zstd) = (start as u64, Compressor::new(1).unwrap());
        let encoded = segment::encode(pieces, old, new, start, &mut zstd).unwrap();
        assert!(encoded.len() <= LONGEST_ENCODED);
        let mut slot = tempfile::NamedTempFile::new().unwrap();
        slot.write_all(old).unwrap();
        let (slot, mut built) = (
            Device::open(slot.path()).unwrap().into(),
            vec![0xee; new.len()],
        );
        let decoded = SegmentDecoder::new().unwrap().decode(
            &encoded,
            start,
            &mut built,
            &mut |excerpts, built| Gatherer::new().gather(&slot, excerpts, built),
        );
        assert!(decoded.is_some() && built == new);
        encoded.len()
    }

    #[test]
    fn any_edit_of_any_image_comes_out_right_and_costs_about_what_is_new() {
        for seed in 0..150 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (longest, alphabet) = (1 << random.u8(1..21), random.u8(1..));
            let mut old = vec![0; random.usize(1..longest)];
            old.fill_with(|| random.u8(..=alphabet));
            let (mut new, mut allowed) = (Vec::new(), 64);
            while new.is_empty() || random.u8(..) > 20 {
                let (from, at) = (random.usize(..old.len()), new.len());
                let from = from - from % [1, 4096][random.usize(..2)];
                let length = random.usize(1..2 << random.clone().u8(..17));
                match random.u8(..4) {
                    0 => new.resize(at + length, 0),
                    1 => {
                        new.resize_with(at + length % 500, || random.u8(..));
                        allowed += length % 500;
                    }
                    _ => new.extend(old[from..].iter().take(length)),
                }
                for byte in new[at..].iter_mut().skip(99).step_by(997) {
                    *byte = byte.wrapping_add(200);
                    allowed += 8;
                }
                allowed += 150;
            }
            new.truncate(SEGMENT);
            let (indexed, start) = (
                OldImage::index(&old, &mut |_| {}).unwrap(),
                random.usize(..3) * SEGMENT,
            );
            let length = round_trip(&old, &new, start, &Matcher::pieces(&indexed, &new, start));
            assert!(length <= allowed, "seed {seed}: {length} > {allowed}");
        }
    }

    #[test]
    fn pieces_that_a_board_would_refuse_become_one_literal() {
        let (mut old, mut new) = (vec![0; SEGMENT], vec![0; SEGMENT]);
        fastrand::Rng::with_seed(1).fill(&mut old);
        fastrand::Rng::with_seed(2).fill(&mut new);
        let copies = |length| {
            vec![
                Piece {
                    kind: PieceKind::Copied(0),
                    length
                };
                SEGMENT / length
            ]
        };
        assert!(round_trip(&old, &new, 0, &copies(SEGMENT)) > SEGMENT);
        assert!(round_trip(&old, &old, 0, &copies(8)) > SEGMENT);
        assert!(round_trip(&old, &old, 0, &copies(16)) < 100);
    }
}
