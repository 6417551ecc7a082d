//! A pass that ends in a reboot, into a trial or out of one.

use anyhow::{Context, Result};
use log::{info, warn};

use super::{Pass, condemned};
use crate::boot::{Record, Situation, State, Step, decide};
use crate::cluster::Phase;
use crate::fault::Reason;
use crate::host::hooks::Point;
use crate::slot::Slot;
use crate::update::console::Deference;
use crate::update::report::Report;

impl Pass<'_> {
    pub(super) fn prepare_reboot(&mut self, state: &State) -> Result<()> {
        let next = state.next.context("no slot boots next")?;
        if state.situation() == Situation::RollingBack {
            self.board.prepare_to_go_back(next, state);
            self.ready_to_reboot = true;
            return Ok(());
        }
        self.report
            .follow_record(state.records[next].as_ref(), state);
        self.pre_reboot_hooks(next, state.records[next].as_ref())
    }

    pub(super) fn pre_reboot_hooks(&mut self, slot: Slot, image: Option<&Record>) -> Result<()> {
        self.runner.describe("running the pre-reboot hooks");
        let deference = Deference::new(self.board);
        self.board
            .run_hooks(Point::PreReboot, slot, image, &mut || {
                deference.check_install()
            })?;
        self.ready_to_reboot = true;
        Ok(())
    }

    pub(super) fn reboot(&mut self, state: &State) -> Result<String> {
        let next = state.next.context("no slot boots next")?;
        let outcome = match state.situation() {
            Situation::RollingBack => {
                self.report.follow_record(state.running_record(), state);
                self.news
                    .take()
                    .unwrap_or_else(|| Err(condemned(state, next.other())))
            }
            _ => {
                self.report
                    .follow_record(state.records[next].as_ref(), state);
                Ok(match self.runner.options.reboot {
                    true => format!("rebooting into {}", state.name_of(next)),
                    false => format!("armed {}; reboot to try it", state.name_of(next)),
                })
            }
        };
        match &outcome {
            Ok(message) => self.report.say(Phase::Rebooting, None, message),
            // The next boot's report begins alike, and so keeps these details.
            Err(error) => {
                let lasting = format!("{:#}", condemned(state, next.other()));
                let details = Some(format!("{error:#}")).filter(|details| *details != lasting);
                let message = [lasting].into_iter().chain(details).collect::<Vec<_>>();
                self.report
                    .say(Phase::Failed, Some(Reason::RolledBack), &message.join(". "));
            }
        }
        self.report.deliver_briefly();
        self.report = Report::default();
        if self.runner.options.reboot {
            // The report took time, which a person may have used.
            let now = self.board.observe()?;
            if decide(&now, None) != Step::Reboot {
                return Ok(format!("not rebooting: {}", now.describe()));
            }
            Deference::new(self.board).check_install()?;
            if let Err(error) = &outcome {
                warn!("{error:#}");
            }
            self.runner.describe("rebooting");
            info!("rebooting");
            self.board.reboot()?;
            self.is_rebooting = true;
        }
        outcome
    }
}
