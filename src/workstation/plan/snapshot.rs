//! Keeps a copy of the cluster for the forecast, and simulates the apiserver, kubeadm and the
//! kubelets on that copy.

use std::collections::HashMap;
use std::sync::Arc;

use super::budget::DisruptionBudget;
use super::fleet::Fleet;
use crate::boot::State;
use crate::cluster::{Lock, Peer, PeerStatus, Peers, Pod, ProgressPhase, Upgrade};
use crate::fault::{Cause, Reason};
use crate::image::Verified;
use crate::kubeadm::KubeadmConfig;
use crate::release::{Catalog, Spec};
use crate::rollout::{Action, Call, Fact, Outcome, Subject};

/// The cluster as it would be with `upgrade` applied.
pub struct Snapshot {
    pub upgrade: Upgrade,
    pub spec: Arc<Spec>,
    pub catalog: Arc<Catalog>,
    /// The other OSUpgrades in the cluster.
    pub others: Vec<Upgrade>,
    pub nodes: Fleet,
    pub locks: Vec<Lock>,
    /// The pods of each selected node that can affect the forecast, by the node's name.
    pub pods: HashMap<String, Vec<Pod>>,
    pub budgets: Vec<DisruptionBudget>,
    pub kubeadm: Option<KubeadmConfig>,
}

impl Snapshot {
    /// Removes what only delays a rollout: a pause, the window, the labels of a probation, and the
    /// locks of nodes that are being updated now. Failed locks stay, and so do the locks of nodes
    /// that are NotReady.
    pub(super) fn prepare(&mut self) {
        let mut spec = Spec::clone(&self.spec);
        (spec.paused, spec.window) = (false, None);
        self.upgrade.soak = spec.soak.clone();
        self.upgrade.selector = Ok(spec.node_selector.clone());
        self.upgrade.spec = Ok(spec.into());
        for index in 0..self.nodes.len() {
            self.nodes
                .change(index, |node| Call::Doubt(None).apply_to(node));
        }
        let nodes = &self.nodes;
        let is_down = |name: &str| nodes.iter().any(|node| node.name == name && !node.is_ready);
        self.locks
            .retain(|lock| lock.spec.failed || is_down(&lock.spec.node_name));
    }

    /// Simulates an action of the node at `index`, whose slots have the state `board`. Every image
    /// works, and only a disruption budget can block a drain.
    pub(super) fn take(
        &mut self,
        index: usize,
        board: &mut State,
        action: &Action,
    ) -> Result<Outcome, Cause> {
        let pods = self.pods.entry(self.nodes[index].name.clone()).or_default();
        Ok(match action {
            Action::Call(call) | Action::TryCall(call) => self.call(index, call)?,
            Action::Record(change) => {
                change.apply(board)?;
                Outcome::Recorded(board.clone().into())
            }
            Action::Stage(target) | Action::Verify(target) => {
                let image = Verified::assumed(target.path[0].checksum, 0);
                board.restage(target.slot, &target.request, &image)?;
                Outcome::Verified(Some(image))
            }
            Action::Evict(going) => {
                // On the way back to an earlier version, a dead pod may stay if it cannot be
                // evicted.
                let spare = board
                    .boot
                    .running
                    .and_then(|it| board.records[it.other()].as_ref());
                let goes_back = spare.is_some_and(|it| it.version < board.running_version());
                let is_dead = |pod: &Pod| !(pod.is_ready && self.nodes[index].is_ready);
                if let Some(why) = going
                    .iter()
                    .filter(|pod| !(goes_back && is_dead(pod)))
                    .find_map(|pod| DisruptionBudget::lasting_refusal(&self.budgets, pod))
                {
                    return Err(Reason::DrainBlocked.cause(why));
                }
                Outcome::Evicted {
                    time: Default::default(),
                    refusals: Default::default(),
                }
            }
            Action::AwaitPods { .. } => {
                pods.retain(|pod| pod.is_node_bound);
                self.nodes.change(index, |node| node.volumes_in_use.clear());
                Outcome::Slept(Default::default())
            }
            Action::AwaitUpdatedNodes { pause, .. } => Outcome::Slept(*pause),
            Action::RunTrial | Action::FinalCheck | Action::Soak(_) => Outcome::Verdict(Ok(())),
            Action::Kubeadm(Some(upgrade)) => {
                if let Some(config) = &mut self.kubeadm {
                    config.version = upgrade
                        .is_apply
                        .then_some(upgrade.version)
                        .or(config.version);
                    for pod in pods {
                        pod.control_plane_version = pod.control_plane_version.and(config.version);
                    }
                }
                Outcome::Done
            }
            _ => Outcome::Done,
        })
    }

