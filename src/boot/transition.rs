//! The transitions of the slots' state.
//!
//! A transition checks for itself that it is safe, and changes only the [`State`] in memory. The
//! caller then stores that state with one write to the environment. A transition that fails may
//! have changed the state in part, so the caller has to discard it.

use anyhow::{Context, Result, bail, ensure};

use super::record::{Record, Requester, SlotState, Why};
use super::state::{Situation, State};
use crate::image::Verified;
use crate::release::Tag;
use crate::slot::Slot;

/// What [`State::roll_back`] has done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rollback {
    /// This slot was armed but has not run. It is now marked `bad`, and the running slot stays.
    Disarmed(Slot),
    /// This slot has been chosen to boot next. A reboot completes the rollback.
    Begun(Slot),
    /// This slot was chosen to boot next already, so only the reboot is left to do.
    AlreadyPending(Slot),
}

impl State {
    /// Brings the state up to date with what U-Boot or a person has done without slotup.
    ///
    /// A spare slot that the board has fallen back from, or that the bootloader did not start, is
    /// marked `bad`. A running slot whose `trial` was ended by clearing `upgrade_available` is
    /// marked `good`. In these cases, and if U-Boot counts the boots of a `good` slot, the running
    /// slot is chosen to boot next and the counting stops. A slot that has booted after
    /// [`Self::revert`] is confirmed. Other situations stay as they are.
    ///
    /// This writes nothing to the environment, and cannot fail.
    pub fn reconcile(&mut self) {
        let Some(running) = self.boot.running else {
            return;
        };
        match self.situation() {
            Situation::FellBack => self.mark_bad(running.other(), Why::FellBack),
            Situation::BootloaderIgnored => self.mark_bad(running.other(), Why::Ignored),
            Situation::StrayFlag if self.counting => {}
            Situation::StrayFlag => self.mark_good(running),
            Situation::Trial if self.has_reverted() => self.confirm_trial(running),
            _ => return,
        }
        self.select(running);
        self.adopt_running();
        self.reconcile();
    }

    /// Returns the slot that an install may write: the spare slot, or on a rescue system the slot
    /// that was `asked` for. This changes nothing.
    ///
    /// Fails if the running slot was asked for, or on a rescue system if no slot was. Also fails if
    /// the board may still need the spare slot, which is in every situation except `Settled` and
    /// `Armed`, and when a rollback has armed it.
    pub fn writable_slot(&self, asked: Option<Slot>) -> Result<Slot> {
        let Some(running) = self.boot.running else {
            return asked.with_context(|| format!("{}; choose one with --slot", self.describe()));
        };
        let spare = running.other();
        ensure!(
            asked != Some(running),
            "slot {running} is running, and slotup never writes to the running slot; \
             install to slot {spare} instead"
        );
        match self.situation() {
            Situation::Settled => Ok(spare),
            Situation::Armed if self.requester_of(spare) != Some(Requester::Rollback) => Ok(spare),
            _ => bail!(
                "slot {spare} cannot be overwritten now, because the board may need to boot it: {}",
                self.describe()
            ),
        }
    }

