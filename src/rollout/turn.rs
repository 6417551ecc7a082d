//! Whether it is this node's turn to go down.
//!
//! Each node asks this before it takes a lock, and again while it holds it. Of two
//! nodes that both saw room for one, the later then sees the other's lock.

use std::collections::{BTreeSet, HashSet};

use super::action::{Action, Next};
use super::target::Planned;
use super::{Facts, halt, holdings, kubeadm, soak};
use crate::boot::Record;
use crate::cluster::{Lock, LockSpec, Peer, Peers};
use crate::fault::Reason;
use crate::release::{Digest, Kubernetes, Spec};

pub const CONTROL_PLANE: &str = "control-plane";

/// How many minors a kubelet may be behind the apiserver.
const KUBELET_SKEW: i128 = 3;

/// How many nodes or locks a message names.
const NAMED: usize = 5;

pub fn reboot_locks() -> impl Iterator<Item = String> {
    (0..).map(|number: u32| format!("reboot-{number}"))
}

/// Whether the holder of `lock` is down, or may go down.
pub fn takes_room(lock: &Lock) -> bool {
    !lock.spec.failed || lock.is_still_down
}

pub fn has_lock(facts: &Facts) -> Next<bool> {
    let mut own = facts.own_locks()?.into_iter();
    Ok(own.any(|lock| !lock.spec.failed && lock.name != CONTROL_PLANE))
}

/// The nodes that `spec` selects.
pub fn selected(spec: &Spec) -> Peers {
    Peers::selected_by(spec.node_selector.clone())
}

/// Returns once the node holds its locks, and nothing stands in the way.
pub fn take(facts: &Facts, planned: &Planned, request: &Record) -> Next<()> {
    let (me, spec) = (facts.node()?, planned.spec);
    await_ready_quorum(facts)?;
    if let Some(to) = request
        .kubernetes_inside()
        .filter(|_| request.is_kubeadm_due)
    {
        check_skew(facts, planned, to)?;
    }
    let mut live = facts.own_locks()?;
    live.retain(|lock| !lock.spec.failed);
    if facts.is_starting && !me.is_ready && live.is_empty() && !holdings::is_down(facts) {
        let message = format!(
            "waiting for {} itself to be Ready, since it has just booted",
            me.name
        );
        return Err(Action::Wait {
            cause: Reason::NodesNotReady.cause(message),
            on: Vec::new(),
        });
    }
    let wanted = Lock {
        spec: LockSpec {
            node_name: me.name.clone(),
            upgrade: planned.upgrade.name.clone(),
            upgrade_uid: planned.upgrade.uid.clone(),
            version: request.name(),
            checksum: halt::checksum_of(request).unwrap_or_default(),
            ..LockSpec::default()
        },
        nonce: request.nonce,
        boot: Some(facts.board.boot.id),
        // What the node does on its way down may itself make it NotReady.
        was_not_ready: !me.is_ready && live.iter().all(|lock| lock.was_not_ready),
        ..Lock::default()
    };
    let control_plane = needs_control_plane_lock(facts)?.then(|| CONTROL_PLANE.into());
    check_room(facts, spec, request.digest)?;
    let proof = request
        .digest
        .map(|image| soak::proof(&planned.upgrade.soak, image));
    let reboot = missing_reboot_lock(facts, spec, &wanted, proof)?;

    // A lock that it holds already has to say what the node goes down for now.
    for held in live {
        let (name, uid) = (held.name.clone(), held.uid.clone());
        let lock = Lock {
            name,
            uid,
            ..wanted.clone()
        };
        if lock != *held {
            return Err(Action::store(lock));
        }
    }
    match control_plane.or(reboot) {
        Some(name) => Err(Action::store(Lock { name, ..wanted })),
        None => Ok(()),
    }
}

fn await_ready_quorum(facts: &Facts) -> Next<()> {
    if !facts.node()?.is_in_quorum() {
        return Ok(());
    }
    await_peer(facts, Peers::All, Reason::ControlPlaneNotReady, |peer| {
        let message = || format!("waiting for control plane {} to be Ready", peer.name);
        (peer.is_in_quorum && !peer.is_ready).then(message)
    })
}

/// Waits while one is down, or is being updated.
pub fn await_other_control_planes(facts: &Facts) -> Next<()> {
    await_ready_quorum(facts)?;
    needs_control_plane_lock(facts).map(drop)
}

