//! Encoding one segment, for `image::delta::segment` to decode.

use std::io;

use zstd::bulk::Compressor;

use crate::image::delta::segment::{LONGEST_DECODED, MOST_COPIES, word};

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The delta holds the bytes.
    Literal,
    Zeros,
    /// The old image's bytes, so far after the piece's own place.
    Old(i64),
}

#[derive(Clone, Copy)]
pub struct Piece {
    pub origin: Origin,
    pub length: usize,
}

/// The segment `new`, which lies at `start` in its image, as these `pieces`.
pub fn encode(
    pieces: &[Piece],
    old: &[u8],
    new: &[u8],
    start: u64,
    compressor: &mut Compressor,
) -> io::Result<Vec<u8>> {
    if pieces.iter().all(|piece| piece.origin == Origin::Zeros) {
        return Ok(Vec::new());
    }
    let mut decoded = streams(pieces, old, new, start);
    if decoded.len() > LONGEST_DECODED || pieces.len() > MOST_COPIES {
        let (origin, length) = (Origin::Literal, new.len());
        decoded = streams(&[Piece { origin, length }], old, new, start);
    }
    compressor.compress(&decoded)
}

fn streams(pieces: &[Piece], old: &[u8], new: &[u8], start: u64) -> Vec<u8> {
    let mut streams = [const { Vec::new() }; 5];
    let [controls, shifts, gaps, differences, literals] = &mut streams;
    let (mut draft, mut last_shift) = (Vec::with_capacity(new.len()), 0);
    for &Piece { origin, length } in pieces {
        let own = &new[draft.len()..][..length];
        let (kind, bytes) = match origin {
            Origin::Literal => {
                literals.extend_from_slice(own);
                (0, own)
            }
            Origin::Zeros => (1, own),
            Origin::Old(shift) => {
                put_signed(shifts, shift - last_shift);
                last_shift = shift;
                let from = (start + draft.len() as u64).wrapping_add_signed(shift);
                (2, &old[from as usize..][..length])
            }
        };
        put(controls, (length as u64) << 2 | kind);
        draft.extend_from_slice(bytes);
    }
    let (mut at, mut corrected) = (0, 0);
    while at < new.len() {
        if draft[at] == new[at] {
            at += 1;
            continue;
        }
        put(gaps, (at - corrected) as u64);
        let difference = word(new, at).wrapping_sub(word(&draft, at));
        put_signed(differences, difference.into());
        at += 4;
        corrected = at;
    }
    let mut all = Vec::new();
    for stream in &streams {
        put(&mut all, stream.len() as u64);
        all.extend_from_slice(stream);
    }
    all
}

/// Writes a number in LEB128.
fn put(stream: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        stream.push(number as u8 | 0x80);
        number >>= 7;
    }
    stream.push(number as u8);
}

fn put_signed(stream: &mut Vec<u8>, number: i64) {
    put(stream, (number << 1 ^ number >> 63) as u64);
}
