//! How long to pause before another attempt, so that a fleet does not act all at once.

use std::time::Duration;

use super::deadline::Deadline;

/// Nodes that see the same change spread their reactions over this time.
const SPREAD: Duration = Duration::from_secs(3);

/// Pauses that double up to a limit. Each is [`jittered`].
pub struct Backoff {
    first: Duration,
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Returns the usual pauses for a request that has failed, from 250 ms up to 15 s.
    pub fn new() -> Self {
        Self::between(Duration::from_millis(250), Duration::from_secs(15))
    }

    pub fn between(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            next: first,
            longest,
        }
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }

    pub fn next_pause(&mut self) -> Duration {
        let pause = jittered(self.next);
        self.next = (self.next * 2).min(self.longest);
        pause
    }
}

/// Pauses before a repair that someone else may keep undoing. They grow until the repair has not
/// been needed for a while.
#[derive(Default)]
pub struct Throttle(Option<(Backoff, Deadline)>);

impl Throttle {
    const LONGEST: Duration = Duration::from_secs(15 * 60);

    pub fn next_pause(&mut self) -> Duration {
        let recent = self.0.take().filter(|(_, end)| !end.has_passed());
        let fresh = || Backoff::between(Duration::from_millis(250), Self::LONGEST);
        let mut backoff = recent.map_or_else(fresh, |(backoff, _)| backoff);
        let pause = backoff.next_pause();
        self.0 = Some((
            backoff,
            Deadline::after(2 * pause + Duration::from_secs(60)),
        ));
        pause
    }
}

/// Returns a random time between a half and the whole of `duration`.
pub fn jittered(duration: Duration) -> Duration {
    duration.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// Returns how long to wait before reacting to a change that every node sees, such as a lock that
/// has come free. `random` is a random number from 0 to 1.
///
/// The nodes that wait longer see that the first has reacted, and then do nothing. Each moment of
/// [`SPREAD`] is chosen by exponentially more nodes than the moment before. So the first node is
/// nearly alone, in a fleet of any size up to about a thousand.
pub fn staggered_delay(random: f64) -> Duration {
    SPREAD.mul_f64((1.0 + random.ln() / 7.0).max(0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn about_one_node_tries_for_a_freed_lock_however_many_wait() {
        let mut random = fastrand::Rng::with_seed(1);
        let until_the_others_see_it = Duration::from_millis(200);
        for fleet in [5, 100, 500] {
            let attempts = (0..200).map(|_| {
                let moments: Vec<_> = (0..fleet).map(|_| staggered_delay(random.f64())).collect();
                let end = *moments.iter().min().unwrap() + until_the_others_see_it;
                moments.iter().filter(|&&moment| moment < end).count()
            });
            assert!(attempts.sum::<usize>() < 2 * 200, "{fleet} nodes");
        }
    }
}
