//! Cutting a segment into the pieces that are cheapest to send.
//!
//! Whole blocks of the old image are taken as they are. Between them it is a
//! shortest-path search: a few tracks, each the old image at some shift, are followed
//! byte by byte and pay for their corrections, beside a track of literals. Where the
//! best one fits badly, seeds start new ones.

use super::old::{Old, SEED, mix};
use super::segment::{Origin, Piece};
use crate::image::delta::segment::word;
use crate::image::packed::index::{self, BLOCK};

// Costs, in about the bits that are left after compression.
const LITERAL: u32 = 4;
const REPEATED_LITERAL: u32 = 1;
const START_OF_LITERALS: u32 = 8;
/// Without the change of shift, which costs its length in bits.
const START_OF_COPY: u32 = 16;
const CORRECTION: u32 = 11;
/// For each further byte of a difference that has not occurred lately.
const BYTE_OF_DIFFERENCE: u32 = 5;
/// The board has to read each region that a segment uses, so a new one has to pay well.
const NEW_REGION: u32 = 300;
const REGION: usize = 32 << 10;

const MOST_TRACKS: usize = 4;
/// A track that is this far behind the best is given up.
const HOPELESS: u32 = NEW_REGION + 100;
/// Looking back for a track's start ends after so many bytes, or so much cost, in vain.
const HOPELESS_STRETCH: usize = 128;
const HOPELESS_ENTRY: u32 = 60;
/// So many bytes tell whether a track still fits.
const AHEAD: usize = size_of::<u128>();
/// A track that is copied for this long is the one that shifts are relative to.
const SETTLED: usize = 16;

/// The cheapest way found to the current byte whose last piece has this origin.
#[derive(Clone, Copy)]
struct Track {
    origin: Origin,
    cost: u32,
    /// Where that piece begins.
    start: usize,
    /// Its last correction covers the bytes before this one.
    corrected: usize,
}

impl Track {
    fn new(origin: Origin, cost: u32, start: usize) -> Self {
        Self {
            origin,
            cost,
            start,
            corrected: 0,
        }
    }
}

pub struct Matcher<'a> {
    old: &'a Old<'a>,
    new: &'a [u8],
    /// Of `new` in its image.
    offset: usize,
    shift: i64,
    tracks: Vec<Track>,
    used_regions: Vec<bool>,
    recent_differences: [i32; 256],
    /// For each place from the `first` of the stretch that is searched: the best way there.
    best: Vec<Track>,
    first: usize,
}

