//! The action that is on the worker thread: what it reports, and when it is cancelled.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::effects::{Effects, Message};
use super::view::View;
use crate::cluster::{ProgressPhase, ProgressStatus};
use crate::fault::Reason;
use crate::health::Note;
use crate::host::memory;
use crate::image::{ImageStep, Observer, Progress};
use crate::rollout::{self, Action, Ending, Facts, Outcome, Revision};
use crate::wait::{self, CancelToken, Deadline};

/// The loop looks for changes at least this often while an action runs.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// An action that the worker thread is taking.
pub struct Running {
    pub action: Action,
    token: CancelToken,
    messages: Receiver<Message>,
    /// The action fails if it has not ended by this deadline.
    deadline: Deadline,
    /// The facts as they were when the action began.
    began_with: Facts,
    /// A call has been made beside the action, so the decision has to be made again.
    needs_revision: bool,
    /// A wait that is no longer the decision is cancelled at this moment.
    cancel_at: Option<Deadline>,
    /// Once the action has been cancelled, this is its outcome if it does not get to its end.
    if_cut_short: Option<Result<Outcome>>,
}

impl Running {
    /// Hands `action` to the worker thread.
    pub fn start(view: &mut View, action: Action) -> Self {
        let wait = view.timeouts.for_waits_in(&action);
        let deadline = view.timeouts.for_action(&view.pass.facts, &action);
        Self::within(view, action, wait, deadline)
    }

    /// Starts the `pause` that follows a pass with this `ending`.
    pub fn between_passes(view: &mut View, ending: Ending, pause: Duration) -> Self {
        Self::within(
            view,
            Action::End(ending),
            pause,
            Deadline::after(Duration::MAX),
        )
    }

    fn within(view: &mut View, action: Action, wait: Duration, deadline: Deadline) -> Self {
        let (sender, messages) = mpsc::channel();
        let (effects, its_action) = (Effects::new(view, wait, sender), action.clone());
        let running = Self {
            token: view.session.worker.start(move || effects.take(&its_action)),
            action,
            messages,
            deadline,
            began_with: view.pass.facts.clone(),
            needs_revision: false,
            cancel_at: None,
            if_cut_short: None,
        };
        if running.action.is_a_wait() {
            memory::trim();
        }
        running
    }

    /// Waits a moment for the action, and passes on what it reports. Returns its outcome once it
    /// has ended.
    pub fn poll(&mut self, view: &mut View, meter: Observer) -> Option<Result<Outcome>> {
        let pause = if self.needs_revision {
            Duration::ZERO
        } else {
            POLL_INTERVAL
        };
        let moment = Deadline::after(pause);
        loop {
            match self.messages.recv_timeout(moment.left()) {
                Ok(Message::Ended(outcome, staged)) => {
                    view.staged = staged.or(view.staged.take());
                    return Some(self.outcome_of(outcome));
                }
                Ok(message) => pass_on(message, view, meter),
                Err(RecvTimeoutError::Timeout) => return None,
                Err(RecvTimeoutError::Disconnected) => {
                    return Some(Err(anyhow!("a thread has died")));
                }
            }
            if moment.has_passed() && !self.needs_revision {
                return None;
            }
        }
    }

    /// A cancelled action may have got to its end all the same. Its result then counts, and so does
    /// an error for which it has marked the image as bad.
    fn outcome_of(&mut self, outcome: Result<Outcome>) -> Result<Outcome> {
        match (outcome, self.if_cut_short.take()) {
            (Err(error), Some(instead)) if !Reason::of(&error).marks_image_bad() => instead,
            (outcome, _) => outcome,
        }
    }

    /// Takes in what has changed, and cancels the action if it is no longer the decision. Returns a
    /// call that has to be made while the action goes on.
    pub fn revise(&mut self, view: &mut View) -> Option<Action> {
        let needs_revision = std::mem::take(&mut self.needs_revision);
        if !self.action.is_cancellable() || self.if_cut_short.is_some() {
            return None;
        }
        if view.refresh(&self.action) || needs_revision {
            match rollout::revise(&view.pass, &self.action) {
                Revision::GoOn => self.go_on(view),
                Revision::Cancel => self.plan_cancellation(view),
                Revision::Meanwhile(call) => {
                    self.needs_revision = true;
                    return Some(call);
                }
            }
        }
        let interrupted = |message| Err(Reason::Interrupted.error(message));
        if self.deadline.has_passed() {
            self.cancel(interrupted("there is no time left"));
        } else if self.action.is_a_wait() && view.board.has_rebooted() {
            self.cancel(interrupted("the board has rebooted"));
        } else if self.cancel_at.is_some_and(Deadline::has_passed) {
            self.cancel(Ok(Outcome::Cancelled));
        }
        None
    }

    /// Lets the action go on. A download goes on even after an edit of the OSUpgrade, so it is then
    /// reported again under the new spec.
    fn go_on(&mut self, view: &mut View) {
        self.cancel_at = None;
        let facts = &view.pass.facts;
        if matches!(self.action, Action::Stage(_))
            && facts.upgrades().ok() != self.began_with.upgrades().ok()
        {
            self.began_with = facts.clone();
            let reports = &mut view.session.reports;
            reports.announce(&view.board, &view.pass, &self.action);
        }
    }

    /// An action is cancelled at once. Only a wait that another node's doing has ended goes on for
    /// a moment, so that a whole fleet does not react at the same time.
    fn plan_cancellation(&mut self, view: &mut View) {
        let is_of_other_nodes = view
            .pass
            .facts
            .has_same_board_and_upgrades(&self.began_with);
        let delay = match self.action {
            _ if !(self.action.is_a_wait() && is_of_other_nodes) => Duration::ZERO,
            _ if self.cancel_at.is_some() => return,
            // Whatever has undone the node's cordon or labels may do so again and again.
            Action::End(_) => view.session.throttle.next_pause(),
            _ => wait::staggered_delay(fastrand::f64()),
        };
        self.cancel_at = Some(Deadline::after(delay));
    }

    fn cancel(&mut self, outcome: Result<Outcome>) {
        self.token.cancel();
        self.if_cut_short = Some(outcome);
    }
}

/// Shows or stores what a running action has reported.
fn pass_on(message: Message, view: &mut View, meter: Observer) {
    let (board, session) = (&view.board, &mut *view.session);
    match message {
        Message::Progress(progress) => {
            meter(progress);
            session
                .reports
                .amend(board, &|status| show_progress(progress, status));
        }
        Message::Health(note) => session.reports.amend(board, &|status| match &note {
            Note::Waiting(message) => status.message = message.clone(),
            Note::Soaking(percent, problem) => {
                status.percent = Some(*percent);
                status
                    .message
                    .extend(problem.iter().map(|it| format!("; {it}")));
            }
        }),
        Message::Activity(activity) => session.reports.describe(activity),
        Message::Read(fact) => session.watches.note_read(&fact),
        Message::Ended(..) => {}
    }
}

fn show_progress(progress: Progress, status: &mut ProgressStatus) {
    status.percent = progress.fraction.map(|part| (part.min(1.0) * 100.0) as u8);
    status.phase = match progress.step {
        ImageStep::Writing => ProgressPhase::Writing,
        ImageStep::Verifying => ProgressPhase::Verifying,
        _ => ProgressPhase::Downloading,
    };
}
