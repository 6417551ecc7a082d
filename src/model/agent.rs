//! Simulates each node's agent, U-Boot and kubeadm: it takes the actions that a node decides on.

use std::rc::Rc;
use std::time::Duration;

use super::bugs::{self, Bug};
use super::cluster::Image;
use super::common::{MOST_STEPS, fingerprint};
use super::pods::Workload;
use super::world::{Generations, Idle, ReportedStatus, World, boot_id, decide};
use super::{gates, promises};
use crate::cluster::{IMAGE_LABEL, ReportMode, WATCHING_LABEL};
use crate::fault::Reason;
use crate::image::Verified;
use crate::rollout::{Action, Call, Facts, Hooks, Outcome, Subject, watched};
use crate::status::progress;

fn generations(facts: &Facts) -> Option<Generations> {
    let all = facts.upgrades().ok()?.iter();
    Some(all.map(|one| (one.tag, one.generation)).collect())
}

/// Reboots the node, on request or after a power cut. If the next slot holds `Image::Dead`, that
/// image uses up its boots within this one call, and U-Boot falls back.
pub fn reboot(world: &mut World, node: usize) {
    let member = world.member(node);
    let next = member.board.next.unwrap();
    if member.image_in(next) == Some(Image::Dead) {
        (member.board.next, member.board.counting) = (Some(next.other()), false);
        promises::note_failure(world, node, next);
    }
    promises::note_reboot(world, node);
    let member = world.member(node);
    member.boots += 1;
    member.board.boot.running = member.board.next;
    member.board.boot.id = boot_id(member.boots);
    member.is_broken &= member.image_in(member.running()) == Some(Image::Brittle);
    member.pass.facts.refused = None;
    let runs_good_image = member.image_in(member.running()) == Some(Image::Good);
    if world.is_outage {
        world.member(node).is_dead = runs_good_image;
    }
    world.cluster.node_mut(node).is_ready = false;
    Rc::make_mut(&mut world.cluster.pods[node]).end_evicted();
    world.restart(node);
}

/// Shows an idle node the current state of all that it watches. If that gives the node something to
/// do, it stops being idle. Returns whether it has woken.
pub fn wake(world: &mut World, node: usize) -> bool {
    let Some(Idle(action, subjects, seen)) = world.members[node].idle.clone() else {
        return false;
    };
    let mut pass = world.members[node].pass.clone();
    for subject in &subjects {
        pass.facts.learn(world.read(node, subject).unwrap());
    }
    pass.facts.uptime = world.uptime(node);
    pass.observe(&action, Some(world.members[node].board.clone()), Vec::new());
    // A node whose pass has found a problem starts a new pass after a while, even if nothing has
    // changed.
    if pass.facts.findings.problem().is_some() {
        world.restart(node);
        return true;
    }
    let is_edited = seen.is_some() && seen != generations(&pass.facts);
    let is_due = is_edited
        || pass.facts.has_failed()
        || pass.facts.setbacks.has_given_up
        || !action.is_like(&decide(&pass));
    match &*action {
        _ if !is_due => {}
        Action::End(_) => world.restart(node),
        _ => {
            pass.finish(&action, Outcome::Cancelled);
            let member = world.member(node);
            (member.pass, member.idle) = (pass, None);
        }
    }
    is_due
}

/// Starts a new pass if a catalog has changed. A real node that is idle reads a catalog's URL again
/// within an hour.
pub fn reread_catalog(world: &mut World, node: usize) {
    let facts = &world.members[node].pass.facts;
    let mut fresh = facts.clone();
    for catalog in facts.remote_catalogs() {
        fresh.learn(world.cluster.read(node, &catalog.subject()).unwrap());
    }
    if fingerprint(&fresh) != fingerprint(facts) {
        world.restart(node);
    }
}

/// Makes up to `limit` reads, and takes the actions between them that no other node can observe.
/// The action that the reads lead to is taken in a later move, when they may be stale.
pub fn read(world: &mut World, node: usize, mut limit: usize) -> Result<(), String> {
    for _ in 0..MOST_STEPS {
        let Some(action) = world.pending(node).filter(|_| limit > 0) else {
            return Ok(());
        };
        match &*action {
            Action::Call(Call::Read(_)) | Action::TryCall(Call::Read(_)) => limit -= 1,
            // No other node can tell when these actions happen, so they need no move of their own.
            Action::Reread
            | Action::TryCall(Call::Publish(_))
            | Action::Announce(_)
            | Action::PullImages(..)
            | Action::Fail(_) => {}
            Action::TakeBaseline if world.cluster.version.is_none() => {}
            Action::Wait { .. } | Action::End(_) => {}
            _ => return Ok(()),
        }
        act(world, node, &action, None)?;
    }
    Err("7: a node reads for ever".into())
}

