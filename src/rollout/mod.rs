//! What one node does next, as a pure function of what it knows. Nothing here
//! does I/O: a fact that is missing is asked for by an [`Action`] like any other.
//! docs/rollouts.md has the promises that this keeps, and `model` checks them.
//!
//! - `facts`: what is known; `action`: what can be done; `outcome`: what that teaches
//! - `target`: which OSUpgrade counts, and which image is next
//! - `go_down`: from there to an armed slot, by way of `turn` and `drain`
//! - `come_up`: the reboot, the trial; `kubeadm`: its upgrades, with or without a reboot
//! - `soak`: the time until a finished node frees its lock
//! - `holdings`: giving back the cordon and the locks; `halt`: failed locks
//! - `status`: what to report; `summary`: what all reports amount to

mod action;
mod come_up;
mod drain;
mod facts;
mod go_down;
mod halt;
mod holdings;
mod kubeadm;
#[cfg(test)]
mod model;
pub mod outcome;
mod soak;
pub mod status;
pub mod summary;
pub mod target;
mod turn;

pub use action::{Action, Call, Change, Hooks, Rest, Subject};
pub use drain::{foresee_drain, pause as drain_pause};
pub use facts::{Fact, Facts, Origin, Setup};
pub use kubeadm::choose as choose_upgrade;
pub use soak::Soak;
pub use target::Target;

use self::action::Next;
use crate::boot::{self, Due, Situation, SlotState};
use crate::cluster::ProgressPhase;
use crate::fault::Reason;

pub fn decide(facts: &Facts) -> Action {
    let action = rules(facts).map_or_else(|action| action, Action::Rest);
    match repeated_too_often(facts, &action) {
        Some(what) => Action::Fail(Reason::KeepsChanging.cause(format!("{what} keeps changing"))),
        None => action,
    }
}

fn repeated_too_often(facts: &Facts, action: &Action) -> Option<&'static str> {
    let (what, limit) = action.repetition()?;
    (facts.memory.repeats.get(what) >= Some(&limit)).then_some(what)
}

/// The first rule that has something to do ends this, by its `?`.
fn rules(facts: &Facts) -> Next<Rest> {
    if let Some(failure) = &facts.memory.failure {
        if facts.may_hold_something() && !facts.memory.has_given_up {
            halt::raise(facts)?;
            holdings::give_back(facts)?;
        }
        let mut failure = failure.clone();
        if facts.has_left_something() {
            let held = facts.memory.held.join(" and ");
            failure.message += &format!("; could not give back {held}; the next pass will");
        }
        return Ok(Rest::Failed(failure));
    }
    match boot::due(&facts.board) {
        None => settled(facts),
        Some(Due::Reconcile) => Err(Action::Record(Change::Reconcile)),
        Some(Due::RunGates) => {
            if_reachable(facts, halt::raise_if_rejected)?;
            Err(come_up::judge(facts))
        }
        Some(Due::Reboot) => {
            if facts.board.situation() == Situation::RollingBack {
                if_reachable(facts, halt::raise_if_rejected)?;
            }
            come_up::reboot(facts)
        }
        Some(Due::Held) => Ok(Rest::held()),
        Some(Due::Console) => {
            if_reachable(facts, halt::raise)?;
            if_reachable(facts, holdings::give_back)?;
            let situation = facts.board.describe();
            match facts.board.situation() {
                Situation::Rescue | Situation::Unconfirmed => {
                    Ok(Rest::Failed(Reason::Error.cause(situation)))
                }
                _ => Ok(Rest::Fine(
                    ProgressPhase::Pending,
                    None,
                    format!("changing nothing: {situation}"),
                )),
            }
        }
    }
}

/// The board runs a good slot, and has no reboot ahead of it.
fn settled(facts: &Facts) -> Next<Rest> {
    come_up::run_hooks(facts)?;
    // A board that has no cluster has nobody to wait for.
    if let (Some(news), true) = (&facts.memory.news, facts.awaits_kubeconfig()) {
        return Ok(news.clone());
    }
    holdings::publish(facts)?;
    halt::raise(facts)?;
    kubeadm::run_if_owed(facts)?;
    if let Some(soak) = soak::begin(facts)? {
        return Err(Action::Soak(soak));
    }
    // Only a node with a staged image can be on its way down, or one that kubeadm has admitted.
    if facts.board.state_of(facts.spare()) != Some(SlotState::Staged)
        && !facts.memory.is_preflighted
    {
        holdings::give_back(facts)?;
    }
    halt::lift(facts)?;

    let next = go_down::towards_target(facts);
    if !next.as_ref().is_err_and(Action::needs_turn) {
        holdings::give_back(facts)?;
    }
    match (next, facts.memory.trouble()) {
        // No corrected image is on offer.
        (Ok(_) | Err(Action::Fail(_)), Some(trouble)) => Err(Action::Fail(trouble.clone())),
        (next, _) => holdings::label_version(facts, next?),
    }
}

/// Makes the calls of `rule`, as far as the apiserver answers at once. The board
/// has business of its own, which must not wait for the cluster.
fn if_reachable(facts: &Facts, rule: fn(&Facts) -> Next<()>) -> Next<()> {
    match rule(facts) {
        _ if !facts.has_kubeconfig || facts.memory.has_given_up => Ok(()),
        Err(action) if repeated_too_often(facts, &action).is_some() => Ok(()),
        Err(Action::Call(call) | Action::TryCall(call)) => Err(Action::TryCall(call)),
        _ => Ok(()),
    }
}

/// The next call that halts an image which the board has just left, if any.
pub fn halt_call(facts: &Facts) -> Option<Call> {
    match if_reachable(facts, halt::raise_if_rejected) {
        Err(Action::TryCall(call)) => Some(call),
        _ => None,
    }
}

/// Whether an `action` that takes long is still the one to take.
pub fn still_holds(facts: &Facts, action: &Action) -> bool {
    match action {
        // These change the board, and are not cut short for news from the cluster.
        Action::RunHooks(Hooks::BeforeDrain | Hooks::PreReboot) => !facts.is_installing,
        Action::RunHooks(_) | Action::Kubeadm(_) => true,
        _ => !facts.memory.is_outdated && action.is_like(&decide(facts)),
    }
}

/// What has to be watched to notice that `action` no longer holds.
pub fn watched(facts: &Facts, action: &Action) -> Vec<Subject> {
    let mut subjects = vec![Subject::Node, Subject::Locks, Subject::Upgrades];
    subjects.retain(|subject| facts.knows(subject));
    if facts.memory.failure.is_some() && !facts.knows(&Subject::Upgrades) {
        subjects.push(Subject::Upgrades);
    }
    let hangs_on_catalog = match action {
        Action::Wait { cause, on } => {
            subjects.extend(on.iter().cloned().map(Subject::Peers));
            if cause.reason == Reason::VersionSkew
                && facts.kubeadm_config().is_ok_and(|c| c.is_some())
            {
                subjects.push(Subject::KubeadmConfig);
            }
            cause.reason == Reason::RolloutHalted
        }
        Action::Rest(_) => facts.own_locks().is_ok_and(|own| !own.is_empty()),
        Action::Soak(_) => true,
        _ => false,
    };
    // A correction may come through a catalog's URL.
    if hangs_on_catalog {
        subjects.extend(facts.catalog_urls());
    }
    subjects
}
