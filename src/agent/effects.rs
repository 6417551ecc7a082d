//! The code of each action that runs on the worker thread. None of it decides anything.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use log::{info, warn};

use super::calls::Versioned;
use super::view::View;
use crate::board::Board;
use crate::boot::{Situation, State};
use crate::cluster::{Client, Node, Pod};
use crate::fault::{Reason, fail};
use crate::health::{self, Gates, KubeletProbes, Note, next_update};
use crate::host::hooks::{self, HookPoint};
use crate::image::{Format, Observer, Progress};
use crate::install::{Job, Provenance, Staged};
use crate::kubeadm::{Kubeadm, KubeadmUpgrade, NO_KUBEADM};
use crate::release::Kubernetes;
use crate::rollout::{self, Action, Change, Hooks, Outcome, Pass, Target};
use crate::source::{Attempt, Location};
use crate::wait;

/// After this long a waiting node reads and reports everything anew, so that its status comes to
/// name a lock's holder that is stuck.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);

/// This many evictions are requested in parallel, so that a slow webhook holds up no other pod.
const EVICTIONS_AT_ONCE: usize = 16;

/// What an action tells the agent's loop.
pub enum Message {
    /// The download, the write or the read-back has got this far.
    Progress(Progress),
    /// The gates have no verdict yet.
    Health(Note),
    /// The action is doing this, which a second `run` shows when it finds the first at work.
    Activity(&'static str),
    /// The apiserver has answered with this fact.
    Read(Versioned),
    /// The action has ended, and this is its last message. If it has verified the spare slot, no
    /// other process can write that slot for as long as the [`Staged`] is kept.
    Ended(Result<Outcome>, Option<Staged>),
}

/// All that one action needs, in a form that can be sent to the worker thread.
pub struct Effects {
    board: Arc<Board>,
    client: Client,
    /// The document that `run --from` names, if it names one.
    from: Option<Location>,
    /// The pass as it was when the action was decided.
    pass: Pass,
    /// The action may wait this long for a server, or for its turn.
    wait: Duration,
    messages: Sender<Message>,
}

impl Effects {
    pub fn new(view: &View, wait: Duration, messages: Sender<Message>) -> Self {
        Self {
            board: view.board.clone(),
            client: view.session.remote.client.clone(),
            from: view.session.remote.from.clone(),
            pass: view.pass.clone(),
            wait,
            messages,
        }
    }

    /// Takes `action`, and sends its outcome to the loop.
    pub fn take(self, action: &Action) {
        let mut staged = None;
        let outcome = wait::check_cancelled().and_then(|()| self.outcome_of(action, &mut staged));
        self.send(Message::Ended(outcome, staged));
    }

    fn send(&self, message: Message) {
        _ = self.messages.send(message);
    }

    /// The actions are in the order in which an update meets them.
    fn outcome_of(&self, action: &Action, staged: &mut Option<Staged>) -> Result<Outcome> {
        let (show, done) = (&|note| self.send(Message::Health(note)), |()| Outcome::Done);
        match action {
            Action::Stage(target) | Action::Verify(target) => {
                *staged = self.stage(action, target)?;
                Ok(Outcome::Verified(staged.as_ref().map(|it| it.image)))
            }
            Action::PullImages(version, from) => {
                self.pull_images(*version, from.as_deref()).map(done)
            }
            Action::Wait { cause, .. } if self.wait.is_zero() => Err(cause.clone().into()),
            Action::Wait { .. } => wait::sleep(self.wait.min(LONGEST_WAIT)).map(done),
            Action::Preflight(upgrade) => {
                self.kubeadm()?.preflight(*upgrade, Duration::MAX).map(done)
            }
            Action::Evict(pods) => self.evict(pods),
            Action::AwaitPods { pause, .. } | Action::AwaitUpdatedNodes { pause, .. } => {
                wait::sleep(*pause).map(|()| Outcome::Slept(*pause))
            }
            Action::TakeBaseline => self.take_baseline(),
            Action::RunHooks(hooks) => self.run_hooks(*hooks),
            Action::Record(change) => self.record(action, change),
            Action::RunTrial | Action::FinalCheck => {
                health::run_gates(&self.gates(), self.wait, show).map(Outcome::Verdict)
            }
            Action::Kubeadm(upgrade) => self.run_kubeadm(*upgrade).map(done),
            Action::Soak(soak) => {
                let (start, length) = (Duration::from_secs(soak.start.uptime), soak.length.0);
                health::run_soak(
                    &self.gates(),
                    start,
                    length,
                    &soak.workloads,
                    self.wait,
                    show,
                )
                .map(Outcome::Verdict)
            }
            Action::End(_) => wait::sleep(self.wait).map(done),
            Action::Call(_)
            | Action::TryCall(_)
            | Action::Reread
            | Action::Announce(_)
            | Action::Reboot
            | Action::Fail(_) => bail!("the loop takes this action itself"),
        }
    }

