//! `run --watch`: a pass whenever there may be something to do.

use std::time::Duration;

use anyhow::Result;
use log::{error, info, warn};

use super::{Pass, Runner};
use crate::boot::{Situation, State};
use crate::fault::Reason;
use crate::image::Progress;
use crate::update::Board;
use crate::wait::{self, Backoff, Deadline};

/// A catalog behind a URL can change unseen.
const LONGEST_REST: Duration = Duration::from_secs(70 * 60);
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(15 * 60);

/// How often the environment is read, to see what the console did.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const STEP: Duration = Duration::from_millis(100);

/// Ends on a signal, or when a trial could not be seen through; the init script
/// then reboots.
pub fn stay(first: &Board, runner: &mut Runner, meter: &mut dyn FnMut(Progress)) -> Result<String> {
    let mut pauses = Pauses::new();
    let mut last_said = String::new();
    loop {
        let board = &first.reopen();
        board.layout.running()?;
        let revision = runner.desire.lookout().revision();
        let mut pass = Pass::new(board, runner, meter);
        let outcome = pass.complete();
        let (seen, is_rebooting) = (pass.last_seen.take(), pass.is_rebooting);
        let is_clean = pass.has_left_nothing;
        drop(pass);
        if wait::check_signal().is_err() && !is_clean {
            return outcome;
        }
        let said = match &outcome {
            Ok(message) => message.clone(),
            Err(error) => format!("{error:#}"),
        };
        let reason = outcome.as_ref().err().map(Reason::of);
        if reason.is_some_and(|reason| !reason.is_passing()) && !is_rebooting && cannot_go_on(board)
        {
            return outcome;
        }
        match reason {
            _ if said == last_said => {}
            None => info!("{said}"),
            Some(reason) if reason.is_passing() => warn!("{said}"),
            Some(_) => error!("{said}"),
        }
        runner.describe(&format!("watching; {said}"));
        last_said = said;

        // News must not ask for the same reboot again.
        let lookout = runner.desire.lookout();
        let mut has_news = || !is_rebooting && lookout.revision() != revision;
        let pause = Deadline::after(pauses.after(reason.filter(|_| !is_rebooting)));
        if idle(board, seen.as_ref(), pause, &mut has_news).is_err() {
            return Ok("stopped by a signal".into());
        }
        if board.has_rebooted() {
            runner.announce(board)?;
        }
    }
}

fn cannot_go_on(board: &Board) -> bool {
    use Situation::{Rescue, RollingBack, Trial};
    board.observe().map_or(true, |state| {
        matches!(state.situation(), Rescue | RollingBack | Trial)
    })
}

/// Sleeps until there is news, the board is no longer as it was `seen`, or the
/// `limit` has passed. Only a signal makes it fail.
pub fn idle(
    board: &Board,
    seen: Option<&State>,
    limit: Deadline,
    has_news: &mut dyn FnMut() -> bool,
) -> Result<()> {
    let mut next_look = Deadline::after(LOOK_INTERVAL);
    while !(limit.has_passed() || has_news() || board.has_rebooted()) {
        wait::sleep(STEP.min(limit.left()))?;
        if next_look.has_passed() {
            if board.observe().ok().as_ref() != seen {
                break;
            }
            next_look = Deadline::after(LOOK_INTERVAL);
        }
    }
    wait::check_signal()
}

/// How long to rest after a pass, if nothing happens.
struct Pauses {
    /// For what costs the apiserver nothing, and holds up a rollout.
    short: Backoff,
    long: Backoff,
}

impl Pauses {
    fn new() -> Self {
        Self {
            short: Backoff::new(),
            long: Backoff::between(FIRST_RETRY, LONGEST_RETRY),
        }
    }

    fn after(&mut self, reason: Option<Reason>) -> Duration {
        use Reason::*;
        match reason {
            Some(ApiserverUnavailable | Busy | ClockWrong | Interrupted | InvalidConfig) => {
                self.short.next_pause()
            }
            Some(reason) if !reason.condemns() => self.long.next_pause(),
            _ => {
                *self = Self::new();
                wait::jittered(LONGEST_REST)
            }
        }
    }
}