/// Takes one action, and checks the promises before and after it. If `instead` is given, the action
/// still takes effect, but the node sees that outcome in place of the true one.
pub fn act(
    world: &mut World,
    node: usize,
    action: &Rc<Action>,
    instead: Option<Outcome>,
) -> Result<(), String> {
    world.member(node).pass.begin(action);
    report(world, node, action);
    promises::check_action(world, node, action)?;
    if action.is_a_wait() {
        let member = world.member(node);
        let (subjects, seen) = (
            watched(&member.pass.facts, action),
            generations(&member.pass.facts),
        );
        member
            .pass
            .facts
            .forget(|fact| subjects.contains(&fact.subject()));
        member.pass.clear_counters();
        member.idle = Some(Idle(action.clone(), subjects, seen));
        return Ok(());
    }
    let outcome = take(world, node, action);
    if **action == Action::Reboot {
        reboot(world, node);
    } else {
        let (bug, remembered) = (world.bug, world.members[node].pass.facts.clone());
        let member = world.member(node);
        member.pass.finish(action, instead.unwrap_or(outcome));
        member.pass.facts.board = member.board.clone();
        member.pass.clear_counters();
        bugs::plant(bug, &mut member.pass, action, &remembered);
    }
    promises::check_state(world, Some((node, action)))
}

/// Applies the effects of `action` to the world, and returns its outcome.
fn take(world: &mut World, node: usize, action: &Action) -> Outcome {
    let member = world.members[node].clone();
    let running = member.image_in(member.running());
    match action {
        Action::Call(Call::Read(subject)) | Action::TryCall(Call::Read(subject)) => world
            .read(node, subject)
            .map_or(Outcome::Done, Outcome::Learnt),
        Action::Call(call) | Action::TryCall(call) => {
            let answer = world
                .cluster
                .call(node, call, member.pass.facts.node().ok());
            match call {
                Call::Uncordon => note_uncordon(world, node),
                Call::ReleaseLock(_) => note_release(world),
                _ => {}
            }
            answer.map_or(Outcome::Done, |fact| {
                Outcome::Learnt(world.as_read(node, fact))
            })
        }
        _ if world.is_overtaken(node, action) => Outcome::Cancelled,
        Action::Record(change) => {
            let (bug, board) = (world.bug, &mut world.member(node).board);
            change.apply(board).unwrap();
            bugs::as_recorded(bug, board);
            Outcome::Recorded(board.clone().into())
        }
        Action::Stage(target) | Action::Verify(target) => {
            // The node remembers no pod's UID beyond this action, so the UIDs can be reused.
            Rc::make_mut(&mut world.cluster.pods[node]).renumber();
            let image = Verified::assumed(target.path[0].checksum, 1);
            let board = &mut world.member(node).board;
            if let Action::Stage(_) = action {
                board.restage(target.slot, &target.request, &image).unwrap();
            }
            Outcome::Verified(Some(image))
        }
        Action::Evict(asked) => {
            let (cluster, is_all_or_none) = (
                &mut world.cluster,
                world.bug == Some(Bug::AsksEveryBudgetFirst),
            );
            let pods = Rc::make_mut(&mut cluster.pods[node]);
            let refusals = pods.evict(asked, cluster.is_budget_spent, is_all_or_none);
            cluster.were_pinned_evicted[node] |=
                cluster.workload == Workload::Pinned && pods.are_pinned_leaving();
            // Pinned pods always come back, so a refused round has to take time. Otherwise the
            // drain would never reach its timeout.
            let is_endless = cluster.workload == Workload::Pinned && !refusals.is_empty();
            if cluster.workload.is_movable() && refusals.len() < asked.len() {
                send_pod(world, node);
            }
            Outcome::Evicted {
                time: Duration::from_secs(150 * u64::from(is_endless)),
                refusals: bugs::as_refused(world.bug, refusals),
            }
        }
        // A wait for pods takes time only if the kubelet has nothing left to do. It then takes so
        // long that the drain times out.
        Action::AwaitPods { .. } => {
            let is_in_vain = !world.cluster.run_kubelet(node);
            Outcome::Slept(Duration::from_secs(3600 * u64::from(is_in_vain)))
        }
        Action::AwaitUpdatedNodes { pause, .. } => Outcome::Slept(*pause),
        Action::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot) if world.do_hooks_refuse => {
            Outcome::Failed(Reason::HookFailed.cause("no"))
        }
        Action::TakeBaseline if world.cluster.version.is_some() => {
            world.cluster.node_mut(node).baseline = Some(Box::default());
            Outcome::Learnt(world.cluster.read(node, &Subject::Node).unwrap())
        }
        Action::Preflight(_) | Action::Kubeadm(_)
            if world.is_kubeadm_broken || lacks_control_plane(world, node) =>
        {
            Outcome::Failed(Reason::KubeadmFailed.cause("no"))
        }
        Action::RunHooks(Hooks::PostConfirm) | Action::Kubeadm(_) => {
            if let Action::Kubeadm(Some(upgrade)) = action {
                world.cluster.upgrade(node, *upgrade);
            }
            world.member(node).is_broken = running == Some(Image::Brittle);
            Outcome::Done
        }
        Action::RunTrial | Action::FinalCheck | Action::Soak(_) => {
            world.report_kubelet(node);
            let outcome = gates::run(world, node, action, false);
            let is_faded = matches!(action, Action::Soak(_)) && running == Some(Image::Fading);
            world.member(node).is_broken |= is_faded;
            outcome
        }
        _ => Outcome::Done,
    }
}

