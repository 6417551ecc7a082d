//! The steps of a pass that stage the wanted image.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail};
use log::info;

use super::Pass;
use crate::boot::{Record, State, Step, Wish, decide};
use crate::fault::{Reason, fail};
use crate::image::Observer;
use crate::release::Plan;
use crate::slot::Slot;
use crate::update::Voucher;
use crate::update::console::Deference;
use crate::update::stage::Job;

impl Pass<'_> {
    /// Writes the slot or, for [`Step::Arm`], reads it again.
    pub(super) fn stage(&mut self, step: Step, slot: Slot, state: &State) -> Result<()> {
        self.staged = None;
        let (board, job) = (self.board, self.job(slot)?);
        let (order, course) = self.course()?;
        let wish = course.wish.clone();
        let changed = self
            .runner
            .desire
            .watch(&order.assignment, order.revision, course, state);
        let mut deference = Deference::new(board);
        deference.check()?;

        let message = format!("installing {} in slot {slot}", job.request.name());
        self.runner.describe(&message);
        let observer: Observer = &mut |progress| {
            if changed.load(Relaxed) {
                fail!(Interrupted, "the OSUpgrade changed");
            }
            (self.meter)(progress);
            self.report.progress(progress, &message);
            deference.check()
        };
        let admit = |state: &State| match decide(state, Some(&wish)) == step {
            true => Ok(()),
            false => fail!(Busy, "gave way to the console: {}", state.describe()),
        };
        let staged = match step {
            Step::Arm(_) => job.reread(board, observer),
            _ => job.stage(board, admit, observer).map(Some),
        };
        match staged {
            Err(_) if changed.load(Relaxed) => self.order = None,
            Err(error) if Reason::of(&error) == Reason::Held => {}
            staged => self.staged = staged?,
        }
        // An apiserver that has gone away does not stop the update here.
        _ = self.is_order_current();
        Ok(())
    }

    /// Drops the order if the OSUpgrade has changed.
    pub(super) fn is_order_current(&mut self) -> Result<bool> {
        if let Some(order) = &self.order
            && !self.runner.desire.assignment()?.is_same(&order.assignment)
        {
            info!("the OSUpgrade changed; planning again");
            self.order = None;
        }
        Ok(self.order.is_some())
    }

    pub(super) fn job(&self, slot: Slot) -> Result<Job> {
        let (_, course) = self.course()?;
        let (Wish::Install { request, .. }, Some(source), Plan::Path(path)) =
            (&course.wish, &course.source, &course.plan)
        else {
            bail!("no image is wanted");
        };
        Ok(Job {
            slot,
            source: source.clone(),
            request: Record::clone(request),
            voucher: Voucher {
                signature: path[0].signature.clone(),
                compatible: path[0].compatible.clone(),
                is_waived: false,
            },
            patience: self.runner.deadline().left(),
            opened: None.into(),
        })
    }
}
