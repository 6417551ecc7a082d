//! Encodes one segment of a delta, for `image::delta::segment` to decode.

use std::io;

use zstd::bulk::Compressor;

use crate::image::delta::segment::{LONGEST_DECODED, MOST_COPIES, word};

/// How a board gets the bytes of one piece of a segment.
#[derive(Clone, Copy, PartialEq)]
pub enum PieceKind {
    /// The delta holds the bytes.
    Literal,
    /// The bytes are all zeros.
    Zeros,
    /// The bytes are copied from the old image. The number is the shift: the bytes' offset in the
    /// old image minus their offset in the new one.
    Copied(i64),
}

/// A run of bytes in a segment that a board gets all in the same way.
#[derive(Clone, Copy)]
pub struct Piece {
    pub kind: PieceKind,
    pub length: usize,
}

/// Encodes the segment `new`, which lies at `start` in its image, as these `pieces`. If a board
/// would refuse the result as too long or as having too many copies, the whole segment becomes one
/// literal.
pub fn encode(
    pieces: &[Piece],
    old: &[u8],
    new: &[u8],
    start: u64,
    compressor: &mut Compressor,
) -> io::Result<Vec<u8>> {
    if pieces.iter().all(|piece| piece.kind == PieceKind::Zeros) {
        return Ok(Vec::new());
    }
    let mut decoded = streams(pieces, old, new, start);
    if decoded.len() > LONGEST_DECODED || pieces.len() > MOST_COPIES {
        let (kind, length) = (PieceKind::Literal, new.len());
        decoded = streams(&[Piece { kind, length }], old, new, start);
    }
    compressor.compress(&decoded)
}

/// Returns the five streams of a segment before compression, each preceded by its length.
fn streams(pieces: &[Piece], old: &[u8], new: &[u8], start: u64) -> Vec<u8> {
    let mut streams = [const { Vec::new() }; 5];
    let [controls, shifts, gaps, differences, literals] = &mut streams;
    let (mut draft, mut last_shift) = (Vec::with_capacity(new.len()), 0);
    for &Piece { kind, length } in pieces {
        let own = &new[draft.len()..][..length];
        let (code, bytes) = match kind {
            PieceKind::Literal => {
                literals.extend_from_slice(own);
                (0, own)
            }
            PieceKind::Zeros => (1, own),
            PieceKind::Copied(shift) => {
                put_signed(shifts, shift - last_shift);
                last_shift = shift;
                let from = (start + draft.len() as u64).wrapping_add_signed(shift);
                (2, &old[from as usize..][..length])
            }
        };
        put(controls, (length as u64) << 2 | code);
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

/// Writes a signed number in LEB128, with its sign in the lowest bit.
fn put_signed(stream: &mut Vec<u8>, number: i64) {
    put(stream, (number << 1 ^ number >> 63) as u64);
}
