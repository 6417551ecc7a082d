//! Checks the promises of docs/how-it-works.md against what is true, and not against what a node
//! believes.
//!
//! No node can know what has happened since its last read. So an action breaks a promise only if an
//! objection to it has held all the time since the node's previous action.
//!
//! The text of each broken promise begins with that promise's number. The `note_` functions record
//! events in the witness.

use super::bugs::Bug;
use super::cluster::{Image, Offer};
use super::common::broken_if;
use super::witness::{Failure, HALTED, NOT_EMPTY, Objections, PAUSED, UNWANTED, WAS_READY};
use super::world::World;
use super::{site, summary};
use crate::boot::{self, Requester, SlotState, State, Why};
use crate::cluster::{DOUBTED_LABEL, IMAGE_LABEL, Lock, Node, ProgressPhase};
use crate::release::Tag;
use crate::rollout::reverting::is_reverting;
use crate::rollout::{Action, Call, Change, Ending, Hooks};
use crate::slot::Slot;

/// Returns the tags of the OSUpgrade and of its `retryNonce`. If either changes, a failed image may
/// be tried again.
fn attempt(offer: &Offer) -> (Tag, Tag) {
    (
        offer.upgrade.tag,
        offer.upgrade.spec.as_ref().unwrap().nonce(),
    )
}

/// Whether the lock stands for a node's turn. A failed lock does so only while its holder is still
/// out of service.
pub fn is_held(lock: &&Lock) -> bool {
    !lock.spec.failed || lock.is_still_down
}

/// Whether the running image was installed for an OSUpgrade in the cluster.
pub fn is_by_cluster(board: &State) -> bool {
    board
        .running_record()
        .is_some_and(|record| record.by == Some(Requester::Cluster))
}

/// Records that the image in `slot` has failed, or that a person has rolled it back. That counts
/// only if the node was Ready before it tried the image, or had completed the image.
pub fn note_failure(world: &mut World, node: usize, slot: Slot) {
    let (image, history) = (
        world.members[node].image_in(slot),
        &world.witness.nodes[node],
    );
    let has_completed = image.is_some_and(|image| {
        world.cluster.nodes[node].labels.get(IMAGE_LABEL)
            == Some(&Node::image_label(image.digest()))
    });
    let attempt = match (history.armed, world.cluster.offer_for(node)) {
        (Some((armed, attempt, was_ready)), _) if history.is_down && Some(armed) == image => {
            Some(attempt).filter(|_| was_ready == Some(true))
        }
        (_, Some(offer)) if has_completed => Some(attempt(offer)),
        _ => None,
    };
    let is_noted = |old: &Failure| (old.node, Some(old.image)) == (node, image);
    if let Some((image, attempt)) = image.zip(attempt)
        && !world.witness.failures.iter().any(is_noted)
    {
        world.witness.failures.push(Failure {
            node,
            image,
            attempt,
            is_known: false,
        });
    }
}

/// Forgets the node's unreported failures, unless it is in the middle of an update. Only the Node's
/// label and the slot record show a rollback from a completed image, so the node cannot report one
/// after either is lost.
pub fn note_evidence_lost(world: &mut World, node: usize) {
    if !world.witness.nodes[node].is_down {
        world
            .witness
            .failures
            .retain(|failure| failure.is_known || failure.node != node);
    }
}

/// Forgets an unreported failure of the image in `slot`, because a person has gone back to that
/// image.
pub fn note_return(world: &mut World, node: usize, slot: Slot) {
    let image = world.members[node].image_in(slot);
    let failures = &mut world.witness.failures;
    failures
        .retain(|failure| failure.is_known || (failure.node, Some(failure.image)) != (node, image));
}

/// Records a failure if the node is soaking an image, and is about to reboot into that same image.
pub fn note_reboot(world: &mut World, node: usize) {
    let member = world.members[node].clone();
    let is_soaking = |lock: &Lock| lock.soak.is_some() && !lock.spec.failed;
    if member.board.next == member.board.boot.running
        && world.cluster.locks_of(node).any(is_soaking)
    {
        note_failure(world, node, member.running());
    }
}

