//! Every change of state. Each is made in memory, checks for itself that it is
//! safe, and is then stored by one environment write.

use anyhow::{Context, Result, bail, ensure};

use super::record::{Record, Requester, SlotState, Why};
use super::state::{Situation, State};
use crate::image::Verified;
use crate::slot::Slot;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rollback {
    Disarmed(Slot),
    /// This slot boots next.
    Begun(Slot),
    AlreadyPending(Slot),
}

impl State {
    /// Records what U-Boot or a person did behind slotup's back.
    pub fn reconcile(&mut self) {
        let Some(running) = self.boot.running else {
            return;
        };
        match self.situation() {
            Situation::FellBack => self.mark_bad(running.other(), Why::FellBack),
            Situation::BootloaderIgnored => self.mark_bad(running.other(), Why::Ignored),
            Situation::StrayFlag if self.counting => {}
            Situation::StrayFlag => self.mark_good(running),
            _ => return,
        }
        self.select(running);
        self.adopt_running();
        self.reconcile();
    }

    /// The slot that an install goes to, if one may start.
    pub fn writable_slot(&self, asked: Option<Slot>) -> Result<Slot> {
        let Some(running) = self.boot.running else {
            return asked.with_context(|| format!("{}; choose one with --slot", self.describe()));
        };
        let spare = running.other();
        ensure!(
            asked != Some(running),
            "slot {running} is running, and is never written"
        );
        match self.situation() {
            Situation::Settled => Ok(spare),
            Situation::Armed if self.requester_of(spare) != Some(Requester::Rollback) => Ok(spare),
            _ => bail!(
                "slot {spare} is the way back, and is not written now: {}",
                self.describe()
            ),
        }
    }

    /// From here until [`Self::arm`], nothing leads U-Boot into `slot`.
    pub fn begin_write(&mut self, slot: Slot, request: &Record) -> Result<()> {
        self.reconcile();
        self.writable_slot(Some(slot))?;
        let other = slot.other();
        // Only a rescue system gets here with the other slot on trial.
        if self.state_of(other) == Some(SlotState::Trial) {
            match self.next == Some(other) {
                true => self.record_mut(other).state = SlotState::Staged,
                false => self.mark_bad(other, Why::FellBack),
            }
        }
        self.select(if self.is_damaged(other) { slot } else { other });
        self.failure = None;
        self.records[slot] = Some(request.clone());
        self.record_mut(slot).state = SlotState::Writing;
        Ok(())
    }

    pub fn stage(&mut self, slot: Slot, image: &Verified) -> Result<()> {
        self.expect(slot, SlotState::Writing)?;
        let record = self.record_mut(slot);
        record.state = SlotState::Staged;
        (record.digest, record.size) = (Some(image.digest()), Some(image.size()));
        Ok(())
    }

    /// The slot has been read, and holds the image of `request` already.
    pub fn restage(&mut self, slot: Slot, request: &Record, image: &Verified) -> Result<()> {
        self.begin_write(slot, request)?;
        self.stage(slot, image)
    }

    /// The image arrived complete, but wrong.
    pub fn mark_wrong_bytes(&mut self, slot: Slot, why: Why) -> Result<()> {
        self.expect(slot, SlotState::Writing)?;
        self.mark_bad(slot, why);
        Ok(())
    }

    /// A staged slot no longer reads back right.
    pub fn unstage(&mut self, slot: Slot) -> Result<()> {
        self.expect(slot, SlotState::Staged)?;
        self.record_mut(slot).state = SlotState::Writing;
        Ok(())
    }

    pub fn arm(&mut self, slot: Slot, request: &Record, image: &Verified) -> Result<()> {
        self.reconcile();
        self.writable_slot(Some(slot))?;
        self.expect(slot, SlotState::Staged)?;
        self.records[slot] = Some(Record {
            digest: Some(image.digest()),
            size: Some(image.size()),
            ..request.clone()
        });
        if self.is_fallback(slot.other()) || self.has_booted(slot.other()) {
            self.start_trial(slot);
        } else {
            // Seen from a rescue system: a fallback could only make it worse.
            self.record_mut(slot).state = SlotState::Good;
            self.select(slot);
        }
        Ok(())
    }

