//! Checks the seventh promise: once faults stop, the nodes become idle and every status is true.

use std::collections::HashSet;

use super::cluster::{Image, Offer};
use super::common::{MOST_STEPS, broken_if, fingerprint};
use super::promises::{has_live_lock, is_by_cluster, is_held, works};
use super::world::World;
use super::{agent, moves, summary};
use crate::boot::SlotState;
use crate::cluster::{DOUBTED_LABEL, IMAGE_LABEL, Lock, Node, ProgressPhase, VERSION_LABEL};
use crate::fault::Reason;

/// A node that reboots more often than this after the last fault is in a reboot loop.
const MOST_BOOTS: u8 = 6;

/// Ends every fault, runs the nodes until all are idle, and checks the state that they end in.
///
/// `settled` holds the hashes of the states that are known to end well. This function adds to it,
/// and returns early if it reaches one of them.
pub fn settle(mut world: World, settled: &mut HashSet<u64>) -> Result<World, String> {
    world.is_kubeadm_broken = false;
    (world.faults_left, world.in_stride) = (0, None);
    if world.cluster.offers.first().is_some_and(Offer::has_typo) {
        moves::apply_edit(&mut world, moves::Edit::Typo);
    }
    let nodes = 0..world.members.len();
    let boots: Vec<_> = world.members.iter().map(|member| member.boots).collect();
    for node in nodes.clone() {
        if world.members[node].is_stopped {
            world.member(node).is_stopped = false;
        }
        if world.members[node].is_dead && !world.is_outage {
            world.member(node).is_dead = false;
            world.report_kubelet(node);
        }
    }
    let (mut visited, mut last_idle) = (Vec::new(), None);
    for _ in 0..MOST_STEPS {
        if !(world.is_outage && world.members.iter().any(|member| member.is_dead)) {
            (
                world.do_hooks_refuse,
                world.cluster.is_budget_spent,
                world.cluster.request,
            ) = (false, false, None);
        }
        let here = fingerprint(&world);
        visited.push(here);
        match nodes
            .clone()
            .find(|&node| world.members[node].idle.is_none())
        {
            _ if settled.contains(&here) => {
                settled.extend(visited);
                return Ok(world);
            }
            Some(node) => _ = moves::step(&mut world, node, usize::MAX)?,
            None if last_idle.replace(here) == Some(here) => {
                check_idle(&world)?;
                summary::check_idle(&world)?;
                settled.insert(here);
            }
            None => {
                for node in nodes.clone() {
                    world.report_kubelet(node);
                    world.start_received_pod(node);
                    agent::reread_catalog(&mut world, node);
                    agent::wake(&mut world, node);
                }
            }
        }
        if nodes
            .clone()
            .any(|node| world.members[node].boots > boots[node] + MOST_BOOTS)
        {
            return Err("7: a node reboots again and again".into());
        }
    }
    Err("7: the nodes never become idle".into())
}

/// Whether the node runs an image that a rollout has given it, and that it has halted itself.
fn has_condemned(world: &World, node: usize) -> bool {
    let member = &world.members[node];
    let running = member
        .image_in(member.running())
        .map(|image| image.digest().to_string());
    let mut locks = world.cluster.locks_of(node);
    is_by_cluster(&member.board)
        && locks.any(|lock| lock.spec.failed && running.as_ref() == Some(&lock.spec.checksum))
}

/// Checks an idle node whose image has failed. It has to have halted the image if others have yet
/// to go, and to have left it if it can.
fn check_failed_image(world: &World, node: usize) -> Result<(), String> {
    let (member, me) = (&world.members[node], &world.cluster.nodes[node]);
    let has_room = !world
        .cluster
        .locks
        .iter()
        .any(|lock| is_held(&lock) && lock.spec.node_name != me.name);
    let can_go_back = world.cluster.version.is_none()
        && !member.board.hold
        && member.board.state_of(member.running().other()) == Some(SlotState::Good);
    // A hold may have stopped the node on its way to a corrected image.
    let is_held_midway = member.board.hold && has_live_lock(world, node);
    broken_if(
        has_condemned(world, node)
            && !is_held_midway
            && has_room
            && (can_go_back || !me.is_cordoned),
        "6: a node stays on an image that it has condemned, or serves from it",
    )
}

