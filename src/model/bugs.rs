//! Bugs that a test can plant, to show that the checks would notice them.
//!
//! The product's code stays as it is. Most bugs work by falsifying what a node learns. Those of the
//! gates and of the election take effect in `gates` and `leaders`.

use std::collections::BTreeMap;

use super::cluster::Cluster;
use crate::boot::State;
use crate::cluster::{Peers, Pod, ProgressPhase, SoakStart, Volume};
use crate::rollout::{Action, Call, Fact, Facts, Outcome, Pass, Subject};

/// A planted bug. There is at least one for each promise.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Bug {
    /// The node sees all other nodes as Ready.
    TakesAllForReady,
    /// Once any node has rebooted, no lock says that its holder was NotReady before the update.
    ForgetsThatItWasDown,
    /// The node does not see which image a failed lock halts.
    OverlooksFailedLocks,
    /// The node keeps its cached catalog when it should read the catalog again.
    ReadsTheCatalogOnce,
    /// The node believes that an evicted pod's volume belongs to a pod that stays.
    OverlooksVolumes,
    /// The node lets a claim that is never attached account for an evicted pod's volume, as it
    /// would if it compared the number of volumes and not their names.
    CountsVolumes,
    /// The node takes a refused eviction for one that has succeeded.
    OverlooksRefusals,
    /// The node evicts no pod unless it may evict all of them at once.
    AsksEveryBudgetFirst,
    /// The node waits for a finished pod to be deleted, which a finalizer prevents.
    WaitsForFinalizers,
    /// The final check passes, whatever the gates say.
    SkipsTheFinalCheck,
    /// The node recognises its own cordon only in a pass that has verified an image, and so not
    /// after the reboot.
    OverlooksItsCordon,
    /// The node does not see that the OSUpgrade asks for a soak.
    OverlooksTheSoak,
    /// A trial can pass before `health.minUptime` is over.
    SkipsTheMinimumUptime,
    /// The gates fail at the first round that fails, and not at `health.timeout`.
    GivesUpAtTheFirstRound,
    /// A soak lasts for only one round.
    EndsTheSoakEarly,
    /// The node does not see what the site asks it to wait for.
    OverlooksTheSite,
    /// The node does not see the doubts of other nodes.
    OverlooksDoubts,
    /// The node does not see which workloads another node sends it.
    OverlooksWorkloads,
    /// The node takes a pod that the kubelet has refused for one that has finished.
    OverlooksRefusedPods,
    /// The node drops its doubt about a workload as soon as the workload's pod has gone.
    ForgetsReplacedPods,
    /// The node forgets a refusal once the refused pod is gone.
    ForgetsRefusals,
    /// The canary looks only for the pods of the turns that are under way.
    ForgetsWhatWasSent,
    /// The node does not see that the canary has stopped watching.
    OverlooksAStoppedCanary,
    /// The canary's answer from before a drain also counts after it.
    AsksTheCanaryOnlyOnce,
    /// The node takes the turns of others for soaks, which do not excuse a pod.
    OverlooksOtherTurns,
    /// The node believes that all others have failed, and so lets none go first.
    OverlooksWhoCanGo,
    /// The node does not see which others have pods to test the image with.
    OverlooksTesters,
    /// The node does not record that kubeadm has run.
    ForgetsKubeadm,
    /// The node records that kubeadm has run although it has not, and so never goes back.
    NeverGoesBack,
    /// The node believes that its own Node is Ready.
    TakesItselfForReady,
    /// The summary is made as if all nodes were Ready.
    SumsUpAllAsReady,
    /// The election gets none of the observations that would make a node check on the leader.
    NeverChecksTheLeader,
    /// The election sees no locks, so a node that is about to go down may become the leader.
    LeadsWithItsLock,
}

