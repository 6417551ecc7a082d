//! How far the models and the scenarios take a long sweep. `SWEEP=full`, which `tests/run full`
//! sets, asks for every case. Any other run takes a sample, and `SEED` chooses which.

pub fn is_full() -> bool {
    std::env::var("SWEEP").is_ok_and(|sweep| sweep == "full")
}

pub fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// Returns all of the `cases` in a full sweep, and otherwise `count` of them, in their order.
pub fn sample<T>(cases: impl IntoIterator<Item = T>, count: usize) -> Vec<T> {
    let mut cases = Vec::from_iter(cases.into_iter().enumerate());
    if !is_full() {
        cases = random().choose_multiple(cases, count);
        cases.sort_by_key(|&(index, _)| index);
    }
    cases.into_iter().map(|(_, case)| case).collect()
}
