//! How far the models and the scenarios take a long sweep. `tests/run` takes a sample, and `SEED`
//! chooses which. `tests/run quick` sets `SWEEP=short` for a smaller sample, and `tests/run full`
//! sets `SWEEP=full` for every case.

use std::env;

pub fn is_full() -> bool {
    env::var("SWEEP").is_ok_and(|sweep| sweep == "full")
}

/// Returns how many cases to take of a sweep whose usual sample has `count`.
pub fn size(count: usize) -> usize {
    match env::var("SWEEP").as_deref() {
        _ if is_full() => usize::MAX,
        Ok("short") => count.div_ceil(3),
        _ => count,
    }
}

pub fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(env::var("SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// Returns as many of the `cases` as [`size`] says, in their order. If `count` is the number of
/// cases, only `tests/run quick` leaves any out.
pub fn sample<T>(cases: impl IntoIterator<Item = T>, count: usize) -> Vec<T> {
    let cases = Vec::from_iter(cases.into_iter().enumerate());
    let count = size(count).min(cases.len());
    let mut chosen = random().choose_multiple(cases, count);
    chosen.sort_by_key(|&(index, _)| index);
    chosen.into_iter().map(|(_, case)| case).collect()
}