impl<'a> Matcher<'a> {
    pub fn pieces(old: &'a Old, new: &'a [u8], offset: usize) -> Vec<Piece> {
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
            if let Some(origin) = matcher.whole_block(at) {
                if let Origin::Old(shift) = origin {
                    matcher.shift = shift;
                }
                append(&mut pieces, origin, end - at);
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

    fn whole_block(&self, at: usize) -> Option<Origin> {
        let block = &self.new[at..self.new.len().min(at + BLOCK)];
        let Some(hash) = index::hash(block) else {
            return Some(Origin::Zeros);
        };
        if self.old.has(self.place(at, self.shift), block) {
            return Some(Origin::Old(self.shift));
        }
        let place = self.old.place_of_block(block, hash)?;
        Some(Origin::Old(self.shift_to(place, at)))
    }

    /// In the old image; beyond its end if it would be before its start.
    #[inline(always)]
    fn place(&self, at: usize, shift: i64) -> usize {
        (self.offset + at).wrapping_add_signed(shift as isize)
    }

    #[inline(always)]
    fn shift_to(&self, place: usize, at: usize) -> i64 {
        place as i64 - (self.offset + at) as i64
    }

    fn search(&mut self, first: usize, end: usize) {
        let mut literals = Track::new(Origin::Literal, 0, first);
        let mut best = literals;
        (self.first, self.best) = (first, Vec::with_capacity(end - first + 1));
        self.best.push(best);
        self.tracks = vec![Track::new(Origin::Old(self.shift), 0, first)];
        for at in first..end {
            if at + AHEAD <= self.new.len() && !self.fits_ahead(best.origin, at) {
                self.start_tracks(at);
            }
            if best.cost + START_OF_LITERALS < literals.cost {
                literals = Track::new(Origin::Literal, best.cost + START_OF_LITERALS, at);
            }
            literals.cost += match at > 0 && self.new[at - 1] == self.new[at] {
                true => REPEATED_LITERAL,
                false => LITERAL,
            };
            best = self.follow_tracks(at, best, literals);
            if let Origin::Old(shift) = best.origin
                && at - best.start > SETTLED
            {
                let region = self.place(at, shift) / REGION;
                (self.shift, self.used_regions[region]) = (shift, true);
            }
            self.best.push(best);
        }
    }

    /// Whether at most 4 of the bytes [`AHEAD`] differ.
    #[inline(always)]
    fn fits_ahead(&self, origin: Origin, at: usize) -> bool {
        const LOW_BITS: u128 = u128::MAX / 0xff * 0x7f;
        let Origin::Old(shift) = origin else {
            return false;
        };
        let old = self.old.bytes.get(self.place(at, shift)..);
        let (Some(old), Some(new)) = (
            old.and_then(<[u8]>::first_chunk),
            self.new[at..].first_chunk(),
        ) else {
            return false;
        };
        let bits = u128::from_le_bytes(*old) ^ u128::from_le_bytes(*new);
        // The top bit of each byte that is not zero.
        bits == 0 || ((((bits & LOW_BITS) + LOW_BITS) | bits) & !LOW_BITS).count_ones() <= 4
    }

    fn start_tracks(&mut self, at: usize) {
        for place in self.old.places_of_seed(self.new, at) {
            if place == 0 {
                break;
            }
            let shift = self.shift_to(place, at);
            let is_followed = |track: &Track| track.origin == Origin::Old(shift);
            if !self.old.has(place, &self.new[at..at + SEED]) || self.tracks.iter().any(is_followed)
            {
                continue;
            }
            let mut track = self.best_entry(at, shift);
            let distance = shift.abs_diff(self.shift);
            track.cost += START_OF_COPY + (u64::BITS - distance.leading_zeros());
            if distance > REGION as u64 && !self.used_regions[place / REGION] {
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

    /// A seed is met some way into its match, so this looks back for where that begins.
    fn best_entry(&self, at: usize, shift: i64) -> Track {
        let mut entry = Track::new(Origin::Old(shift), self.best[at - self.first].cost, at);
        let (mut start, mut corrections, mut differed) = (at, 0, false);
        while start > self.first && entry.start - start < HOPELESS_STRETCH {
            start -= 1;
            let Some(&byte) = self.old.bytes.get(self.place(start, shift)) else {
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
            } else if cost > entry.cost + HOPELESS_ENTRY {
                break;
            }
        }
        entry
    }

    /// Takes each track over the byte `at`, and returns the best way past it.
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

    /// False if the track ends here.
    #[inline(always)]
    fn step(&mut self, track: &mut Track, at: usize, best: Track) -> bool {
        let Origin::Old(shift) = track.origin else {
            return false;
        };
        let place = self.place(at, shift);
        if place >= self.old.bytes.len() {
            return false;
        }
        if shift == self.shift && best.cost + START_OF_COPY < track.cost {
            *track = Track::new(track.origin, best.cost + START_OF_COPY, at);
        }
        if self.old.bytes[place] != self.new[at] && at >= track.corrected {
            let difference = word(self.new, at).wrapping_sub(word(self.old.bytes, place));
            let recent = &mut self.recent_differences[(mix(difference as u64) >> 56) as usize];
            track.corrected = at + 4;
            track.cost += CORRECTION;
            if *recent != difference {
                let bits = i32::BITS - difference.unsigned_abs().leading_zeros();
                track.cost += bits / 8 * BYTE_OF_DIFFERENCE;
            }
            if track.origin == best.origin {
                *recent = difference;
            }
        }
        track.cost <= best.cost + HOPELESS
    }

    fn append_best(&self, mut end: usize, pieces: &mut Vec<Piece>) {
        let mut backwards = Vec::new();
        while end > self.first {
            let Track { origin, start, .. } = self.best[end - self.first];
            backwards.push((origin, end - start));
            end = start;
        }
        while let Some((origin, length)) = backwards.pop() {
            append(pieces, origin, length);
        }
    }
}

fn append(pieces: &mut Vec<Piece>, origin: Origin, length: usize) {
    match pieces.last_mut() {
        Some(last) if last.origin == origin => last.length += length,
        _ => pieces.push(Piece { origin, length }),
    }
}