/// Waits for kubeadm-config to change.
pub fn await_control_plane(why: String) -> Action {
    Action::Wait {
        cause: Reason::VersionSkew.cause(format!("{why}; waiting for its upgrade")),
        on: Vec::new(),
    }
}

/// Waits while another node holds it.
pub fn needs_control_plane_lock(facts: &Facts) -> Next<bool> {
    let me = facts.node()?;
    match facts
        .locks()?
        .iter()
        .find(|lock| lock.name == CONTROL_PLANE)
    {
        Some(lock) if me.is_in_quorum() && lock.spec.node_name != me.name => {
            Err(await_locks(facts, Reason::WaitingForLock, None))
        }
        lock => Ok(me.is_in_quorum() && lock.is_none()),
    }
}

/// If all nodes go one by one, it does not matter which have the image.
fn with_image<'a>(facts: &'a Facts, spec: &Spec, which: Option<&Peers>) -> Next<&'a [Peer]> {
    match (spec.max_unavailable(), selected(spec), which) {
        (1, Peers::All, _) | (.., None) => Ok(&[]),
        (.., Some(which)) => facts.peers(which),
    }
}

/// Counts the nodes that are down.
fn check_room(facts: &Facts, spec: &Spec, image: Option<Digest>) -> Next<()> {
    let (me, max) = (facts.node()?, spec.max_unavailable());
    let locks = facts.locks()?.iter().filter(|lock| takes_room(lock));
    let mut holders: HashSet<_> = locks.map(|lock| &lock.spec.node_name).collect();
    holders.remove(&me.name);
    // It has not come up from its last update, so waiting would spare nothing.
    let is_its_place = |lock: &&Lock| takes_room(lock) && lock.name != CONTROL_PLANE;
    let has_not_come_up = holdings::is_down(facts) && facts.own_locks()?.iter().any(is_its_place);
    if holders.len() >= max && !has_not_come_up {
        return Err(await_locks(facts, Reason::WaitingForLock, None));
    }

    // A node that has completed the image may have left the selector by its labels.
    let (selected, running) = (selected(spec), image.map(Peers::Running));
    let completed = with_image(facts, spec, running.as_ref())?;
    let is_proven = completed.iter().any(|peer| peer.is_ready);
    if has_not_come_up || !me.is_ready {
        return Ok(());
    }
    // A worker that an admin has cordoned is out of service.
    let is_down = |peer: &&Peer| {
        !peer.is_ready
            && (!peer.is_cordoned || peer.is_in_quorum)
            && peer.name != me.name
            && !holders.contains(&peer.name)
    };
    let of_completed: Vec<_> = completed.iter().filter(is_down).collect();
    let all = facts
        .peers(&selected)?
        .iter()
        .filter(is_down)
        .chain(of_completed.iter().copied());
    let down: BTreeSet<_> = all.map(|peer| peer.name.clone()).collect();
    let names = down
        .iter()
        .take(NAMED)
        .cloned()
        .collect::<Vec<_>>()
        .join(", ");
    let why = match holders.len() + down.len() >= max {
        true => format!("maxUnavailable is {max}"),
        false if !is_proven && !of_completed.is_empty() => {
            "no node with this image is Ready".into()
        }
        false => return Ok(()),
    };
    let message = format!("waiting for {names} to be Ready, or to be cordoned by an admin: {why}");
    Err(Action::Wait {
        cause: Reason::NodesNotReady.cause(message),
        on: [selected]
            .into_iter()
            .chain(running.filter(|_| !of_completed.is_empty()))
            .collect(),
    })
}