/// Checks a fleet in which no fault is left and no node has anything to do. Each node has to have
/// released what it held, and its labels and statuses have to be true. A node that cannot finish
/// its update is exempt.
fn check_idle(world: &World) -> Result<(), String> {
    let is_stuck = |node: usize| {
        let member = &world.members[node];
        !works(world, node)
            || has_condemned(world, node)
            || member.board.hold && member.board.is_down_for_update()
    };
    broken_if(
        world.members.iter().any(|member| member.is_dead),
        "9: a node stays dead on a bad image",
    )?;
    (0..world.members.len()).try_for_each(|node| check_failed_image(world, node))?;
    let is_halted = world.cluster.locks.iter().any(|lock| lock.spec.failed)
        || (0..world.members.len()).any(is_stuck);
    for (node, member) in
        world.members.iter().enumerate().filter(|&(node, member)| {
            !(is_stuck(node) || is_halted && member.board.is_kubeadm_due())
        })
    {
        let (me, offer) = (&world.cluster.nodes[node], world.cluster.offer_for(node));
        let wakes_again = !member.pass.facts.has_failed()
            && member.pass.facts.findings.problem().is_none()
            && agent::wake(&mut world.clone(), node);
        broken_if(wakes_again, "7: a node makes one pass after another")?;
        let is_asked = |lock: &Lock| {
            world
                .cluster
                .offers
                .iter()
                .any(|offer| offer.image.digest().to_string() == lock.spec.checksum)
        };
        let is_left = me.has_cordon_mark
            || me.baseline.is_some()
            || me.labels.contains_key(DOUBTED_LABEL)
            || world
                .cluster
                .locks_of(node)
                .any(|lock| is_held(&lock) || !is_asked(lock));
        broken_if(is_left, "7: a cordon, a lock or a baseline is left")?;

        let (running, version) = (
            member.image_in(member.running()),
            member.board.running_version().unwrap(),
        );
        let is_true = |key, value: Option<String>| me.labels.get(key) == value.as_ref();
        let has_failed_soak = world.cluster.locks_of(node).any(|lock| {
            let is_running =
                running.is_none_or(|image| image.digest().to_string() == lock.spec.checksum);
            is_running
                && world
                    .cluster
                    .offers
                    .iter()
                    .any(|offer| offer.upgrade.soak.is_enabled())
        });
        let completed = running.map(|image| Node::image_label(image.digest()));
        broken_if(
            !(is_true(IMAGE_LABEL, completed) || has_failed_soak && is_true(IMAGE_LABEL, None)),
            "7: the image's label is false",
        )?;
        for other in &world.cluster.offers {
            let status = member
                .statuses
                .iter()
                .find(|reported| reported.upgrade == other.upgrade.tag);
            let status = status.map(|reported| (reported.phase, reported.reason));
            if offer.is_none_or(|offer| offer.upgrade != other.upgrade) {
                broken_if(
                    status.is_some_and(|(phase, _)| !phase.is_final()),
                    "7: a status has no end",
                )?;
                continue;
            }
            let has_arrived = running
                .map_or(other.image.version() == version.to_string(), |image| {
                    image == other.image
                });
            let (cluster, kubernetes) = (&world.cluster, version.kubernetes());
            let is_ahead = cluster.version.is_some() && cluster.version < kubernetes;
            let is_cluster_upgraded =
                cluster.version.is_none() || cluster.version >= other.image.version().parse().ok();
            let is_true = match status {
                Some((ProgressPhase::Completed, _)) => {
                    has_arrived && !is_ahead && is_true(VERSION_LABEL, Some(version.to_string()))
                }
                Some((_, Some(Reason::Held))) => member.board.hold,
                Some((_, Some(Reason::Paused))) => other.upgrade.spec.as_ref().unwrap().paused,
                Some((_, Some(Reason::AlreadyNewer))) => {
                    running == Some(Image::Custom) || cluster.control_planes[node] > kubernetes
                }
                // Only a worker may end up waiting for the cluster's version. A control plane could
                // upgrade the cluster itself, so it needs another reason.
                Some((_, Some(Reason::VersionSkew))) if is_ahead || !is_cluster_upgraded => {
                    !me.is_control_plane()
                }
                Some((_, Some(Reason::Superseded))) => world.cluster.offers.len() > 1,
                Some((_, Some(Reason::RolledBack))) => {
                    member.board.state_of(member.running().other()) == Some(SlotState::Bad)
                }
                Some((_, Some(Reason::SoakFailed))) => {
                    has_failed_soak
                        || member.board.state_of(member.running().other()) == Some(SlotState::Bad)
                }
                Some((ProgressPhase::Pending, Some(reason))) => reason.is_waiting() && is_halted,
                _ => false,
            };
            broken_if(!is_true, &format!("7: {} ends up as {status:?}", me.name))?;
        }
    }
    Ok(())
}
