//! A pass that ends with nothing left to do, or that is a dry run.

use anyhow::{Result, bail};

use super::{Pass, condemned};
use crate::boot::{Record, Rest, Situation, SlotState, State, Step};
use crate::cluster::Phase;
use crate::fault::Reason;
use crate::release::Plan;

impl Pass<'_> {
    pub(super) fn rest(&mut self, rest: Rest, state: &State) -> Result<String> {
        self.staged = None;
        // Nobody was asked, but an OSUpgrade may still think that its image is on its way.
        if self.order.is_none() {
            let is_halted = |record: &&Record| {
                record.state == SlotState::Trial
                    || state.running_record() == Some(record) && record.why.is_some()
            };
            self.report
                .follow_record(state.records.0.iter().flatten().find(is_halted), state);
        }
        let running = state
            .running_version()
            .map_or("an unknown version".into(), |v| v.to_string());
        let (phase, reason, message) = match (rest, self.course().map(|(_, course)| course)) {
            (Rest::Console, _) => match state.situation() {
                Situation::Rescue | Situation::Unconfirmed => bail!("{}", state.describe()),
                _ => (
                    Phase::Pending,
                    None,
                    format!("changing nothing: {}", state.describe()),
                ),
            },
            (Rest::Condemned(slot), _) => {
                let error = condemned(state, slot);
                self.report.error(&error);
                self.conclude(false)?;
                return Err(error);
            }
            (Rest::Owing, _) => {
                let failure = self.kubeadm_failure.take();
                return Err(
                    failure.unwrap_or(Reason::Busy.error("`kubeadm upgrade` is still owed"))
                );
            }
            (Rest::Held, _) => (
                Phase::Pending,
                Some(Reason::Held),
                "on hold until `slotup hold off`".into(),
            ),
            (Rest::Paused, _) => (
                Phase::Pending,
                Some(Reason::Paused),
                "the OSUpgrade is paused".into(),
            ),
            (Rest::Done, Ok(course)) if course.plan == Plan::AlreadyNewer => {
                let message = format!(
                    "{running} is newer than {}, and allowDowngrade is not set",
                    course.target
                );
                (Phase::Skipped, Some(Reason::AlreadyNewer), message)
            }
            (Rest::Done, Ok(_)) => (
                Phase::Completed,
                None,
                format!("up to date: running {running}"),
            ),
            (Rest::Done, Err(_)) => (
                Phase::Skipped,
                None,
                "no OSUpgrade selects this node".into(),
            ),
        };
        self.report.say(phase, reason, &message);
        match phase {
            Phase::Pending if self.order.is_none() => self.report.deliver_briefly(),
            Phase::Pending => self.report.deliver(self.runner.deadline())?,
            _ => self.conclude(phase == Phase::Completed)?,
        }
        Ok(message)
    }

    /// If this fails, the status that was to be sent is still the true one.
    fn conclude(&mut self, finished: bool) -> Result<()> {
        let (report, deadline) = (std::mem::take(&mut self.report), self.runner.deadline());
        let node = self
            .order
            .as_mut()
            .and_then(|order| order.assignment.node.as_mut());
        let labelled = report.label(node, finished, deadline);
        report.deliver(deadline).and(labelled)
    }

    pub(super) fn preview(&self, step: Step, state: &State) -> Result<String> {
        let (Step::Stage(slot) | Step::Arm(slot)) = step else {
            return match step {
                Step::NoteNonce(slot) => Err(condemned(state, slot)),
                Step::Kubeadm => Ok("would run `kubeadm upgrade`".into()),
                Step::Judge => Ok(format!("would run the health gates: {}", state.describe())),
                _ => Ok(format!("would reboot: {}", state.describe())),
            };
        };
        let job = self.job(slot)?;
        job.check(self.board, &mut |_| Ok(()))?;
        let mut lines = vec![match step {
            Step::Arm(_) => format!("would verify and arm {}", state.name_of(slot)),
            _ => format!(
                "would install {} in slot {slot} from {}",
                job.request.name(),
                job.source
            ),
        }];
        if let Plan::Path(path) = &self.course()?.1.plan {
            lines.extend(
                path[1..]
                    .iter()
                    .map(|image| format!("then, after a reboot, {}", image.version)),
            );
        }
        Ok(lines.join("\n"))
    }
}
