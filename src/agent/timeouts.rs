//! How long a pass waits for the cluster.

use std::time::Duration;

use anyhow::Result;
use log::warn;

use crate::fault::Reason;
use crate::rollout::{Action, Call, Facts, Subject};
use crate::wait::{self, Backoff, Deadline};

/// This is the default of `run --wait`.
const DEFAULT_WAIT: Duration = Duration::from_secs(2 * 60);
/// The cluster gets this long in all when a trial, a reboot or an exit is waiting for it.
pub const BRIEFLY: Duration = Duration::from_secs(3);
/// After a failure the node has this long to release what it holds, since a shutdown may be
/// waiting.
const FOR_RELEASING: Duration = Duration::from_secs(8);

/// The time limits of one pass. Each deadline starts when it is first needed.
#[derive(Default)]
pub struct Timeouts {
    /// The value of `--wait`, if it was given.
    wait: Option<Duration>,
    /// `run` was given `--watch`.
    pub is_resident: bool,
    /// The deadline that all waits for the window, the locks and other nodes share.
    turn: Option<Deadline>,
    /// The deadline that all calls which are only tried share.
    brief: Option<Deadline>,
    releasing: Option<Deadline>,
    retry: Option<Retry>,
}

/// A call that has failed and is being repeated.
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

    /// Returns how long the node waits for one server that does not answer.
    pub fn for_server(&self) -> Duration {
        self.wait.unwrap_or(DEFAULT_WAIT)
    }

    /// Returns how long `action` may wait for other nodes or for a server.
    pub fn for_waits_in(&mut self, action: &Action) -> Duration {
        match action {
            Action::Wait { .. } | Action::Soak(_) | Action::RunTrial | Action::FinalCheck
                if self.is_resident =>
            {
                Duration::MAX
            }
            Action::Wait { .. } | Action::Soak(_) => {
                let deadline = Deadline::after(self.for_server());
                self.turn.get_or_insert(deadline).left()
            }
            // Only a caller that has set `--wait` is trusted to come back to a trial that is left
            // open.
            Action::RunTrial | Action::FinalCheck => self.wait.unwrap_or(Duration::MAX),
            _ => self.for_server(),
        }
    }

    /// Returns the deadline by which `action` has to have ended.
    pub fn for_action(&mut self, facts: &Facts, action: &Action) -> Deadline {
        match action {
            Action::TryCall(Call::Read(Subject::Catalog(_)) | Call::Publish(_)) => {
                Deadline::after(BRIEFLY)
            }
            Action::TryCall(_) => *self.brief.get_or_insert(Deadline::after(BRIEFLY)),
            _ if facts.has_failed() => {
                *self.releasing.get_or_insert(Deadline::after(FOR_RELEASING))
            }
            _ => Deadline::after(Duration::MAX),
        }
    }

    /// Pauses after a `call` that has failed and is worth repeating. Otherwise returns its `error`.
    pub fn pause_before_retry(
        &mut self,
        facts: &Facts,
        call: &Call,
        error: anyhow::Error,
    ) -> Result<()> {
        let length = match self.releasing {
            Some(deadline) => deadline.left(),
            // Under `--watch` the next pass tries again, unless that would lose a verified slot.
            None if self.is_resident && facts.findings.verified.is_none() => Duration::ZERO,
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
        if message != retry.last_error && !wait::is_cancelled() {
            warn!("{message}; trying again");
        }
        // If a signal cuts this pause short, the next action fails with that signal.
        _ = wait::sleep(retry.backoff.next_pause().min(left));
        retry.last_error = message;
        self.retry = Some(retry);
        Ok(())
    }

    /// Ends the retries of a call. Other reads succeed between two tries of it, and do not count.
    pub fn note_success(&mut self, action: &Action) {
        self.retry.take_if(|retry| match action {
            Action::Call(read @ Call::Read(_)) => *read == retry.call,
            _ => true,
        });
    }
}