    /// Whether there was anything to confirm. With `force` the running slot
    /// is kept whatever is pending.
    pub fn confirm(&mut self, force: bool) -> Result<bool> {
        self.reconcile();
        let running = self.boot.running.with_context(|| self.describe())?;
        match self.situation() {
            Situation::Settled => return Ok(false),
            Situation::Trial => self.end_trial(running),
            _ if force => {
                if self.state_of(running.other()) == Some(SlotState::Trial) {
                    self.mark_bad(running.other(), Why::Disarmed);
                }
                self.mark_good(running);
                self.select(running);
            }
            Situation::Unconfirmed => bail!("nothing is on trial: {}", self.describe()),
            _ => bail!(
                "nothing is on trial: {} (`confirm --force` stays on slot {running})",
                self.describe()
            ),
        }
        Ok(true)
    }

    /// The running slot failed a health gate. Returns whether it is left: with
    /// no way back it is kept, so that the board can still be updated.
    pub fn fail_trial(&mut self, why: Why) -> Result<bool> {
        let running = self
            .boot
            .running
            .filter(|_| self.situation() == Situation::Trial);
        let running = running.context("nothing is on trial")?;
        let leaving = self.is_fallback(running.other());
        match leaving {
            true => self.leave(running, why),
            false => self.end_trial(running),
        }
        Ok(leaving)
    }

    pub fn roll_back(&mut self, force: bool) -> Result<Rollback> {
        let Some(running) = self.boot.running else {
            return self.roll_back_from_rescue(force);
        };
        let spare = running.other();
        if self.situation() == Situation::BootloaderIgnored {
            self.reconcile();
            return Ok(Rollback::Disarmed(spare));
        }
        self.reconcile();
        match self.situation() {
            Situation::Armed if self.requester_of(spare) != Some(Requester::Rollback) => {
                self.mark_bad(spare, Why::Disarmed);
                self.select(running);
                return Ok(Rollback::Disarmed(spare));
            }
            _ if self.next == Some(spare) => return Ok(Rollback::AlreadyPending(spare)),
            _ if self.is_damaged(spare) => {
                bail!("slot {spare} holds no complete image; `slotup install` one instead")
            }
            _ if self.state_of(spare) != Some(SlotState::Good) && !force => bail!(
                "slot {spare} is {}, not good; --force tries it all the same",
                self.state_of(spare).map_or("unknown", SlotState::word)
            ),
            Situation::Trial => self.leave(running, Why::Manual),
            _ => self.start_rollback_trial(spare),
        }
        Ok(Rollback::Begun(spare))
    }

    /// Acts as the slot that boots next would.
    fn roll_back_from_rescue(&mut self, force: bool) -> Result<Rollback> {
        let next = self
            .next
            .context("the environment names no slot to roll back from")?;
        if self.counting
            && self.requester_of(next) == Some(Requester::Rollback)
            && self.changed_in_this_boot(next)
        {
            return Ok(Rollback::AlreadyPending(next));
        }
        let mut view = self.clone();
        (view.boot.running, view.boot.os) = (Some(next), Default::default());
        view.adopt_running();
        view.reconcile();
        let back = next.other();
        let outcome = if view.situation() == Situation::Trial {
            // Nothing shows that this slot can boot, so it is no fallback.
            ensure!(
                view.has_booted(back),
                "slot {back} is not known to boot; `slotup install --slot` an image instead"
            );
            view.mark_bad(next, Why::FellBack);
            view.select(back);
            Rollback::Begun(back)
        } else {
            view.roll_back(force)?
        };
        view.boot = self.boot.clone();
        *self = view;
        Ok(outcome)
    }

    /// kubeadm has to run for the running slot, as `request` asks.
    pub fn schedule_kubeadm(&mut self, request: &Record) {
        if let Some(running) = self.boot.running {
            let record = self.record_mut(running);
            (record.is_kubeadm_due, record.kubernetes) = (true, request.kubernetes);
            (record.upgrade, record.nonce) = (request.upgrade, request.nonce);
            (record.version, record.is_kubeadm_deferred) = (request.version.clone(), false);
        }
    }

