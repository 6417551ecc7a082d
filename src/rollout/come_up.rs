//! From an armed slot to a confirmed one that owes nothing. All of it follows
//! from the slot records, whatever has become of the OSUpgrade.

use super::action::{Action, Change, Hooks, Next, Rest};
use super::{Facts, go_down, turn};
use crate::boot::{Record, Situation, State, Why};
use crate::cluster::{Lock, Peer, Peers, Phase};
use crate::fault::{Cause, Reason};
use crate::release::Kubernetes;
use crate::slot::Slot;

/// Into a trial, or out of one.
pub fn reboot(facts: &Facts) -> Next<Rest> {
    let (board, memory) = (&facts.board, &facts.memory);
    let name = board.name_of(facts.spare());
    let fine = |message| Rest::Fine(Phase::Rebooting, None, message);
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
    if facts.setup.is_dry_run {
        return Err(Action::Reboot);
    }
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
        Some(Err((why, _))) => Action::Record(Change::FailTrial(why.clone())),
    }
}

pub fn run_hooks(facts: &Facts) -> Next<()> {
    match facts.memory.owes_hooks {
        true => Err(Action::RunHooks(Hooks::PostConfirm)),
        false => Ok(()),
    }
}

/// Returns once kubeadm is not owed, or has failed. The debt is cleared after the
/// hooks, so that a power cut repeats those too.
pub fn run_kubeadm(facts: &Facts) -> Next<()> {
    let Some(record) = facts
        .board
        .running_record()
        .filter(|record| record.owes_kubeadm)
    else {
        return Ok(());
    };
    match facts.memory.kubeadm {
        Some(Ok(())) => return Err(Action::Record(Change::SettleKubeadm)),
        Some(Err(_)) => return Ok(()),
        None => {}
    }
    let version = record
        .kubernetes_inside()
        .filter(|_| facts.setup.has_kubeadm);
    let is_first = match version {
        Some(version) if !facts.setup.is_dry_run && facts.node()?.is_control_plane() => {
            take_control_plane_lock(facts, record)?;
            is_first_to_reach(facts, version)?
        }
        _ => false,
    };
    Err(Action::Kubeadm { version, is_first })
}

/// The node lacks it if U-Boot started the image because the other would not load.
fn take_control_plane_lock(facts: &Facts, record: &Record) -> Next<()> {
    if !facts.takes_turns() || !turn::needs_control_plane_lock(facts)? {
        return Ok(());
    }
    let mut lock = Lock {
        name: turn::CONTROL_PLANE.into(),
        was_not_ready: !facts.node()?.is_ready,
        ..Lock::default()
    };
    (lock.spec.node_name, lock.spec.version) = (facts.node()?.name.clone(), record.name());
    Err(Action::store(lock))
}

/// The first control plane upgrades the cluster, and the others only themselves.
fn is_first_to_reach(facts: &Facts, to: Kubernetes) -> Next<bool> {
    let me = Peer::from(facts.node()?);
    let goes_up = turn::finished(&me).is_none_or(|from| from <= to);
    let others = facts
        .peers(&Peers::ControlPlanes)?
        .iter()
        .filter(|peer| peer.name != me.name);
    Ok(!others
        .filter_map(turn::finished)
        .any(|theirs| theirs == to || goes_up && theirs > to))
}

pub fn condemned(board: &State, slot: Slot) -> Cause {
    let record = board.records[slot].as_ref();
    let why = record.and_then(|record| record.why.as_ref());
    why.map_or(Reason::RolledBack, Why::reason).cause(format!(
        "{} is bad: {}; it is tried again only with a new checksum or retryNonce",
        board.name_of(slot),
        record.map(Record::explain_why).unwrap_or_default()
    ))
}