/// Records that the node has been changed. In the middle of an update for the cluster, it then
/// needs a final check.
pub fn note_change(world: &mut World, node: usize) {
    let history = &mut world.witness.nodes[node];
    history.is_unchecked = history.is_down && is_by_cluster(&world.members[node].board);
}

/// Returns what speaks against taking the node down at this moment.
fn objections(world: &World, node: usize) -> Objections {
    let (cluster, member, me) = (
        &world.cluster,
        &world.members[node],
        &world.cluster.nodes[node],
    );
    let (offer, staged) = (
        cluster.offer_for(node),
        member.image_in(member.running().other()),
    );
    let set = |is_so: &dyn Fn(usize) -> bool| {
        (0..cluster.nodes.len())
            .filter(|&other| other != node && is_so(other))
            .map(|other| 1 << other)
            .sum()
    };
    let is_wanted = |offer: &Offer| {
        Some(offer.image) == staged
            && !offer.has_typo()
            && !offer.upgrade.spec.as_ref().unwrap().paused
    };
    let is_first = staged.is_some_and(|image| !world.witness.completed.contains(&image));
    let is_halted = world
        .witness
        .failures
        .iter()
        .any(|f| Some(f.image) == staged && (f.is_known || is_first));
    let is_empty = me.is_cordoned && cluster.is_empty(node);
    let flags = [
        (WAS_READY, me.is_ready),
        (
            PAUSED,
            offer.is_none_or(|offer| offer.upgrade.spec.as_ref().unwrap().paused),
        ),
        (UNWANTED, !offer.is_some_and(is_wanted)),
        (HALTED, is_halted),
        (NOT_EMPTY, me.is_ready && !is_empty),
    ];
    Objections {
        not_ready: set(&|other| {
            let other = &cluster.nodes[other];
            let is_selected = offer.is_some_and(|offer| {
                offer
                    .upgrade
                    .selector
                    .as_ref()
                    .unwrap()
                    .matches(&other.labels)
            });
            let is_peer = me.is_control_plane() && other.is_control_plane();
            !other.is_ready
                && (is_peer || is_selected && (!other.is_cordoned || other.is_control_plane()))
        }),
        holders: set(&|other| cluster.locks_of(other).any(|lock| is_held(&lock))),
        others: flags
            .iter()
            .filter(|(_, is_so)| *is_so)
            .map(|(flag, _)| flag)
            .sum(),
    }
}

pub fn has_live_lock(world: &World, node: usize) -> bool {
    world.cluster.locks_of(node).any(|lock| !lock.spec.failed)
}

/// Whether the node's gates would pass.
pub fn works(world: &World, node: usize) -> bool {
    !world.members[node].is_dead && !world.do_hooks_fail(node)
}

/// Checks the first promise for a node that is about to go down, given the `lasting` objections.
/// The node needs a lock, and a control plane needs the other control planes to be Ready. Unless
/// the node is down already, fewer than `maxUnavailable` others may be down.
fn check_room(world: &World, node: usize, lasting: Objections) -> Result<(), String> {
    let down = (lasting.not_ready | lasting.holders).count_ones() as usize;
    let is_up = lasting.others & WAS_READY != 0
        && !world.witness.nodes[node].is_down
        && !world.members[node].board.is_kubeadm_due()
        && works(world, node);
    let lacks_peer = |other: usize| {
        lasting.not_ready & 1 << other != 0 && world.cluster.nodes[other].is_control_plane()
    };
    // A control plane that is down itself may go back, even while the others are down too.
    let goes_back = world
        .cluster
        .offer_for(node)
        .is_some_and(|offer| offer.image == Image::Old);
    let lacks_quorum = world.cluster.nodes[node].is_control_plane()
        && (is_up || !goes_back)
        && (0..world.members.len()).any(lacks_peer);
    broken_if(
        !has_live_lock(world, node)
            || lacks_quorum
            || is_up && down >= world.witness.max_unavailable,
        "1: a node goes down with no room",
    )
}

