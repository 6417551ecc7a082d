//! Cuts a segment into the pieces that are cheapest to send.
//!
//! A block that the old image has too is copied whole. The bytes between such blocks go through a
//! shortest-path search. The search follows a few *tracks* byte by byte. Each track copies the old
//! image at some shift, and its cost grows with each correction that it needs. One more track
//! consists of literals. Where the best track fits badly, the search looks up the next few bytes, a
//! *seed*, in the old image, and starts a new track at each match.

use super::old::{OldImage, SEED, mix};
use super::segment::{Piece, PieceKind};
use crate::image::delta::segment::word;
use crate::image::packed::index::{self, BLOCK};

// Each cost below is roughly the number of bits that are left after compression.
const LITERAL: u32 = 4;
const REPEATED_LITERAL: u32 = 1;
const START_OF_LITERALS: u32 = 8;
/// The cost of starting a copy. The change of shift costs its length in bits on top of this.
const START_OF_COPY: u32 = 16;
const CORRECTION: u32 = 11;
/// The cost of each further byte of a difference that has not occurred lately.
const BYTE_OF_DIFFERENCE: u32 = 5;
/// The cost of the first copy from a region of the old image. It is high because the board has to
/// read each region that a segment uses.
const NEW_REGION: u32 = 300;
const REGION: usize = 32 << 10;

const MOST_TRACKS: usize = 4;
/// A track is dropped if it costs this much more than the best one.
const MOST_COST_BEHIND: u32 = NEW_REGION + 100;
/// The search backwards for a track's start ends after this many bytes without a cheaper start.
const MOST_BYTES_BACK: usize = 128;
/// The search backwards for a track's start also ends at a start that costs this much more than the
/// cheapest.
const MOST_COST_BACK: u32 = 60;
/// This many bytes are compared to tell whether a track still fits.
const LOOKAHEAD: usize = size_of::<u128>();
/// Once the best track has been copied for more than this many bytes, its shift becomes the one
/// that other shifts are measured from.
const LONG_COPY: usize = 16;

/// The cheapest known sequence of pieces up to the current byte whose last piece is of a given
/// kind.
#[derive(Clone, Copy)]
struct Track {
    kind: PieceKind,
    cost: u32,
    /// The offset in the segment at which the last piece begins.
    start: usize,
    /// The offset in the segment at which the track's last correction ends.
    corrected: usize,
}

impl Track {
    fn new(kind: PieceKind, cost: u32, start: usize) -> Self {
        Self {
            kind,
            cost,
            start,
            corrected: 0,
        }
    }
}

/// The state of the search for the pieces of one segment.
pub struct Matcher<'a> {
    old: &'a OldImage<'a>,
    new: &'a [u8],
    /// The offset of the segment `new` in the new image.
    offset: usize,
    /// The shift of the latest whole block or long copy. A new track costs more the further its
    /// shift is from this one.
    shift: i64,
    tracks: Vec<Track>,
    /// For each region of the old image, whether a long copy has used it.
    used_regions: Vec<bool>,
    /// The differences that corrections have had lately, in a table that is indexed by their
    /// hashes.
    recent_differences: [i32; 256],
    /// The cheapest track up to each offset of the stretch that is being searched.
    best: Vec<Track>,
    /// The offset in the segment at which that stretch begins, and to which `best[0]` belongs.
    first: usize,
}

impl<'a> Matcher<'a> {
    /// Returns the pieces of the segment `new`, which lies at `offset` in the new image.
    pub fn pieces(old: &'a OldImage, new: &'a [u8], offset: usize) -> Vec<Piece> {
        let mut matcher = Self {
            old,
            new,
            offset,
            shift: 0,
            tracks: Vec::new(),
            used_regions: vec![false; old.bytes.len() / REGION + 1],
            recent_differences: [0; 256],
            best: Vec::new(),
            first: 0,
        };
        let (mut pieces, mut at) = (Vec::new(), 0);
        while at < new.len() {
            let mut end = new.len().min(at + BLOCK);
            if let Some(kind) = matcher.whole_block(at) {
                if let PieceKind::Copied(shift) = kind {
                    matcher.shift = shift;
                }
                append(&mut pieces, kind, end - at);
            } else {
                while end < new.len() && matcher.whole_block(end).is_none() {
                    end = new.len().min(end + BLOCK);
                }
                matcher.search(at, end);
                matcher.append_best(end, &mut pieces);
            }
            at = end;
        }
        pieces
    }