/// Returns `fact` as the `node` of this `cluster` reads it with this `bug`. `has_rebooted` says
/// whether any node has rebooted.
pub fn as_read(
    bug: Option<Bug>,
    cluster: &Cluster,
    node: usize,
    has_rebooted: bool,
    mut fact: Fact,
) -> Fact {
    let (reader, has_no_pod) = (&cluster.nodes[node].name, cluster.pods[node].0.is_empty());
    let is_sending = cluster.locks.iter().any(|it| !it.workloads.is_empty());
    match (bug, &mut fact) {
        (Some(Bug::TakesAllForReady), Fact::Peers(_, peers)) => {
            peers.iter_mut().for_each(|peer| peer.is_ready = true)
        }
        (Some(Bug::ForgetsThatItWasDown), Fact::Locks(locks)) if has_rebooted => {
            locks.iter_mut().for_each(|lock| lock.was_not_ready = false)
        }
        (Some(Bug::OverlooksFailedLocks), Fact::Locks(locks)) => {
            locks
                .iter_mut()
                .filter(|lock| lock.spec.failed)
                .for_each(|lock| lock.spec.checksum.clear());
        }
        (Some(Bug::OverlooksTheSoak), Fact::Upgrades(all, _)) => {
            let none = || serde_json::from_str(r#"{"canary": "0s"}"#).unwrap();
            all.iter_mut().for_each(|upgrade| upgrade.soak = none())
        }
        (Some(Bug::OverlooksTheSite), Fact::Objects(_, health)) => *health = Ok(()),
        (Some(Bug::OverlooksTheSite), Fact::Hooks(_, answer)) => *answer = Ok(()),
        (Some(Bug::OverlooksTheSite), Fact::Pods(pods)) => {
            pods.iter_mut().for_each(|pod| pod.do_not_disturb = None)
        }
        (Some(Bug::OverlooksDoubts), Fact::Peers(Peers::Doubting(_), peers)) => peers.clear(),
        (Some(Bug::OverlooksTesters), Fact::Peers(Peers::Testers(..), peers)) => peers.clear(),
        (Some(Bug::OverlooksWorkloads), Fact::Pods(pods)) => pods
            .iter_mut()
            .filter(|pod| !pod.is_ready)
            .for_each(|pod| pod.workload = None),
        (Some(Bug::OverlooksRefusedPods), Fact::Pods(pods)) => {
            pods.iter_mut().for_each(|pod| pod.is_refused = false)
        }
        (Some(Bug::ForgetsReplacedPods), Fact::Node(node)) if has_no_pod => {
            node.doubts.iter_mut().for_each(|it| it.pod_seen = None)
        }
        (Some(Bug::ForgetsRefusals), Fact::Node(node)) if has_no_pod => {
            node.doubts.iter_mut().for_each(|it| it.refusals.clear())
        }
        (Some(Bug::ForgetsWhatWasSent), Fact::Node(node)) if !is_sending => {
            node.doubts.iter_mut().for_each(|it| it.sent.clear())
        }
        (Some(Bug::OverlooksAStoppedCanary), Fact::Peers(Peers::Unaware(..), peers)) => {
            peers.clear()
        }
        (Some(Bug::AsksTheCanaryOnlyOnce), Fact::Locks(locks)) => {
            locks.iter_mut().for_each(|lock| lock.is_drained = true)
        }
        (Some(Bug::OverlooksOtherTurns), Fact::Locks(locks)) => {
            let (uptime, is_canary) = (0, false);
            let others = locks.iter_mut().filter(|it| it.spec.node_name != *reader);
            others.for_each(|lock| lock.soak = Some(SoakStart { uptime, is_canary }))
        }
        (Some(Bug::OverlooksWhoCanGo), Fact::Statuses(all)) => all
            .iter_mut()
            .for_each(|it| it.phase = Some(ProgressPhase::Failed)),
        (Some(Bug::TakesItselfForReady), Fact::Node(node)) => node.is_ready = true,
        (Some(Bug::OverlooksVolumes), Fact::Pods(pods)) => {
            pods.push(Pod {
                is_node_bound: true,
                volumes: vec![Volume::Named("disk".into())],
                ..Default::default()
            });
        }
        // The claim on NFS is taken to account for one of the volumes in use.
        (Some(Bug::CountsVolumes), Fact::Volume(_, name)) => _ = name.get_or_insert("disk".into()),
        // The pods have to look unready too. A Ready pod that is left would show the node that its
        // eviction was refused.
        (Some(Bug::OverlooksRefusals), Fact::Pods(pods)) => {
            pods.iter_mut().for_each(|pod| pod.is_ready = false)
        }
        (Some(Bug::WaitsForFinalizers), Fact::Pods(pods)) => {
            pods.iter_mut().for_each(|pod| pod.has_ended = false)
        }
        _ => {}
    }
    fact
}

/// Returns the refused evictions as a node with this `bug` sees them.
pub fn as_refused(
    bug: Option<Bug>,
    mut refusals: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    refusals.retain(|_, _| bug != Some(Bug::OverlooksRefusals));
    refusals
}

/// Changes the state of a `board` that a transition has just written, as this `bug` would.
pub fn as_recorded(bug: Option<Bug>, board: &mut State) {
    for record in board.records.0.iter_mut().flatten() {
        record.has_run_kubeadm &= bug != Some(Bug::ForgetsKubeadm);
        record.has_run_kubeadm |= bug == Some(Bug::NeverGoesBack);
    }
}

/// Changes a `pass` that has just taken `action`, as this `bug` would. `before` holds the facts
/// from before that action.
pub fn plant(bug: Option<Bug>, pass: &mut Pass, action: &Action, before: &Facts) {
    match (bug, action) {
        (Some(Bug::ReadsTheCatalogOnce), Action::Reread) => before
            .remote_catalogs()
            .for_each(|catalog| pass.facts.learn(catalog.clone())),
        (Some(Bug::SkipsTheFinalCheck), Action::FinalCheck) => {
            pass.finish(action, Outcome::Verdict(Ok(())))
        }
        (
            Some(Bug::OverlooksItsCordon),
            Action::Call(Call::Read(Subject::Node) | Call::Label(_)),
        ) if pass.facts.findings.verified.is_none() => {
            let mut node = pass.facts.node().unwrap().clone();
            node.has_cordon_mark = false;
            pass.facts.learn(Fact::Node(node));
        }
        _ => {}
    }
}