/// Checks that the node may take `action`, and records it in the witness. This is called just
/// before the action takes effect.
pub fn check_action(world: &mut World, node: usize, action: &Action) -> Result<(), String> {
    let (history, member) = (
        world.witness.nodes[node].clone(),
        world.members[node].clone(),
    );
    let is_current = !world.is_overtaken(node, action);
    let running = member.image_in(member.running());
    let is_soak_pending = history.is_soak_pending
        && is_current
        && is_by_cluster(&member.board)
        && history.armed.map(|armed| armed.0) == running;
    let claims_image =
        |&(key, ref value): &(&str, Option<_>)| key == IMAGE_LABEL && value.is_some();
    let is_done = match action {
        Action::Call(Call::Label(changes)) => changes.iter().any(claims_image),
        Action::Call(Call::ReleaseLock(lock)) => !lock.spec.failed && lock.name != "control-plane",
        action => matches!(
            action,
            Action::End(Ending::Fine(ProgressPhase::Completed, ..))
        ),
    };
    broken_if(
        is_soak_pending && is_done,
        "6: an image is completed with no soak",
    )?;
    site::check_action(world, node, action, is_current)?;
    match action {
        // The node begins a soak. From here on a failure of its image counts, under the nonce in
        // this lock.
        Action::Call(Call::StoreLock(lock)) | Action::TryCall(Call::StoreLock(lock))
            if lock.soak.is_some() && !lock.spec.failed =>
        {
            let attempt = (Tag::of(&lock.spec.upgrade_uid), lock.nonce.unwrap());
            let history = &mut world.witness.nodes[node];
            history.armed = running.map(|image| (image, attempt, Some(true)));
            history.is_down = true;
        }
        Action::Soak(_) if is_current => {
            let is_serving =
                !world.cluster.nodes[node].has_cordon_mark && has_live_lock(world, node);
            broken_if(!is_serving, "6: a node soaks cordoned, or with no lock")?;
            match works(world, node) && running != Some(Image::Fading) {
                true => {
                    let witness = &mut world.witness;
                    witness.nodes[node].is_soak_pending = false;
                    witness
                        .soaked
                        .extend(running.filter(|image| !witness.soaked.contains(image)));
                }
                false if !member.is_dead => note_failure(world, node, member.running()),
                false => {}
            }
        }
        Action::Call(Call::StoreLock(lock)) if !lock.spec.failed && !has_live_lock(world, node) => {
            let is_ready = world.cluster.nodes[node].is_ready;
            let is_known = member.pass.facts.node().unwrap().is_ready == is_ready;
            world.witness.nodes[node].was_ready_at_lock = is_known.then_some(is_ready);
            let mut others = world.members.iter().zip(&world.cluster.nodes);
            world.witness.nodes[node].was_doubted_at_lock = others
                .any(|(member, me)| member.is_broken && me.labels.contains_key(DOUBTED_LABEL));
        }
        // A node that leaves a condemned image needs no new one, and `check_state` counts its turn.
        Action::Call(Call::Cordon) | Action::Evict(_) if is_reverting(&member.pass.facts) => {}
        Action::Call(Call::Cordon) => check_room(world, node, history.since_lock)?,
        Action::Evict(_) => {
            broken_if(
                member.pass.facts.findings.verified.is_none(),
                "5: pods are evicted for an image that is not verified",
            )?;
            broken_if(
                history.is_refused,
                "5: pods are evicted again, though the hooks refuse",
            )?;
        }
        Action::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot) if is_current => {
            world.witness.nodes[node].is_refused =
                world.do_hooks_refuse && member.pass.facts.findings.verified.is_some();
        }
        Action::Record(Change::Arm(target, _)) if is_current => {
            let (lasting, image) = (
                history.since_step,
                Image::of(target.path[0].checksum).unwrap(),
            );
            check_room(world, node, lasting)?;
            broken_if(lasting.others & HALTED != 0, "3: a halted image is armed")?;
            broken_if(
                lasting.others & UNWANTED != 0,
                "4: an image that is not wanted is armed",
            )?;
            broken_if(
                lasting.others & NOT_EMPTY != 0,
                "5: a node that is not empty is armed",
            )?;
            let was_ready = history.was_ready_at_lock;
            let attempt = target.request.upgrade.zip(target.request.nonce).unwrap();
            let history = &mut world.witness.nodes[node];
            (history.armed, history.is_down) = (Some((image, attempt, was_ready)), true);
            (history.is_soak_pending, history.has_run_kubeadm) = (image != Image::Old, false);
        }
        Action::Record(Change::Confirm) if is_current => broken_if(
            running.is_some_and(Image::fails_its_gates),
            "6: an image that does not work is confirmed",
        )?,
        Action::Record(Change::FailTrial(failure)) if is_current => {
            let is_good = matches!(
                running,
                None | Some(Image::Good | Image::Old | Image::Custom)
            );
            broken_if(
                is_good && matches!(failure.why, Why::Hook(_)),
                "7: an image that was only slow to start is rolled back",
            )?;
            note_failure(world, node, member.running())
        }
        Action::Record(Change::ScheduleKubeadm(_)) if is_current => {
            check_room(world, node, history.since_step)?;
            broken_if(
                history.since_step.others & PAUSED != 0,
                "4: kubeadm is begun in a pause",
            )?;
        }
        Action::Kubeadm(_) => {
            let has_lock = world
                .cluster
                .locks_of(node)
                .any(|lock| lock.name == "control-plane");
            broken_if(
                world.cluster.nodes[node].is_control_plane() && !has_lock,
                "1: kubeadm runs on a control plane without its lock",
            )?;
            let is_turn = |lock: &Lock| is_held(&lock) && lock.name != "control-plane";
            broken_if(
                !world.cluster.locks_of(node).any(is_turn),
                "1: kubeadm runs on a node that has no turn",
            )?;
            world.witness.nodes[node].has_run_kubeadm = true;
            note_change(world, node)
        }
        Action::RunHooks(Hooks::PostConfirm) => note_change(world, node),
        Action::FinalCheck if is_current && world.bug != Some(Bug::SkipsTheFinalCheck) => {
            match works(world, node) {
                true => world.witness.nodes[node].is_unchecked = false,
                // A kubelet that is down does not count as a failure of the image: a crash may lose
                // this verdict, and the next check may pass.
                false if !member.is_dead => note_failure(world, node, member.running()),
                false => {}
            }
        }
        Action::Call(Call::StoreLock(lock)) | Action::TryCall(Call::StoreLock(lock))
            if lock.spec.failed =>
        {
            let was_down = history.armed.is_some_and(|(image, _, was_ready)| {
                was_ready == Some(false)
                    && history.is_down
                    && image.digest().to_string() == lock.spec.checksum
            });
            let is_new = world
                .cluster
                .locks
                .iter()
                .any(|old| old.uid == lock.uid && !old.spec.failed);
            broken_if(
                was_down && is_new,
                "2: a node that was down already halts the others",
            )?;
        }
        Action::Call(Call::ReleaseLock(lock))
            if !lock.spec.failed && is_current && !is_reverting(&member.pass.facts) =>
        {
            broken_if(
                history.is_unchecked && is_by_cluster(&member.board),
                "6: a lock is freed with no fresh evidence",
            )?;
        }
        Action::End(Ending::Fine(ProgressPhase::Completed, ..)) if is_current => {
            broken_if(
                history.is_unchecked && is_by_cluster(&member.board),
                "6: Completed, with no fresh evidence",
            )?;
            broken_if(
                member.board.is_kubeadm_pending(),
                "6: Completed, with kubeadm still to run",
            )?;
            let (version, cluster) = (
                member.board.running_version().and_then(|v| v.kubernetes()),
                &world.cluster,
            );
            broken_if(
                cluster.control_planes[node].is_some_and(|runs| Some(runs) != version),
                "6: Completed, for a version that the control plane does not run",
            )?;
        }
        _ => {}
    }
    if let Action::End(_) | Action::Wait { .. } = action
        && is_current
        && !member.pass.facts.setbacks.has_given_up
        && !member.pass.facts.has_failed()
    {
        let own = world
            .witness
            .failures
            .iter_mut()
            .filter(|failure| failure.node == node);
        own.for_each(|failure| failure.is_known = true);
    }
    Ok(())
}

