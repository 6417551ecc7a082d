//! Decodes one segment of a delta, which consists of pieces that approximate the new bytes, and of
//! corrections to those pieces.
//!
//! A correction adds a number to a 32-bit word. Machine code that has moved differs in its
//! addresses, which change by the same few amounts, so the corrections compress well. The meaning
//! of a segment does not depend on the old image's bytes, so damage in the old image spoils only
//! the bytes that are copied from it.

use std::io;

use zstd::bulk::Decompressor;

/// The size of a segment, which is a part of the new image that is encoded independently of the
/// rest.
pub const SEGMENT: usize = 1 << 20;

/// The greatest length of a segment's five streams together. It is enough for a segment that is one
/// literal.
pub const LONGEST_DECODED: usize = SEGMENT + 64;
/// The greatest length of a compressed segment. zstd adds under 1% to what it cannot compress.
pub const LONGEST_ENCODED: usize = LONGEST_DECODED + SEGMENT / 100;
/// A segment may have at most this many pieces that are copied from the old image.
pub const MOST_COPIES: usize = 1 << 16;

/// A range of the old image that is copied into a segment of the new one.
pub struct Excerpt {
    /// The offset of the bytes in the old image.
    pub from: u64,
    /// The offset of the bytes in the segment.
    pub to: u32,
    pub length: u32,
}

/// Decodes the segments of a delta, and keeps its buffers from one segment to the next.
pub struct SegmentDecoder {
    decompressor: Decompressor<'static>,
    decoded: Vec<u8>,
    excerpts: Vec<Excerpt>,
}

impl SegmentDecoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            decompressor: Decompressor::new()?,
            decoded: Vec::with_capacity(LONGEST_DECODED),
            excerpts: Vec::new(),
        })
    }

    /// Fills `new` with the segment that lies at `start` in the new image. Returns `None` if
    /// `encoded` is malformed.
    ///
    /// `gather` has to copy the excerpts from the old image into the segment. The target of each
    /// excerpt lies within the segment.
    pub fn decode(
        &mut self,
        encoded: &[u8],
        start: u64,
        new: &mut [u8],
        gather: &mut dyn FnMut(&mut [Excerpt], &mut [u8]),
    ) -> Option<()> {
        if encoded.is_empty() {
            new.fill(0);
            return Some(());
        }
        let decompressor = &mut self.decompressor;
        decompressor
            .decompress_to_buffer(encoded, &mut self.decoded)
            .ok()?;
        let (mut rest, mut streams) = (&self.decoded[..], [&[][..]; 5]);
        for stream in &mut streams {
            let length = take(&mut rest)?.try_into().ok()?;
            *stream = rest.split_off(..length)?;
        }
        let [controls, shifts, gaps, differences, literals] = &mut streams;

        self.excerpts.clear();
        let (mut at, mut shift) = (0, 0_i64);
        while at < new.len() {
            let control = u32::try_from(take(controls)?).ok()?;
            let piece = new[at..].get_mut(..control as usize >> 2)?;
            match control & 3 {
                0 => piece.copy_from_slice(literals.split_off(..piece.len())?),
                1 => piece.fill(0),
                2 if self.excerpts.len() < MOST_COPIES => {
                    shift = shift.checked_add(take_signed(shifts)?)?;
                    let from = (start + at as u64).checked_add_signed(shift)?;
                    let (to, length) = (at as u32, piece.len() as u32);
                    self.excerpts.push(Excerpt { from, to, length });
                }
                _ => return None,
            }
            at += piece.len();
        }
        gather(&mut self.excerpts, new);
        correct(new, gaps, differences)
    }
}

/// Applies the corrections to a segment whose pieces are in place. Returns `None` if the streams
/// are malformed.
fn correct(mut rest: &mut [u8], gaps: &mut &[u8], differences: &mut &[u8]) -> Option<()> {
    while !gaps.is_empty() {
        rest = rest.get_mut(take(gaps)? as usize..)?;
        let sum = word(rest, 0).wrapping_add(take_signed(differences)? as i32);
        match rest {
            [a, b, c, d, after @ ..] => {
                [*a, *b, *c, *d] = sum.to_le_bytes();
                rest = after;
            }
            last => {
                last.copy_from_slice(&sum.to_le_bytes()[..last.len()]);
                break;
            }
        }
    }
    Some(())
}

/// Returns the little-endian 32-bit word at the offset `at`. Bytes past the end count as zeros.
#[inline(always)]
pub fn word(bytes: &[u8], at: usize) -> i32 {
    i32::from_le_bytes(match bytes[at..] {
        [a, b, c, d, ..] => [a, b, c, d],
        [a, b, c] => [a, b, c, 0],
        [a, b] => [a, b, 0, 0],
        [a] => [a, 0, 0, 0],
        [] => [0; 4],
    })
}

/// Takes an unsigned number in LEB128 off the start of `stream`.
#[inline(always)]
fn take(stream: &mut &[u8]) -> Option<u64> {
    let (mut number, mut bits) = (0, 0);
    while let ([byte, rest @ ..], ..63) = (*stream, bits) {
        (*stream, number) = (rest, number | u64::from(byte & 0x7f) << bits);
        if *byte < 0x80 {
            return Some(number);
        }
        bits += 7;
    }
    None
}

/// Takes a signed number off the start of `stream`. Its sign is stored in the lowest bit.
#[inline(always)]
fn take_signed(stream: &mut &[u8]) -> Option<i64> {
    let number = take(stream)?;
    Some((number >> 1) as i64 ^ -((number & 1) as i64))
}
