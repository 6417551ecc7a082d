//! The verdict of a trial or a final check, as a pure function of a round's result and the time.
//!
//! All times here are uptimes, since nobody can set that clock.

use std::time::Duration;

use crate::boot::Why;
use crate::fault::{Cause, Reason};

/// A round that has failed is repeated after this time at the latest.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// A gate that was not met.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct GateFailure {
    /// The word for the gate, which a rollback stores in the slot record.
    pub why: Why,
    /// What the probe saw, for a person.
    pub message: String,
}

/// What follows from the rounds that have been run so far.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The image works.
    Passed,
    /// The image does not work.
    Failed(GateFailure),
    /// This pass ends with no verdict, and a later pass goes on with the gates.
    Postponed(Cause),
    /// Another round has to follow.
    Again {
        pause: Duration,
        /// What was wrong in the last round. It is `None` if that round passed, but came too early.
        problem: Option<String>,
    },
}

/// The time limits of one trial or final check.
#[derive(Clone, Copy, Debug)]
pub struct TrialLimits {
    /// This is false for a final check, whose image is confirmed already.
    pub is_trial: bool,
    /// In a trial, a round that begins before this uptime does not count as passed.
    pub min_uptime: Duration,
    /// A round that fails at this uptime or later is the last.
    pub deadline: Duration,
    /// From this uptime on, the pass no longer waits for the cluster.
    pub end_of_wait: Duration,
}

impl TrialLimits {
    /// Returns the verdict after a round that `began` and `ended` at these uptimes.
    pub fn verdict(
        &self,
        round: Result<(), GateFailure>,
        began: Duration,
        ended: Duration,
    ) -> Verdict {
        match round {
            Ok(()) if self.is_trial && began < self.min_uptime => Verdict::Again {
                pause: self.min_uptime.saturating_sub(ended),
                problem: None,
            },
            Ok(()) => Verdict::Passed,
            Err(failure) if ended < self.deadline => self.before_the_deadline(failure, ended),
            // An image on trial may be why the apiserver cannot be reached. A confirmed image has
            // reached it before, and so is not blamed.
            Err(failure) if failure.why == Why::Apiserver && !self.is_trial => {
                Verdict::Postponed(Reason::ApiserverUnavailable.cause(failure.message))
            }
            Err(failure) => Verdict::Failed(failure),
        }
    }

    /// A round has failed, and there is time for another.
    fn before_the_deadline(&self, failure: GateFailure, now: Duration) -> Verdict {
        let (left, message) = (self.deadline - now, failure.message);
        let wait = match failure.why {
            // These gates do not depend on the cluster, so `--wait` does not limit them.
            Why::Hook(_) | Why::CannotUpdate => Duration::MAX,
            _ => self.end_of_wait.saturating_sub(now),
        };
        if wait.is_zero() {
            let name = if self.is_trial { "trial" } else { "check" };
            let message = format!("{message}; the {name} has {}s left", left.as_secs());
            return Verdict::Postponed(Reason::ApiserverUnavailable.cause(message));
        }
        Verdict::Again {
            pause: LONGEST_PAUSE.min(left).min(wait),
            problem: Some(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRIAL: TrialLimits = TrialLimits {
        is_trial: true,
        min_uptime: Duration::from_secs(60),
        deadline: Duration::from_secs(600),
        end_of_wait: Duration::MAX,
    };

    fn failing(why: Why) -> Result<(), GateFailure> {
        let message = "it is down".into();
        Err(GateFailure { why, message })
    }

    /// Returns the verdict of a round that takes no time.
    fn at(seconds: u64, limits: TrialLimits, round: Result<(), GateFailure>) -> Verdict {
        let now = Duration::from_secs(seconds);
        limits.verdict(round, now, now)
    }

    #[test]
    fn gates_that_pass_early_have_to_pass_again_at_the_minimum_uptime() {
        let (pause, problem) = (Duration::from_secs(40), None);
        assert_eq!(at(20, TRIAL, Ok(())), Verdict::Again { pause, problem });
        assert_eq!(at(60, TRIAL, Ok(())), Verdict::Passed);
    }

    #[test]
    fn a_gate_fails_the_trial_only_at_the_deadline() {
        let not_ready = || failing(Why::NodeNotReady);
        assert!(matches!(at(599, TRIAL, not_ready()), Verdict::Again { .. }));
        assert!(matches!(at(600, TRIAL, not_ready()), Verdict::Failed(_)));
    }

    #[test]
    fn an_apiserver_that_is_away_fails_a_trial_but_not_a_final_check() {
        let check = TrialLimits {
            is_trial: false,
            ..TRIAL
        };
        let away = || failing(Why::Apiserver);
        assert!(matches!(at(600, TRIAL, away()), Verdict::Failed(_)));
        assert!(matches!(at(600, check, away()), Verdict::Postponed(_)));
    }

    #[test]
    fn the_end_of_the_wait_postpones_a_gate_of_the_cluster_but_not_a_hook() {
        let limits = TrialLimits {
            end_of_wait: Duration::from_secs(30),
            ..TRIAL
        };
        let after = |why| at(30, limits, failing(why));
        assert!(matches!(after(Why::NodeNotReady), Verdict::Postponed(_)));
        assert!(matches!(after(Why::hook("network")), Verdict::Again { .. }));
    }
}