/// Brings the witness up to date, and checks the promises that have to hold in every state. This is
/// called after every action and every move. `after` holds the node and the action that it has just
/// taken, if there is one.
pub fn check_state(world: &mut World, after: Option<(usize, &Action)>) -> Result<(), String> {
    let offers = &world.cluster.offers;
    let is_asked = |f: &Failure| {
        offers
            .iter()
            .any(|offer| (offer.image, attempt(offer)) == (f.image, f.attempt))
    };
    world.witness.failures.retain(is_asked);
    for node in 0..world.members.len() {
        let (member, me) = (
            world.members[node].clone(),
            world.cluster.nodes[node].clone(),
        );
        let has_lock = world.cluster.locks_of(node).any(|lock| is_held(&lock));
        let now = if has_lock {
            objections(world, node)
        } else {
            Objections::default()
        };
        let history = &mut world.witness.nodes[node];
        for lasting in [&mut history.since_lock, &mut history.since_step] {
            lasting.not_ready &= now.not_ready;
            lasting.holders &= now.holders;
            lasting.others &= now.others;
        }
        match after
            .filter(|(actor, _)| *actor == node)
            .map(|(_, action)| action)
        {
            None
            | Some(
                Action::Call(Call::Read(_))
                | Action::TryCall(Call::Read(_) | Call::Publish(_))
                | Action::Reread,
            ) => {}
            Some(Action::Call(Call::StoreLock(_))) => {
                (history.since_lock, history.since_step) = (now, now)
            }
            Some(_) => history.since_step = now,
        }
        history.is_down &= has_lock
            || me.has_cordon_mark
            || boot::required_step(&member.board).is_some()
            || member.board.is_kubeadm_due();
        history
            .was_ready_at_lock
            .take_if(|was_ready| !has_lock || !*was_ready && me.is_ready);
        let asks_soak = |offer: &Offer| {
            let is_from_offer =
                |(image, (tag, _), _)| (image, tag) == (offer.image, offer.upgrade.tag);
            offer.upgrade.soak.is_enabled() && history.armed.is_some_and(is_from_offer)
        };
        history.is_soak_pending &= world.cluster.offers.iter().any(asks_soak);
        history.is_refused &= member.pass.facts.refused.is_some() && after.is_some();
        history.is_unchecked &= is_by_cluster(&member.board)
            && member.board.state_of(member.running()) == Some(SlotState::Good);
        if let Some(image) = member.image_in(member.running())
            && !world.witness.completed.contains(&image)
            && me.labels.get(IMAGE_LABEL) == Some(&Node::image_label(image.digest()))
        {
            world.witness.completed.push(image);
        }
    }

    summary::check_ready(world)?;
    let (witness, nodes) = (&world.witness, &world.cluster.nodes);
    let is_away = |&node: &usize| {
        let board = &world.members[node].board;
        nodes[node].has_cordon_mark
            || witness.nodes[node].is_down
                && board.is_down_for_update()
                && world.cluster.locks_of(node).count() > 0
    };
    let away: Vec<_> = (0..nodes.len()).filter(is_away).collect();
    broken_if(
        away.len() > world.witness.max_unavailable,
        "1: too many nodes are down",
    )?;
    let unproven_image = |&node: &usize| {
        let (image, ..) = witness.nodes[node]
            .armed
            .filter(|_| witness.nodes[node].is_down)?;
        let is_open = world.cluster.locks_of(node).any(|lock| {
            !lock.spec.failed
                && lock.name.starts_with("reboot")
                && lock.spec.checksum == image.digest().to_string()
        });
        let proven = if witness.nodes[node].is_soak_pending {
            &witness.soaked
        } else {
            &witness.completed
        };
        (is_open && !proven.contains(&image)).then_some(image)
    };
    let tried: Vec<_> = away.iter().filter_map(unproven_image).collect();
    let is_twice = |(index, image)| tried[..index].contains(image);
    broken_if(
        tried.iter().enumerate().any(is_twice),
        "3: two nodes try an image that none has completed",
    )
}
