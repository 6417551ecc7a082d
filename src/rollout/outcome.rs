//! What an action teaches, and which facts it makes stale. The order of the
//! reads follows from this: whatever is forgotten is read again before it counts.

use std::collections::BTreeMap;
use std::time::Duration;

use super::facts::Memory;
use super::{Action, Call, Change, Fact, Facts, Hooks, Rest, Subject, come_up, go_down, holdings};
use crate::boot::{self, Requester, Situation, State, Why};
use crate::cluster::ProgressPhase;
use crate::fault::{Cause, Reason};
use crate::image::Verified;

pub enum Outcome {
    Done,
    /// It was cut short, since another action had become the right one.
    Cancelled,
    /// A call failed, and will be made again if it is still needed.
    Unknown,
    Failed(Cause),
    Learnt(Fact),
    /// `None` if the slot no longer holds the image.
    Verified(Option<Verified>),
    Recorded(Box<State>),
    /// How long the requests took, and why each refused pod was refused, by its UID.
    Evicted(Duration, BTreeMap<String, String>),
    Slept(Duration),
    /// There were no hooks to run.
    NoHooks,
    Judged(Result<(), (Why, String)>),
}

/// Called before `action` is taken.
pub fn begin(facts: &mut Facts, action: &Action) {
    if let Some(held) = holdings::held(facts) {
        facts.memory.held = held;
    }
    let memory = &mut facts.memory;
    match action {
        Action::Call(Call::Read(_)) | Action::TryCall(Call::Read(_) | Call::Publish(_)) => {}
        Action::Record(Change::Arm(..) | Change::ScheduleKubeadm(_)) => {}
        _ => memory.is_rechecked = false,
    }
    // Once the board has no business of its own, the apiserver gets its full time again.
    memory.has_given_up &= memory.failure.is_some() || boot::due(&facts.board).is_some();
    match action {
        Action::Call(Call::StoreLock(_) | Call::Cordon) => memory.may_hold = true,
        // What has lain waiting is read again, and `install` may want the slot.
        Action::Wait { .. } | Action::Stage(_) | Action::Verify(_) | Action::Rest(_) => {
            memory.verified = None;
            memory.drain = Default::default();
            memory.has_baseline = false;
            memory.have_hooks_passed &= matches!(action, Action::Rest(_));
        }
        _ => {}
    }
}

pub fn finish(facts: &mut Facts, action: &Action, outcome: Outcome) {
    if let Some((what, _)) = action.repetition()
        && !matches!(outcome, Outcome::Cancelled | Outcome::Unknown)
    {
        *facts.memory.repeats.entry(what).or_default() += 1;
    }
    let memory = &mut facts.memory;
    match (action, outcome) {
        (_, Outcome::Failed(cause)) => fail(facts, action, cause),
        (Action::Fail(cause), _) => fail(facts, action, cause.clone()),
        (Action::Call(call) | Action::TryCall(call), outcome) => called(facts, call, outcome),
        (Action::Wait { .. }, Outcome::Cancelled) => {
            memory.repeats.clear();
            facts.forget(|fact| {
                matches!(
                    fact,
                    Fact::Catalog(..) | Fact::Pods(_) | Fact::KubeadmConfig(_)
                )
            });
        }
        // It has waited so long that it starts afresh.
        (Action::Wait { .. }, _) => {
            *memory = Memory {
                pulled: memory.pulled,
                ..Memory::default()
            };
            facts.forget(|_| true);
        }
        // A file may have been seen while it was being saved.
        (_, Outcome::Cancelled) => facts.forget(|fact| matches!(fact, Fact::Upgrades(_))),
        (Action::Record(change), Outcome::Recorded(after)) => recorded(facts, change, *after),
        (Action::Stage(_) | Action::Verify(_), Outcome::Verified(image)) => {
            memory.verified = image;
            facts.forget(|_| true);
        }
        (Action::PullImages(version, _), _) => memory.pulled = Some(*version),
        (Action::Preflight(_), _) => {
            memory.is_preflighted = true;
            facts.forget(|_| true);
        }
        (Action::TakeBaseline, outcome) => {
            memory.has_baseline = true;
            if let Outcome::Learnt(node) = outcome {
                facts.learn(node);
            }
        }
        (Action::Evict(pods), Outcome::Evicted(time, refusals)) => {
            memory.drain.note_evictions(pods, time, refusals);
            facts.forget(|fact| matches!(fact, Fact::Pods(_)));
        }
        (Action::AwaitPods(_), Outcome::Slept(time)) => {
            memory.drain.note_pause(time);
            // A pause has to end a drain even if the watch has silently died.
            facts.forget(|fact| {
                use Fact::{Node, Pods, Upgrades, Volume};
                matches!(fact, Pods(_) | Volume(..) | Node(_) | Upgrades(_))
            });
        }
        (Action::RunHooks(Hooks::PostConfirm), outcome) => {
            memory.owes_hooks = false;
            memory
                .evidence
                .take_if(|_| !matches!(outcome, Outcome::NoHooks));
        }
        (Action::RunHooks(hooks), _) => {
            memory.have_hooks_passed = *hooks != Hooks::BeforeDrain;
            facts.refused = None;
            // The hooks may have taken minutes.
            if *hooks == Hooks::BeforeDrain {
                facts.forget(|_| true);
            }
        }
        (Action::Recheck, _) => {
            memory.is_rechecked = true;
            facts.forget(|_| true);
        }
        (Action::Announce(_), _) => memory.is_announced = true,
        (Action::Reboot, _) => memory.has_rebooted = true,
        (Action::Judge, Outcome::Judged(verdict)) => memory.verdict = Some(verdict),
        (Action::Check | Action::Soak(_), Outcome::Judged(verdict)) => {
            let name = facts.board.name_of(facts.running());
            let (reason, what) = match action {
                Action::Check => (Reason::Unhealthy, "is confirmed, but does not work"),
                _ => (Reason::SoakFailed, "has failed in its soak"),
            };
            let failure = |(_, why)| reason.cause(format!("{name} {what}: {why}"));
            facts.memory.has_soaked |= verdict.is_ok() && *action != Action::Check;
            facts.memory.evidence = Some(verdict.map_err(failure));
            facts.forget(|_| true);
        }
        (Action::Kubeadm(_), _) => {
            (memory.kubeadm, memory.owes_hooks, memory.evidence) = (Some(Ok(())), true, None);
            facts.forget(|_| true);
        }
        _ => {}
    }
}

