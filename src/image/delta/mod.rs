//! Deltas: a new image as pieces of an old one, with small corrections.
//! docs/deltas.md has the format.
//!
//! ```text
//! pack:   old --> matcher --> segment --> table        (make)
//! board:  choose --> table --> segment --> packed::Mender, if wrong   (apply)
//! ```
//!
//! Nothing in a delta is believed. It only saves fetching the packed image.

mod apply;
mod choose;
mod gather;
mod make;
mod matcher;
mod old;
pub mod segment;
pub mod table;

pub(super) use self::apply::Patcher;
pub use self::choose::{Delta, Offer, Offers, choose, pays};
pub use self::make::make;

/// So much of the new image is coded together, and independently of the rest.
pub const SEGMENT: usize = 1 << 20;

#[cfg(test)]
mod tests {
    use std::io::Write;

    use zstd::bulk::Compressor;

    use super::gather::Gatherer;
    use super::matcher::Matcher;
    use super::old::Old;
    use super::segment::{self, Decoder, Origin, Piece};
    use super::*;
    use crate::slot::Device;

    /// Returns the encoded length.
    fn round_trip(old: &[u8], new: &[u8], start: usize, pieces: &[Piece]) -> usize {
        let (start, mut zstd) = (start as u64, Compressor::new(1).unwrap());
        let encoded = segment::encode(pieces, old, new, start, &mut zstd).unwrap();
        assert!(encoded.len() <= segment::LONGEST_ENCODED);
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
                Old::index(&old, &mut |_| Ok(())).unwrap(),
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
