//! The verdict of a soak, as a pure function of the rounds' results and the time.
//!
//! A hook that fails, or a Node that is not Ready, fails the soak at once. Pods are also replaced
//! on purpose, so the kubelet's gates get `health.timeout` to pass again. An apiserver that does
//! not answer only delays the end. All times here are uptimes.

use std::time::Duration;

use super::verdict::{GateFailure, Verdict};
use crate::boot::Why;
use crate::fault::Reason;
use crate::text::Span;

const BETWEEN_ROUNDS: Duration = Duration::from_secs(5);
const BETWEEN_PAUSE_PODS: Duration = Duration::from_secs(5 * 60);

/// The result of one round in a soak.
#[derive(Clone, Debug)]
pub enum SoakRound {
    Passed,
    /// A hook has failed, a pod keeps crashing, or the Node could not be read or was not Ready.
    Failed(GateFailure),
    /// A hook has said "not yet", or one of the gates about the kubelet and its pods was not met.
    NotYet(GateFailure),
}

/// The times that decide one soak.
#[derive(Clone, Debug)]
pub struct SoakClock {
    length: Duration,
    end: Duration,
    /// The kubelet's gates may fail for this long, which is `health.timeout`.
    grace: Duration,
    /// From this uptime on, the pass leaves the rest of the soak to a later pass.
    end_of_wait: Duration,
    /// The first round after this uptime starts a pause pod.
    next_pause_pod: Duration,
    /// While the kubelet's gates keep failing, this is the uptime at which that fails the soak.
    end_of_grace: Option<Duration>,
}

impl SoakClock {
    /// Returns the clock, as of `now`, of a soak that began at the uptime `start`.
    pub fn new(
        start: Duration,
        length: Duration,
        grace: Duration,
        end_of_wait: Duration,
        now: Duration,
    ) -> Self {
        Self {
            length,
            end: start.saturating_add(length),
            grace,
            end_of_wait,
            next_pause_pod: now + BETWEEN_PAUSE_PODS,
            end_of_grace: None,
        }
    }

    /// Whether a round that begins `now` has to start a pause pod.
    pub fn needs_pause_pod(&self, now: Duration) -> bool {
        now >= self.end || now >= self.next_pause_pod || self.end_of_grace.is_some()
    }

    /// Returns how much of the soak's time has passed, in percent.
    pub fn percent(&self, now: Duration) -> u8 {
        (100.0 * (1.0 - self.left(now).div_duration_f64(self.length))) as u8
    }

    fn left(&self, now: Duration) -> Duration {
        self.end.saturating_sub(now).min(self.length)
    }

    /// Returns the verdict after a round that `began` and `ended` at these uptimes. The soak has
    /// passed once a whole round has passed after its end.
    pub fn verdict(&mut self, round: SoakRound, began: Duration, ended: Duration) -> Verdict {
        let is_last = began >= self.end;
        let problem = match round {
            SoakRound::Passed if is_last => return Verdict::Passed,
            SoakRound::Passed => {
                if self.needs_pause_pod(began) {
                    self.next_pause_pod = ended + BETWEEN_PAUSE_PODS;
                }
                self.end_of_grace = None;
                None
            }
            SoakRound::Failed(failure) | SoakRound::NotYet(failure)
                if failure.why == Why::Apiserver =>
            {
                self.end_of_grace = None;
                Some(failure.message)
            }
            SoakRound::NotYet(failure)
                if ended < *self.end_of_grace.get_or_insert(ended + self.grace) =>
            {
                Some(failure.message)
            }
            SoakRound::Failed(failure) | SoakRound::NotYet(failure) => {
                return Verdict::Failed(failure);
            }
        };
        let (left, wait) = (self.left(ended), self.end_of_wait.saturating_sub(ended));
        if wait.is_zero() {
            let left = Span::seconds(left.as_secs());
            let message = format!("the soak has {left} left; the next `run` goes on with it");
            return Verdict::Postponed(Reason::Soaking.cause(message));
        }
        let pause = match is_last {
            true => BETWEEN_ROUNDS.min(wait),
            false => BETWEEN_ROUNDS.min(wait).min(left),
        };
        Verdict::Again { pause, problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(why: Why) -> GateFailure {
        let message = "it is down".into();
        GateFailure { why, message }
    }

    /// Returns the last verdict of a soak of an hour, whose rounds come at these seconds.
    fn after<const N: usize>(rounds: [(u64, SoakRound); N]) -> Verdict {
        let (seconds, start) = (Duration::from_secs, Duration::ZERO);
        let mut clock = SoakClock::new(start, seconds(3600), seconds(600), Duration::MAX, start);
        let verdicts = rounds.map(|(at, round)| clock.verdict(round, seconds(at), seconds(at)));
        verdicts.into_iter().next_back().unwrap()
    }

    #[test]
    fn a_soak_passes_with_the_first_good_round_after_its_end() {
        assert!(matches!(
            after([(3599, SoakRound::Passed)]),
            Verdict::Again { .. }
        ));
        assert_eq!(after([(3600, SoakRound::Passed)]), Verdict::Passed);
    }

    #[test]
    fn a_hook_fails_a_soak_at_once_and_an_absent_apiserver_never_does() {
        let failing = |why| SoakRound::Failed(failure(why));
        assert!(matches!(
            after([(5, failing(Why::hook("network")))]),
            Verdict::Failed(_)
        ));
        assert!(matches!(
            after([(9999, failing(Why::Apiserver))]),
            Verdict::Again { .. }
        ));
    }

    #[test]
    fn pods_may_be_missing_for_the_health_timeout_at_a_time() {
        let missing = |at| (at, SoakRound::NotYet(failure(Why::Pods)));
        assert!(matches!(
            after([missing(5), missing(605)]),
            Verdict::Failed(_)
        ));
        let interrupted = [missing(5), (10, SoakRound::Passed), missing(605)];
        assert!(matches!(after(interrupted), Verdict::Again { .. }));
    }
}