    /// Makes the checks before a download that change nothing, and returns the job that stages
    /// `target`. It refuses what would only fail after the drain, or would lose the node's data.
    pub fn checked_job(&self, target: &Target) -> Result<Job> {
        let (board, facts) = (&self.board, &self.pass.facts);
        next_update::check_etcd_is_kept(board)?;
        for image in target.path.iter() {
            board.check_min_version(&image.version)?;
        }
        hooks::check_can_run(&board.host, HookPoint::PreDrain)?;
        if facts.setup.may_reboot {
            hooks::check_can_run(&board.host, HookPoint::PreReboot)?;
        }
        if let Some(kubeadm) = board
            .clients
            .kubeadm()
            .filter(|_| target.request.is_kubeadm_due)
        {
            let is_control_plane = facts.node().is_ok_and(Node::is_control_plane);
            let cluster = facts.kubeadm_config().ok().flatten();
            let is_first = cluster.and_then(|it| it.version) != target.request.kubernetes_inside();
            kubeadm.check_configuration(is_control_plane && is_first)?;
            if is_control_plane {
                kubeadm.check_room_for_backup()?;
            }
        }
        let mut documents = self.from.iter().chain(&target.catalog);
        Ok(Job {
            slot: target.slot,
            source: target.source.clone(),
            deltas: target.deltas.clone(),
            request: target.request.clone(),
            provenance: Provenance {
                signatures: target.path[0].signatures.clone(),
                unprotected: documents
                    .find(|it| !it.is_trusted())
                    .map(Location::to_string),
                allows_unsigned: false,
            },
            file_digest: None,
            format: Format::Detected,
            attempt: Attempt::waiting(self.wait),
            opened: None.into(),
            may_be_in_slot: target.may_be_in_slot,
        })
    }

    /// Writes the slot or, for [`Action::Verify`], reads it again.
    fn stage(&self, action: &Action, target: &Target) -> Result<Option<Staged>> {
        let (board, job) = (&self.board, self.checked_job(target)?);
        let observer: Observer = &mut |progress| self.send(Message::Progress(progress));
        let admit = |state: &State| match self.still_holds(action, state) {
            true => Ok(()),
            false => fail!(Busy, "gave way to the console: {}", state.describe()),
        };
        match action {
            Action::Verify(_) => job.reread(board, observer),
            _ => job.stage(board, admit, observer).map(Some),
        }
    }

    /// Whether `action` is still the decision on a board in this `state`. This is asked under the
    /// environment's lock, just before a write, since a person may have acted.
    fn still_holds(&self, action: &Action, state: &State) -> bool {
        let mut pass = self.pass.clone();
        pass.facts.board = state.clone();
        rollout::still_holds(&pass, action)
    }

    /// A failed pull fails nothing, since the new image may bring the container images along. The
    /// preflight in its trial decides that.
    fn pull_images(&self, version: Kubernetes, repository: Option<&str>) -> Result<()> {
        match self.kubeadm()?.pull_images(version, repository) {
            Err(error) if Reason::of(&error) == Reason::KubeadmFailed => {
                warn!("{error:#}; the images are pulled later");
                Ok(())
            }
            pulled => pulled,
        }
    }

    fn evict(&self, pods: &[Pod]) -> Result<Outcome> {
        let (start, mut refusals, client) = (Instant::now(), BTreeMap::new(), &self.client);
        let request = |pod: &Pod| {
            pod.evict(client)
                .unwrap_or_else(|it| Some(format!("{it:#}")))
        };
        for batch in pods.chunks(EVICTIONS_AT_ONCE) {
            wait::check_cancelled()?;
            thread::scope(|scope| {
                let spawn = |pod| (pod, scope.spawn(move || request(pod)));
                for (pod, request) in Vec::from_iter(batch.iter().map(spawn)) {
                    match request.join().unwrap_or_else(|panic| resume_unwind(panic)) {
                        Some(why) => _ = refusals.insert(pod.uid.clone(), why),
                        None => info!("evicted pod {}", pod.full_name()),
                    }
                }
            });
        }
        let time = start.elapsed();
        Ok(Outcome::Evicted { time, refusals })
    }