    /// Marks `slot` as `writing` the image of `request`, and drops the message of the last failed
    /// gate. The other slot is chosen to boot next, so that nothing leads U-Boot into `slot` until
    /// [`Self::arm`]. Only if the other slot is itself damaged is `slot` chosen instead.
    ///
    /// This reconciles first, and writes nothing to the environment or the slot. It fails if
    /// [`Self::writable_slot`] refuses the slot.
    pub fn begin_write(&mut self, slot: Slot, request: &Record) -> Result<()> {
        self.reconcile();
        self.writable_slot(Some(slot))?;
        let other = slot.other();
        // Only on a rescue system can the other slot be on trial here. Its trial ends: it goes back
        // to `staged` if it is still armed, and is `bad` if U-Boot has fallen back from it.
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

    /// Marks `slot` as `staged`, and records the checksum and size of the verified `image` in it.
    ///
    /// This writes nothing to the environment. It fails unless the slot's record says `writing`.
    pub fn stage(&mut self, slot: Slot, image: &Verified) -> Result<()> {
        self.check_state(slot, SlotState::Writing)?;
        let record = self.record_mut(slot);
        record.state = SlotState::Staged;
        (record.digest, record.size) = (Some(image.digest()), Some(image.size()));
        Ok(())
    }

    /// Marks `slot` as `staged` when reading it has shown that it already holds the image of
    /// `request`. This is [`Self::begin_write`] and [`Self::stage`] in one transition.
    ///
    /// This writes nothing to the environment. It fails if [`Self::writable_slot`] refuses the
    /// slot.
    pub fn restage(&mut self, slot: Slot, request: &Record, image: &Verified) -> Result<()> {
        self.begin_write(slot, request)?;
        self.stage(slot, image)
    }

    /// Marks `slot` as `bad`, because its image arrived complete but was wrong in the way that
    /// `why` says.
    ///
    /// This writes nothing to the environment. It fails unless the slot's record says `writing`.
    pub fn mark_wrong_bytes(&mut self, slot: Slot, why: Why) -> Result<()> {
        self.check_state(slot, SlotState::Writing)?;
        self.mark_bad(slot, why);
        Ok(())
    }

    /// Takes `slot` back to `writing`, because it no longer holds the image that was staged.
    ///
    /// This writes nothing to the environment. It fails unless the slot's record says `staged`.
    pub fn unstage(&mut self, slot: Slot) -> Result<()> {
        self.check_state(slot, SlotState::Staged)?;
        self.record_mut(slot).state = SlotState::Writing;
        Ok(())
    }

    /// Puts `slot` on `trial`: U-Boot boots it next, and counts its boots. The slot's record is
    /// replaced by `request`, with the checksum and size of the verified `image`, and with the
    /// parts that were staged. If the other slot is of no use as a fallback, `slot` is instead
    /// marked `good` and boots with no trial.
    ///
    /// This reconciles first, and writes nothing to the environment. It fails if
    /// [`Self::writable_slot`] refuses the slot, or unless the slot's record says `staged`.
    pub fn arm(&mut self, slot: Slot, request: &Record, image: &Verified) -> Result<()> {
        self.reconcile();
        self.writable_slot(Some(slot))?;
        self.check_state(slot, SlotState::Staged)?;
        let parts = self.record_mut(slot).parts.clone();
        self.records[slot] = Some(Record {
            digest: Some(image.digest()),
            size: Some(image.size()),
            parts,
            ..request.clone()
        });
        if self.can_be_fallback(slot.other()) || self.has_booted(slot.other()) {
            self.start_trial(slot);
        } else {
            // A rescue system has found the other slot unusable, so a fallback to it could only
            // make things worse.
            self.record_mut(slot).state = SlotState::Good;
            self.select(slot);
        }
        Ok(())
    }

    /// Ends the trial of the running slot: the slot is marked `good`, and U-Boot stops counting its
    /// boots. With `force`, the running slot is confirmed even if it is not on trial, and an armed
    /// spare slot is marked `bad`. Returns `false` if the board was settled already.
    ///
    /// This reconciles first, and writes nothing to the environment. It fails on a rescue system.
    /// Without `force`, it also fails if the board is neither on trial nor settled.
    pub fn confirm(&mut self, force: bool) -> Result<bool> {
        self.reconcile();
        let running = self.boot.running.with_context(|| self.describe())?;
        match self.situation() {
            Situation::Settled => return Ok(false),
            Situation::Trial => self.confirm_trial(running),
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

    /// Ends the trial of the running slot after it has failed a health gate. The slot is marked
    /// `bad`, the other slot is chosen to boot next, and the result is `true`. If the other slot
    /// cannot be a fallback, the running slot is confirmed instead, so that the board can still be
    /// updated, and the result is `false`.
    ///
    /// This writes nothing to the environment. It fails unless the running slot is on trial.
    pub fn fail_trial(&mut self, why: Why) -> Result<bool> {
        let running = self
            .boot
            .running
            .filter(|_| self.situation() == Situation::Trial);
        let running = running.context("nothing is on trial")?;
        let has_fallback = self.can_be_fallback(running.other());
        match has_fallback {
            true => self.roll_back_trial(running, why),
            false => self.confirm_trial(running),
        }
        Ok(has_fallback)
    }

    /// Leaves a confirmed image that has stopped working, for the reason `why` and under this
    /// `nonce`. The other slot is put on trial, and passes it by booting. Until then the running
    /// slot stays `good`, so that U-Boot can fall back to it.
    ///
    /// This writes nothing to the environment. It fails unless the board is settled, and the other
    /// slot is `good`.
    pub fn revert(&mut self, why: Why, nonce: Option<Tag>) -> Result<()> {
        let running = self.boot.running.with_context(|| self.describe())?;
        ensure!(self.situation() == Situation::Settled, self.describe());
        self.check_state(running.other(), SlotState::Good)?;
        self.start_rollback_trial(running.other());
        let boot = Some(self.boot.id);
        let record = self.record_mut(running);
        (record.boot, record.nonce) = (boot, nonce);
        record.give_up(why);
        Ok(())
    }

    /// Goes back to the previous slot at a person's request. What changes depends on the situation:
    ///
    /// - If an install has armed the spare slot, that slot is marked `bad`, and the running slot
    ///   stays.
    /// - If the spare slot boots next for another reason, nothing changes.
    /// - If the running slot is on trial, it is marked `bad`, and the spare slot boots next.
    /// - Otherwise the spare slot is put on trial. A `good` running slot stays `good` until that
    ///   trial is confirmed.
    ///
    /// This reconciles first, and writes nothing to the environment. The last two cases fail if the
    /// spare slot is damaged, and without `force` also if it is not `good`. On a rescue system,
    /// [`Self::roll_back_from_rescue`] applies.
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
                bail!("slot {spare} holds no complete image; install one with `slotup install`")
            }
            _ if self.state_of(spare) != Some(SlotState::Good) && !force => bail!(
                "slot {spare} is {}, not good; --force rolls back to it anyway",
                self.state_of(spare).map_or("unknown", SlotState::word)
            ),
            Situation::Trial => self.roll_back_trial(running, Why::Manual),
            _ => self.start_rollback_trial(spare),
        }
        Ok(Rollback::Begun(spare))
    }