/// The board cannot be read. It may be armed, so nothing is given back.
pub fn lose_board(facts: &mut Facts, cause: Cause) {
    facts.memory.failure.get_or_insert(cause);
    facts.memory.has_given_up = true;
}

fn called(facts: &mut Facts, call: &Call, outcome: Outcome) {
    let memory = &mut facts.memory;
    match (call, outcome) {
        (Call::Read(_), Outcome::Unknown) => memory.is_rechecked = false,
        (Call::Read(Subject::Progress(upgrade)), _) => memory.progress = Some(upgrade.tag),
        (Call::Publish(sent), Outcome::Learnt(Fact::Node(node))) => {
            memory.cannot_publish = node.profile.as_ref() != Some(sent);
            facts.learn(Fact::Node(node));
        }
        (Call::Cordon, Outcome::Learnt(node)) => {
            memory.drain.note_cordon();
            facts.forget(|fact| matches!(fact, Fact::Pods(_)));
            facts.learn(node);
        }
        (_, Outcome::Learnt(fact)) => {
            if let Fact::Pods(pods) = &fact {
                memory.drain.note_listing(pods);
            }
            facts.learn(fact);
        }
        // Only what is read while the lock is held says that it is this node's turn.
        (Call::StoreLock(lock), _) if !lock.spec.failed && memory.failure.is_none() => {
            facts.forget(|_| true);
        }
        (Call::StoreLock(_) | Call::ReleaseLock(_), _) => {
            facts.forget(|fact| matches!(fact, Fact::Locks(_)));
        }
        _ => facts.forget(|fact| matches!(fact, Fact::Node(_) | Fact::Pods(_))),
    }
}

fn recorded(facts: &mut Facts, change: &Change, after: State) {
    let before = std::mem::replace(&mut facts.board, after);
    let (running, spare) = (facts.running(), facts.spare());
    let (name, memory) = (facts.board.name_of(running), &mut facts.memory);
    match (change, memory.verdict.take()) {
        (Change::Reconcile, _) if before.situation() != Situation::StrayFlag => {
            memory.news = Some(Rest::Failed(come_up::condemned(&facts.board, spare)));
        }
        (Change::Confirm, _) => {
            memory.news = Some(Rest::Fine(
                ProgressPhase::Completed,
                None,
                format!("confirmed {name}"),
            ));
            memory.evidence = Some(Ok(()));
            memory.owes_hooks = !facts.board.is_kubeadm_due();
            // What the last boot took is now due back.
            memory.may_hold = facts.board.requester_of(running) == Some(Requester::Cluster);
        }
        (Change::FailTrial(..), Some(Err((_, why)))) if facts.board.next == Some(spare) => {
            let message = format!("{name} failed its trial: {why}");
            memory.news = Some(Rest::Failed(Reason::RolledBack.cause(message)));
        }
        (Change::Arm(..), _) => memory.verified = None,
        (Change::DeferKubeadm, _) => memory.owes_hooks = true,
        (Change::ScheduleKubeadm(_), _) => {
            (memory.is_preflighted, memory.kubeadm, memory.evidence) = (false, None, None);
            memory.has_soaked = false;
        }
        _ => {}
    }
}

fn fail(facts: &mut Facts, action: &Action, mut cause: Cause) {
    match action {
        Action::Kubeadm(_) | Action::RunHooks(Hooks::PostConfirm)
            if cause.reason == Reason::KubeadmFailed =>
        {
            // The pass goes on, since a corrected image may be on offer.
            (facts.memory.kubeadm, facts.memory.owes_hooks) = (Some(Err(cause)), false);
            return facts.forget(|_| true);
        }
        Action::TryCall(Call::Read(Subject::Catalog(source))) => {
            return facts.memory.unreadable.push(source.clone());
        }
        Action::TryCall(Call::Publish(_)) => return facts.memory.cannot_publish = true,
        Action::RunHooks(_) if cause.reason == Reason::HookFailed => {
            facts.refused = go_down::attempt(facts);
        }
        Action::Call(call) | Action::TryCall(call) => {
            called(facts, call, Outcome::Unknown);
            cause = facts.memory.trouble().cloned().unwrap_or(cause);
        }
        _ => {}
    }
    let memory = &mut facts.memory;
    memory.verified = None;
    memory.has_given_up |=
        memory.failure.is_some() || matches!(action, Action::TryCall(_) | Action::Check);
    if !matches!(action, Action::TryCall(_)) {
        memory.failure.get_or_insert(cause);
    }
}
