//! Making a delta: `old` indexes the old image, `matcher` cuts the new one into pieces of it, and
//! `segment` encodes those.

mod matcher;
mod old;
mod segment;

use std::fs::File;
use std::io::Write;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use xxhash_rust::xxh3::xxh3_64;
use zstd::bulk::Compressor;

use self::matcher::Matcher;
use self::old::Old;
use self::segment::{Origin, Piece};
use super::encoded::Encoded;
use crate::image::delta::SEGMENT;
use crate::image::delta::gather::ReadBudget;
use crate::image::delta::segment::Excerpt;
use crate::image::delta::table::{FORMAT, MOST_SAMPLES, NAME, Sample, image_lines};
use crate::image::packed::index::BLOCK;
use crate::image::{Activity, Observer, Stream};
use crate::release::ImageLabel;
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
    (old, old_label): (Stream, &ImageLabel),
    (new, label): (Stream, &ImageLabel),
    level: i32,
    scratch: &dyn Fn() -> Result<File>,
    output: &mut File,
    observer: Observer,
) -> Result<bool> {
    let mut unpacked = scratch()?;
    let store = |block: &[u8]| unpacked.write_all(block).context("cannot unpack it");
    let (digest, _) = old.measure(Activity("unpacking the old image"), observer, store)?;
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
            table.extend(table_entry(encoded.len() as u32, xxh3_64(new)));
            all.extend(encoded);
        }
        Ok(all)
    };
    let encoded = Encoded::new(
        new,
        &encode,
        scratch()?,
        Activity("making the delta"),
        observer,
    )?;
    // Boards pass over a delta that has no samples.
    let samples = match locked(&budget).is_exceeded() {
        true => Vec::new(),
        false => samples(&locked(&uses), &bytes),
    };
    encoded.write(&header(label, &samples), output)?;
    Ok(!samples.is_empty())
}

fn header(label: &ImageLabel, samples: &[Sample]) -> Vec<u8> {
    let mut bytes = format!("{NAME}{FORMAT}{}", image_lines(label)).into_bytes();
    bytes.push(samples.len() as u8);
    for sample in samples {
        bytes.extend(table_entry(sample.block, sample.hash));
    }
    bytes
}

fn table_entry(number: u32, hash: u64) -> Vec<u8> {
    [&number.to_le_bytes()[..], &hash.to_le_bytes()].concat()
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::delta::gather::Gatherer;
    use crate::image::delta::segment::{Decoder, LONGEST_ENCODED};
    use crate::slot::Device;

    /// Returns the encoded length.
    fn round_trip(old: &[u8], new: &[u8], start: usize, pieces: &[Piece]) -> usize {
        let (start, mut zstd) = (start as u64, Compressor::new(1).unwrap());
        let encoded = segment::encode(pieces, old, new, start, &mut zstd).unwrap();
        assert!(encoded.len() <= LONGEST_ENCODED);
        let mut slot = tempfile::NamedTempFile::new().unwrap();
        slot.write_all(old).unwrap();
        let (slot, mut built) = (Device::open(slot.path()).unwrap(), vec![0xee; new.len()]);
        let decoded =
            Decoder::new()
                .unwrap()
                .decode(&encoded, start, &mut built, &mut |excerpts, built| {
                    Gatherer::new().gather(&slot, excerpts, built)
                });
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
                Old::index(&old, &mut |_| {}).unwrap(),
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
                    origin: Origin::Old(0),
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
