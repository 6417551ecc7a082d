//! When kubeadm runs, and which of its two upgrades. What counts is what the control
//! plane really runs, however a node came by its image.

use super::action::{Action, Change, Next, Rest};
use super::target::{self, Planned};
use super::{Facts, go_down, halt, holdings, turn};
use crate::boot::Record;
use crate::cluster::{KubeadmConfig, Lock, Node, Peer, Peers, Pod, ProgressPhase};
use crate::fault::Reason;
use crate::host::kubeadm::Upgrade;
use crate::release::Kubernetes;

/// Returns once kubeadm is not owed, or has failed. The debt is cleared after the
/// hooks, so that a power cut repeats those too.
pub fn run_if_owed(facts: &Facts) -> Next<()> {
    let Some(record) = facts
        .board
        .running_record()
        .filter(|record| record.is_kubeadm_due && facts.takes_turns())
    else {
        return Ok(());
    };
    match facts.memory.kubeadm {
        Some(Ok(())) => return Err(Action::Record(Change::FinishKubeadm)),
        Some(Err(_)) => return Ok(()),
        None => {}
    }
    let uses_kubeadm = facts.setup.has_kubeadm || facts.setup.was_joined_by_kubeadm;
    let Some(version) = record.kubernetes_inside().filter(|_| uses_kubeadm) else {
        return Err(Action::Kubeadm(None));
    };
    if !has_turn(facts)? {
        return Err(Action::Record(Change::DeferKubeadm));
    }
    if facts.node()?.is_control_plane() {
        take_control_plane_lock(facts, record)?;
    }
    Err(Action::Kubeadm(Some(command_for(facts, version)?)))
}

/// Says which of kubeadm's two upgrades brings this node to `version`.
fn command_for(facts: &Facts, version: Kubernetes) -> Next<Upgrade> {
    let is_apply = facts.node()?.is_control_plane()
        && match facts.kubeadm_config()? {
            Some(config) => choose(facts.node()?, facts.pods()?, config, version).is_apply,
            None => is_first_to_reach(facts, version)?,
        };
    Ok(Upgrade { version, is_apply })
}

/// `upgrade node` installs the cluster's version, whatever this node's image holds. That
/// is right if the two are the same, or if the node is on its way up to the cluster's.
pub fn choose(me: &Node, pods: &[Pod], config: &KubeadmConfig, version: Kubernetes) -> Upgrade {
    let from = components(pods).max().or(turn::finished(&me.into()));
    let is_on_its_way = from.is_none_or(|from| from < version) && Some(version) < config.version;
    Upgrade {
        version,
        is_apply: me.is_control_plane() && config.version != Some(version) && !is_on_its_way,
    }
}

/// With no kubeadm-config to ask, the other control planes' labels have to do.
fn is_first_to_reach(facts: &Facts, to: Kubernetes) -> Next<bool> {
    let me = Peer::from(facts.node()?);
    let goes_up = turn::finished(&me).is_none_or(|from| from <= to);
    let others = facts.peers(&Peers::ControlPlanes)?.iter();
    let mut others = others
        .filter(|peer| peer.name != me.name)
        .filter_map(turn::finished);
    Ok(!others.any(|theirs| theirs == to || goes_up && theirs > to))
}

/// A node has no turn if U-Boot started a staged image because the good one would not load,
/// if a person went back to this image, or if an admin has deleted its lock.
fn has_turn(facts: &Facts) -> Next<bool> {
    let mut own = facts.own_locks()?.into_iter();
    Ok(own.any(|lock| turn::takes_room(lock) && lock.name != turn::CONTROL_PLANE))
}

/// Whether kubeadm is to run for the running image as soon as the node has taken a turn.
pub fn is_deferred(facts: &Facts) -> bool {
    facts.board.is_kubeadm_deferred() && facts.setup.has_kubeadm && facts.takes_turns()
}

