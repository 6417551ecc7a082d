//! From an armed slot to a confirmed one. All of it follows from the slot
//! records, whatever has become of the OSUpgrade.

use super::action::{Action, Change, Hooks, Next, Rest};
use super::{Facts, go_down};
use crate::boot::{Record, Situation, State, Why};
use crate::cluster::ProgressPhase;
use crate::fault::{Cause, Reason};
use crate::slot::Slot;

/// Into a trial, or out of one.
pub fn reboot(facts: &Facts) -> Next<Rest> {
    let (board, memory) = (&facts.board, &facts.memory);
    let name = board.name_of(facts.spare());
    let fine = |message| Rest::Fine(ProgressPhase::Rebooting, None, message);
    let (hooks, rest) = match (board.situation(), memory.news.clone()) {
        (Situation::RollingBack, Some(news)) => (Hooks::GoingBack, news),
        (Situation::RollingBack, None) => (
            Hooks::GoingBack,
            Rest::Failed(condemned(board, facts.running())),
        ),
        _ if facts.setup.may_reboot => (Hooks::PreReboot, fine(format!("rebooting into {name}"))),
        _ => (
            Hooks::PreReboot,
            fine(format!("armed {name}; reboot to try it")),
        ),
    };
    if !facts.setup.may_reboot || memory.has_rebooted {
        return Ok(rest);
    }
    go_down::give_way(facts)?;
    Err(match (memory.have_hooks_passed, memory.is_announced) {
        (false, _) => Action::RunHooks(hooks),
        (true, false) => Action::Announce(rest),
        (true, true) => Action::Reboot,
    })
}

pub fn judge(facts: &Facts) -> Action {
    match &facts.memory.verdict {
        None => Action::Judge,
        Some(Ok(())) => Action::Record(Change::Confirm),
        Some(Err((why, said))) => Action::Record(Change::FailTrial(why.clone(), said.clone())),
    }
}

pub fn run_hooks(facts: &Facts) -> Next<()> {
    match facts.memory.owes_hooks {
        true => Err(Action::RunHooks(Hooks::PostConfirm)),
        false => Ok(()),
    }
}

pub fn condemned(board: &State, slot: Slot) -> Cause {
    let record = board.records[slot].as_ref();
    let why = record.and_then(|record| record.why.as_ref());
    let said = board.failure_of(slot).map(|said| format!(". {said}"));
    why.map_or(Reason::RolledBack, Why::reason).cause(format!(
        "{} is bad: {}; it is tried again only with a new checksum or retryNonce{}",
        board.name_of(slot),
        record.map(Record::explain_why).unwrap_or_default(),
        said.unwrap_or_default()
    ))
}