    /// Rolls back on a rescue system, as if the slot that boots next were running.
    ///
    /// This writes nothing to the environment. It fails if no slot is chosen to boot next, or if
    /// that slot is on trial and the other one is not known to boot. It also fails where
    /// [`Self::roll_back`] would on that slot.
    fn roll_back_from_rescue(&mut self, force: bool) -> Result<Rollback> {
        let next = self
            .next
            .context("cannot roll back, because the environment does not say which slot boots")?;
        if self.counting
            && self.requester_of(next) == Some(Requester::Rollback)
            && self.changed_in_this_boot(next)
        {
            return Ok(Rollback::AlreadyPending(next));
        }
        let mut as_if_booted = self.clone();
        (as_if_booted.boot.running, as_if_booted.boot.os) = (Some(next), Default::default());
        as_if_booted.adopt_running();
        as_if_booted.reconcile();
        let previous = next.other();
        let outcome = if as_if_booted.situation() == Situation::Trial {
            // Nothing shows that the slot on trial can boot, so it cannot be the fallback for a
            // trial of the previous slot. That slot has to be known to boot.
            ensure!(
                as_if_booted.has_booted(previous),
                "slot {previous} is not known to boot; install an image with \
                 `slotup install --slot` instead"
            );
            as_if_booted.mark_bad(next, Why::FellBack);
            as_if_booted.select(previous);
            Rollback::Begun(previous)
        } else {
            as_if_booted.roll_back(force)?
        };
        as_if_booted.boot = self.boot.clone();
        *self = as_if_booted;
        Ok(outcome)
    }

    /// Marks `kubeadm upgrade` as due for the running slot. The slot's record takes the versions,
    /// the OSUpgrade and the `retryNonce` of `request`.
    ///
    /// This writes nothing to the environment, and cannot fail. On a rescue system it does nothing.
    pub fn schedule_kubeadm(&mut self, request: &Record) {
        if let Some(running) = self.boot.running {
            let record = self.record_mut(running);
            (record.is_kubeadm_due, record.kubernetes) = (true, request.kubernetes);
            (record.upgrade, record.nonce) = (request.upgrade, request.nonce);
            (record.version, record.is_kubeadm_deferred) = (request.version.clone(), false);
        }
    }

    /// Marks the running slot's `kubeadm upgrade` as deferred, because the node holds no lock. The
    /// node keeps running its pods, and [`Self::schedule_kubeadm`] follows once it has its turn.
    ///
    /// This writes nothing to the environment, and cannot fail. On a rescue system it does nothing.
    pub fn defer_kubeadm(&mut self) {
        if let Some(running) = self.boot.running {
            let record = self.record_mut(running);
            (record.is_kubeadm_due, record.is_kubeadm_deferred) = (false, true);
        }
    }

    /// Records that `kubeadm upgrade` has succeeded for the running slot, and so is no longer due.
    ///
    /// This writes nothing to the environment, and cannot fail. On a rescue system it does nothing.
    pub fn finish_kubeadm(&mut self) {
        if let Some(running) = self.boot.running {
            let record = self.record_mut(running);
            (record.is_kubeadm_due, record.has_run_kubeadm) = (false, true);
        }
    }