/// The first name that has not failed is the canary's. An image that is not
/// proven needs that one, so that one node at a time tries it.
fn missing_reboot_lock(
    facts: &Facts,
    spec: &Spec,
    wanted: &Lock,
    proof: Option<Peers>,
) -> Next<Option<String>> {
    let (locks, me) = (facts.locks()?, &wanted.spec.node_name);
    let named = |name: &str| locks.iter().find(|lock| lock.name == name);
    let mut usable = reboot_locks().filter(|name| named(name).is_none_or(|lock| !lock.spec.failed));
    let canary = usable.next().unwrap_or_default();
    if with_image(facts, spec, proof.as_ref())?
        .iter()
        .any(|peer| peer.is_ready)
    {
        // The canary's comes last, to leave it free for another image's first try.
        let mut names = usable.take(spec.max_unavailable() - 1).chain([canary]);
        return match names.find(|name| named(name).is_none()) {
            _ if has_lock(facts)? => Ok(None),
            None => Err(await_locks(facts, Reason::WaitingForLock, None)),
            free => Ok(free),
        };
    }
    let is_in_the_way = |lock: &Lock| {
        (lock.name == canary || lock.spec.checksum == wanted.spec.checksum)
            && lock.spec.node_name != *me
            && !lock.spec.failed
            && lock.name != CONTROL_PLANE
    };
    if locks.iter().any(is_in_the_way) {
        return Err(await_locks(facts, Reason::WaitingForCanary, proof));
    }
    Ok(named(&canary).is_none().then_some(canary))
}

fn await_locks(facts: &Facts, reason: Reason, on: Option<Peers>) -> Action {
    let what = match reason {
        Reason::WaitingForCanary => "one node to complete this image",
        _ => "a lock",
    };
    let held = facts.locks().unwrap_or_default().iter().take(NAMED);
    let held: Vec<_> = held
        .map(|lock| format!("{} with {}", lock.name, lock.spec.node_name))
        .collect();
    let cause = reason.cause(format!(
        "waiting for {what}; last seen: {}",
        held.join(", ")
    ));
    Action::Wait {
        cause,
        on: on.into_iter().collect(),
    }
}

/// Waits for the first of the other nodes against which there is an `objection`.
fn await_peer(
    facts: &Facts,
    which: Peers,
    reason: Reason,
    objection: impl Fn(&Peer) -> Option<String>,
) -> Next<()> {
    let me = &facts.node()?.name;
    let mut others = facts.peers(&which)?.iter().filter(|peer| peer.name != *me);
    match others.find_map(objection) {
        Some(message) => Err(Action::Wait {
            cause: reason.cause(message),
            on: vec![which],
        }),
        None => Ok(()),
    }
}

/// kubeadm would check this only after the reboot.
fn check_skew(facts: &Facts, planned: &Planned, to: Kubernetes) -> Next<()> {
    let (from, is_control_plane) = (
        planned.kubernetes.unwrap_or(to),
        facts.node()?.is_control_plane(),
    );
    if is_control_plane && from.minor == to.minor {
        return Ok(());
    }
    let needed = if is_control_plane {
        from.minor
    } else {
        to.minor
    };
    await_peer(facts, Peers::ControlPlanes, Reason::VersionSkew, |peer| {
        let lags = finished(peer).is_none_or(|finished| finished.minor < needed);
        lags.then(|| {
            format!(
                "waiting for control plane {} to finish Kubernetes {needed}",
                peer.name
            )
        })
    })?;
    if !is_control_plane {
        return follow_control_plane(facts, planned.spec, to);
    }
    await_peer(facts, Peers::All, Reason::VersionSkew, |peer| {
        let (name, minor) = (&peer.name, to.minor);
        (minor.ahead_of(peer.kubelet?.minor) > KUBELET_SKEW).then(|| {
            format!("waiting for {name}, whose kubelet would be over {KUBELET_SKEW} minors behind {minor}")
        })
    })
}

/// Only a control plane can find out that a release's container images are missing, so
/// it goes first with a patch too. Not before a node that is down, for which it would wait.
fn follow_control_plane(facts: &Facts, spec: &Spec, to: Kubernetes) -> Next<()> {
    let Some(runs) = kubeadm::mismatch(facts, to)? else {
        return Ok(());
    };
    let (which, is_up) = (
        selected(spec),
        facts.node()?.is_ready && !holdings::is_down(facts),
    );
    let leads = || Ok(facts.peers(&which)?.iter().any(|peer| peer.is_in_quorum));
    match runs.minor < to.minor || is_up && leads()? {
        true => Err(await_control_plane(format!(
            "the control plane runs Kubernetes {runs}"
        ))),
        false => Ok(()),
    }
}

/// A kubelet says its new version before kubeadm has run, so its word counts only
/// for a node that slotup has not labelled.
pub fn finished(node: &Peer) -> Option<Kubernetes> {
    node.labelled.or(node.kubelet)
}