/// The node lacks this lock if it has become a control plane since it took its turn, or if an
/// admin has deleted the lock.
fn take_control_plane_lock(facts: &Facts, record: &Record) -> Next<()> {
    if !turn::needs_control_plane_lock(facts)? {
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

/// The cluster's kubeadm-config, if this node has to do with it.
pub fn config(facts: &Facts) -> Next<Option<&KubeadmConfig>> {
    let is_kubeadms = facts.setup.has_kubeadm || facts.setup.was_joined_by_kubeadm;
    match is_kubeadms && facts.takes_turns() {
        true => facts.kubeadm_config(),
        false => Ok(None),
    }
}

fn components(pods: &[Pod]) -> impl Iterator<Item = Kubernetes> {
    pods.iter().filter_map(|pod| pod.control_plane_version)
}

/// What the control plane runs, if that keeps this node from being done with `version`.
/// A worker may lag behind it, and so may a control plane behind its peers.
pub fn mismatch(facts: &Facts, version: Kubernetes) -> Next<Option<Kubernetes>> {
    let Some(config) = config(facts)? else {
        return Ok(None);
    };
    let is_control_plane = facts.node()?.is_control_plane();
    let own = if is_control_plane { facts.pods()? } else { &[] };
    let behind = components(own)
        .chain(config.version)
        .filter(|its| *its < version);
    let newest = components(own).max().or(config.version);
    let ahead = newest.filter(|its| is_control_plane && *its > version);
    Ok(behind.min().or(ahead))
}

/// For a node that runs the image which `planned` asks for, or is to leave its minor.
/// Returns once the control plane runs that image's Kubernetes, or with why it never will.
pub fn catch_up(facts: &Facts, planned: &Planned) -> Next<Option<Rest>> {
    let Some(version) = planned.kubernetes.filter(|_| !facts.board.is_kubeadm_due()) else {
        return Ok(None);
    };
    if config(facts)?.is_none() && !is_deferred(facts) {
        return Ok(None);
    }
    let name = facts.board.name_of(facts.running());
    let request = target::of_running(facts, planned);
    // kubeadm gives the kubelet its configuration, which an admin may have corrected.
    let is_retry = facts.setup.has_kubeadm
        && matches!(facts.memory.evidence, Some(Err(_)))
        && facts.board.running_record().and_then(|record| record.nonce) != request.nonce;
    let runs = mismatch(facts, version)?.filter(|_| facts.memory.trouble().is_none());
    let Some(runs) = runs else {
        return (is_retry || is_deferred(facts))
            .then(|| upgrade_in_place(facts, planned, request, version))
            .transpose();
    };
    let message = format!("{name} holds Kubernetes {version}, but the control plane runs {runs}");
    if !facts.node()?.is_control_plane() {
        return Err(turn::await_control_plane(message));
    }
    holdings::label_kubernetes(facts, Some(runs))?;
    if runs > version && !(planned.spec.allow_downgrade && runs.minor == version.minor) {
        let message = message + "; it goes back only within a minor, and with allowDowngrade";
        let reason = Some(Reason::AlreadyNewer);
        return Ok(Some(Rest::Fine(ProgressPhase::Skipped, reason, message)));
    }
    if !facts.setup.has_kubeadm {
        let message = message + ", and this node has no kubeadm (cluster.kubeadm)";
        return Err(turn::await_control_plane(message));
    }
    if facts.memory.kubeadm.is_some() {
        let message = message + ", though kubeadm has succeeded; see cluster.kubeadmArgs";
        return Err(Action::Fail(Reason::KubeadmFailed.cause(message)));
    }
    upgrade_in_place(facts, planned, request, version).map(Some)
}

/// It takes a turn as an update does, but needs neither a drain nor a reboot.
fn upgrade_in_place(
    facts: &Facts,
    planned: &Planned,
    request: Record,
    version: Kubernetes,
) -> Next<Rest> {
    if planned.spec.paused {
        return Ok(Rest::paused());
    }
    if facts.board.hold {
        return Ok(Rest::held());
    }
    go_down::give_way(facts)?;
    halt::obey(facts, &request)?;
    go_down::await_window(facts, planned)?;
    if !facts.memory.is_preflighted {
        // The preflight fails while a control plane is down, as one that updates is.
        turn::await_other_control_planes(facts)?;
        return Err(Action::Preflight(command_for(facts, version)?));
    }
    turn::take(facts, planned, &request)?;
    go_down::take_baseline(facts)?;
    Err(match facts.memory.is_rechecked {
        true => Action::Record(Change::ScheduleKubeadm(request.into())),
        false => Action::Recheck,
    })
}
