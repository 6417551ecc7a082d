//! From a staged slot to an armed one: window, locks, drain, hooks, arm.

use std::time::Duration;

use anyhow::{Context, Result};
use log::{info, warn};

use super::Pass;
use super::queue::Wait;
use crate::boot::{Record, State, Step};
use crate::cluster::{Node, Obstacle, Phase, Purpose, Turn, drain};
use crate::fault::{Reason, fail};
use crate::host::clock;
use crate::slot::Slot;
use crate::update::console::Deference;
use crate::wait::{self, Deadline};

/// `None` if nothing stands in the way.
type Hindrance = Option<(Obstacle, Wait)>;

impl Pass<'_> {
    /// Whatever keeps the slot from being armed, nothing stays taken.
    pub(super) fn go_down(&mut self, step: Step, slot: Slot, state: &State) -> Result<()> {
        let request = self.job(slot)?.request;
        let hindrance = match self.try_to_arm(step, slot, state, &request) {
            Err(error) if Reason::of(&error) == Reason::Held => None,
            Err(_) if self.order.is_none() => None,
            outcome => outcome?,
        };
        // A slot that has lain waiting is read again, and `install` may want it.
        self.staged = None;
        self.give_back_unless_down()?;
        hindrance.map_or(Ok(()), |(obstacle, wait)| self.queue(obstacle, wait, state))
    }

    fn try_to_arm(
        &mut self,
        step: Step,
        slot: Slot,
        state: &State,
        request: &Record,
    ) -> Result<Hindrance> {
        self.pull_images(request)?;
        if let hindrance @ Some(_) = self.check_window()? {
            return Ok(hindrance);
        }
        if let hindrance @ Some(_) = self.take_turn(request, state)? {
            return Ok(hindrance);
        }
        if self.is_withdrawn(request, state)? {
            info!("the catalog changed; planning again");
            self.order = None;
            return Ok(None);
        }
        self.staged
            .take_if(|staged| Some(staged.image.digest()) != request.digest);
        if self.staged.is_none() {
            self.stage(step, slot, state)?;
        }
        if self.staged.is_none() || self.order.is_none() {
            return Ok(None);
        }
        if let hindrance @ Some(_) = self.check_window()? {
            return Ok(hindrance);
        }
        self.drain(request)?;
        if self.runner.options.reboot {
            self.pre_reboot_hooks(slot, Some(request))?;
        }
        let is_current = match self.runner.options.from {
            // The server of a document may be gone, whereas a lock needs its own.
            Some(_) => self.is_order_current().unwrap_or(true),
            None => wait::retry(self.runner.deadline(), || self.is_order_current())?,
        };
        if !is_current {
            return Ok(None);
        }
        // Much may have happened during the drain, even to our own lock.
        if let hindrance @ Some(_) = self.take_turn(request, state)? {
            return Ok(hindrance);
        }
        wait::check_signal()?;
        let staged = self.staged.take().context("no slot is staged")?;
        if self
            .change_if(step, |state| state.arm(slot, request, &staged.image))?
            .is_some()
        {
            info!("armed {} in slot {slot}", request.name());
        }
        Ok(None)
    }

    /// A catalog behind a URL may have been corrected since it was read, which
    /// frees the lock of the node that this very image failed on.
    fn is_withdrawn(&self, request: &Record, state: &State) -> Result<bool> {
        let (order, course) = self.course()?;
        let (runner, tag) = (self.runner, order.assignment.tag());
        let spec = order.assignment.spec.as_ref();
        let spec = spec.filter(|spec| tag.is_some() && spec.catalog.url.is_some());
        let Some((spec, digest)) = spec.zip(request.digest) else {
            return Ok(false);
        };
        wait::retry(runner.deadline(), || {
            Ok(!Node::has_any_completed(&runner.client, digest)?
                && runner.desire.course(spec, tag, state)?.wish != course.wish)
        })
    }

    fn check_window(&self) -> Result<Hindrance> {
        let spec = self.course()?.0.assignment.spec.as_ref();
        let window = spec.and_then(|spec| spec.window.clone());
        Ok(window
            .and_then(|window| Some((window.check(clock::now()).err()?, Wait::Window(window)))))
    }

    /// Checks the other nodes, and takes whichever locks are still missing.
    fn take_turn(&mut self, request: &Record, state: &State) -> Result<Hindrance> {
        let (order, course) = self.course()?;
        let assignment = &order.assignment;
        let (Some(node), Some(upgrade), Some(spec), Some(digest)) = (
            &assignment.node,
            &assignment.upgrade,
            &assignment.spec,
            request.digest,
        ) else {
            return Ok(None);
        };
        let mut turn = Turn {
            node: node.clone(),
            max_unavailable: spec.max_unavailable(),
            // With one lock in all, it makes no difference.
            is_proven: spec.max_unavailable() == 1 && !state.owes_kubeadm(),
            is_down: state.owes_kubeadm(),
            upgrade: request
                .kubernetes_inside()
                .filter(|_| request.owes_kubeadm)
                .map(|to| (course.kubernetes, to)),
        };
        let purpose = Purpose {
            upgrade: upgrade.metadata.name.clone(),
            upgrade_uid: upgrade.metadata.uid.clone(),
            version: request.name(),
            checksum: digest.to_string(),
        };
        let client = &self.runner.client;
        wait::retry(self.runner.deadline(), || {
            if let Some(query) = turn.nodes_that_matter()
                && let Err(obstacle) = turn.check_nodes(&client.list(query)?)
            {
                return Ok(Some((obstacle, Wait::Nodes(turn.clone(), query))));
            }
            turn.is_proven = turn.is_proven || Node::has_any_completed(client, digest)?;
            let obstacle = self.holdings.take(&turn, &purpose)?;
            Ok(obstacle.map(|obstacle| (obstacle, Wait::Locks(turn.clone()))))
        })
    }

    fn drain(&mut self, request: &Record) -> Result<()> {
        let (runner, (order, _)) = (self.runner, self.course()?);
        let (Some(node), Some(spec)) =
            (order.assignment.node.clone(), order.assignment.spec.clone())
        else {
            return Ok(());
        };
        if !spec.drain.enabled {
            return Ok(());
        }
        if wait::retry(runner.deadline(), || Node::is_alone(&runner.client))? {
            info!("not draining: the pods have no other node to go to");
            return Ok(());
        }
        let message = format!("draining {} for {}", node.name, request.name());
        info!("{message}");
        runner.describe(&message);
        self.report.say(Phase::Draining, None, &message);
        wait::retry(runner.deadline(), || self.holdings.cordon())?;

        drain::drain(
            &runner.client,
            &node.name,
            &spec.drain,
            &mut self.while_wanted(),
        )
    }

    /// For long work to call often: fails once the work should be dropped.
    fn while_wanted(&mut self) -> impl FnMut() -> Result<()> {
        let mut deference = Deference::new(self.board);
        let mut revision = self.order.as_ref().map(|order| order.revision);
        let mut next_try = Deadline::after(Duration::ZERO);
        move || {
            let now = self.runner.desire.lookout().revision();
            if revision != Some(now) && next_try.has_passed() {
                match self.is_order_current() {
                    Ok(true) => revision = Some(now),
                    Ok(false) => fail!(Interrupted, "the OSUpgrade changed"),
                    Err(_) => next_try = Deadline::after(Duration::from_secs(2)),
                }
            }
            deference.check()
        }
    }

    /// So that the node is down for less long. The kubeadm of the running image
    /// may not know the new version, and the upgrade pulls what is missing.
    fn pull_images(&mut self, request: &Record) -> Result<()> {
        let version = request.kubernetes_inside().filter(|_| request.owes_kubeadm);
        let (Some(kubeadm), Some(version)) = (self.board.kubeadm(), version) else {
            return Ok(());
        };
        if self.pulled.replace(version) != Some(version) {
            match kubeadm.pull_images(version, &mut self.while_wanted()) {
                Err(error) if Reason::of(&error) == Reason::KubeadmFailed => {
                    warn!("{error:#}; the images are pulled later")
                }
                pulled => pulled?,
            }
        }
        Ok(())
    }
}
