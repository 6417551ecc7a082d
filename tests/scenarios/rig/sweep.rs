//! Decides how many cases of a sweep are run. A sweep is a long list of cases in a model or a
//! scenario. `tests/run` takes a sample of them, which the variable `SEED` chooses. `tests/run
//! quick` sets `SWEEP=short` for a smaller sample, and `tests/run full` sets `SWEEP=full` for every
//! case.

use std::env;

/// Returns whether every case of each sweep is to be run.
pub fn is_full() -> bool {
    env::var("SWEEP").is_ok_and(|sweep| sweep == "full")
}

/// Returns how many cases to run of a sweep whose usual sample has `count` cases.
pub fn size(count: usize) -> usize {
    match env::var("SWEEP").as_deref() {
        _ if is_full() => usize::MAX,
        Ok("short") => count.div_ceil(3),
        _ => count,
    }
}

/// Returns a random generator whose seed is the variable `SEED`, or 1 if that is not set.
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