    /// Returns the kind of piece that covers the block at `at`, if that block is all zeros or the
    /// old image has it too.
    fn whole_block(&self, at: usize) -> Option<PieceKind> {
        let block = &self.new[at..self.new.len().min(at + BLOCK)];
        let Some(hash) = index::hash(block) else {
            return Some(PieceKind::Zeros);
        };
        if self.old.has(self.old_offset(at, self.shift), block) {
            return Some(PieceKind::Copied(self.shift));
        }
        let old_offset = self.old.offset_of_block(block, hash)?;
        Some(PieceKind::Copied(self.shift_to(old_offset, at)))
    }

    /// Returns the offset in the old image that the segment's byte `at` is copied from with this
    /// `shift`. An offset before the image's start wraps round, and so lies beyond its end.
    #[inline(always)]
    fn old_offset(&self, at: usize, shift: i64) -> usize {
        (self.offset + at).wrapping_add_signed(shift as isize)
    }

    /// Returns the shift with which the segment's byte `at` is copied from `old_offset`.
    #[inline(always)]
    fn shift_to(&self, old_offset: usize, at: usize) -> i64 {
        old_offset as i64 - (self.offset + at) as i64
    }

    /// Finds the cheapest track up to each offset from `first` to `end`.
    fn search(&mut self, first: usize, end: usize) {
        let mut literals = Track::new(PieceKind::Literal, 0, first);
        let mut best = literals;
        (self.first, self.best) = (first, Vec::with_capacity(end - first + 1));
        self.best.push(best);
        self.tracks = vec![Track::new(PieceKind::Copied(self.shift), 0, first)];
        for at in first..end {
            if at + LOOKAHEAD <= self.new.len() && !self.fits_ahead(best.kind, at) {
                self.start_tracks(at);
            }
            if best.cost + START_OF_LITERALS < literals.cost {
                literals = Track::new(PieceKind::Literal, best.cost + START_OF_LITERALS, at);
            }
            literals.cost += match at > 0 && self.new[at - 1] == self.new[at] {
                true => REPEATED_LITERAL,
                false => LITERAL,
            };
            best = self.follow_tracks(at, best, literals);
            if let PieceKind::Copied(shift) = best.kind
                && at - best.start > LONG_COPY
            {
                let region = self.old_offset(at, shift) / REGION;
                (self.shift, self.used_regions[region]) = (shift, true);
            }
            self.best.push(best);
        }
    }

    /// Whether `kind` is a copy in which at most 4 of the [`LOOKAHEAD`] bytes from `at` on differ.
    #[inline(always)]
    fn fits_ahead(&self, kind: PieceKind, at: usize) -> bool {
        const LOW_BITS: u128 = u128::MAX / 0xff * 0x7f;
        let PieceKind::Copied(shift) = kind else {
            return false;
        };
        let old = self.old.bytes.get(self.old_offset(at, shift)..);
        let (Some(old), Some(new)) = (
            old.and_then(<[u8]>::first_chunk),
            self.new[at..].first_chunk(),
        ) else {
            return false;
        };
        let bits = u128::from_le_bytes(*old) ^ u128::from_le_bytes(*new);
        // This counts the bytes of `bits` that are not zero, by setting the top bit of each.
        bits == 0 || ((((bits & LOW_BITS) + LOW_BITS) | bits) & !LOW_BITS).count_ones() <= 4
    }

    /// Starts a track for each offset at which the old image has the seed at `at`.
    fn start_tracks(&mut self, at: usize) {
        for old_offset in self.old.offsets_of_seed(self.new, at) {
            if old_offset == 0 {
                break;
            }
            let shift = self.shift_to(old_offset, at);
            let is_followed = |track: &Track| track.kind == PieceKind::Copied(shift);
            if !self.old.has(old_offset, &self.new[at..at + SEED])
                || self.tracks.iter().any(is_followed)
            {
                continue;
            }
            let mut track = self.cheapest_start(at, shift);
            let distance = shift.abs_diff(self.shift);
            track.cost += START_OF_COPY + (u64::BITS - distance.leading_zeros());
            if distance > REGION as u64 && !self.used_regions[old_offset / REGION] {
                track.cost += NEW_REGION;
            }
            if self.tracks.len() < MOST_TRACKS {
                self.tracks.push(track);
            } else if let Some(worst) = self.tracks.iter_mut().max_by_key(|track| track.cost)
                && worst.cost + NEW_REGION > track.cost
            {
                *worst = track;
            }
        }
    }

