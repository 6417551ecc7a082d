//! Bugs to plant, by changing what a node learns.

use std::collections::BTreeMap;

use super::world::World;
use crate::cluster::{Node, Pod, Volume};
use crate::rollout::outcome::{self, Outcome};
use crate::rollout::{Action, Call, Fact, Facts, Subject};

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
}

/// What a node with the world's bug makes of a `fact`.
pub fn as_read(world: &World, mut fact: Fact) -> Fact {
    match (world.bug, &mut fact) {
        (Some(Bug::TakesAllForReady), Fact::Peers(_, peers)) => {
            peers.iter_mut().for_each(|peer| peer.is_ready = true)
        }
        (Some(Bug::ForgetsThatItWasDown), Fact::Locks(locks))
            if world.members.iter().any(|it| it.boots > 0) =>
        {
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

/// What a node with the world's bug makes of the evictions that were refused.
pub fn as_refused(
    world: &World,
    mut refusals: BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    refusals.retain(|_, _| world.bug != Some(Bug::OverlooksRefusals));
    refusals
}

/// What a node with the world's bug makes of having taken an `action`.
pub fn plant(world: &mut World, node: usize, action: &Action, before: &Facts) {
    let (bug, facts) = (world.bug, &mut world.member(node).facts);
    match (bug, action) {
        (Some(Bug::ReadsTheCatalogOnce), Action::Recheck) => {
            for subject in before.catalog_urls() {
                if let Subject::Catalog(source) = subject {
                    let mut old = before.clone();
                    old.forget(|fact| !matches!(fact, Fact::Catalog(its, _) if *its == source));
                    old.memory = facts.memory.clone();
                    *facts = old;
                }
            }
        }
        (Some(Bug::TrustsWithoutProof), Action::Check) => {
            outcome::finish(facts, action, Outcome::Judged(Ok(())))
        }
        (
            Some(Bug::OverlooksItsCordon),
            Action::Call(Call::Read(Subject::Node) | Call::Label(_)),
        ) => {
            let node = Node {
                has_cordon_mark: false,
                ..facts.node().unwrap().clone()
            };
            if !facts.is_verified() {
                facts.learn(Fact::Node(node));
            }
        }
        _ => {}
    }
}
