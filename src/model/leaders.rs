//! Runs the real election on each node during a walk, to check who writes the status of the first
//! OSUpgrade.
//!
//! A node's watch of the OSUpgrade lags at random, and a write that is based on a stale
//! `resourceVersion` is refused. In the end the stored status has to be true and has to stay as it
//! is, even if the leader has died.

use std::time::Duration;

use super::bugs::Bug;
use super::common::{broken_if, fingerprint};
use super::summary::{last_report, with_census};
use super::world::World;
use crate::cluster::{Summary, UpgradeWithSummary};
use crate::release::Tag;
use crate::status::election::{Election, Observation};
use crate::status::summary::{self, Census};

/// Each move of the fleet takes this long.
const MOVE: Duration = Duration::from_millis(400);
/// After the last move, time passes in steps of this length.
const IDLE_STEP: Duration = Duration::from_secs(10);
/// Within this time a fleet of three has replaced a dead leader, even if the status says `Ready`.
const RECOVERY: Duration = Duration::from_secs(45 * 60);

/// The elections of all nodes, and the status that the apiserver has stored.
pub struct Leaders {
    nodes: Vec<Candidate>,
    /// The OSUpgrade's status, as the apiserver holds it.
    stored: Summary,
    /// How often the status has been written.
    writes: i64,
    /// The simulated time since the walk began.
    now: Duration,
    random: fastrand::Rng,
}

/// One node's part in the election.
struct Candidate {
    election: Election,
    /// Whether the node's process has died without handing over the lead. It never comes back.
    is_gone: bool,
    /// What the election was last told of: the hash of the node's own report, the hash of the
    /// locks, and the OSUpgrade's `resourceVersion`.
    seen: (u64, u64, i64),
}

impl Leaders {
    pub fn new(world: &World, mut random: fastrand::Rng) -> Self {
        let nodes = (0..world.members.len()).map(|node| Candidate::new(world, node, random.fork()));
        Self {
            nodes: nodes.collect(),
            stored: Summary::default(),
            writes: 0,
            now: Duration::ZERO,
            random,
        }
    }

    /// Lets the nodes react to a move from the world `before` to the world `after`. A node that has
    /// rebooted loses the state of its election. If the reboot `is_orderly`, the node first gets
    /// the chance to hand over the lead.
    pub fn follow(
        &mut self,
        before: &World,
        after: &World,
        is_orderly: bool,
    ) -> Result<(), String> {
        for node in 0..self.nodes.len() {
            if before.members[node].boots != after.members[node].boots {
                if is_orderly {
                    self.nodes[node]
                        .election
                        .observe(Observation::Leaving(true), self.now);
                    self.act(before, node)?;
                }
                self.nodes[node] = Candidate::new(after, node, self.random.fork());
            }
        }
        self.pass_time(after, MOVE)
    }

    /// Ends the leader's process, if there is a leader.
    pub fn kill_leader(&mut self) {
        let leader = self.stored.leader.as_ref();
        let mut nodes = self.nodes.iter_mut();
        if let Some(node) = nodes.find(|node| Some(&node.election.node) == leader) {
            node.is_gone = true;
        }
    }

    /// Lets time pass in a `world` that has stopped changing. Then checks that the status is true
    /// and stable, and that at most one node leads.
    pub fn check_end(&mut self, world: &World) -> Result<(), String> {
        let end = self.now + RECOVERY;
        while self.now < end {
            self.pass_time(world, IDLE_STEP)?;
        }
        let writes = self.writes;
        (0..30).try_for_each(|_| self.pass_time(world, IDLE_STEP))?;
        broken_if(
            self.writes > writes,
            "7: the nodes never stop writing the status",
        )?;
        let offer = &world.cluster.offers[0];
        let truth = with_census(world, offer, self.now, |census| {
            summary::of(&offer.upgrade, census, &self.stored)
        });
        broken_if(truth != self.stored, "7: the stored status stays false")?;
        let is_leading = |node: &&Candidate| !node.is_gone && !node.election.led().is_empty();
        let leading = self.nodes.iter().filter(is_leading).count();
        broken_if(
            self.stored.leader.is_some() && leading > 1,
            "7: two nodes watch the fleet",
        )
    }