/// Schedules the successor of a pod that `from` has evicted, if a node with a new image can take
/// it.
fn send_pod(world: &mut World, from: usize) {
    let can_take_it = |&node: &usize| {
        let me = &world.cluster.nodes[node];
        me.is_ready && !me.is_cordoned && me.labels.contains_key(IMAGE_LABEL)
    };
    if let Some(to) = (0..world.members.len()).find(can_take_it) {
        Rc::make_mut(&mut world.cluster.pods[to]).receive();
        let member = &world.members[to];
        let image = member.image_in(member.running());
        world.witness.nodes[from].has_sent_pod_in_vain = image.is_some_and(Image::fails_the_pods);
    }
}

/// Schedules pods on the node that has been `uncordoned`. It gets the database that `Dependent`
/// pods need, or the successors of the `Stateful` pods that another kubelet has refused.
fn note_uncordon(world: &mut World, uncordoned: usize) {
    for node in 0..world.members.len() {
        let has_refused = world.cluster.pods[node].0.iter().any(|pod| pod.is_refused);
        match world.cluster.workload {
            Workload::Dependent => world.start_received_pod(node),
            Workload::Stateful if has_refused => {
                world.cluster.pods[node] = Rc::default();
                world.cluster.start_pods(uncordoned);
            }
            _ => {}
        }
    }
}

/// The model uses a lock's UID again, which an apiserver does not. So this spoils the label of a
/// canary that has stopped, or that label would fit the next lock too.
fn note_release(world: &mut World) {
    for node in 0..world.members.len() {
        if world.members[node].is_stopped {
            let labels = &mut world.cluster.node_mut(node).labels;
            labels.insert(WATCHING_LABEL.into(), "stale".into());
        }
    }
}

/// Whether kubeadm refuses to upgrade this control plane, because an outage has taken another down.
fn lacks_control_plane(world: &World, node: usize) -> bool {
    let nodes = &world.cluster.nodes;
    world.is_outage
        && nodes[node].is_control_plane()
        && nodes.iter().any(|it| it.is_control_plane() && !it.is_ready)
}

/// Stores the statuses that the node reports as it begins `action`, in place of progress objects.
fn report(world: &mut World, node: usize, action: &Action) {
    let member = world.member(node);
    // The checks need only the statuses of these actions, and computing the others would be slow.
    let is_lasting = matches!(
        action,
        Action::Wait { .. } | Action::End(_) | Action::Stage(_)
    );
    let Some(status) = is_lasting
        .then(|| progress::of(&member.pass.facts, action))
        .flatten()
    else {
        return;
    };
    for report in progress::reports(&member.pass, action, status) {
        let at = member
            .statuses
            .partition_point(|reported| reported.upgrade < report.upgrade);
        let old = member
            .statuses
            .get(at)
            .filter(|reported| reported.upgrade == report.upgrade);
        let is_written = match old {
            Some(old) => !old.phase.is_final() || report.replaces_final_status(old.generation),
            None => !matches!(report.mode, ReportMode::IfBegun(_)),
        };
        let path = report
            .status
            .planned
            .as_ref()
            .and_then(|plan| plan.planned_path.as_ref());
        let next = path.and_then(|path| path.first().cloned());
        let (generation, target) = match report.status.planned {
            Some(plan) => (Some(plan.source_generation), plan.target_version),
            None => old.map_or((None, None), |old| (old.generation, old.target.clone())),
        };
        let is_halted = report.status.reason == Some(Reason::RolloutHalted);
        let reported = ReportedStatus {
            upgrade: report.upgrade,
            generation,
            phase: report.status.phase,
            reason: report.status.reason,
            target,
            next,
            current: report.status.current_version.filter(|_| is_halted),
        };
        if is_written {
            member
                .statuses
                .splice(at..at + usize::from(old.is_some()), [reported]);
        }
    }
}