    /// Records the `retryNonce` of `request` for the bad image in `slot`, whose record has none.
    /// `run` tries the image again only when the nonce differs from this one.
    ///
    /// This writes nothing to the environment, and cannot fail.
    pub fn note_nonce(&mut self, slot: Slot, request: &Record) {
        self.record_mut(slot).nonce = request.nonce;
    }

    /// Marks the running slot `good`, and stops the counting of its boots.
    fn confirm_trial(&mut self, running: Slot) {
        // If a rollback began this trial, the slot that was rolled back from has stayed `good` to
        // be the fallback. Only now is it marked `bad`.
        let previous = running.other();
        if self.requester_of(running) == Some(Requester::Rollback)
            && self.state_of(previous) == Some(SlotState::Good)
        {
            let record = self.record_mut(previous);
            let why = record.why.take().unwrap_or_else(|| {
                // `retryNonce` may have changed since that image was installed. Such a change must
                // not count as a request to try the image again, which would undo this rollback.
                record.nonce = None;
                Why::Manual
            });
            self.mark_bad(previous, why);
        }
        self.mark_good(running);
        self.select(running);
    }

    /// Marks the running slot `bad`, and chooses the other slot to boot next. The other slot gets a
    /// trial unless it is `good`.
    fn roll_back_trial(&mut self, running: Slot, why: Why) {
        match self.state_of(running.other()) {
            Some(SlotState::Good) => self.select(running.other()),
            _ => self.start_rollback_trial(running.other()),
        }
        let fresh = self.fresh_record();
        self.records[running].get_or_insert(fresh);
        self.mark_bad(running, why);
        self.record_mut(running).boot = Some(self.boot.id);
    }

    /// Puts `slot` on trial, and records that a rollback has asked for it.
    fn start_rollback_trial(&mut self, slot: Slot) {
        self.record_mut(slot).by = Some(Requester::Rollback);
        self.start_trial(slot);
    }

    /// Marks `slot` as `trial`, and has U-Boot boot it next and count its boots.
    fn start_trial(&mut self, slot: Slot) {
        let boot = Some(self.boot.id);
        let record = self.record_mut(slot);
        (record.state, record.boot, record.why) = (SlotState::Trial, boot, None);
        (self.next, self.counting) = (Some(slot), true);
    }

    /// Has U-Boot boot `slot` next, without counting its boots. If the node was leaving that slot,
    /// it no longer is.
    fn select(&mut self, slot: Slot) {
        if self.state_of(slot) == Some(SlotState::Good) {
            self.record_mut(slot).why = None;
        }
        (self.next, self.counting) = (Some(slot), false);
    }

    /// Marks the running slot `good`. A record that calls the slot damaged does not describe the
    /// image that is running, so it is replaced.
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
        (record.state, record.boot) = (SlotState::Bad, None);
        record.give_up(why);
        (record.has_run_kubeadm, record.is_return) = (false, false);
    }

    /// Returns the record of `slot`, after giving it an empty `bad` one if it has none.
    fn record_mut(&mut self, slot: Slot) -> &mut Record {
        self.records[slot].get_or_insert(Record::new(SlotState::Bad))
    }

    fn is_damaged(&self, slot: Slot) -> bool {
        self.records[slot].as_ref().is_some_and(Record::is_damaged)
    }

    /// Whether the image in `slot` counts as known to boot: it is `good`, or it has failed a gate,
    /// or it was rolled back by hand.
    fn has_booted(&self, slot: Slot) -> bool {
        let why = self.records[slot]
            .as_ref()
            .and_then(|record| record.why.as_ref());
        self.state_of(slot) == Some(SlotState::Good)
            || why.is_some_and(|why| why.is_failed_gate() || *why == Why::Manual)
    }

    /// Whether the board may fall back to `slot`. A slot without a record qualifies, because it may
    /// hold a factory image.
    fn can_be_fallback(&self, slot: Slot) -> bool {
        matches!(
            self.state_of(slot),
            None | Some(SlotState::Good | SlotState::Staged)
        )
    }

    /// Checks that the record of `slot` is in the `state` that an earlier step has left it in.
    fn check_state(&self, slot: Slot, state: SlotState) -> Result<()> {
        ensure!(
            self.state_of(slot) == Some(state),
            "another command has changed the record of slot {slot}, which no longer says `{}`; \
             see `slotup status`",
            state.word()
        );
        Ok(())
    }
}