    fn pass_time(&mut self, world: &World, time: Duration) -> Result<(), String> {
        self.now += time;
        for node in 0..self.nodes.len() {
            if !self.nodes[node].is_gone {
                self.observe(world, node);
                self.act(world, node)?;
            }
        }
        Ok(())
    }

    /// Returns the OSUpgrade as the apiserver holds it.
    fn object(&self, world: &World) -> UpgradeWithSummary {
        let upgrade = (*world.cluster.offers[0].upgrade).clone();
        UpgradeWithSummary {
            resource_version: (self.writes + upgrade.generation).to_string(),
            upgrade,
            summary: Some(self.stored.clone()),
        }
    }

    /// Tells a node's election what its agent and its watches have seen.
    fn observe(&mut self, world: &World, node: usize) {
        let (offer, object, is_lagging) = (
            &world.cluster.offers[0],
            self.object(world),
            self.random.bool(),
        );
        let Candidate { election, seen, .. } = &mut self.nodes[node];
        let mut observe = |observation| election.observe(observation, self.now);
        if !is_lagging && has_changed(&mut seen.2, self.writes + offer.upgrade.generation) {
            observe(Observation::Upgrades(vec![object]));
        }
        if world.bug == Some(Bug::NeverChecksTheLeader) {
            return;
        }
        if has_changed(&mut seen.0, fingerprint(&last_report(world, node, offer))) {
            observe(Observation::Reported(offer.upgrade.tag));
        }
        if has_changed(&mut seen.1, fingerprint(&world.cluster.locks)) {
            let locks = world.cluster.locks.iter();
            observe(Observation::Locked(
                locks.map(|it| Tag::of(&it.spec.upgrade_uid)).collect(),
            ));
        }
        if world.members[node].idle.is_some() {
            observe(Observation::Applies(Some(offer.upgrade.tag)));
        }
    }

    /// Takes one step of the thread that writes the status: it checks on the leader if that is due,
    /// and updates the status if this node leads.
    fn act(&mut self, world: &World, node: usize) -> Result<(), String> {
        let (object, election) = (self.object(world), &mut self.nodes[node].election);
        if election.is_check_due(self.now)
            && !election.begin_check(vec![object], self.now).is_empty()
        {
            self.review(world, node, false)?;
        }
        match self.nodes[node].election.led().is_empty() {
            true => Ok(()),
            false => self.review(world, node, true),
        }
    }

    /// Asks the node's election whether to write a new status, and stores that status unless the
    /// node's copy of the OSUpgrade is stale.
    fn review(&mut self, world: &World, node: usize, is_watched: bool) -> Result<(), String> {
        let (offer, current) = (&world.cluster.offers[0], self.object(world));
        let (tag, election) = (offer.upgrade.tag, &mut self.nodes[node].election);
        let wanted = with_census(world, offer, self.now, |census| {
            let is_blind = world.bug == Some(Bug::LeadsWithItsLock);
            let locks = if is_blind { &[] } else { census.locks };
            election.review(tag, &Census { locks, ..*census }, is_watched, self.now)
        });
        let Some(summary) = wanted else {
            return Ok(());
        };
        if election.object(tag) != Some(&current) {
            election.take_in(vec![current], true, self.now);
            return Ok(());
        }
        let is_down = world
            .cluster
            .locks_of(node)
            .any(|lock| lock.counts_as_down());
        let takes_lead = summary.leader.as_ref() == Some(&election.node);
        broken_if(
            is_down && takes_lead,
            "7: a node that may never come back takes the lead",
        )?;
        (self.stored, self.writes) = (summary, self.writes + 1);
        let object = self.object(world);
        self.nodes[node].election.note_written(object, self.now);
        Ok(())
    }
}

impl Candidate {
    fn new(world: &World, node: usize, random: fastrand::Rng) -> Self {
        let mut election = Election::new(true, random);
        election.node = world.cluster.nodes[node].name.clone();
        Self {
            election,
            is_gone: false,
            seen: (0, 0, 0),
        }
    }
}

/// Stores `now` in `seen`, and returns whether it differs from the previous value.
fn has_changed<T: PartialEq + Copy>(seen: &mut T, now: T) -> bool {
    std::mem::replace(seen, now) != now
}