    /// Simulates a request that the node at `index` sends to the apiserver.
    fn call(&mut self, index: usize, call: &Call) -> Result<Outcome, Cause> {
        match call {
            Call::Read(Subject::Progress(_)) => {}
            Call::Read(subject) => {
                let unread =
                    || Reason::Error.cause("`plan` does not read another OSUpgrade's catalog");
                return self
                    .read(index, subject)
                    .map(Outcome::Learnt)
                    .ok_or_else(unread);
            }
            Call::StoreLock(_) | Call::ReleaseLock(_) => call.apply_to_locks(&mut self.locks),
            _ => {
                self.nodes.change(index, |node| call.apply_to(node));
                return Ok(Outcome::Learnt(Fact::Node(self.nodes[index].clone())));
            }
        }
        Ok(Outcome::Done)
    }

    /// Returns what the node at `index` would read about `subject`, or `None` if the copy lacks it.
    pub(super) fn read(&self, index: usize, subject: &Subject) -> Option<Fact> {
        let node = &self.nodes[index];
        Some(match subject {
            Subject::Node => Fact::Node(node.clone()),
            Subject::Locks => Fact::Locks(self.locks.clone()),
            Subject::Upgrades => {
                let all = self.others.iter().chain([&self.upgrade]);
                Fact::Upgrades(all.cloned().collect(), Vec::new())
            }
            Subject::Catalog(source) if *source == self.spec.catalog => {
                Fact::Catalog(source.clone(), self.catalog.clone())
            }
            Subject::Peers(which) => {
                Fact::Peers(which.clone(), self.nodes.peers(which, self.locks.len()))
            }
            Subject::Statuses => Fact::Statuses(self.statuses()),
            Subject::Objects(item) => Fact::Objects(item.clone(), Ok(())),
            Subject::Hooks(point) => Fact::Hooks(*point, Ok(())),
            Subject::Pods => Fact::Pods(self.pods.get(&node.name).cloned().unwrap_or_default()),
            Subject::Volume(claim) => Fact::Volume(claim.clone(), None),
            Subject::KubeadmConfig => Fact::KubeadmConfig(self.kubeadm.clone()),
            Subject::Catalog(_) | Subject::Progress(_) | Subject::Zone(_) => return None,
        })
    }

    /// Returns the reports that a control plane reads to let the workers go first. The forecast
    /// asks the workers before it, so each worker that could go now has a lock.
    fn statuses(&self) -> Vec<PeerStatus> {
        let report = |peer: Peer| PeerStatus {
            phase: Some(
                match self
                    .locks
                    .iter()
                    .any(|it| it.spec.node_name == peer.name && !it.spec.failed)
                {
                    true => ProgressPhase::Draining,
                    false => ProgressPhase::Skipped,
                },
            ),
            node: peer.name,
            upgrade_uid: self.upgrade.uid.clone(),
            generation: self.upgrade.generation,
            ..PeerStatus::default()
        };
        let selected = Peers::selected_by(self.spec.node_selector.clone());
        let peers = self.nodes.peers(&selected, self.locks.len());
        peers.into_iter().map(report).collect()
    }
}
