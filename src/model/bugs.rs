//! Bugs to plant, by changing what a node learns.

use std::collections::BTreeMap;

use crate::cluster::{Pod, Volume};
use crate::rollout::{Action, Call, Fact, Facts, Outcome, Pass, Subject};

/// At least one for each promise, to show that its check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Bug {
    TakesAllForReady,
    ForgetsThatItWasDown,
    OverlooksFailedLocks,
    ReadsTheCatalogOnce,
    OverlooksVolumes,
    CountsVolumes,
    OverlooksRefusals,
    AsksEveryBudgetFirst,
    WaitsForFinalizers,
    TrustsWithoutProof,
    OverlooksItsCordon,
    OverlooksTheSoak,
    SkipsTheMinimumUptime,
    GivesUpAtTheFirstRound,
    EndsTheSoakEarly,
    NeverChecksTheLeader,
    LeadsWithItsLock,
}

/// Returns `fact` as a node with this `bug` reads it. Some bugs show only once a node `has_rebooted`.
pub fn as_read(bug: Option<Bug>, has_rebooted: bool, mut fact: Fact) -> Fact {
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
        (Some(Bug::OverlooksTheSoak), Fact::Upgrades(all)) => all
            .iter_mut()
            .for_each(|upgrade| upgrade.soak = Default::default()),
        (Some(Bug::OverlooksVolumes), Fact::Pods(pods)) => {
            pods.push(Pod {
                is_node_bound: true,
                volumes: vec![Volume::Named("disk".into())],
                ..Default::default()
            });
        }
        // The claim on NFS is taken to account for one of the volumes in use.
        (Some(Bug::CountsVolumes), Fact::Volume(_, name)) => _ = name.get_or_insert("disk".into()),
        // Otherwise the Ready pod that is left would give the refusal away.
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

/// Changes a `pass` that has taken `action` as a node with this `bug` would.
pub fn plant(bug: Option<Bug>, pass: &mut Pass, action: &Action, before: &Facts) {
    match (bug, action) {
        (Some(Bug::ReadsTheCatalogOnce), Action::Reread) => before
            .remote_catalogs()
            .for_each(|catalog| pass.facts.learn(catalog.clone())),
        (Some(Bug::TrustsWithoutProof), Action::FinalCheck) => {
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
