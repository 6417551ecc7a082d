//! How long a pass waits for the cluster.

use std::time::Duration;

use anyhow::Result;
use log::warn;

use crate::fault::Reason;
use crate::rollout::{Action, Call, Facts, Subject};
use crate::wait::{self, Backoff, Deadline};

const DEFAULT_WAIT: Duration = Duration::from_secs(2 * 60);
/// All the time that the cluster gets when a reboot or an exit is waiting.
pub const BRIEFLY: Duration = Duration::from_secs(3);
/// All the time that giving back gets, since a shutdown may be waiting.
const GIVING_BACK: Duration = Duration::from_secs(8);

/// Each deadline starts when it is first needed.
#[derive(Default)]
pub struct Timeouts {
    /// `--wait`
    wait: Option<Duration>,
    /// `--watch`
    is_resident: bool,
    turn: Option<Deadline>,
    brief: Option<Deadline>,
    giving_back: Option<Deadline>,
    retry: Option<Retry>,
}

struct Retry {
    call: Call,
    deadline: Deadline,
    backoff: Backoff,
    last_error: String,
}

impl Timeouts {
    pub fn new(wait: Option<Duration>, is_resident: bool) -> Self {
        Self {
            wait,
            is_resident,
            ..Self::default()
        }
    }

    /// For one wait on a server.
    pub fn for_server(&self) -> Duration {
        self.wait.unwrap_or(DEFAULT_WAIT)
    }

    /// For all waits on the window, the locks and other nodes together.
    pub fn for_turn(&mut self) -> Duration {
        match self.is_resident {
            true => Duration::MAX,
            false => self
                .turn
                .get_or_insert(Deadline::after(self.for_server()))
                .left(),
        }
    }

    /// Only a caller that has set `--wait` is trusted to come back to an open trial.
    pub fn for_gates(&self) -> Deadline {
        Deadline::after(
            self.wait
                .filter(|_| !self.is_resident)
                .unwrap_or(Duration::MAX),
        )
    }

    pub fn for_action(&mut self, facts: &Facts, action: &Action) -> Deadline {
        match action {
            Action::TryCall(Call::Read(Subject::Catalog(_)) | Call::Publish(_)) => {
                Deadline::after(BRIEFLY)
            }
            Action::TryCall(_) => *self.brief.get_or_insert(Deadline::after(BRIEFLY)),
            _ if facts.has_failed() => {
                *self.giving_back.get_or_insert(Deadline::after(GIVING_BACK))
            }
            _ => Deadline::after(Duration::MAX),
        }
    }

    /// Pauses after a `call` that is worth repeating, and else returns its `error`.
    pub fn outlast(&mut self, facts: &Facts, call: &Call, error: anyhow::Error) -> Result<()> {
        let length = match self.giving_back {
            Some(deadline) => deadline.left(),
            // A resident process tries again between its passes.
            None if self.is_resident && !facts.is_verified() => Duration::ZERO,
            None => self.for_server(),
        };
        let mut retry = self.retry.take().unwrap_or_else(|| Retry {
            call: call.clone(),
            deadline: Deadline::after(length),
            backoff: Backoff::new(),
            last_error: String::new(),
        });
        let (left, message) = (retry.deadline.left().min(length), format!("{error:#}"));
        if left.is_zero() || !Reason::of(&error).is_transient() {
            return Err(error);
        }
        if message != retry.last_error && wait::check_signal().is_ok() {
            warn!("{message}; trying again");
        }
        // The next action meets the signal that cuts this short.
        _ = wait::sleep(retry.backoff.next_pause().min(left));
        self.retry = Some(Retry {
            last_error: message,
            ..retry
        });
        Ok(())
    }

    /// Other reads succeed between two tries of a call, and do not count.
    pub fn note_success(&mut self, action: &Action) {
        self.retry.take_if(|retry| match action {
            Action::Call(read @ Call::Read(_)) => *read == retry.call,
            _ => true,
        });
    }
}