    /// The running slot owes kubeadm, but the node holds no lock. It keeps serving, and
    /// [`Self::schedule_kubeadm`] follows once it has taken a turn.
    pub fn defer_kubeadm(&mut self) {
        if let Some(running) = self.boot.running {
            let record = self.record_mut(running);
            (record.is_kubeadm_due, record.is_kubeadm_deferred) = (false, true);
        }
    }

    /// `kubeadm upgrade` has succeeded on the running slot.
    pub fn finish_kubeadm(&mut self) {
        if let Some(running) = self.boot.running {
            self.record_mut(running).is_kubeadm_due = false;
        }
    }

    /// Ties a bad image to the `request` under which `run` first saw it.
    pub fn note_nonce(&mut self, slot: Slot, request: &Record) {
        self.record_mut(slot).nonce = request.nonce;
    }

    fn end_trial(&mut self, running: Slot) {
        // The slot that a person left stayed good until this one proved itself.
        let left = running.other();
        if self.requester_of(running) == Some(Requester::Rollback)
            && self.state_of(left) == Some(SlotState::Good)
        {
            self.mark_bad(left, Why::Manual);
            // The nonce may have changed since the install, which is no call
            // to undo this rollback.
            self.record_mut(left).nonce = None;
        }
        self.mark_good(running);
        self.select(running);
    }

    fn leave(&mut self, running: Slot, why: Why) {
        match self.state_of(running.other()) {
            Some(SlotState::Good) => self.select(running.other()),
            _ => self.start_rollback_trial(running.other()),
        }
        let fresh = self.fresh_record();
        self.records[running].get_or_insert(fresh);
        self.mark_bad(running, why);
        self.record_mut(running).boot = Some(self.boot.id);
    }

    fn start_rollback_trial(&mut self, slot: Slot) {
        self.record_mut(slot).by = Some(Requester::Rollback);
        self.start_trial(slot);
    }

    fn start_trial(&mut self, slot: Slot) {
        let boot = Some(self.boot.id);
        let record = self.record_mut(slot);
        (record.state, record.boot, record.why) = (SlotState::Trial, boot, None);
        (self.next, self.counting) = (Some(slot), true);
    }

    fn select(&mut self, slot: Slot) {
        (self.next, self.counting) = (Some(slot), false);
    }

    fn mark_good(&mut self, running: Slot) {
        let fresh = self.fresh_record();
        self.records[running] = Some(match self.records[running].take() {
            Some(record) if !record.is_damaged() => Record {
                state: SlotState::Good,
                boot: None,
                why: None,
                os: fresh.os,
                ..record
            },
            _ => fresh,
        });
    }

    fn mark_bad(&mut self, slot: Slot, why: Why) {
        let record = self.record_mut(slot);
        (record.state, record.boot, record.why) = (SlotState::Bad, None, Some(why));
    }

    fn record_mut(&mut self, slot: Slot) -> &mut Record {
        self.records[slot].get_or_insert(Record::new(SlotState::Bad))
    }

    fn is_damaged(&self, slot: Slot) -> bool {
        self.records[slot].as_ref().is_some_and(Record::is_damaged)
    }

    fn has_booted(&self, slot: Slot) -> bool {
        let why = self.records[slot]
            .as_ref()
            .and_then(|record| record.why.as_ref());
        self.state_of(slot) == Some(SlotState::Good)
            || why.is_some_and(|why| why.is_failed_gate() || *why == Why::Manual)
    }

    /// A slot without a record may be a factory image.
    fn is_fallback(&self, slot: Slot) -> bool {
        matches!(
            self.state_of(slot),
            None | Some(SlotState::Good | SlotState::Staged)
        )
    }

    fn expect(&self, slot: Slot, state: SlotState) -> Result<()> {
        ensure!(
            self.state_of(slot) == Some(state),
            "the record of slot {slot} was changed meanwhile; it no longer says {}",
            state.word()
        );
        Ok(())
    }
}
