//! After the reboot: kubeadm, the labels, and giving back what was taken.
//! All of it follows from the slot records, whatever became of the OSUpgrade.

use anyhow::{Context, Result};
use log::{info, warn};

use super::{Pass, condemned};
use crate::boot::{Record, Requester, Rest, Situation, SlotState, State, Step, decide};
use crate::cluster::{IMAGE_LABEL, KUBERNETES_LABEL, Lock, Node, Phase, Turn};
use crate::release::Kubernetes;
use crate::slot::Slot;
use crate::update::desire::Assignment;
use crate::update::trial;
use crate::wait;

impl Pass<'_> {
    /// The debt is cleared last, so that a power cut repeats the hooks too.
    pub(super) fn upgrade_kubernetes(&mut self, state: &State) -> Result<()> {
        let slot = state.boot.running.context("no slot is running")?;
        let version = state.running_record().and_then(Record::kubernetes_inside);
        self.report.follow_record(state.running_record(), state);
        if let (Some(kubeadm), Some(version)) = (self.board.kubeadm(), version) {
            let client = &self.runner.client;
            let is_first = wait::retry(self.runner.deadline(), || {
                let node = Node::get(client)?;
                Ok(node.is_control_plane()
                    && Turn::is_first_to_reach(&node, version, &Node::control_planes(client)?))
            })?;
            let message = format!("upgrading Kubernetes to {version}");
            self.runner.describe(&message);
            self.report.say(Phase::Upgrading, None, &message);
            match is_first {
                true => kubeadm.upgrade_cluster(version)?,
                false => kubeadm.upgrade_node()?,
            }
            info!("upgraded Kubernetes to {version}");
        } else {
            warn!("this image has no kubeadm, so its upgrade is skipped");
        }
        trial::after_confirming(self.board, slot, state);
        wait::check_signal()?;
        self.change_if(Step::Kubeadm, |state| {
            state.settle_kubeadm();
            Ok(())
        })
        .map(drop)
    }

    /// Makes the cluster agree with a board that is up and settled. Returns the
    /// lock that stays, failed, because the node rolled back.
    pub(super) fn clear_up(
        &mut self,
        assignment: &mut Assignment,
        state: &State,
    ) -> Result<Option<Lock>> {
        let Some(node) = assignment
            .node
            .as_mut()
            .filter(|_| self.may_clear_up(state))
        else {
            return Ok(None);
        };
        // Before the lock goes, so that the next holder sees them.
        let image = state.running_record().and_then(|record| record.digest);
        let mut labels = vec![(IMAGE_LABEL, image.map(Node::image_label))];
        if let Some(version) = installed_by_cluster(state) {
            labels.push(self.kubernetes_label(Some(version)));
        }
        node.label(&self.runner.client, &labels)?;

        let locks = self.holdings.own_locks(node)?;
        let bad =
            bad_spare(state).and_then(|slot| Some((slot, state.records[slot].as_ref()?.digest?)));
        let failure = bad.and_then(|(slot, digest)| {
            let lock = locks
                .iter()
                .find(|lock| lock.purpose.checksum == digest.to_string())?;
            Some((slot, lock))
        });
        let mut upgrades = assignment
            .upgrade
            .iter()
            .chain(&assignment.superseded)
            .chain(&assignment.elsewhere);
        match failure {
            Some((slot, lock))
                if upgrades.any(|upgrade| upgrade.metadata.uid == lock.purpose.upgrade_uid) =>
            {
                self.holdings
                    .halt_rollout(node, &format!("{:#}", condemned(state, slot)))?;
                return Ok(Some(lock.clone()));
            }
            _ if locks.is_empty() && !node.has_our_mark() => {}
            _ => self.holdings.give_back()?,
        }
        Ok(None)
    }

    /// Releases a failed lock once the image that failed is no longer asked
    /// for. A node that has only dropped out of the selector keeps it.
    pub(super) fn reconsider(&mut self, failed: &Lock, state: &State) -> Result<()> {
        let order = self.order.as_ref().context("no OSUpgrade was read")?;
        let mut elsewhere = order.assignment.elsewhere.iter();
        let source = elsewhere.find(|upgrade| upgrade.metadata.uid == failed.purpose.upgrade_uid);
        let wish = match source {
            Some(source) => {
                let desire = &self.runner.desire;
                desire
                    .course(&source.spec()?, Some(source.tag()), state)?
                    .wish
            }
            None => order.wish().clone(),
        };
        match decide(state, Some(&wish)) {
            Step::Rest(Rest::Condemned(_)) | Step::NoteNonce(_) => Ok(()),
            _ => self.holdings.give_back(),
        }
    }

    /// Of an image that the cluster did not install, only the catalog can say
    /// what it holds. Without one the kubelet's word is better than a guess.
    pub(super) fn label_other_image(&mut self, state: &State) -> Result<()> {
        let listed = self.course().ok().map(|(_, course)| course.kubernetes);
        let label = [self.kubernetes_label(listed)];
        let is_needed = self.may_clear_up(state) && installed_by_cluster(state).is_none();
        let node = self
            .order
            .as_mut()
            .and_then(|order| order.assignment.node.as_mut());
        match node.filter(|_| is_needed) {
            Some(node) => node.label(&self.runner.client, &label),
            None => Ok(()),
        }
    }

    pub(super) fn give_back_unless_down(&mut self) -> Result<()> {
        let Ok(state) = self.board.observe() else {
            return Ok(());
        };
        self.ready_to_reboot &= state.situation() == Situation::Armed;
        if state.is_down_for_update() {
            return Ok(());
        }
        let given = self.holdings.give_back_taken();
        given.inspect_err(|_| self.has_left_nothing = false)
    }

    fn may_clear_up(&self, state: &State) -> bool {
        !self.runner.options.dry_run && !state.is_down_for_update()
    }

    fn kubernetes_label(&self, version: Option<Kubernetes>) -> (&'static str, Option<String>) {
        let version = version.filter(|_| self.board.kubeadm().is_some());
        (KUBERNETES_LABEL, version.map(|version| version.to_string()))
    }
}

fn installed_by_cluster(state: &State) -> Option<Kubernetes> {
    let record = state.running_record()?;
    record
        .kubernetes_inside()
        .filter(|_| record.by == Some(Requester::Cluster))
}

fn bad_spare(state: &State) -> Option<Slot> {
    let spare = state.boot.running?.other();
    (state.state_of(spare) == Some(SlotState::Bad)).then_some(spare)
}