    fn take_baseline(&self) -> Result<Outcome> {
        let (board, client) = (&*self.board, &self.client);
        let node = self.pass.facts.node().ok();
        let node = node.context("the Node has not been read")?;
        let probes = KubeletProbes {
            board,
            client,
            node,
        };
        let (baseline, skipped) = if probes.has_real_kubelet()? {
            self.send(Message::Activity(
                "noting which pods run, and trying a pause pod",
            ));
            let (baseline, skipped) = probes.take_baseline()?;
            let count = baseline.pods.len();
            info!("{count} DaemonSet and static pods are Ready before the update");
            (Some(baseline), skipped)
        } else if board.host.is_simulated() {
            return Ok(Outcome::Done);
        } else {
            let gates = "the kubelet, the pause pod, traffic and the node's own pods";
            (
                None,
                vec![format!("{gates} (slotup sees no Lease of the kubelet)")],
            )
        };
        if !skipped.is_empty() {
            warn!("these gates cannot run: {}", skipped.join("; "));
        }
        let answer = Versioned::of_node(node.set_baseline(client, baseline.as_ref(), &skipped)?);
        self.send(Message::Read(answer.clone()));
        Ok(Outcome::Learnt(answer.fact))
    }

    fn run_hooks(&self, which: Hooks) -> Result<Outcome> {
        let (hooks, facts) = (&self.board.hooks, &self.pass.facts);
        match which {
            Hooks::BeforeDrain | Hooks::PreReboot => {
                self.send(Message::Activity("running the pre-reboot hooks"));
                let image = facts.board.records[facts.spare()].as_ref();
                hooks.run(HookPoint::PreReboot, facts.spare(), image)?;
            }
            Hooks::BeforeRollback => hooks.before_rollback(facts.spare(), &facts.board),
            Hooks::PostConfirm => {
                let is_after_kubeadm = facts.board.is_kubeadm_due() && facts.setup.has_kubeadm;
                if !hooks.after_confirming(facts.running(), &facts.board, is_after_kubeadm)? {
                    return Ok(Outcome::NoHooks);
                }
            }
        }
        Ok(Outcome::Done)
    }

    fn record(&self, action: &Action, change: &Change) -> Result<Outcome> {
        let after = self.board.store.change(|state| {
            if !self.still_holds(action, state) {
                return Ok(None);
            }
            change.apply(state)?;
            if let Change::Arm(target, _) = change {
                self.board.note_for_trial(state, target.slot);
            }
            Ok(Some(state.clone()))
        })?;
        let Some(after) = after else {
            return Ok(Outcome::Cancelled);
        };
        let facts = &self.pass.facts;
        let (running, spare) = (after.name_of(facts.running()), after.name_of(facts.spare()));
        match change {
            Change::Reconcile if facts.board.situation() != Situation::StrayFlag => {
                warn!("{}", facts.board.describe())
            }
            Change::Arm(..) => info!("armed {spare}"),
            Change::Confirm => info!("confirmed {running}"),
            Change::FailTrial(failure) if after.situation() == Situation::Settled => warn!(
                "{running} failed its trial: {}; keeping it, as there is no slot to go back to",
                failure.why.explain()
            ),
            _ => {}
        }
        Ok(Outcome::Recorded(after.into()))
    }

    fn gates(&self) -> Gates<'_> {
        Gates {
            board: &self.board,
            client: &self.client,
            from: self.from.as_ref(),
            state: &self.pass.facts.board,
            slot: self.pass.facts.running(),
        }
    }

    fn kubeadm(&self) -> Result<Kubeadm> {
        let missing = || Reason::KubeadmFailed.error(NO_KUBEADM);
        self.board.clients.kubeadm().ok_or_else(missing)
    }

    fn run_kubeadm(&self, upgrade: Option<KubeadmUpgrade>) -> Result<()> {
        let Some(upgrade) = upgrade else {
            info!(
                "this node has no kubeadm and was not joined by it, so there is no upgrade to run"
            );
            return Ok(());
        };
        let kubeadm = self.kubeadm()?;
        health::restart_final_check(&self.board);
        kubeadm.upgrade(upgrade)?;
        info!("upgraded Kubernetes to {}", upgrade.version);
        Ok(())
    }
}