    /// Returns a track with this `shift` that starts where that is cheapest. A seed is usually
    /// found some way into a match, so this searches backwards from `at`.
    fn cheapest_start(&self, at: usize, shift: i64) -> Track {
        let mut entry = Track::new(
            PieceKind::Copied(shift),
            self.best[at - self.first].cost,
            at,
        );
        let (mut start, mut corrections, mut differed) = (at, 0, false);
        while start > self.first && entry.start - start < MOST_BYTES_BACK {
            start -= 1;
            let Some(&byte) = self.old.bytes.get(self.old_offset(start, shift)) else {
                break;
            };
            let differs = byte != self.new[start];
            corrections += match (differs, differed) {
                (false, _) => 0,
                (true, false) => CORRECTION,
                (true, true) => BYTE_OF_DIFFERENCE,
            };
            differed = differs;
            let cost = self.best[start - self.first].cost + corrections;
            if cost < entry.cost {
                (entry.cost, entry.start) = (cost, start);
            } else if cost > entry.cost + MOST_COST_BACK {
                break;
            }
        }
        entry
    }

    /// Extends each track by the byte `at`, and returns the cheapest track that includes this byte.
    #[inline(always)]
    fn follow_tracks(&mut self, at: usize, before: Track, literals: Track) -> Track {
        let (mut best, mut number) = (literals, 0);
        while number < self.tracks.len() {
            let mut track = self.tracks[number];
            if self.step(&mut track, at, before) {
                if track.cost <= best.cost {
                    best = track;
                }
                self.tracks[number] = track;
                number += 1;
            } else {
                self.tracks.swap_remove(number);
            }
        }
        best
    }

    /// Extends `track` by the byte `at`. Returns false if the track ends here, because the old
    /// image ends or because the track has become too costly.
    #[inline(always)]
    fn step(&mut self, track: &mut Track, at: usize, best: Track) -> bool {
        let PieceKind::Copied(shift) = track.kind else {
            return false;
        };
        let old_offset = self.old_offset(at, shift);
        if old_offset >= self.old.bytes.len() {
            return false;
        }
        if shift == self.shift && best.cost + START_OF_COPY < track.cost {
            *track = Track::new(track.kind, best.cost + START_OF_COPY, at);
        }
        if self.old.bytes[old_offset] != self.new[at] && at >= track.corrected {
            let difference = word(self.new, at).wrapping_sub(word(self.old.bytes, old_offset));
            let recent = &mut self.recent_differences[(mix(difference as u64) >> 56) as usize];
            track.corrected = at + 4;
            track.cost += CORRECTION;
            if *recent != difference {
                let bits = i32::BITS - difference.unsigned_abs().leading_zeros();
                track.cost += bits / 8 * BYTE_OF_DIFFERENCE;
            }
            if track.kind == best.kind {
                *recent = difference;
            }
        }
        track.cost <= best.cost + MOST_COST_BEHIND
    }

    /// Appends the pieces of the cheapest track that reaches `end`.
    fn append_best(&self, mut end: usize, pieces: &mut Vec<Piece>) {
        let mut backwards = Vec::new();
        while end > self.first {
            let Track { kind, start, .. } = self.best[end - self.first];
            backwards.push((kind, end - start));
            end = start;
        }
        while let Some((kind, length)) = backwards.pop() {
            append(pieces, kind, length);
        }
    }
}

/// Appends a piece, or lengthens the last piece if that is of the same kind.
fn append(pieces: &mut Vec<Piece>, kind: PieceKind, length: usize) {
    match pieces.last_mut() {
        Some(last) if last.kind == kind => last.length += length,
        _ => pieces.push(Piece { kind, length }),
    }
}
